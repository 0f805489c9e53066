from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tandem.workers.models.base import BLOCK_SIZE, PENDING_ROWS
from tandem.workers.scheduling.block_pool import BlockPool
from tandem.workers.scheduling.scheduler import Scheduler
from tandem.workers.scheduling.state_cache import SLOTS_PER_SEQUENCE, SNAPSHOT_TOKENS
from tests.workers.scheduling.test_scheduler import LONGEST, footprint


class Slots(dict):
    """Each holds the tokens that its state has taken in, and those whose inputs it keeps besides."""

    def run(self, plans):
        """All spans of a pass run at once, so none may write a slot that another reads or writes."""
        used = [slot for plan, *_ in plans for slot in {slot for _, slot in plan.saves}]
        assert len(used) == len(set(used))
        for plan, tokens, start in plans:
            assert plan.source == plan.saves[-1][1] or plan.source not in used
            state, kept = self[plan.source] if plan.source is not None else ([], [])
            assert state == tokens[: plan.position]
            assert (state + kept)[:start] == tokens[:start]
            for position, slot in plan.saves:
                assert plan.position <= position <= len(tokens) <= plan.saves[-1][0] + PENDING_ROWS
                self[slot] = tokens[:position], tokens[position:] if slot == plan.saves[-1][1] else []


class Traffic(RuleBasedStateMachine):
    @initialize(blocks=st.integers(6, 30), step_tokens=st.sampled_from([5, 40, 200]), slots=st.integers(2, 12))
    def start(self, blocks, step_tokens, slots):
        self.scheduler = Scheduler(BlockPool(blocks), step_tokens, slots // SLOTS_PER_SEQUENCE, slots, slots)
        self.live, self.target, self.draft = [], Slots(), Slots()

    @rule(
        theme=st.integers(0, 1),
        length=st.integers(1, 50),
        tail=st.integers(0, 40),
        n=st.integers(1, 3),
        moved=st.booleans(),
    )
    def add(self, theme, length, tail, n, moved):
        for _ in range(n):
            self.live.append(footprint([theme] * length + [tail] * tail))
            self.live[-1].next_row -= tail * moved  # its plugins need the logits of its answer so far
            self.scheduler.add(self.live[-1])

    @precondition(lambda self: self.live)
    @rule(which=st.integers(0, 100))
    def cancel(self, which):
        self.scheduler.remove(self.live.pop(which % len(self.live)))

    @rule(times=st.integers(1, 12), random=st.randoms(use_true_random=True))
    def step(self, times, random):
        scheduler = self.scheduler
        for _ in range(times):
            batch = [(each, each.computed + count) for each, count in scheduler.schedule()]
            assert bool(batch) == bool(self.live)
            drafts = {each: self.propose(each, end, random) for each, end in batch}
            seen = {each: each.tokens[:end] + drafts[each][0] for each, end in batch}
            self.target.run([(scheduler.states.plan(each, end), seen[each], each.computed) for each, end in batch])
            if random.random() > 0.05:  # else the pass ran out of memory
                for each, end in batch:
                    self.verify(each, end, *drafts[each], random)

    def propose(self, sequence, end, random):
        proposed = [random.randrange(2) for _ in range(random.randrange(6))]
        drafted, states = sequence.draft_computed, self.scheduler.draft_states
        if sequence.uncomputed > 1 or not self.scheduler.reserve(sequence, end + len(proposed)):
            return [], drafted
        for ahead in range(random.randint(0, len(proposed))):
            self.draft.run([(states.plan(sequence, end), sequence.tokens + proposed[:ahead], drafted)])
            states.commit(sequence)
            drafted = end + ahead
        return proposed, drafted

    def verify(self, sequence, end, proposed, drafted, random):
        if end > sequence.next_row and random.random() < 0.1:  # its request has used its share of the step
            end = random.randrange(sequence.next_row, end)
        elif end == len(sequence.tokens):
            sequence.tokens += [*proposed[: random.randint(0, len(proposed))], 2]
            end = len(sequence.tokens) - 1
        self.scheduler.advance(sequence, end)
        self.scheduler.advance_draft(sequence, drafted)
        if len(sequence.tokens) >= LONGEST:
            self.scheduler.remove(sequence)
            self.live.remove(sequence)

    @invariant()
    def only_running_sequences_hold_slots(self):
        for states in (self.scheduler.states, self.scheduler.draft_states):
            assert self.scheduler.running or states.pool.free == states.pool.total


TestEveryPassReadsTheStateOfItsOwnTokens = Traffic.TestCase
TestEveryPassReadsTheStateOfItsOwnTokens.settings = settings(max_examples=100, stateful_step_count=25)


def serve(scheduler, tokens, answer=1):
    """Returns how many tokens the prefix cache gave."""
    sequence = footprint(tokens)
    scheduler.add(sequence)
    while len(sequence.tokens) < len(tokens) + answer:
        [(_, count)] = scheduler.schedule()
        end = sequence.computed + count
        scheduler.states.plan(sequence, end)
        sequence.tokens += [7] * (end == len(sequence.tokens))
        scheduler.advance(sequence, end)
    scheduler.remove(sequence)
    return sequence.cached


def test_a_long_prompt_has_snapshots_along_its_way():
    scheduler = Scheduler(BlockPool(1000), 250, 1, 8)
    serve(scheduler, [1] * 3 * SNAPSHOT_TOKENS)
    assert serve(scheduler, [1] * (2 * SNAPSHOT_TOKENS + 100) + [2] * 50) == 2 * SNAPSHOT_TOKENS


def test_a_long_answer_evicts_no_snapshot():
    scheduler = Scheduler(BlockPool(1000), 250, 1, 4)
    serve(scheduler, [1] * 45)
    serve(scheduler, [2] * 45, answer=300)
    assert [serve(scheduler, [token] * 45) for token in (1, 2)] == [32, 32]


def test_the_next_turn_hits_although_the_template_rewrote_the_end_of_the_prompt():
    scheduler = Scheduler(BlockPool(1000), 250, 1, 8)
    serve(scheduler, [1] * (4 * BLOCK_SIZE - 2) + [2] * 4, answer=40)
    assert serve(scheduler, [1] * (4 * BLOCK_SIZE - 2) + [3] * 60) == 3 * BLOCK_SIZE
