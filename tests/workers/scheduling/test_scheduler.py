from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tandem.workers.models.base import BLOCK_SIZE
from tandem.workers.scheduling.block_pool import BlockPool, blocks_for
from tandem.workers.scheduling.scheduler import MOST_OVERTAKES, Scheduler
from tandem.workers.scheduling.sequence import SequenceBlocks

LONGEST = 6 * BLOCK_SIZE


def footprint(tokens):
    return SequenceBlocks(list(tokens), len(tokens) - 1)


def plain_step(scheduler):
    batch = scheduler.schedule()
    for sequence, count in batch:
        end = sequence.computed + count
        if end == len(sequence.tokens):
            sequence.tokens.append(7)
            sequence.next_row = end
        scheduler.advance(sequence, end)
    return dict(batch)


class Traffic(RuleBasedStateMachine):
    """Each slot of the pools records the prefix that was computed into it, so any mix-up of blocks shows."""

    @initialize(blocks=st.integers(6, 12), step_tokens=st.sampled_from([5, 40, 200]), most=st.integers(2, 6))
    def start(self, blocks, step_tokens, most):
        self.scheduler = Scheduler(BlockPool(blocks), step_tokens, most)
        self.live = []
        self.target, self.draft = {}, {}

    def write(self, pool, sequence, tokens, start):
        for position in range(start, len(tokens)):
            pool[sequence.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE] = tuple(tokens[: position + 1])

    @rule(theme=st.integers(0, 1), length=st.integers(1, LONGEST - 20), tail=st.integers(0, 2), n=st.integers(1, 3))
    def add(self, theme, length, tail, n):
        for _ in range(n):
            self.live.append(footprint([theme] * length + [tail]))
            self.scheduler.add(self.live[-1])

    @precondition(lambda self: self.live)
    @rule(which=st.integers(0, 100))
    def cancel_or_fail(self, which):
        self.scheduler.remove(self.live.pop(which % len(self.live)))

    @rule(times=st.integers(1, 12), random=st.randoms(use_true_random=False))
    def step(self, times, random):
        for _ in range(times):
            batch = self.scheduler.schedule()
            assert bool(batch) == bool(self.live)
            assert sum(count for sequence, count in batch if sequence.uncomputed > 1) <= self.scheduler.step_tokens
            for sequence, count in batch:
                self.compute(sequence, count, random)

    def compute(self, sequence, count, random):
        end = sequence.computed + count
        samples = end == len(sequence.tokens)
        proposed = [random.randrange(2) for _ in range(random.randrange(6) * samples)]
        if not self.scheduler.reserve(sequence, end + len(proposed)):
            proposed = []
        seen = sequence.tokens[:end] + proposed
        self.write(self.target, sequence, seen, sequence.computed)
        drafted = sequence.draft_computed
        if proposed and random.random() < 0.7:
            self.write(self.draft, sequence, seen, drafted)
            drafted = len(seen)
        if samples:
            sequence.tokens += [*proposed[: random.randint(0, len(proposed))], 2]
            end = sequence.next_row = len(sequence.tokens) - 1
        self.scheduler.advance(sequence, end)
        self.scheduler.advance_draft(sequence, drafted)
        if len(sequence.tokens) >= LONGEST:
            self.scheduler.remove(sequence)
            self.live.remove(sequence)

    @invariant()
    def blocks_hold_what_their_sequences_believe(self):
        for sequence in self.live:
            for pool, count in ((self.target, sequence.computed), (self.draft, sequence.draft_computed)):
                for position in range(count):
                    place = sequence.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE
                    assert pool[place] == tuple(sequence.tokens[: position + 1])

    @invariant()
    def every_block_is_held_or_free(self):
        held = {block for sequence in self.live for block in sequence.blocks}
        assert len(held) + self.scheduler.pool.free == self.scheduler.pool.total

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        for sequence in self.live:
            self.scheduler.remove(sequence)
        pool = self.scheduler.pool
        assert sorted(pool.allocate() for _ in range(pool.free)) == list(range(pool.total))


TestEveryBlockIsFreeAgainAfterAnyTraffic = Traffic.TestCase
TestEveryBlockIsFreeAgainAfterAnyTraffic.settings = settings(max_examples=60, stateful_step_count=25)


@given(st.lists(st.integers(1, 40), min_size=2, max_size=6))
@settings(max_examples=25)
def test_all_sequences_finish_in_a_pool_that_holds_only_one(lengths):
    scheduler = Scheduler(BlockPool(blocks_for(64)), 32, 8)
    live = [footprint([index] * length) for index, length in enumerate(lengths)]
    for sequence in live:
        scheduler.add(sequence)
    for _ in range(64 * len(lengths) * 2):
        for sequence in plain_step(scheduler):
            if len(sequence.tokens) == 64:
                scheduler.remove(sequence)
                live.remove(sequence)
    assert not live


def test_the_youngest_is_preempted_when_the_pool_runs_out():
    scheduler = Scheduler(BlockPool(2), 64, 8)
    old, young = footprint([1] * BLOCK_SIZE), footprint([2] * BLOCK_SIZE)
    scheduler.add(old)
    scheduler.add(young)
    plain_step(scheduler)
    assert plain_step(scheduler) == {old: 1}
    assert (scheduler.waiting, scheduler.preemptions) == ([young], 1)


def test_a_short_prompt_does_not_wait_for_a_long_one_and_the_long_one_still_moves():
    scheduler = Scheduler(BlockPool(200), 64, 64)
    long = footprint([0] * 2000)
    scheduler.add(long)
    assert plain_step(scheduler) == {long: 64}
    shorts = [footprint([index] * 20) for index in range(1, 9)]
    for short in shorts:
        scheduler.add(short)
    assert plain_step(scheduler) == {long: 16, shorts[0]: 20, shorts[1]: 20, shorts[2]: 8}


def test_a_prompt_that_waits_for_blocks_is_overtaken_only_so_often():
    scheduler = Scheduler(BlockPool(4), 64, 8)
    holder, large = footprint([1]), footprint([2] * (4 * BLOCK_SIZE - 1))
    scheduler.add(holder)
    scheduler.add(large)
    overtakers = 0
    while large not in plain_step(scheduler):
        if scheduler.running:
            scheduler.add(footprint([3]))
            if len(scheduler.running) > 1 or overtakers >= MOST_OVERTAKES:
                scheduler.remove(scheduler.running[0])
        overtakers = large.overtaken
    assert large.overtaken == MOST_OVERTAKES


def test_choices_of_one_prompt_compute_and_hold_it_once():
    scheduler = Scheduler(BlockPool(40), 200, 8)
    choices = [footprint(range(100)) for _ in range(4)]
    for choice in choices:
        scheduler.add(choice)
    assert plain_step(scheduler) == {choices[0]: 100}
    assert list(plain_step(scheduler).values()) == [1, 4, 4, 4]
    assert scheduler.pool.total - scheduler.pool.free == 6 + 4


def test_the_same_tokens_after_another_prefix_are_no_cache_hit():
    scheduler = Scheduler(BlockPool(40), 200, 8)
    first, other, again = ([head] * BLOCK_SIZE + [5] * 40 for head in (1, 2, 1))
    for tokens, cached in ((first, 0), (other, 0), (again, 48)):
        sequence = footprint(tokens)
        scheduler.add(sequence)
        plain_step(scheduler)
        scheduler.remove(sequence)
        assert sequence.cached == cached
