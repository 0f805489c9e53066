"""Which slot holds which recurrent state: one for each running sequence, and snapshots for the prefix cache.

Keys and values are kept for every token, so a sequence can go on from any cached block. A recurrent state is as large
as the keys and values of a thousand tokens, so only a few are kept, and a sequence goes on from the last of those.
"""

from dataclasses import dataclass, field

from tandem.workers.models.base import BLOCK_SIZE, PENDING_ROWS, StatePlan
from tandem.workers.scheduling.block_pool import BlockPool, extend_hashes
from tandem.workers.scheduling.sequence import SequenceBlocks

SLOTS_PER_SEQUENCE = 2  # its own, and until its first pass the snapshot that it starts from
SNAPSHOT_TOKENS = 2048  # a snapshot is kept at each multiple
PROMPT_TAIL = 8  # last tokens of a prompt, which a chat template may render differently in the next turn
_NO_PLAN = StatePlan()


class States:
    """A model's recurrent states, as the scheduler sees them. This class is for a model that has none."""

    def last_snapshot(self, hashes: list[bytes], first: int, last: int) -> int:
        """The most blocks, from `first` to `last`, after which a sequence can go on; `first` if there is no other."""
        return last

    def start(self, sequence: SequenceBlocks) -> None:
        """The sequence begins to run."""

    def skip(self, sequence: SequenceBlocks, first: int, last: int) -> int:
        """Move the sequence, which has computed `first` whole blocks, to its `last_snapshot`, and return that."""
        return last

    def request_snapshot(self, sequence: SequenceBlocks, blocks: int) -> None:
        """Keep the state after so many blocks, when the sequence gets there."""

    def most_rows(self, sequence: SequenceBlocks) -> int:
        """Of the sequence's own tokens in one pass."""
        return sequence.uncomputed

    def plan(self, sequence: SequenceBlocks, end: int) -> StatePlan:
        """For a pass that ends at position `end`, or at draft tokens after it."""
        return _NO_PLAN

    def commit(self, sequence: SequenceBlocks) -> None:
        """The planned pass has run."""

    def is_lost(self, sequence: SequenceBlocks) -> bool:
        """Whether a pass ended halfway, with some layers' states moved and others not."""
        return False

    def release(self, sequence: SequenceBlocks) -> None:
        """The sequence stops running, or never began to."""


@dataclass(slots=True)
class _Held:
    slot: int
    requested: set[int]  # counts of blocks after which a snapshot is to be kept
    source: int | None = None  # the slot with its state: its own, or a snapshot that it has yet to leave
    position: int = 0  # of its state
    planned: int | None = None  # the position after the pass that is under way
    saving: dict[int, int] = field(default_factory=dict)  # that pass's snapshots: the slot, by count of blocks
    latest: bytes | None = None  # the hash of a snapshot that is kept only until there is a later one


class StateCache(States):
    """A snapshot is the state at the end of a block, under that block's hash. Unused ones are evicted as blocks are.

    They are kept at the end of a prompt, where two prompts part, every SNAPSHOT_TOKENS, and at each sequence's last
    whole block. At most `slots // SLOTS_PER_SEQUENCE` sequences may run at once.
    """

    def __init__(self, slots: int) -> None:
        self.pool = BlockPool(slots)
        self._held: dict[SequenceBlocks, _Held] = {}

    def last_snapshot(self, hashes: list[bytes], first: int, last: int) -> int:
        return next((count for count in range(last, first, -1) if hashes[count - 1] in self.pool), first)

    def start(self, sequence: SequenceBlocks) -> None:
        ends = {(sequence.next_row - tail) // BLOCK_SIZE for tail in (0, PROMPT_TAIL)}
        self._held[sequence] = _Held(self.pool.allocate(), ends)

    def skip(self, sequence: SequenceBlocks, first: int, last: int) -> int:
        count = self.last_snapshot(sequence.hashes, first, last)
        if count > first:
            held, found = self._held[sequence], self.pool.cached_prefix([sequence.hashes[count - 1]])
            self.pool.share(found)
            self._leave_source(held)
            held.source, held.position = found[0], count * BLOCK_SIZE
        return count

    def request_snapshot(self, sequence: SequenceBlocks, blocks: int) -> None:
        self._held[sequence].requested.add(blocks)

    def most_rows(self, sequence: SequenceBlocks) -> int:
        return sequence.next_row + PENDING_ROWS - sequence.computed

    def plan(self, sequence: SequenceBlocks, end: int) -> StatePlan:
        end = min(end, sequence.next_row)  # a row that wants logits may have to be computed again
        held, last = self._held[sequence], end // BLOCK_SIZE
        extend_hashes(sequence.hashes, sequence.tokens, sequence.salt)
        for count in range(held.position // BLOCK_SIZE + 1, last + 1):
            key = sequence.hashes[count - 1]
            lasting = count in held.requested or count * BLOCK_SIZE % SNAPSHOT_TOKENS == 0
            if key in self.pool or not (lasting or count == last):
                continue
            if held.latest:
                self.pool.forget(held.latest)
            held.latest = None if lasting else key
            if self.pool.free:
                held.saving[count] = self.pool.allocate()
        held.planned = end
        snapshots = [(count * BLOCK_SIZE, slot) for count, slot in held.saving.items()]
        return StatePlan(held.position, held.source, [*snapshots, (end, held.slot)])

    def commit(self, sequence: SequenceBlocks) -> None:
        held = self._held[sequence]
        assert held.planned is not None
        self._leave_source(held)
        for count, slot in held.saving.items():
            self.pool.cache(slot, sequence.hashes[count - 1])
            self.pool.release([slot])
        held.position, held.planned, held.saving = held.planned, None, {}

    def is_lost(self, sequence: SequenceBlocks) -> bool:
        return self._held[sequence].planned is not None

    def release(self, sequence: SequenceBlocks) -> None:
        if held := self._held.pop(sequence, None):
            self._leave_source(held)
            self.pool.release([held.slot, *held.saving.values()])

    def _leave_source(self, held: _Held) -> None:
        if held.source is not None and held.source != held.slot:
            self.pool.release([held.source])
        held.source = held.slot
