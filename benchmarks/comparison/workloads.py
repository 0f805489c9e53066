"""What the comparisons ask for, besides the prompt file's own prompts."""

from dataclasses import replace
from typing import Any

from tandem.cluster.cli.bench.timing import Prompt
from tandem.cluster.request_builder import conversation

GREEDY = {"max_tokens": 64, "temperature": 0}
SAMPLED = {"max_tokens": 64, "temperature": 0.7, "top_k": 40, "frequency_penalty": 0.5, "presence_penalty": 0.3}
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}

NOTICE = (
    "The reading room on the second floor will be closed from Monday to Thursday next week while the heating is "
    "repaired. During that time, books that you have reserved can be collected at the front desk, and the study "
    "tables in the garden room will stay open until nine in the evening. No fines will be charged for books that "
    "fall due while the room is closed. If you need anything from the local history shelves, please ask a member "
    "of staff, who will bring it down for you within the hour. We are sorry for the trouble, and we thank you for "
    "your patience while the work is done."
)
REWRITE = Prompt(
    "rewrite",
    conversation(f'Repeat this notice word for word, but write "Friday" instead of "Thursday".\n\n{NOTICE}'),
    {"max_tokens": 160, "temperature": 0},
)


def _record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _list(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": 2, "maxItems": 4}


STRUCTURED = [
    Prompt("json", conversation(text), {"max_tokens": 96, "temperature": 0, "json_schema": schema})
    for text, schema in (
        (
            "Describe the planet Mars in JSON: its name, type, number of moons, their names and a short description.",
            _record(name=TEXT, type={"enum": ["rocky", "gas"]}, moon_count=WHOLE, moons=_list(TEXT), description=TEXT),
        ),
        (
            "Put this order into JSON: two notebooks at 4 euros each and three pens at 2 euros each, to go to Lyon.",
            _record(items=_list(_record(product=TEXT, quantity=WHOLE, unit_price=WHOLE)), currency=TEXT, city=TEXT),
        ),
        (
            "Give a recipe for pancakes in JSON, with a title, the servings, the ingredients and the steps.",
            _record(title=TEXT, servings=WHOLE, ingredients=_list(TEXT), steps=_list(TEXT)),
        ),
        (
            "Classify this review in JSON: 'The kettle boils fast and looks good, but the lid broke after a week.'",
            _record(sentiment={"enum": ["positive", "mixed", "negative"]}, pros=_list(TEXT), summary=TEXT, stars=WHOLE),
        ),
    )
]


def asking(prompts: list[Prompt], **options: Any) -> list[Prompt]:
    return [replace(prompt, options={**prompt.options, **options}) for prompt in prompts]


def text_of(prompt: Prompt) -> str:
    return str(prompt.input[-1]["content"])  # type: ignore[index]


def is_short(prompt: Prompt) -> bool:
    return len(text_of(prompt)) < 600
