"""What one step yields for one sequence."""

from dataclasses import dataclass, field

from tandem.workers.errors import InvalidRequest, Overloaded, RequestError
from tandem.workers.processors.chain import Chain
from tandem.workers.protocol import Logprob, Origin
from tandem.workers.speculation.scheduled import Scheduled

_ACCEPTED, _RECOVERED, _BONUS = Origin.ACCEPTED, Origin.RECOVERED, Origin.BONUS


@dataclass(slots=True, eq=False)
class Verdict:
    """A position's `ahead` is the number of draft tokens before it."""

    entry: Scheduled
    first_row: int  # of its first token in the step's logits
    open: bool  # whether the next position is still to be verified
    error: RequestError | None = None
    end: int = 0  # the positions that may be verified in this step
    launched: int = 0  # the positions whose tokens are drawn, or are being drawn
    look_ahead: Chain | None = None  # processes those that come after a draft token which is not yet accepted
    tokens: list[int] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    out_of_memory: bool = False
    in_processor: bool = False  # it ran out in a processor of its own, and not in work that is shared

    @property
    def accepted(self) -> int:
        return self.origins.count(_ACCEPTED)

    def append(self, token: int) -> None:
        """Add the token of the next position to the sequence, and go on only if it was the draft token."""
        draft_tokens, sequence, ahead = self.entry.draft_tokens, self.entry.sequence, len(self.tokens)
        origin = _BONUS if ahead == len(draft_tokens) else _ACCEPTED if token == draft_tokens[ahead] else _RECOVERED
        self.tokens.append(token)
        self.origins.append(origin)
        sequence.append(token)
        self.open = origin is _ACCEPTED and sequence.finish is None

    def postpone(self, *, alone: bool) -> None:
        """Out of memory: draw the next token in a later step. A stateful plugin cannot be called twice for it."""
        self.open, self.out_of_memory = False, True
        if self.entry.sequence.chain.called_at == self.entry.length + len(self.tokens):
            self.error = processors_do_not_fit(alone=alone)


def processors_do_not_fit(*, alone: bool) -> RequestError:
    """For a request whose processors ran out of memory, and cannot or need not be tried again."""
    if alone:
        return InvalidRequest("this request's processors do not fit in the GPU's memory, even with no other request")
    return Overloaded("the GPU ran out of memory while its processors ran: try again")
