"""Builds every sequence's draft, one position at a time, from whichever proposer the planner finds worth it.

On a GPU the host cannot look at each token of a model's before it decides on the next. There the free proposals come
first, and then the model's are planned all at once, from its recent rate of acceptance.
"""

from tandem.workers.limits import MAX_DRAFT_TOKENS
from tandem.workers.models.base import BLOCK_SIZE
from tandem.workers.processors.share import next_wave
from tandem.workers.scheduling.scheduler import Scheduler
from tandem.workers.scheduling.sequence import Sequence
from tandem.workers.speculation.planner import Planner
from tandem.workers.speculation.proposer import Draft, Drafting, Proposer
from tandem.workers.speculation.scheduled import Proposal, Scheduled

ROWS_PER_SEQUENCE = 4  # a pass of the target has room for this many, on average, beyond its token budget


class Drafter:
    def __init__(self, proposers: list[Proposer], planner: Planner, scheduler: Scheduler[Sequence]) -> None:
        self.proposers = proposers
        self.planner = planner
        self.scheduler = scheduler
        self.fork_failures = 0

    def propose(self, batch: list[Scheduled]) -> Drafting | None:
        """Fill in each entry's proposals. The first token of an answer has none, which keeps TTFT low.

        The result, if there is one, must be collected before they are verified.
        """
        decoding = [entry for entry in batch if entry.count == 1 and entry.samples]
        self.planner.begin(sum([entry.count for entry in batch]), max(1, len(decoding)))
        return self.grow([draft for entry in decoding if (draft := _start(entry))])

    def grow(self, drafts: list[Draft]) -> Drafting | None:
        """Add proposals to each draft for as long as they pay. A proposer that launches makes a draft's last ones."""
        growing, handed_over = drafts, list[Draft]()
        while growing := [draft for draft in growing if _take_proposal(draft)]:
            growing, later = next_wave(growing, lambda draft: draft.entry.share)
            for draft in later:
                draft.entry.share.proposals += 1
            extended = self._append(self._next(growing, handed_over))
            growing = later + [draft for draft in extended if len(draft.tokens) < draft.limit]
        drafting = self._launch(handed_over) if handed_over else None
        if not drafting:
            self._count_failures(drafts)
            return None

        def collect() -> None:
            drafting.collect()
            self._count_failures(drafts)

        return Drafting(drafting.pending, collect)

    def observe(self, batch: list[Scheduled]) -> None:
        """Learn from a step whose tokens are in their sequences."""
        for entry in batch:
            self.planner.record(entry, entry.sequence.tokens[entry.length :])
        for proposer in self.proposers:
            proposer.observe(batch)

    def _next(self, drafts: list[Draft], handed_over: list[Draft]) -> dict[Draft, Proposal]:
        """Each draft's next proposal: from a proposer whose cost is worth paying, else the best free one.

        Those for which a proposer is to launch get none yet, and join `handed_over`.
        """
        planner, chosen = self.planner, dict[Draft, Proposal]()
        offers = [found for each in self.proposers if not each.cost and (found := each.propose(drafts))]
        for draft in drafts:
            draft.free = ()
        for found in offers:
            for draft, proposal in found.items():
                draft.free += (proposal,)
                if len(draft.free) > 1:
                    draft.free = tuple(sorted(draft.free, key=lambda each: -planner.rates[each.category]))
        for proposer in self.proposers:
            unserved = [draft for draft in drafts if draft not in chosen] if proposer.cost else []
            if not (unserved and (selected := planner.select(proposer, unserved))):
                continue
            if proposer.launches:
                handed_over += selected
                taken = set(selected)
                drafts = [draft for draft in drafts if draft not in taken]
            else:
                chosen |= proposer.propose(selected)
        for draft in drafts:
            if draft in chosen:
                chosen[draft].alternatives = draft.free
            elif draft.free:
                chosen[draft] = draft.free[0]
                chosen[draft].alternatives = draft.free[1:]
        return chosen

    def _append(self, proposals: dict[Draft, Proposal]) -> list[Draft]:
        """Record every proposal for the verifier. Returns the drafts whose proposal also got a row."""
        for draft, proposal in proposals.items():
            draft.entry.proposals.append(proposal)
            draft.survival *= self.planner.chance(draft, proposal)
        unfinished = [draft for draft, proposal in proposals.items() if not draft.sequence.ends_on(proposal.token)]
        fixed = self._give_rows([draft for draft in unfinished if draft.fixed])
        return fixed + self._give_rows(self.planner.worth_a_row([draft for draft in unfinished if not draft.fixed]))

    def _give_rows(self, drafts: list[Draft]) -> list[Draft]:
        """Make each one's last proposal a draft token, as far as blocks are free and the pass has room."""
        scheduler = self.scheduler
        drafts = [draft for draft in drafts[: self._room()] if scheduler.reserve(draft.sequence, draft.length + 1)]
        for draft in drafts:
            draft.tokens.append(draft.entry.proposals[-1].token)
        self.planner.rows += len(drafts)
        return drafts

    def _launch(self, drafts: list[Draft]) -> Drafting | None:
        """Plan how many tokens each gets, depth by depth. All of them get a row, and the first is paid for."""
        [proposer], planner = (each for each in self.proposers if each.launches), self.planner
        most = {draft: min(draft.limit - len(draft.tokens), proposer.reach(draft)) for draft in drafts}
        growing, depth = drafts, 0
        while growing := growing[: self._room()]:
            depth += 1
            planner.rows += len(growing)
            for draft in growing:
                draft.planned = depth
            growing = [draft for draft in growing if most[draft] > depth and _take_proposal(draft)]
            if weighed := [draft for draft in growing if not draft.fixed]:
                growing = [draft for draft in growing if draft.fixed] + planner.worth_another_pass(proposer, weighed)
        drafts = [draft for draft in drafts if draft.planned and self._reserve_planned(draft)]
        return proposer.launch(sorted(drafts, key=lambda draft: -draft.planned)) if drafts else None

    def _reserve_planned(self, draft: Draft) -> bool:
        """Without free blocks, it gets the tokens that fit in those which it has."""
        sequence, length = draft.entry.sequence, draft.length
        if not self.scheduler.reserve(sequence, length + draft.planned):
            draft.planned = len(sequence.blocks) * BLOCK_SIZE - length
        return draft.planned > 0

    def _room(self) -> int:
        scheduler = self.scheduler
        return max(0, scheduler.step_tokens + ROWS_PER_SEQUENCE * scheduler.max_sequences - self.planner.rows)

    def _count_failures(self, drafts: list[Draft]) -> None:
        self.fork_failures += sum([draft.forked_chain.failures for draft in drafts if draft.forked_chain is not None])


def _take_proposal(draft: Draft) -> bool:
    """Count one more proposal against its request's share, if that has room."""
    share = draft.entry.sequence.chain.share
    if fits := share.proposals >= 1:
        share.proposals -= 1
    return fits


def _start(entry: Scheduled) -> Draft | None:
    job = entry.sequence.job
    asked = job.request.draft_tokens
    limit = min(MAX_DRAFT_TOKENS if asked is None else asked, entry.sequence.most_length - entry.length - 1)
    return Draft(entry, limit, asked is not None) if limit > 0 and entry.length > len(job.prompt) else None
