"""What a source of proposals must provide, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from tandem.workers.processors.chain import Chain
from tandem.workers.scheduling.sequence import Sequence
from tandem.workers.speculation.acceptance import MODEL_PRIORS
from tandem.workers.speculation.costs import CostCurve
from tandem.workers.speculation.scheduled import Proposal, Scheduled


@dataclass(slots=True, eq=False)
class Draft:
    """A scheduled sequence while its proposals are being made."""

    entry: Scheduled
    limit: int  # the most draft tokens that it may get
    fixed: bool  # the request sets `draft_tokens`, so costs are not weighed
    survival: float = 1.0  # the probability that all its proposals so far are accepted
    free: tuple[Proposal, ...] = ()  # those for the next position that cost nothing, best first
    forked_chain: Chain | None = None
    parent: "Draft | None" = None
    planned: int = 0  # tokens that it is to get from `Proposer.launch`

    @property
    def sequence(self) -> Sequence:
        return self.entry.sequence

    @property
    def tokens(self) -> list[int]:
        return self.entry.draft_tokens

    @property
    def length(self) -> int:
        """Committed tokens and draft tokens together."""
        return self.entry.length + len(self.entry.draft_tokens)

    @property
    def chain(self) -> Chain:
        """A fork of the sequence's processors, so that proposals never reach their state."""
        if self.forked_chain is None:
            self.forked_chain = (self.parent or self.sequence).chain.fork()
        return self.forked_chain

    def branch(self) -> "Draft":
        """A draft that goes on from this one's tokens, and whose own proposals the target never sees."""
        entry = replace(self.entry, proposals=[], draft_tokens=list(self.tokens))
        return Draft(entry, self.limit - 1, fixed=False, parent=self)


@dataclass(slots=True)
class Drafting:
    """Draft tokens that a device is still drawing."""

    pending: Tensor  # what their negative ids stand for in the target's batch
    collect: Callable[[], None]  # waits for them, puts them in the place of those ids, and adds their proposals


class Proposer(ABC):
    """A proposer affects only speed: the verifier makes the answer exact whatever it proposes.

    It must not withhold a token that it has drawn from a distribution, which would bias rejection sampling.
    """

    name: str  # keys its acceptance statistics
    cost: CostCurve | None = None  # of one call of `propose`; None if it is free, and so is always called
    priors = MODEL_PRIORS  # with a cost: the priors of its categories
    launches = False  # with a cost: the drafter calls `launch`, and not `propose`

    @abstractmethod
    def propose(self, drafts: list[Draft]) -> dict[Draft, Proposal]:
        """The next token of each draft for which it has one."""

    def launch(self, drafts: list[Draft]) -> Drafting | None:
        """Queue the work for each draft's `planned` tokens, or none of them, with no wait. The most come first."""
        raise NotImplementedError

    def reach(self, draft: Draft) -> int:
        """The most tokens that it can launch for a draft that has a `lag`."""
        return draft.limit

    def observe(self, batch: list[Scheduled]) -> None:  # noqa: B027
        """Called after each step, once the accepted tokens are in their sequences."""

    def lag(self, draft: Draft) -> int | None:
        """Rows that it must compute for this draft besides the last token's. None if it cannot propose."""
        return 0

    def is_ready(self, draft: Draft) -> bool:
        """Whether it has already paid for this draft's next proposal."""
        return False
