"""Continuous batching with chunked prefill: which sequences run in a step, for how many tokens, in which blocks.

Sequences join and leave the batch between any two steps. There is no prefill phase and no decode phase: a sequence has
tokens and a count of those that are computed, and each step lets some counts catch up. A long prompt does so in chunks.
"""

import itertools
from array import array
from typing import Generic, TypeVar

from tandem.workers.models.base import BLOCK_SIZE
from tandem.workers.scheduling.block_pool import BlockPool, blocks_for, extend_hashes
from tandem.workers.scheduling.sequence import SequenceBlocks
from tandem.workers.scheduling.state_cache import StateCache, States

MOST_OVERTAKES = 32  # after these, a sequence that waits for blocks also delays those queued after it

S = TypeVar("S", bound=SequenceBlocks)


class Scheduler(Generic[S]):
    def __init__(
        self, pool: BlockPool, step_tokens: int, max_sequences: int, state_slots: int = 0, draft_state_slots: int = 0
    ) -> None:
        """A model without recurrent state has no slots."""
        self.pool = pool
        self.states = StateCache(state_slots) if state_slots else States()
        self.draft_states = StateCache(draft_state_slots) if draft_state_slots else States()
        self._has_states = bool(state_slots or draft_state_slots)
        self.step_tokens = step_tokens
        self.max_sequences = max_sequences
        self.waiting: list[S] = []
        self.running: list[S] = []  # oldest first
        self.preemptions = 0
        self._turns = itertools.count(1)

    def add(self, sequence: S) -> None:
        """Queue a sequence. At its longest it must fit the pool alone."""
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self._free_blocks(sequence)

    def schedule(self, parts: int = 1) -> list[tuple[S, int]]:
        """The sequences of this step, each with its number of tokens to compute. None of them is in flight.

        Those that lack only their last token are divided among `parts` steps. The others share `step_tokens`.
        """
        for sequence in self.running[::-1] if self._has_states else ():
            if not sequence.in_flight and (self.states.is_lost(sequence) or self.draft_states.is_lost(sequence)):
                self.preempt(sequence)  # its step ran out of memory
        preemptions = self.preemptions
        if not self._reserve_for_running():
            return []
        if self.preemptions == preemptions:
            self._admit()
        decoding = [sequence for sequence in self.running if sequence.uncomputed == 1]
        prefilling = [sequence for sequence in self.running if sequence.uncomputed > 1 and not sequence.in_flight]
        return [(sequence, 1) for sequence in self._take_turns(decoding, parts)] + self._split_budget(prefilling)

    def reserve(self, sequence: S, length: int) -> bool:
        """Give the sequence blocks for `length` tokens, if that takes none from another."""
        missing = blocks_for(length) - len(sequence.blocks)
        if missing > 0:
            if missing > self.pool.free:
                return False
            sequence.blocks.extend(self.pool.allocate() for _ in range(missing))
        return True

    def advance(self, sequence: S, computed: int) -> None:
        """Record a step: `computed` committed tokens are in the pool, and whatever follows them is discarded."""
        self.states.commit(sequence)
        if len(sequence.hashes) < len(sequence.tokens) // BLOCK_SIZE:
            extend_hashes(sequence.hashes, sequence.tokens, sequence.salt)
        for index in range(sequence.computed // BLOCK_SIZE, computed // BLOCK_SIZE):
            self.pool.cache(sequence.blocks[index], sequence.hashes[index])
        sequence.computed, sequence.next_row = computed, max(sequence.next_row, computed)
        if (needed := blocks_for(len(sequence.tokens))) < len(sequence.blocks):
            self.pool.release(sequence.blocks[needed:])
            del sequence.blocks[needed:]

    def advance_draft(self, sequence: S, computed: int) -> None:
        """The same for the draft model, which also skips the shared blocks that it has filled for others."""
        whole = sequence.computed // BLOCK_SIZE
        computed = min(computed, sequence.computed)
        index = computed // BLOCK_SIZE
        for block in sequence.blocks[sequence.draft_computed // BLOCK_SIZE : index]:
            self.pool.drafted[block] = True
        while index < whole and self.pool.drafted[sequence.blocks[index]]:
            index += 1
        index = self.draft_states.skip(sequence, computed // BLOCK_SIZE, index)
        sequence.draft_computed = max(computed, index * BLOCK_SIZE)

    def preempt(self, sequence: S | None = None) -> S:
        """Send a running sequence, by default the youngest, back to the head of the queue."""
        sequence = sequence or self.running[-1]
        self.running.remove(sequence)
        self._free_blocks(sequence)
        self.waiting.insert(0, sequence)
        self.preemptions += 1
        return sequence

    def _reserve_for_running(self) -> bool:
        """Find a block for each running sequence's newest token. False if one in flight must first be preempted.

        That one finishes its step: dropping proposals because of the blocks that they took would bias the answer.
        """
        for sequence in self.running:  # shrinks from its end as we go
            length = len(sequence.tokens)
            while length > len(sequence.blocks) * BLOCK_SIZE and not self.reserve(sequence, length):
                if self.running[-1].in_flight:
                    return False
                if self.preempt() is sequence:
                    break
        return True

    def _take_turns(self, decoding: list[S], parts: int) -> list[S]:
        """One of `parts` equal parts, from those that have waited longest."""
        ready = [sequence for sequence in decoding if not sequence.in_flight]
        if parts > 1:
            ready = sorted(ready, key=lambda sequence: sequence.turn)[: -(-len(decoding) // parts)]
            for sequence in ready:
                sequence.turn = next(self._turns)
        return ready

    def _admit(self) -> None:
        if not self.waiting or len(self.running) >= self.max_sequences:
            return
        in_progress = {key: each for each in self.running for key in each.hashes[each.computed // BLOCK_SIZE :]}
        blocked: S | None = None
        for sequence in [sequence for sequence in self.waiting if not sequence.held]:
            extend_hashes(sequence.hashes, sequence.tokens, sequence.salt)
            usable = sequence.hashes[: sequence.first_row // BLOCK_SIZE]
            hits = self.pool.cached_prefix(usable)
            if self._waits_to_share(usable, len(hits), in_progress):
                continue
            if blocks_for(len(sequence.tokens)) - len(hits) > self.pool.free - self.pool.count_evictable(hits):
                blocked = blocked or sequence
            else:
                self._start(sequence, hits)
                in_progress |= dict.fromkeys(sequence.hashes[sequence.computed // BLOCK_SIZE :], sequence)
                if blocked:
                    blocked.overtaken += 1
            if len(self.running) >= self.max_sequences or (blocked and blocked.overtaken >= MOST_OVERTAKES):
                return

    def _waits_to_share(self, hashes: list[bytes], hits: int, in_progress: dict[bytes, S]) -> bool:
        """Whether another is computing blocks that a sequence starts with, as the first of n choices does."""
        shared = hits
        while shared < len(hashes) and hashes[shared] in in_progress:
            shared += 1
        other = in_progress.get(hashes[shared - 1]) if shared else None
        if other is None or self.states.last_snapshot(hashes, 0, hits) == shared:
            return False
        for states in (self.states, self.draft_states):
            states.request_snapshot(other, shared)
        return True

    def _start(self, sequence: S, hits: list[int]) -> None:
        """Cached blocks after the last snapshot are shared too, and written again with the same values."""
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self.pool.share(hits)
        sequence.blocks = array("i", hits)
        self.reserve(sequence, len(sequence.tokens))
        for states in (self.states, self.draft_states):
            states.start(sequence)
            states.request_snapshot(sequence, len(hits))  # where it parts from an earlier one, others may too
        sequence.computed = self.states.skip(sequence, 0, len(hits)) * BLOCK_SIZE
        self.advance_draft(sequence, 0)
        if sequence.cached is None:
            sequence.cached = sequence.computed

    def _split_budget(self, prefilling: list[S]) -> list[tuple[S, int]]:
        """Shortest first, so no long prompt delays a short one; the oldest always gets a quarter."""
        if not prefilling:
            return []
        oldest = prefilling[0]
        counts = {oldest: min(oldest.uncomputed, -(-self.step_tokens // 4))}
        left = self.step_tokens - counts[oldest]
        for sequence in sorted(prefilling, key=lambda sequence: sequence.uncomputed):
            if not left:
                break
            more = min(left, sequence.uncomputed - counts.get(sequence, 0))
            counts[sequence] = counts.get(sequence, 0) + more
            left -= more
        return [(sequence, min(count, self.states.most_rows(sequence))) for sequence, count in counts.items()]

    def _free_blocks(self, sequence: S) -> None:
        self.pool.release(sequence.blocks)
        self.states.release(sequence)
        self.draft_states.release(sequence)
        sequence.blocks = array("i")
        sequence.computed = sequence.draft_computed = sequence.in_flight = 0
