"""From a grammar as Lark's users write it to the dialect that llguidance reads, whose own additions pass unchanged."""

import re
from collections.abc import Iterator
from itertools import dropwhile

from tandem.workers.errors import quote
from tandem.workers.processors.grammar.syntax.lark_tokens import REGEX_PART, Statement, statements

MAX_TEMPLATE_TOKENS = 200_000  # in all the rules that templates expand to
MAX_TEMPLATE_NESTING = 32

_NAME = re.compile(r"[A-Za-z_][\w-]*")
# Lark's own definition, unlike llguidance's, admits no line break.
_COMMON = {"ESCAPED_STRING": r'/"([^"\\\n]|\\.)*"/'}
_QUANTIFIERS = ("*", "+", "?", "{")


def to_llguidance(text: str) -> str:
    """Raises `ValueError`. Statements keep their line numbers, so that llguidance's own errors give the right ones."""
    found = _merged(_without_tree_marks(part) for statement in statements(text) for part in _imports(statement))
    if not any(statement.tokens[:2] in (["start", ":"], ["start", "["]) for statement in found):
        raise ValueError(f"is neither Lark with a 'start:' rule nor GBNF with a 'root ::=' rule (got {quote(text)})")
    lines: list[str] = []
    for statement in _Templates(found).expanded():
        lines += [""] * (statement.line - 1 - len(lines))
        lines.append(" ".join(_with_shortest_matches(statement)))
    return "\n".join(lines)


def _imports(statement: Statement) -> Iterator[Statement]:
    """Any other statement as it is, and an import as one statement for each name."""
    match statement.tokens:
        case ["%declare", *_]:
            raise statement.refusal("%declare cannot be enforced: its terminals come from a postlexer's code")
        case ["%import", "common", ".", name] | ["%import", "common", ".", name, "->", _]:
            names = [(name, statement.tokens[-1])]
        case ["%import", "common", "(", *listed, ")"]:
            names = [(name, name) for name in listed if name != ","]
        case ["%import", *path]:
            raise statement.refusal(f"%import takes only terminals of 'common' (got {quote(''.join(path))})")
        case _:
            yield statement
            return
    for name, alias in names:
        own = [alias, ":", _COMMON[name]] if name in _COMMON else None
        yield Statement(statement.line, own or ["%import", f"common.{name}", "->", alias])


def _without_tree_marks(statement: Statement) -> Statement:
    """`?`, `!` and a priority shape the parse tree or choose among trees. The sentences stay the same."""
    tokens = statement.tokens
    keyword = tokens[:1] if tokens[0] in ("%override", "%extend") else []
    tokens = list(dropwhile(("?", "!").__contains__, tokens[len(keyword) :])) or tokens
    if ":" in tokens and (colon := tokens.index(":")) > 2 and tokens[colon - 2] == ".":
        del tokens[colon - 2 : colon]
    return Statement(statement.line, keyword + tokens)


def _merged(found: Iterator[Statement]) -> list[Statement]:
    """With `%override` and `%extend` applied, and an import that is repeated made once."""
    kept: list[Statement] = []
    defined: dict[str, Statement] = {}
    for statement in found:
        match tokens := statement.tokens:
            case ["%override" | "%extend" as keyword, name, *rest] if ":" in rest:
                if not (old := defined.get(name)):
                    raise statement.refusal(f"{keyword} needs an earlier definition of {quote(name)}")
                if keyword == "%override":
                    old.tokens = [name, *rest]
                    continue
                if old.tokens[0] == "%import":
                    old.tokens[-1] = imported = f"_IMPORTED-{len(kept)}"
                    kept.append(old := Statement(statement.line, [name, ":", imported]))
                    defined[name] = old
                old.tokens += ["|", *rest[rest.index(":") + 1 :]]
            case _:
                name = tokens[-1] if tokens[0] == "%import" else tokens[0]
                is_import = tokens[0] == "%import" or tokens[-1] in _COMMON.values()
                if not (is_import and name in defined and defined[name].tokens == tokens):
                    kept.append(statement)
                    defined[name] = statement
    return kept


class _Templates:
    """Each use of a template, such as `list{item, ","}`, becomes a rule of its own."""

    def __init__(self, found: list[Statement]) -> None:
        is_template = [each.tokens[1:2] == ["{"] and bool(_NAME.fullmatch(each.tokens[0])) for each in found]
        self._templates = {each.tokens[0]: each for each, yes in zip(found, is_template, strict=True) if yes}
        self._rules = [each for each, yes in zip(found, is_template, strict=True) if not yes]
        self._names: dict[tuple[str, ...], str] = {}
        self._tokens = 0

    def expanded(self) -> Iterator[Statement]:
        for statement in self._rules:  # which grows as templates are used
            yield Statement(statement.line, self._expand(statement)) if self._templates else statement

    def _expand(self, statement: Statement) -> list[str]:
        written: list[str] = []
        opened: list[int] = []  # where each use that is not yet closed starts
        for token in statement.tokens:
            if token == "{" and written and written[-1] in self._templates and opened[-1:] != [len(written) - 1]:
                opened.append(len(written) - 1)
                if len(opened) > MAX_TEMPLATE_NESTING:
                    raise statement.refusal(f"templates must nest at most {MAX_TEMPLATE_NESTING} deep")
            elif token == "}" and opened:
                start = opened.pop()
                written[start:] = [self._instance(statement, *written[start:])]
            else:
                written.append(token)
        if opened:
            raise statement.refusal(f"the arguments of template {quote(written[opened[0]])} are not closed")
        return written

    def _instance(self, use: Statement, name: str, *tokens: str) -> str:
        if (key := (name, *tokens)) not in self._names:
            template = self._templates[name]
            if "}" not in template.tokens:
                raise template.refusal(f"the parameters of template {quote(name)} are not closed")
            close = template.tokens.index("}")
            parameters, arguments = template.tokens[2:close:2], _split_at_commas(tokens)
            if len(parameters) != len(arguments):
                raise use.refusal(f"template {quote(name)} takes {len(parameters)} arguments (got {len(arguments)})")
            values = dict(zip(parameters, arguments, strict=True))
            self._names[key] = f"template-{len(self._names)}"
            self._rules.append(rule := Statement(template.line, [self._names[key]]))
            for token in template.tokens[close + 1 :]:
                rule.tokens += (value := values.get(token, [token]))
                self._tokens += sum(1 + len(part) // 8 for part in value)
                if self._tokens > MAX_TEMPLATE_TOKENS:
                    raise use.refusal(f"templates must expand to at most {MAX_TEMPLATE_TOKENS} symbols")
        return self._names[key]


def _split_at_commas(tokens: tuple[str, ...]) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    for token in tokens:
        if token == ",":
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def _with_shortest_matches(statement: Statement) -> list[str]:
    """llguidance reads `.*?` as `.*`. In Lark, a terminal such as `/".*?"/` ends at its first match."""
    tokens = statement.tokens
    if tokens[0] == "%ignore" or (tokens[0].lstrip("_")[:1].isupper() and tokens[1:2] == [":"]):
        start = 1 if tokens[0] == "%ignore" else 2
        return tokens[:start] + _shortest(tokens[start:], statement)
    return [part for token in tokens for part in (_shortest([token], statement) if token[0] == "/" else [token])]


def _shortest(tokens: list[str], statement: Statement) -> list[str]:
    options: list[list[str]] = [[]]
    depth = 0
    for token in tokens:
        depth += (token in ("(", "[")) - (token in (")", "]"))
        if token == "|" and not depth:
            options.append([])
        else:
            options[-1].append(token)
    written: list[str] = []
    for option in options:
        lazy = _ends_at_first_match(option, statement)
        written += ["|", *(["~(~(", *option, ") | (", *option, ") /(?s:.+)/)"] if lazy else option)]
    return written[1:]


def _ends_at_first_match(tokens: list[str], statement: Statement) -> bool:
    """Whether a lazy quantifier has text after it, at which it stops."""
    regexes = [REGEX_PART.findall(token[1 : token.rindex("/")]) if token[0] == "/" else [token] for token in tokens]
    parts = [part for some in regexes for part in some]
    lazy = {at for at in range(1, len(parts)) if parts[at] == "?" and parts[at - 1].startswith(_QUANTIFIERS)}
    first = min(lazy, default=len(parts))
    rest = [(at, part) for at, part in enumerate(parts) if at > first and part != ")"]
    if any(part.startswith(_QUANTIFIERS) and not {at, at + 1} & lazy and parts[at - 1] != "(" for at, part in rest):
        raise statement.refusal(
            "a lazy quantifier cannot be enforced where a greedy one follows it in the same terminal; "
            'write what it may match, such as [^"]*'
        )
    return bool(rest)
