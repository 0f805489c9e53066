"""How many blocks the KV cache gets, how large a step may be, and how steps shrink when memory runs out."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import psutil
import torch

from tandem.workers.config import EngineConfig
from tandem.workers.errors import InvalidRequest, RequestError, StartupError, Unavailable
from tandem.workers.models.base import BLOCK_SIZE, Batch, Model, Span
from tandem.workers.models.cuda.memory import needing_memory, profile_run, spare_bytes
from tandem.workers.models.machine import POOL_SHARE, free_ram, most_pool_share
from tandem.workers.models.pipeline.model import SplitModel
from tandem.workers.scheduling.block_pool import blocks_for
from tandem.workers.scheduling.scheduler import Scheduler
from tandem.workers.scheduling.sequence import Sequence
from tandem.workers.scheduling.state_cache import SLOTS_PER_SEQUENCE
from tandem.workers.speculation.drafter import ROWS_PER_SEQUENCE
from tandem.workers.speculation.proposers.draft_model import CATCH_UP_STEPS
from tandem.workers.speculation.verifier import SAMPLER_ROWS

log = logging.getLogger(__name__)

STEP_TOKENS = {"cpu": 256, "cuda": 1024}
SAMPLER_COPIES = 7  # of the logits being sampled, that the verifier holds at once
STATE_SHARE = 0.5  # of the pool's memory, that recurrent states may take
MOST_SLOTS_PER_SEQUENCE = 8  # a sequence's own state, and snapshots for it and for those that came before
CONTEXT_STEP = 256  # a context that is shrunk to fit is a multiple of this
GROWTH_STEPS = 8  # without running out of memory, after which steps may double again
RECOVERY_STEPS = 500  # the longest wait for the first doubling
TRIES_ALONE = 3  # of one token of one sequence, before its request is given up


@dataclass(frozen=True, slots=True)
class Capacity:
    device: str
    memory_bytes: int  # all that the device has
    blocks: int
    step_tokens: int
    max_sequences: int
    state_slots: tuple[int, int]  # the target's and the draft's; 0 for a model without recurrent state
    max_context: int


def provision(
    config: EngineConfig, max_context: int, target: Model, draft: Model | None, agree: Callable[[int], int]
) -> Capacity:
    """Give both models their KV caches, or raise `StartupError`.

    `agree` is told the context that fits here, and returns the one that all workers use.
    """
    device, models = target.device, [model for model in (target, draft) if model]
    step_tokens = config.step_tokens or STEP_TOKENS[device.type]
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        name, total, free = f"cuda ({gpu.name})", gpu.total_memory, _profile(config, step_tokens, target, draft)
    else:
        name, total, free = "cpu", psutil.virtual_memory().total, free_ram()
    block_bytes = sum(model.block_bytes for model in models)
    if isinstance(target, SplitModel):  # all stages have the same blocks, so the one with the least room decides
        free = min(
            free, int(target.spare_blocks() * block_bytes / (config.memory_share if device.type == "cpu" else 1))
        )
    states = [model.recurrent_state for model in models if model.recurrent_state]
    slot_bytes = sum(state.slot_bytes for state in states)
    if not config.max_context and not config.kv_cache_tokens:
        fitting = fitting_context(config, max_context, block_bytes, slot_bytes, free, device.type)
        if (agreed := agree(fitting)) < max_context:
            log.warning("max_context is %d: the model's %d tokens do not fit in memory", agreed, max_context)
            max_context = agreed
    slots = state_slots(config, max_context, block_bytes, slot_bytes, free, device.type) if states else 0
    blocks = pool_blocks(config, max_context, block_bytes, free, device.type, slots * slot_bytes)
    with needing_memory(f"a KV cache of {blocks * BLOCK_SIZE} tokens", "lower --kv-cache-tokens or --memory-share"):
        for model in models:
            model.allocate(blocks)
        for state in states:
            state.allocate(slots)
    max_sequences = min(config.max_sequences, slots // SLOTS_PER_SEQUENCE) if states else config.max_sequences
    if max_sequences < config.max_sequences:
        log.warning("max_sequences is %d: memory holds %d recurrent states", max_sequences, slots)
    target_slots, draft_slots = (slots if model and model.recurrent_state else 0 for model in (target, draft))
    return Capacity(name, total, blocks, step_tokens, max_sequences, (target_slots, draft_slots), max_context)


def _profile(config: EngineConfig, step_tokens: int, target: Model, draft: Model | None) -> int:
    """The bytes of this worker's share that are free at the peak of its largest step."""
    most, device = config.max_sequences, target.device
    rows = step_tokens + ROWS_PER_SEQUENCE * most
    with needing_memory(f"a step of {rows} rows", "lower --step-tokens or --max-sequences"):
        for model in filter(None, (target, draft)):
            model.allocate(1)  # both first: this empties torch's cache, whose size is about to be measured
        sampled = SAMPLER_COPIES * min(SAMPLER_ROWS, rows)
        if draft:
            profile_run(draft, CATCH_UP_STEPS * step_tokens + most, most)
            sampled += rows  # the distribution of each proposal
        logits = profile_run(target, rows, rows)
        torch.empty((sampled, logits.shape[1]), device=device)
    return spare_bytes(device, config.memory_share)


def fitting_context(
    config: EngineConfig, max_context: int, block_bytes: int, slot_bytes: int, free_bytes: int, device: str
) -> int:
    """`max_context` if it fits, else what a KV cache of the usual size holds. A worker with less fits that too."""
    usual, most = _spare_blocks(config, block_bytes, free_bytes, device, SLOTS_PER_SEQUENCE * slot_bytes)
    if blocks_for(max_context) <= most:
        return max_context
    tokens = int(usual * BLOCK_SIZE * (1 - STATE_SHARE if slot_bytes else 1))
    return min(max_context, max(1, tokens // CONTEXT_STEP) * CONTEXT_STEP)


def state_slots(
    config: EngineConfig, max_context: int, block_bytes: int, slot_bytes: int, free_bytes: int, device: str
) -> int:
    """Enough for one sequence, and more from what the least KV cache leaves of the pool's memory."""
    pool_bytes = int(_own_share(config, free_bytes, device) * POOL_SHARE[device])
    least_bytes = blocks_for(config.kv_cache_tokens or max_context) * block_bytes
    fitting = min(int(pool_bytes * STATE_SHARE), pool_bytes - least_bytes) // slot_bytes
    return max(SLOTS_PER_SEQUENCE, min(fitting, MOST_SLOTS_PER_SEQUENCE * config.max_sequences))


def pool_blocks(
    config: EngineConfig, max_context: int, block_bytes: int, free_bytes: int, device: str, state_bytes: int = 0
) -> int:
    """At least enough for one sequence of `max_context` tokens beside the recurrent states, or `StartupError`."""
    usual, fitting = _spare_blocks(config, block_bytes, free_bytes, device, state_bytes)
    if config.kv_cache_tokens:
        blocks, setting = blocks_for(config.kv_cache_tokens), "--kv-cache-tokens"
    else:
        least = blocks_for(max_context)
        blocks, setting = max(least, min(usual, least * config.max_sequences)), "--max-context"
    if blocks > fitting:
        raise StartupError(
            f"too little memory: a KV cache of {blocks * BLOCK_SIZE} tokens needs {blocks * block_bytes / 1e9:.1f} GB, "
            f"and {fitting * block_bytes / 1e9:.1f} GB can be spared: set {setting} to at most {fitting * BLOCK_SIZE}"
        )
    return blocks


def _spare_blocks(
    config: EngineConfig, block_bytes: int, free_bytes: int, device: str, state_bytes: int
) -> tuple[int, int]:
    """The blocks that the KV cache usually gets, and the most that it may."""
    free_bytes = _own_share(config, free_bytes, device)
    everything = max(0, free_bytes - state_bytes) // block_bytes
    most = everything if config.kv_cache_tokens else int(everything * most_pool_share(device))
    return (int(free_bytes * POOL_SHARE[device]) - state_bytes) // block_bytes, most


def _own_share(config: EngineConfig, free_bytes: int, device: str) -> int:
    """Of a GPU, only the worker's own share is counted as free."""
    return int(free_bytes * config.memory_share) if device == "cpu" else free_bytes


class Backoff:
    """The KV cache is allocated once, so a step that runs out of memory can only be made smaller.

    Only what made the step large is cut: its prompt rows, else its proposals, else its sequences. All come back after
    a few good steps. Each time that proves too early, the next wait is twice as long.

    A sequence whose own processor runs out first gets steps to itself, which show whether the others were the cause.
    """

    _wait: int  # good steps before the first doubling
    _has_grown: bool  # since memory last ran out

    def __init__(self, scheduler: Scheduler[Sequence], target: Model) -> None:
        self._scheduler, self._target = scheduler, target
        self._limits = scheduler.step_tokens, scheduler.max_sequences
        self._tries, self._failing = 0, ("", 0, 0)  # the job, choice and position that last failed alone
        self.suspect: Sequence | None = None  # it runs alone, and without proposals, whenever it is scheduled
        self._suspect_tries = 0
        self._restore()

    def blame(self, sequence: Sequence) -> bool:
        """Count a step in which this one's processor ran out. True if it keeps doing so in steps of its own."""
        if sequence is self.suspect:
            self._suspect_tries += 1
            return self._suspect_tries >= TRIES_ALONE
        if self.suspect not in self._scheduler.running:
            self.suspect, self._suspect_tries = sequence, 0
        return False

    def shrink(self, *, had_proposals: bool) -> Sequence | None:
        """Count a step that ran out of memory. Returns a sequence that keeps failing alone, one token at a time."""
        scheduler, running = self._scheduler, self._scheduler.running
        if self._has_grown:
            self._wait = min(2 * self._wait, RECOVERY_STEPS)
        self._good_steps, self._has_grown = 0, False
        prompt_rows = min(scheduler.step_tokens, sum(each.uncomputed for each in running if each.uncomputed > 1))
        if prompt_rows > len(running):
            scheduler.step_tokens = prompt_rows // 2
        elif had_proposals:
            self.allows_proposals = False
        elif len(running) > 1:
            scheduler.max_sequences = len(running) * 3 // 4
            while len(running) > scheduler.max_sequences:
                scheduler.preempt()
        elif running:
            [alone] = running
            token = alone.job.id, alone.index, alone.computed
            self._tries, self._failing = 1 + self._tries * (token == self._failing), token
            if self._tries >= TRIES_ALONE:
                return alone
        return None

    def relax(self) -> None:
        """Count a step that had enough memory."""
        scheduler = self._scheduler
        self._good_steps += 1
        if self._good_steps >= 2 * RECOVERY_STEPS:
            self._restore()
        elif (since := self._good_steps - min(self._wait, RECOVERY_STEPS)) >= 0 and since % GROWTH_STEPS == 0:
            is_whole = self.allows_proposals and (scheduler.step_tokens, scheduler.max_sequences) == self._limits
            self._has_grown |= not is_whole
            scheduler.step_tokens = min(self._limits[0], 2 * scheduler.step_tokens)
            scheduler.max_sequences = min(self._limits[1], 2 * scheduler.max_sequences)
            self.allows_proposals = True

    def refusal(self, sequence: Sequence) -> RequestError:
        """For the sequence that `shrink` returned, once it is removed. The smallest pass shows what was at fault."""
        block = self._scheduler.pool.allocate()
        try:
            self._target.forward(Batch.pack([Span([0], 0, [block], 1)]))
        except torch.OutOfMemoryError:
            return Unavailable("the GPU has no memory left for any request: another process may have taken it")
        finally:
            self._scheduler.pool.release([block])
        self._restore()
        return InvalidRequest(
            f"this request does not fit in the GPU's memory even alone, at {len(sequence.tokens)} tokens: "
            "shorten it, or leave out the processors that need the most"
        )

    def _restore(self) -> None:
        self._scheduler.step_tokens, self._scheduler.max_sequences = self._limits
        self._good_steps, self._wait, self._has_grown, self.allows_proposals = 0, GROWTH_STEPS, False, True
