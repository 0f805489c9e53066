"""Which slot holds which recurrent state: one for each running sequence, and checkpoints for the prefix cache.

Keys and values are kept for every token, so a sequence can go on from any cached block. A recurrent state is as large
as the keys and values of a thousand tokens, so only a few are kept, and a sequence goes on from the last of those.
"""

from dataclasses import dataclass, field

from tandem.workers.models.base import BLOCK_SIZE, StatePlan
from tandem.workers.scheduling.block_pool import BlockPool, extend_hashes
from tandem.workers.scheduling.sequence import SequenceBlocks

SLOTS_PER_SEQUENCE = 2  # its own, and until its first pass the checkpoint that it starts from
CHECKPOINT_TOKENS = 2048  # a checkpoint is kept at each multiple
PROMPT_TAIL = 8  # last tokens of a prompt, which a chat template may render differently in the next turn


class States:
    """A model's recurrent states, as the scheduler sees them. This class is for a model that has none."""

    def last_checkpoint(self, hashes: list[bytes], first: int, last: int) -> int:
        """The most blocks, from `first` to `last`, after which a sequence can go on; `first` if there is no other."""
        return last

    def start(self, sequence: SequenceBlocks) -> None:
        """The sequence begins to run."""

    def skip(self, sequence: SequenceBlocks, first: int, last: int) -> int:
        """Move the sequence, which has computed `first` whole blocks, to its `last_checkpoint`, and return that."""
        return last

    def request_checkpoint(self, sequence: SequenceBlocks, blocks: int) -> None:
        """Keep the state after so many blocks, when the sequence gets there."""

    def plan(self, sequence: SequenceBlocks, end: int) -> StatePlan:
        """For a pass over the sequence's tokens up to `end`, and perhaps draft tokens after them."""
        return StatePlan()

    def commit(self, sequence: SequenceBlocks) -> None:
        """The planned pass has run."""

    def is_lost(self, sequence: SequenceBlocks, computed: int) -> bool:
        """Whether the state cannot go on from `computed`: it is past that, or a pass ended halfway."""
        return False

    def release(self, sequence: SequenceBlocks) -> None:
        """The sequence stops running, or never began to."""


@dataclass(slots=True)
class _Held:
    slot: int
    source: int  # the slot with its state: its own, or a checkpoint that it has yet to leave
    requested: set[int]  # counts of blocks after which a checkpoint is to be kept
    position: int = 0  # of its state
    planned: int | None = None  # the position after the pass that is under way
    saving: dict[int, int] = field(default_factory=dict)  # that pass's checkpoints: the slot, by count of blocks
    latest: bytes | None = None  # the hash of a checkpoint that is kept only until there is a later one


class StateCache(States):
    """A checkpoint is the state at the end of a block, under that block's hash. Unused ones are evicted as blocks are.

    They are kept at the end of a prompt, where two prompts part, every CHECKPOINT_TOKENS, and at each sequence's last
    whole block. At most `slots // SLOTS_PER_SEQUENCE` sequences may run at once.
    """

    def __init__(self, slots: int) -> None:
        self.pool = BlockPool(slots)
        self._held: dict[SequenceBlocks, _Held] = {}

    def last_checkpoint(self, hashes: list[bytes], first: int, last: int) -> int:
        return next((count for count in range(last, first, -1) if hashes[count - 1] in self.pool), first)

    def start(self, sequence: SequenceBlocks) -> None:
        slot = self.pool.allocate()
        ends = {(sequence.next_row - tail) // BLOCK_SIZE for tail in (0, PROMPT_TAIL)}
        self._held[sequence] = _Held(slot, slot, ends)

    def skip(self, sequence: SequenceBlocks, first: int, last: int) -> int:
        count = self.last_checkpoint(sequence.hashes, first, last)
        if count > first:
            held, found = self._held[sequence], self.pool.cached_prefix([sequence.hashes[count - 1]])
            self.pool.share(found)
            self._leave_source(held)
            held.source, held.position = found[0], count * BLOCK_SIZE
        return count

    def request_checkpoint(self, sequence: SequenceBlocks, blocks: int) -> None:
        self._held[sequence].requested.add(blocks)

    def plan(self, sequence: SequenceBlocks, end: int) -> StatePlan:
        held, last = self._held[sequence], end // BLOCK_SIZE
        extend_hashes(sequence.hashes, sequence.tokens)
        for count in range(held.position // BLOCK_SIZE + 1, last + 1):
            key = sequence.hashes[count - 1]
            lasting = count in held.requested or count * BLOCK_SIZE % CHECKPOINT_TOKENS == 0
            if key in self.pool or not (lasting or count == last):
                continue
            if held.latest:
                self.pool.forget(held.latest)
            held.latest = None if lasting else key
            if self.pool.free:
                held.saving[count] = self.pool.allocate()
        held.planned = end
        checkpoints = [(count * BLOCK_SIZE, slot) for count, slot in held.saving.items()]
        return StatePlan(held.position, held.source, [*checkpoints, (end, held.slot)])

    def commit(self, sequence: SequenceBlocks) -> None:
        held = self._held[sequence]
        assert held.planned is not None
        self._leave_source(held)
        for count, slot in held.saving.items():
            self.pool.cache(slot, sequence.hashes[count - 1])
            self.pool.release([slot])
        held.position, held.planned, held.saving = held.planned, None, {}

    def is_lost(self, sequence: SequenceBlocks, computed: int) -> bool:
        held = self._held[sequence]
        return held.planned is not None or held.position > computed

    def release(self, sequence: SequenceBlocks) -> None:
        if held := self._held.pop(sequence, None):
            self._leave_source(held)
            self.pool.release([held.slot, *held.saving.values()])

    def _leave_source(self, held: _Held) -> None:
        if held.source != held.slot:
            self.pool.release([held.source])
            held.source = held.slot
