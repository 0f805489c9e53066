"""The chat formats that Tandem knows, and those that plugins add."""

import pkgutil
from collections.abc import Callable
from functools import partial
from importlib.metadata import entry_points

from tandem.workers.chat_format import CallSyntax, ChatFormat, QuotedArguments, TaggedArguments
from tandem.workers.errors import StartupError, one_line, quote

GROUP = "tandem.chat_formats"

_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '


def _each_tagged(
    tag: str,
    head: str,
    after_name: str,
    tail: str,
    gap: str,
    arguments: TaggedArguments | QuotedArguments | None = None,
) -> CallSyntax:
    """Each call starts with a tag of its own."""
    return CallSyntax(tag + head, after_name, tail + gap + tag + head, tail, tag, arguments)


def _listed(tag: str, tail: str = "}", close: str = "") -> CallSyntax:
    """One JSON list holds all calls."""
    return CallSyntax(f"{tag}[{_NAME}", _ARGUMENTS, f"{tail}, {_NAME}", f"{tail}]{close}", tag)


def _deepseek(head: str, after_name: str, tail: str, gap: str) -> CallSyntax:
    begin, head, tail = "<｜tool▁calls▁begin｜>", f"<｜tool▁call▁begin｜>{head}", f"{tail}<｜tool▁call▁end｜>"
    return CallSyntax(begin + head, after_name, tail + gap + head, f"{tail}<｜tool▁calls▁end｜>", begin)


def _dsml(block: str) -> CallSyntax:
    begin, head, tail = f"<｜DSML｜{block}>", '\n<｜DSML｜invoke name="', "</｜DSML｜invoke>"
    arguments = TaggedArguments(
        '<｜DSML｜parameter name="', '" string="false">', "</｜DSML｜parameter>\n", before_string='" string="true">'
    )
    return CallSyntax(begin + head, '">\n', tail + head, f"{tail}\n</｜DSML｜{block}>", begin, arguments)


_HERMES = _each_tagged("<tool_call>", f"\n{_NAME}", _ARGUMENTS, "}\n</tool_call>", "\n")
_PARAMETERS = TaggedArguments("<parameter=", ">\n", "\n</parameter>\n")
_KEYS = TaggedArguments("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n")
_MISTRAL_THOUGHT = ("[THINK]", "[/THINK]")
_NEXT_MESSAGE = "<|end|><|start|>assistant"

# What SmolLM2 was trained on, and what a model with no format of its own is asked for.
TANDEM = ChatFormat("tandem", (_listed("<tool_call>", close="</tool_call>"),))
BUILT_IN = (
    ChatFormat("hermes", (_HERMES,), signs=("<tools>", "<tool_call>")),
    ChatFormat("smollm3", (_HERMES,), signs=("<|im_start|>", "/no_think", "Reasoning Mode")),
    ChatFormat(
        "qwen3_coder",
        (_each_tagged("<tool_call>", "\n<function=", ">\n", "</function>\n</tool_call>", "\n", _PARAMETERS),),
    ),
    ChatFormat("glm", (_each_tagged("<tool_call>", "", "\n", "</tool_call>", "\n", _KEYS),), ("\n<think>", "</think>")),
    ChatFormat(
        "llama3", tuple(CallSyntax(tag + _NAME, '", "parameters": ', None, "}") for tag in ("", "<|python_tag|>"))
    ),
    ChatFormat("mistral", (_each_tagged("[TOOL_CALLS]", "", "[ARGS]", "", ""),), _MISTRAL_THOUGHT),
    ChatFormat("mistral_v11", (_each_tagged("[TOOL_CALLS]", "", "[CALL_ID]{id}[ARGS]", "", ""),), _MISTRAL_THOUGHT),
    ChatFormat("mistral_v3", (_listed("[TOOL_CALLS]", ', "id": "{id}"}'),), _MISTRAL_THOUGHT),
    ChatFormat("deepseek_v3", (_deepseek("function<｜tool▁sep｜>", "\n```json\n", "\n```", "\n"),)),
    ChatFormat("deepseek_v31", (_deepseek("", "<｜tool▁sep｜>", "", ""),)),
    ChatFormat("deepseek_v32", (_dsml("function_calls"),)),
    ChatFormat("deepseek_v4", (_dsml("tool_calls"),)),
    ChatFormat(
        "gemma4",
        (_each_tagged("<|tool_call>", "call:", "", "<tool_call|>", "", QuotedArguments('<|"|>')),),
        ("<|channel>thought\n", "<channel|>"),
    ),
    # Granite 3.1 writes the second tag, although its template asks for the first.
    ChatFormat(
        "granite", (_listed("<|tool_call|>"), _listed("<tool_call>")), signs=("<|start_of_role|>", "<|tool_call|>")
    ),
    ChatFormat(
        "gpt_oss",
        (
            CallSyntax(" to=functions.", "<|channel|>commentary json<|message|>", None, ""),
            CallSyntax("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", None, ""),
        ),
        ("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
        answer_openings=("<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
        preamble=("<|channel|>commentary<|message|>", _NEXT_MESSAGE),
    ),
    TANDEM,
)


def known_formats() -> list[ChatFormat]:
    """Those of installed plugins first, so that they are recognised before a built-in that also fits."""
    return [*(_load(point.value, point.load) for point in entry_points(group=GROUP)), *BUILT_IN]


def format_named(name: str) -> ChatFormat:
    """By its name, or as `module:VARIABLE`."""
    if ":" in name:
        return _load(name, partial(pkgutil.resolve_name, name))
    formats = {each.name: each for each in reversed(known_formats())}
    if name not in formats:
        raise StartupError(f"chat_format: must be one of {', '.join(sorted(formats))} (got {quote(name)})")
    return formats[name]


def _load(path: str, load: Callable[[], object]) -> ChatFormat:
    try:
        found = load()
    except Exception as error:  # importing runs the module's own code
        raise StartupError(f"chat format {quote(path)} cannot be imported ({one_line(error)})") from None
    if not (isinstance(found, ChatFormat) and found.calls and all(each.strip() for each in found.thought)):
        raise StartupError(f"chat format {quote(path)} must be a tandem.ChatFormat with a CallSyntax and a thought")
    for syntax in found.calls:
        if not (syntax.open.strip() and syntax.open.startswith(syntax.trigger or "")):
            raise StartupError(f"chat format {quote(path)}: `open` must not be blank, and must start with `trigger`")
    return found
