"""How many real JSON schemas are enforced: python -m benchmarks.schemas SCHEMAS.jsonl

Each line holds an `id`, a `schema`, and lists of `valid` and `invalid` instances. An instance is admitted if,
token by token, the masks that a worker applies let it through and then allow the end token. The exit status
is 1 if an invalid instance is admitted, or if a schema that was accepted turns a valid one away.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch

from tandem.workers.card import ModelCard
from tandem.workers.config import DEFAULT_DRAFT
from tandem.workers.errors import InvalidRequest
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.chain import process
from tandem.workers.processors.registry import Registry
from tandem.workers.processors.rules import Rules
from tandem.workers.request import Request


def admits(rules: Rules, request: Request, instance: Any) -> bool:
    card, chain = rules.card, rules.build(request)
    text = json.dumps(instance, ensure_ascii=False)
    ids = (*card.tokenizer.encode(text, add_special_tokens=False), card.end_token_ids[0])
    logits = torch.empty(1, card.vocab_size)
    for position, token_id in enumerate(ids):
        # Only the instance's own token is on offer, so forced text may be spelled as the instance spells it.
        logits.fill_(-torch.inf)[0, token_id] = 0
        if process([chain], [Tokens((0,), ids[:position])], logits):
            return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--model", default=DEFAULT_DRAFT, help="whose tokenizer to use")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    rules = Rules(ModelCard.load(arguments.model), Registry())
    rules.warm()
    cases = [json.loads(line) for line in arguments.path.read_text(encoding="utf-8").split("\n") if line]
    complete = refused = invalid = admitted = 0
    seconds = []
    for case in cases:
        request = Request(prompt_token_ids=(0,), json_schema=json.dumps(case["schema"]))
        start = time.perf_counter()
        try:
            rules.check(request)
        except InvalidRequest as error:
            refused += 1
            print(f"refused {case['id']}: {error}")
            continue
        seconds.append(time.perf_counter() - start)
        missed = sum(not admits(rules, request, instance) for instance in case["valid"])
        leaked = sum(admits(rules, request, instance) for instance in case["invalid"])
        if missed or leaked:
            print(f"WRONG {case['id']}: {missed} valid instances turned away, {leaked} invalid ones admitted")
        complete, invalid, admitted = complete + (not missed), invalid + len(case["invalid"]), admitted + leaked
    wrong = len(cases) - complete - refused
    print(f"schemas that admit all their valid instances: {complete} of {len(cases)} ({complete / len(cases):.1%})")
    print(f"refused by name: {refused}; accepted but turning a valid instance away: {wrong}")
    print(f"invalid instances admitted: {admitted} of {invalid}")
    if seconds:
        print(
            f"the gateway's check: median {statistics.median(seconds) * 1e3:.0f} ms, most {max(seconds) * 1e3:.0f} ms"
        )
    return int(bool(admitted or wrong))


if __name__ == "__main__":
    sys.exit(main())
