"""Several tokens for each draft, drawn on a device one depth after another while the host sees none of them."""

from bisect import bisect_right
from collections.abc import Mapping

import torch
from torch import Tensor

from tandem.workers.processors.chain import Chain, Faults
from tandem.workers.processors.device.pending import Pending
from tandem.workers.sampling.sampler import Sampler
from tandem.workers.speculation.acceptance import Category
from tandem.workers.speculation.proposer import Draft
from tandem.workers.speculation.scheduled import Proposal
from tandem.workers.transfer import Moment


class LaunchedDrafts:
    drawn_at: Moment  # of the latest depth

    def __init__(self, drafts: list[Draft], sampler: Sampler, device: torch.device) -> None:
        """Gives each draft its `planned` tokens as negative ids. Those with the most must come first."""
        self.drafts, self._sampler = drafts, sampler
        planned = [draft.planned for draft in drafts]
        self.counts = [len(planned) - bisect_right(planned[::-1], depth) for depth in range(planned[0])]  # by depth
        self.pending = Pending(sum(self.counts), device)
        self._known = [len(draft.entry.draft_tokens) for draft in drafts]
        first = -1
        for count in self.counts:
            for draft, token in zip(drafts, range(first, first - count, -1), strict=False):
                draft.entry.draft_tokens.append(token)
            first -= count
        lasts = [draft.entry.row(len(draft.entry.draft_tokens) - 1, draft.chain) for draft in drafts]
        self._rows = sampler.rows(lasts, self.pending)
        self._unsteady = [row for row in lasts if not row.chain.steady]
        self._rejects = [each.noisy and each.key is None for each in self._rows.settings]
        self._faults: list[Faults] = []
        self._qs: list[Tensor | None] = []

    def draw(self, logits: Tensor) -> Tensor:
        """The next depth's tokens, from a row of logits for each draft that reaches it."""
        depth = len(self._qs)
        count = self.counts[depth]
        for row in self._unsteady if depth else ():
            share = row.chain.share
            if share.affordable() < 1:  # its time is spent, and a draft is exact with or without processors
                row.chain = Chain(share=share)
            share.rows += 1
        rows = self._rows.at(range(count), [known + depth for known in self._known[:count]])
        self._faults.append(self._sampler.process_logits(rows, logits))
        drawn = self._sampler.draw(rows, logits)
        self._qs.append(logits.softmax(-1) if any(self._rejects[:count]) else None)
        self.drawn_at = self.pending.extend(drawn)
        return drawn

    def collect(self, categories: Mapping[bool, Category]) -> None:
        """Wait for the tokens. `categories` has that of a sampled request and that of a greedy one.

        Where no token could be drawn the target has read token 0, which is verified as a guess with no distribution.
        """
        drawn = self.pending.read()
        for faults in self._faults:
            faults.read()  # drops a failed plugin from its fork, which is counted
        details = zip(self.drafts, self._known, self._rows.settings, self._rejects, strict=True)
        for index, (draft, known, settings, rejects) in enumerate(details):
            tokens, proposals, category = draft.entry.draft_tokens, draft.entry.proposals, categories[settings.noisy]
            for ahead, q in zip(range(known, len(tokens)), self._qs, strict=False):
                token = drawn[~tokens[ahead]]
                if token < 0:
                    token, q = 0, None
                tokens[ahead] = token
                proposals.append(Proposal(token, category, q if rejects else None, index))
            proposals[known].alternatives = draft.free
