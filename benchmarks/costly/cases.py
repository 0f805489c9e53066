"""The costly requests. A case takes a scale, and gives the requests to send at once."""

import json
from collections.abc import Callable
from functools import partial

from benchmarks.costly.senders import call, message, post, stalled_call
from benchmarks.support.server import Server
from tandem.protos import inference_pb2 as pb

Send = Callable[[Server], str]
LONG = 8000  # tokens, of a context of 8,192
AMBIGUOUS = 'start: e\ne: e "+" e | e "*" e | /[0-9]/'
BODY_BYTES = 16_000_000


def generate(count: int = 1, **fields: object) -> list[Send]:
    return [partial(call, data=message(**fields))] * count


def tokenize(text: str, count: int) -> list[Send]:
    return [partial(call, data=pb.TokenizeRequest(prompt=text).SerializeToString(), method="Tokenize")] * count


def named(name: str, **params: object) -> dict[str, str]:
    return {"name": name, "params_json": json.dumps(params)}


def dry(n: int, count: int) -> list[Send]:
    rules = {"processors": [named("dry", multiplier=1e-30)] * 16, "logit_bias": {100: 100}}
    return generate(count, prompt_token_ids=[100] * LONG, draft_tokens=32, n=n, max_tokens=64 // n + 3, **rules)


def prediction(count: int) -> list[Send]:
    rules = {"n": 128, "logprobs": 20, "draft_tokens": 32, "logit_bias": {253: 100}}  # " a"
    return generate(count, prediction=" a" * 500_000, max_tokens=36 // count + 2, **rules)


def long_histories(count: int) -> list[Send]:
    rules = {"processors": [named("faulty"), named("no_repeat_ngram", size=9)], "repetition_penalty": 1.1}
    return generate(2 * count, prompt_token_ids=range(100, 100 + LONG), n=128, max_tokens=2, **rules)


def abandoned_schemas(scale: int) -> list[Send]:
    schemas = (json.dumps({"$schema": [{}] * 3000 * scale, "title": str(index)}) for index in range(2))
    return [*(partial(call, data=message(json_schema=each), seconds=1) for each in schemas), *tokenize("a " * 9000, 1)]


def many_tools(scale: int) -> list[Send]:
    schema = {"type": "object", "properties": {f"p{index}": {"type": "string"} for index in range(12 * scale)}}
    tools = [{"type": "function", "function": {"name": f"f{index}", "parameters": schema}} for index in range(64)]
    return posted("/v1/chat/completions", 1, messages=[{"role": "user", "content": "Hi"}], tools=tools, max_tokens=4)


def posted(path: str, count: int, **body: object) -> list[Send]:
    return [partial(post, body=json.dumps(body).encode(), path=path)] * count


def scored(count: int) -> list[Send]:
    prompts = [list(range(100 + 7 * count + index, 1100)) for index in range(count)]
    return posted("/v1/completions", 1, prompt=prompts, echo=True, logprobs=20, max_tokens=0)


def upload(body: bytes, count: int, missing: int = 0) -> list[Send]:
    return [partial(post, body=body, missing=missing)] * count


CASES: dict[str, Callable[[int], list[Send]]] = {
    "grammar after 20,000 line breaks": lambda k: generate(grammar="\n" * 20_000 * k + 'root ::= "a"'),
    "schemas whose clients leave": abandoned_schemas,
    "ambiguous grammar, n 8": lambda k: generate(k, grammar=AMBIGUOUS, n=8, min_tokens=60, max_tokens=60),
    "regex with many states": lambda k: generate(regex=f"(.*a.{{{20 * k}}}){{{20 * k}}}", n=16),
    "64 tools": many_tools,
    "16 x dry, n 2": lambda k: dry(2, k),
    "16 x dry, n 128": lambda k: dry(128, k),
    "n 128, logprobs, long prediction": prediction,
    "256 long sequences with processors": long_histories,
    "plugin of 10 ms, n 16, 32 proposals": lambda k: generate(
        k, processors=[named("faulty", seconds=0.01)], n=16, draft_tokens=32, max_tokens=3, prediction="1, " * 99
    ),
    "largest lists, n 128": lambda k: generate(
        k, n=128, max_tokens=2, allowed_token_ids=[*range(49_000)] * 10, bad_words=[f"w{i} " * 40 for i in range(1024)]
    ),
    "45 HTTP uploads that stall": lambda k: upload(b" " * BODY_BYTES, 45 * k, missing=1),
    "12 gRPC uploads that stall": lambda k: [partial(stalled_call, data=message(prompt="a" * BODY_BYTES))] * 12 * k,
    "Tokenize 4M Chinese characters": lambda k: tokenize("龘" * 4_000_000, k),
    "Tokenize Chinese sentences": lambda k: tokenize("你好，世界很大。" * 50_000 * k, 1),
    "Tokenize digits": lambda k: tokenize("123456789 " * 40_000 * k, 1),
    "HTTP /tokenize, digits": lambda k: posted("/tokenize", 1, prompt="123456789 " * 40_000 * k),
    "HTTP /detokenize": lambda k: posted("/detokenize", 1, tokens=[1000] * 100_000 * k),
    "scoring with 20 alternatives": scored,
    "JSON of empty objects": lambda k: upload(b'{"prompt":"a","metadata":[' + b"{}," * 500_000 + b"{}]}", k),
    "JSON of token ids": lambda k: upload(b'{"prompt":[' + b"1000," * 1_000_000 + b"1]}", 4 * k),
    "protobuf of empty messages": lambda k: [
        partial(call, data=pb.GenerateRequest(messages=[{}]).SerializeToString() * 800_000 * k)
    ],
    "protobuf of token ids": lambda k: generate(4 * k, prompt_token_ids=[1000] * 1_000_000),
    "long lists that wait for a worker": lambda k: generate(
        12 * k, n=128, max_tokens=2, allowed_token_ids=[*range(49_000)] * 10
    ),
}
