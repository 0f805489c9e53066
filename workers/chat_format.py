"""A chat format as data: how a model writes its thought and its calls. `docs/chat.md` describes each field.

Every text here is matched literally, except that a part which is an added token of the tokenizer is matched by its id.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

CALL_ID = "{id}"  # stands for the nine letters and digits of an id that the model writes
NAME_CHARS = "A-Za-z0-9_.:-"


@dataclass(frozen=True, slots=True)
class TaggedArguments:
    """Each argument is `before_key`, its key, `before_value`, its value and `after_value`.

    A string is written as it is, and any other value as JSON.
    """

    before_key: str
    before_value: str
    after_value: str
    before_string: str | None = None  # in place of `before_value`, where the format says which values are strings


@dataclass(frozen=True, slots=True)
class QuotedArguments:
    """Like JSON with sorted, bare keys and no spaces. A string stands as it is between two of `quote`."""

    quote: str


@dataclass(frozen=True, slots=True)
class CallSyntax:
    """Calls are `open`, a name, `after_name` and arguments; `between` leads to the next name, and `close` ends all."""

    open: str
    after_name: str
    between: str | None  # None: a turn has one call
    close: str
    trigger: str | None = None  # the start of `open` that ends free text. None: calls come only in place of text
    arguments: TaggedArguments | QuotedArguments | None = None  # None: a JSON object


@dataclass(frozen=True, slots=True)
class ChatFormat:
    name: str
    calls: tuple[CallSyntax, ...]  # the first as the template writes them, then others that the model may use
    thought: tuple[str, str] = ("<think>", "</think>")
    answer_openings: tuple[str, ...] = ()  # one of these comes before the text; a constraint follows the first
    preamble: tuple[str, str] | None = None  # around text that comes before calls which have no trigger
    signs: tuple[str, ...] = ()  # a template that writes no calls has this format if its source holds all of these


@dataclass(frozen=True, slots=True)
class AnswerLayout:
    """The parts that one job's answer may have: a thought, then text, then calls."""

    markers: Mapping[int, str]  # the added tokens that occur in the texts below, by id
    thought: tuple[str, str] | None = None
    thought_is_open: bool = False  # by the prompt
    thinking_budget: int | None = None
    answer_openings: tuple[str, ...] = ()
    preamble: tuple[str, str] | None = None
    text_is_constrained: bool = False
    calls: tuple[CallSyntax, ...] = ()
    # By tool, then by argument: the JSON types that it may have. Tagged values are read by these.
    tools: Mapping[str, Mapping[str, frozenset[str]]] = field(default_factory=dict)

    @property
    def has_grammar(self) -> bool:
        return self.text_is_constrained or bool(self.calls)
