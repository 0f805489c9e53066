"""How many real JSON schemas are enforced: python -m benchmarks.schemas SCHEMAS.jsonl

Each line holds an `id`, a `schema`, and lists of `valid` and `invalid` instances. An instance is admitted if,
token by token, the masks that a worker applies allow it and then the end token. An answer
writes an object's keys in the order of the schema, so each instance is tried as it is written and in that order.
The exit status is 1 if an invalid instance is admitted either way, or a valid one neither way.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch

from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.config import DEFAULT_DRAFT
from tandem.workers.errors import InvalidRequest
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.builder import ChainBuilder
from tandem.workers.processors.chain import process
from tandem.workers.processors.registry import Registry
from tandem.workers.request import Request


def admits(builder: ChainBuilder, request: Request, instance: Any) -> bool:
    model_info, chain = builder.model_info, builder.build(request, grammar=builder.check(request))
    text = json.dumps(instance, ensure_ascii=False)
    ids = (*model_info.tokenizer.encode(text, add_special_tokens=False), model_info.end_token_ids[0])
    logits = torch.empty(1, model_info.vocab_size)
    for position, token_id in enumerate(ids):
        # Only the instance's own token is allowed, so forced text may be tokenized as the instance is.
        logits.fill_(-torch.inf)[0, token_id] = 0
        if process([chain], [Tokens((0,), ids[:position])], logits):
            return False
    return True


def key_orders(schema: Any) -> list[list[str]]:
    """The names under each `properties` of a schema."""
    if isinstance(schema, list):
        return [order for item in schema for order in key_orders(item)]
    if not isinstance(schema, dict):
        return []
    own = [list(schema["properties"])] if isinstance(schema.get("properties"), dict) else []
    return own + key_orders(list(schema.values()))


def reordered(instance: Any, orders: list[list[str]]) -> Any:
    """The same value, with each object's keys in the order that names most of them."""
    if isinstance(instance, list):
        return [reordered(item, orders) for item in instance]
    if not isinstance(instance, dict):
        return instance
    order = max(orders, key=lambda names: len(instance.keys() & names), default=[])
    keys = dict.fromkeys([*(key for key in order if key in instance), *instance])
    return {key: reordered(instance[key], orders) for key in keys}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--model", default=DEFAULT_DRAFT, help="whose tokenizer to use")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    builder = ChainBuilder(ModelInfo.load(arguments.model), Registry())
    builder.warm()
    cases = [json.loads(line) for line in arguments.path.read_text(encoding="utf-8").split("\n") if line]
    as_written = complete = refused = invalid = admitted = 0
    seconds = []
    for case in cases:
        request = Request(prompt_token_ids=(0,), json_schema=json.dumps(case["schema"]))
        start = time.perf_counter()
        try:
            builder.check(request)
        except InvalidRequest as error:
            refused += 1
            print(f"refused {case['id']}: {error}")
            continue
        seconds.append(time.perf_counter() - start)
        orders = key_orders(case["schema"])
        unordered = [instance for instance in case["valid"] if not admits(builder, request, instance)]
        missed = sum(not admits(builder, request, reordered(instance, orders)) for instance in unordered)
        leaked = sum(
            admits(builder, request, instance) or admits(builder, request, reordered(instance, orders))
            for instance in case["invalid"]
        )
        as_written += not unordered
        if missed or leaked:
            print(f"WRONG {case['id']}: {missed} valid instances rejected, {leaked} invalid ones admitted")
        complete, invalid, admitted = complete + (not missed), invalid + len(case["invalid"]), admitted + leaked
    wrong = len(cases) - complete - refused
    print(f"schemas that admit all their valid instances: {complete} of {len(cases)} ({complete / len(cases):.1%})")
    print(f"  with their keys left in the order of the file: {as_written} ({as_written / len(cases):.1%})")
    print(f"refused by name: {refused}; accepted but rejecting a valid instance: {wrong}")
    print(f"invalid instances admitted: {admitted} of {invalid}")
    if seconds:
        print(
            f"the gateway's check: median {statistics.median(seconds) * 1e3:.0f} ms, most {max(seconds) * 1e3:.0f} ms"
        )
    return int(bool(admitted or wrong))


if __name__ == "__main__":
    sys.exit(main())
