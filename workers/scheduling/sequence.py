"""One choice of one job, with all that a worker keeps of it."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tandem.workers.frontend.chat.parser import AnswerParser
from tandem.workers.frontend.detokenizer import Detokenizer
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.history import History, View
from tandem.workers.protocol import FinishReason, Job, Progress

if TYPE_CHECKING:
    from tandem.workers.checkpoint.model_info import ModelInfo
    from tandem.workers.processors.chain import Chain


@dataclass(slots=True, eq=False)
class SequenceBlocks:
    """A sequence's tokens and its blocks of the KV cache: all that the scheduler sees of it.

    Between steps, computed <= first_row <= next_row < len(tokens), and draft_computed <= computed.
    """

    tokens: list[int]  # the prompt, then the output
    next_row: int  # the first position whose logits are still to be processed: the last, unless plugins are replayed
    computed: int = 0  # tokens whose keys and values the target has stored
    draft_computed: int = 0  # the same for the draft
    blocks: array[int] = field(default_factory=lambda: array("i"))  # which a batch copies at once, however many
    hashes: list[bytes] = field(default_factory=list)  # one per whole block of tokens, made on demand
    cached: int | None = None  # tokens that the prefix cache gave when it first ran
    overtaken: int = 0  # times that a later sequence started while this one waited for blocks
    unscored: int = 0  # rows before `next_row` whose logits are still needed, for `prompt_logprobs`
    held: bool = False  # it may not start yet
    salt: str = ""  # of its hashes
    turn: int = 0  # when it was last scheduled, where several steps are in flight
    in_flight: int = 0  # the number of the launched step that it is in; 0 if it is in none

    @property
    def first_row(self) -> int:
        """The first position whose logits are still needed."""
        return self.next_row - self.unscored

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed


class Sequence(SequenceBlocks):
    __slots__ = (
        "_ends",
        "_least_length",
        "_parser",
        "_token_bytes",
        "chain",
        "finish",
        "history",
        "index",
        "job",
        "matched_stop",
        "most_length",
        "proposer_state",
        "settings",
        "text",
    )

    def __init__(self, job: Job, index: int, chain: Chain, model_info: ModelInfo) -> None:
        super().__init__(list(job.prompt), len(job.prompt) - 1, salt=job.request.cache_salt)
        request, progress = job.request, job.progress[index] if job.progress else Progress()
        self.job, self.index, self.chain = job, index, chain
        self.history = History(job.prompt, self.tokens)
        self.finish: FinishReason | None = None
        self.matched_stop = ""
        self._least_length, self.most_length = len(job.prompt) + request.min_tokens, len(job.prompt) + job.max_tokens
        self.proposer_state: dict[object, Any] = {}  # by its owner: a proposer, or the planner
        self.settings: Any = None  # the sampler's, from its first row on
        self._token_bytes = model_info.token_bytes
        self._ends = {*request.stop_token_ids, *(() if request.ignore_eos else model_info.end_token_ids)}
        opens_text = bool(request.messages) and not (chain.constrained or request.continue_final_message)
        # A stop string acts in free text alone, which only the parser can tell from a thought or a call.
        self._parser = AnswerParser(job, index, model_info) if job.layout and request.stop else None
        self.text = Detokenizer(
            () if job.layout or chain.constrained else request.stop,
            strip_first_space=opens_text and model_info.token_bytes.adds_prefix_space,
            already_sent=progress.text_length,
            keep_stop=request.include_stop_str_in_output and not chain.constrained,
            keep_special=request.skip_special_tokens is False and not chain.constrained,
        )
        for token in progress.token_ids:
            self.tokens.append(token)
            self._read(token)
        if not chain.needs_replay:
            self.next_row = len(self.tokens) - 1

    @property
    def produced(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    def ends_on(self, token: int) -> bool:
        return token in self._ends

    def append(self, token: int) -> None:
        """Add a token to the answer, and see whether the answer is over."""
        is_end = token in self._ends and self._may_end()
        self.tokens.append(token)
        if is_end:
            self.text.push_end(self._token_bytes.text(token), self._token_bytes.token(token))
            self.finish = FinishReason.STOP
        elif stop := self._read(token):
            self.finish, self.matched_stop = FinishReason.STOP, stop
        elif len(self.tokens) >= self.most_length:
            self.finish = FinishReason.LENGTH

    def _may_end(self) -> bool:
        return self.chain.is_satisfied(Tokens.of(View(self.history, len(self.tokens))))

    def _read(self, token: int) -> str | None:
        """Add the token's text. Returns the stop string that it completes, if any."""
        may_stop = len(self.tokens) > self._least_length
        if text := self._token_bytes.text(token):
            stop = self.text.push(text, may_stop=may_stop)
        else:
            stop = self.text.push_special(self._token_bytes.token(token), may_stop=may_stop)
        return self._parser.push(token) if self._parser else stop
