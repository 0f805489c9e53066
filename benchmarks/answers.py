"""Records the tokens and logprobs of fixed requests, or checks that they still have the same bits.

    python -m benchmarks.answers record FILE    # in a checkout before a change
    python -m benchmarks.answers check FILE     # after it, on the same machine

It uses only the public names, so it runs against any release.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import BaseModel

import tandem

MODELS = {  # target, draft
    "fused": ("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "transformers": ("openai-community/gpt2", "openai-community/gpt2"),
}
PROMPT = "Here is a note about a red fox, a red hen and a red barn. The red fox"
SAMPLING = {"greedy": {"temperature": 0}, "seeded": {"temperature": 0.9, "top_p": 0.95, "seed": 7, "n": 2}}
SCHEMA = {"properties": {"animal": {"type": "string"}, "legs": {"type": "integer"}}, "required": ["animal", "legs"]}
CASES = {
    "plain": {"draft_tokens": 0},
    "adaptive draft": {"frequency_penalty": 0.4},
    "fixed draft": {"draft_tokens": 3, "prediction": " is a red fox, and the red hen is in the barn."},
    "schema": {"json_schema": {"type": "object", **SCHEMA}},
    "stateful plugin": {"processors": ["last_best"], "draft_tokens": 3},
}


class LastBest(tandem.LogitsProcessor):
    """Lowers the token that had the highest logit one position earlier, so its state depends on logits."""

    class Params(BaseModel):
        pass

    previous = 0

    def __call__(self, tokens: tandem.Tokens, logits: Any) -> Any:
        previous, self.previous = self.previous, int(logits.argmax())
        logits[previous] -= 2
        return logits


def answers() -> Iterator[tuple[str, list[Any]]]:
    for (path, (model, draft)), quantize in product(MODELS.items(), (None, "int8")):
        settings = {"quantize": quantize, "max_context": 256, "plugins": {"last_best": f"{__name__}:LastBest"}}
        with tandem.LLM(model, draft=draft, **settings) as llm:
            for (case, options), (mode, sampling) in product(CASES.items(), SAMPLING.items()):
                choices = llm.generate(PROMPT, max_tokens=24, logprobs=3, **options, **sampling).choices
                name = f"{path}, {quantize or 'as stored'}, {case}, {mode}"
                yield name, [[_bits(entry) for entry in choice.logprobs] for choice in choices]


def _bits(entry: tandem.Logprob) -> str:
    return " ".join(f"{each.token_id}:{each.logprob.hex()}" for each in (entry, *entry.top))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "check"])
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    found = dict(answers())
    if options.action == "record":
        options.file.write_text(json.dumps(found, indent=1))
        return
    recorded = json.loads(options.file.read_text())
    changed = [name for name in recorded if found.get(name) != recorded[name]]
    print(*changed, f"{len(recorded) - len(changed)} of {len(recorded)} answers have the same bits", sep="\n")
    sys.exit(bool(changed))


if __name__ == "__main__":
    main()
