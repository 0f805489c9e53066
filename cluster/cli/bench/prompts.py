"""The prompts of `tandem bench`: a file's, or a few of its own."""

from pathlib import Path

from tandem.cluster.cli.batch.files import read_lines
from tandem.cluster.cli.bench.timing import Prompt
from tandem.cluster.request_builder import conversation
from tandem.workers.errors import TandemError, quote

OWN = (
    ("chat", "Explain to a curious teenager why the sky is blue at noon and red at sunset."),
    ("code", "Write a Python function that merges two sorted lists into one sorted list."),
    ("math", "A train covers 180 km in 2 hours, then 120 km in 3 hours. Work out its average speed, step by step."),
    (
        "rewrite",
        "Correct the spelling, and change nothing else: The comittee met on Wensday to discus the new libary. Most "
        "members agreed that the old bilding is too small, but no one could say were the money would come from.",
    ),
    ("chat", "Give me three tips for keeping a sourdough starter alive while I am on holiday."),
    ("code", "Write an SQL query that lists the five customers with the highest total of orders, and explain it."),
)


def load_prompts(path: Path | None, *, raw: bool = False) -> list[Prompt]:
    """Each line is a JSON object with a `prompt` and perhaps a `task`. Other keys are ignored."""
    texts = OWN if path is None else _read(path)
    return [Prompt(task, text if raw else conversation(text)) for task, text in texts]


def _read(path: Path) -> list[tuple[str, str]]:
    texts = []
    for line in read_lines(path, {}):
        text, task = line.fields.get("prompt"), line.fields.get("task")
        if line.fault or not (isinstance(text, str) and text):
            fault = line.fault or f'needs a "prompt" that is text (got {quote(text)})'
            raise TandemError(f"line {line.number} of {quote(str(path))} {fault}")
        texts.append(("default" if task is None else str(task), text))
    if not texts:
        raise TandemError(f'{quote(str(path))} holds no prompt: write one {{"prompt": "..."}} a line')
    return texts
