"""Builds every sequence's draft, one position at a time, from whichever proposer the planner finds worth it."""

from tandem.workers.limits import MAX_DRAFT_TOKENS
from tandem.workers.processors.share import next_wave
from tandem.workers.scheduling.scheduler import Scheduler
from tandem.workers.scheduling.sequence import Sequence
from tandem.workers.speculation.planner import Planner
from tandem.workers.speculation.proposer import Draft, Proposer
from tandem.workers.speculation.scheduled import Proposal, Scheduled

ROWS_PER_SEQUENCE = 4  # a pass of the target has room for this many, on average, beyond its token budget


class Drafter:
    def __init__(self, proposers: list[Proposer], planner: Planner, scheduler: Scheduler[Sequence]) -> None:
        self.proposers = proposers
        self.planner = planner
        self.scheduler = scheduler
        self.fork_failures = 0

    def propose(self, batch: list[Scheduled]) -> None:
        """Fill in each entry's proposals. The first token of an answer has none, which keeps TTFT low."""
        decoding = [entry for entry in batch if entry.samples and entry.count == 1]
        self.planner.begin(sum(entry.count for entry in batch), max(1, len(decoding)))
        self.grow([draft for entry in decoding if (draft := _start(entry))])

    def grow(self, drafts: list[Draft]) -> None:
        """Add proposals to each draft for as long as they pay."""
        growing = drafts
        while growing := [draft for draft in growing if _take_proposal(draft)]:
            growing, later = next_wave(growing, lambda draft: draft.entry.share)
            for draft in later:
                draft.entry.share.proposals += 1
            growing = later + [draft for draft in self._append(self._next(growing)) if len(draft.tokens) < draft.limit]
        self.fork_failures += sum(draft.forked_chain.failures for draft in drafts if draft.forked_chain is not None)

    def observe(self, batch: list[Scheduled]) -> None:
        """Learn from a step whose tokens are in their sequences."""
        for entry in batch:
            self.planner.record(entry, entry.sequence.tokens[entry.length :])
        for proposer in self.proposers:
            proposer.observe(batch)

    def _next(self, drafts: list[Draft]) -> dict[Draft, Proposal]:
        """Each draft's next proposal: from a proposer whose cost is worth paying, else the best free one."""
        planner, chosen = self.planner, dict[Draft, Proposal]()
        offers = [found for each in self.proposers if not each.cost and (found := each.propose(drafts))]
        for draft in drafts:
            free = (found[draft] for found in offers if draft in found)
            draft.free = tuple(sorted(free, key=lambda proposal: -planner.rates[proposal.category]))
        for proposer in self.proposers:
            unserved = [draft for draft in drafts if draft not in chosen]
            if proposer.cost and unserved and (selected := planner.select(proposer, unserved)):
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
        room = scheduler.step_tokens + ROWS_PER_SEQUENCE * scheduler.max_sequences - self.planner.rows
        drafts = [draft for draft in drafts[: max(0, room)] if scheduler.reserve(draft.sequence, draft.length + 1)]
        for draft in drafts:
            draft.tokens.append(draft.entry.proposals[-1].token)
        self.planner.rows += len(drafts)
        return drafts


def _take_proposal(draft: Draft) -> bool:
    """Count one more proposal against its request's share, if that has room."""
    share = draft.entry.share
    if fits := share.proposals >= 1:
        share.proposals -= 1
    return fits


def _start(entry: Scheduled) -> Draft | None:
    sequence = entry.sequence
    asked = sequence.job.request.draft_tokens
    limit = min(MAX_DRAFT_TOKENS if asked is None else asked, sequence.job.max_tokens - sequence.produced - 1)
    return Draft(entry, limit, fixed=asked is not None) if limit > 0 and sequence.produced else None
