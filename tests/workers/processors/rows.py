"""Runs a request's processors on rows of logits, with no engine."""

import json
from functools import cache

import torch

from tandem.testing.tiny_model import CORPUS, tiny_tokenizer
from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.builder import ChainBuilder
from tandem.workers.processors.chain import process
from tandem.workers.processors.registry import Registry
from tandem.workers.request import Request

END, SECOND_END = 0, 1


@cache
def byte_level():
    """Two end tokens, and logits that are padded past the tokenizer's last id."""
    tokenizer = tiny_tokenizer()
    return ModelInfo("byte-level", tokenizer, len(tokenizer) + 5, 1024, (END, SECOND_END))


@cache
def sentencepiece():
    """Built as Llama 2's is: a space before the text, and a token for each byte to fall back on."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=160, show_progress=False))
    learned = json.loads(trained.to_str())["model"]
    names = ["</s>", "<s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocab, merges = {name: index for index, name in enumerate(names)}, [tuple(pair) for pair in learned["merges"]]
    backend = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", bos_token="<s>", unk_token="<unk>")
    return ModelInfo("sentencepiece", tokenizer, len(tokenizer), 1024, (END,))


def named(name, **params):
    return {"name": name, "params_json": json.dumps(params)}


def builder_of(model_info=None, plugins=None):
    registry = Registry()
    for name, cls in (plugins or {}).items():
        registry.add(name, cls)
    return ChainBuilder(model_info or byte_level(), registry)


def check(model_info=None, plugins=None, **fields):
    return builder_of(model_info, plugins).check(Request(prompt="x", **fields))


def chain_of(model_info=None, plugins=None, **fields):
    builder = builder_of(model_info, plugins) if plugins else _cached_builder(model_info)
    return builder.build(Request(prompt="x", **fields))


_cached_builder = cache(builder_of)


def random_logits(rows=1, model_info=None, seed=0):
    return torch.randn(rows, (model_info or byte_level()).vocab_size, generator=torch.Generator().manual_seed(seed))


def processed(chain, output=(), prompt=(5,), logits=None, model_info=None):
    """The row after the chain; its error is raised."""
    logits = random_logits(model_info=model_info) if logits is None else logits[None].clone()
    for error in process([chain], [Tokens(tuple(prompt), tuple(output))], logits).values():
        raise error
    return logits[0]


def allowed(chain, output=(), prompt=(5,), model_info=None):
    return set(processed(chain, output, prompt, model_info=model_info).isfinite().nonzero().flatten().tolist())


def ids_of(text, model_info=None):
    return (model_info or byte_level()).tokenizer.encode(text, add_special_tokens=False)


def random_answer(chain, model_info, seed, most=400):
    """The text of a random answer, or None if it does not end."""
    output = []
    for row in random_logits(most, model_info, seed):
        token_id = int(processed(chain, output, logits=row).argmax())
        if token_id in model_info.end_token_ids:
            return b"".join(map(model_info.token_bytes.text, output)).decode()
        output.append(token_id)
    return None


def admits(text, **fields):
    """Whether the tokens of `text`, and then the end token, pass the masks."""
    model_info, chain = byte_level(), chain_of(**fields)
    ids = [*chain.entries[0].processor.request_info.vocabulary.tokenize(text), END]
    for position, token_id in enumerate(ids):
        logits = torch.full((1, model_info.vocab_size), -torch.inf)
        logits[0, token_id] = 0
        if process([chain], [Tokens((5,), tuple(ids[:position]))], logits):
            return False
    return True
