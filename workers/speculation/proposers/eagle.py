"""Proposals from an EAGLE-3 head: a draft model whose row for a token reads a state of the token before."""

from tandem.workers.speculation.proposer import Draft
from tandem.workers.speculation.proposers.draft_model import DraftModelProposer
from tandem.workers.speculation.scheduled import Scheduled


class EagleProposer(DraftModelProposer):
    name = "eagle"

    def lag(self, draft: Draft) -> int | None:
        """It cannot follow another proposer: it has the state before a draft token only if it proposed that token."""
        lag = super().lag(draft)
        return None if lag and draft.tokens else lag

    def observe(self, batch: list[Scheduled]) -> None:
        """The rows of draft tokens read the head's own states. They are computed again, from the target's."""
        for entry in batch:
            self._scheduler.advance_draft(entry.sequence, self._computed(entry, ()))
