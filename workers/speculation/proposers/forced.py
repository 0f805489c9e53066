"""Jump-forward decoding: the text that a grammar forces, as proposals."""

from tandem.workers.speculation.acceptance import Category
from tandem.workers.speculation.proposer import Draft, Proposer
from tandem.workers.speculation.scheduled import Proposal


class ForcedTextProposer(Proposer):
    name = "forced"

    def propose(self, drafts: list[Draft]) -> dict[Draft, Proposal]:
        return {
            draft: Proposal(forced[0], Category(self.name, 0.98))  # another processor may still ban the token
            for draft in drafts
            if draft.sequence.chain.constrained
            and (forced := draft.chain.forced(draft.entry.history(len(draft.tokens))))
        }
