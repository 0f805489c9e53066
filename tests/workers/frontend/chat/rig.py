"""A preprocessor around any template, with the real masks and the real parser, and no model."""

import json
import re
from functools import cache
from itertools import pairwise

import torch

from tandem.cluster.answer import JobProgress, join
from tandem.cluster.request_builder import parse_request
from tandem.testing.tiny_model import tiny_tokenizer
from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.config import EngineConfig
from tandem.workers.frontend.preprocessor import Preprocessor
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.chain import process
from tandem.workers.processors.registry import Registry
from tandem.workers.protocol import Finished, Piece

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where.", "maxLength": 40},
        "days": {"type": "integer", "description": "How long.", "minimum": 1, "maximum": 9},
        "metric": {"type": "boolean", "description": "In Celsius."},
        "tags": {"type": "array", "description": "Extras.", "items": {"type": "string", "maxLength": 9}, "maxItems": 2},
    },
    "required": ["city"],
}
NOTHING = {"type": "object", "properties": {}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The weather now.", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time", "description": "The time now.", "parameters": NOTHING}},
]
CALLS = [("weather", {"city": 'Pa"ris {é}\n<b>', "days": 2, "metric": True, "tags": ["a]", "7"]}), ("time", {})]
ASK = [{"role": "user", "content": "How warm is Paris?"}]
# What the families' tokenizers have as single tokens.
MARKERS = re.compile(
    r"<\|[^<>\s]{1,30}>|<[a-z_]{1,20}\|>|<｜(?!DSML)[^<>\s]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]"
    r"|</?(?:think|tool_call|arg_key|arg_value)>"
)
_registry = cache(Registry)


class Rig:
    def __init__(self, template, markers="special", extra=(), response_template=None, **config):
        """The template's `markers` are 'special' tokens, 'added' tokens that have text, or plain 'text'."""
        self.tokenizer = tokenizer = tiny_tokenizer()
        if markers != "text":
            names = sorted({*MARKERS.findall(template), *extra} - {"<|end|>", "<|start|>"})
            tokenizer.add_tokens(names, special_tokens=markers == "special")
        tokenizer.add_tokens(["<eos>", "<bos>"], special_tokens=True)
        tokenizer.eos_token, tokenizer.bos_token = "<eos>", "<bos>"
        tokenizer.chat_template, tokenizer.response_template = template, response_template
        self.end = tokenizer.eos_token_id
        self.model_info = ModelInfo("tiny", tokenizer, len(tokenizer), 2**15, (self.end,))
        self.preprocessor = Preprocessor(self.model_info, _registry(), 2**15, EngineConfig(**config))
        self.chat = self.preprocessor.chat

    def job(self, messages=ASK, **fields):
        return self.preprocessor.prepare(parse_request({"messages": messages, **fields}))

    def prompt(self, messages=ASK, **fields):
        return self.chat.render(parse_request({"messages": messages, **fields}))[0]

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def spelled(self, text):
        """One ordinary token for each character."""
        return [token for char in text for token in self.ids(char)]

    def allowed(self, job, chain, output):
        logits = torch.zeros(1, self.model_info.vocab_size)
        errors = process([chain], [Tokens(job.prompt, tuple(output))], logits)
        return [] if errors else logits[0].isfinite().nonzero()[:, 0].tolist()

    def chain(self, job):
        return self.preprocessor.chains.build(job.request, layout=job.layout)

    def admits(self, job, answer):
        """Whether the masks let the model write this text, or these tokens, and then end."""
        tokens, chain = [*(self.ids(answer) if isinstance(answer, str) else answer), self.end], self.chain(job)
        return all(token in self.allowed(job, chain, tokens[:at]) for at, token in enumerate(tokens))

    def sample(self, job, random, most=600):
        """Any answer that the masks allow, with a liking for delimiters so that it ends. None if it does not."""
        tokens, chain = [], self.chain(job)
        liked = {self.end, *job.layout.markers, *self.spelled('"}],\n<0')}
        while len(tokens) < most:
            allowed = self.allowed(job, chain, tokens)
            assert allowed, self.tokenizer.decode(tokens)
            few = sorted(liked.intersection(allowed))
            tokens.append(random.choice(few if few and random.random() < 0.4 else allowed))
            if tokens[-1] == self.end:
                return tokens[:-1]
        return None

    def answer(self, job, answer, cuts=()):
        """As a gateway parses it from an engine's pieces, which end at `cuts`."""
        tokens = self.ids(answer) if isinstance(answer, str) else answer
        edges = [0, *sorted(cut % (len(tokens) + 1) for cut in cuts), len(tokens)]
        pieces = [Piece(job.id, token_ids=tuple(tokens[a:b])) for a, b in pairwise(edges)]
        progress = JobProgress(job, self.preprocessor.parsers(job))
        return join(progress.record([piece]) for piece in [*pieces, Finished(job.id, token_ids=(self.end,))])

    def parse(self, job, answer, cuts=()):
        return parts(self.answer(job, answer, cuts).choices[0])


def parts(choice):
    calls = [(call.name, json.loads(call.arguments)) for call in choice.tool_calls]
    return choice.reasoning_content, choice.text, calls


def exchange(calls=CALLS, **fields):
    """An assistant's turn with calls, and their results, as templates take them."""
    ids = [f"callid00{index}" for index in range(len(calls))]
    made = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, (name, arguments) in zip(ids, calls, strict=True)
    ]
    results = [
        {"role": "tool", "tool_call_id": call_id, "name": name, "content": f"result of {name}"}
        for call_id, (name, _) in zip(ids, calls, strict=True)
    ]
    return [{"role": "assistant", "content": "", "tool_calls": made, **fields}, *results]


def shared_length(one, other):
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
