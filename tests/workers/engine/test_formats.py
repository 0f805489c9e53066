"""In every weight format, no draft, preemption or move changes an answer."""

import pytest
from gguf import GGMLQuantizationType as Type

from tandem.testing.tiny_model import tiny_tokenizer
from tests.workers.checkpoint.gguf import files
from tests.workers.checkpoint.gguf.test_weights import AS_STORED, WIDE, of_types
from tests.workers.checkpoint.quantization import writers
from tests.workers.engine.test_invariance import outcome
from tests.workers.harness import LOOP, make_engine, resumed, run
from tests.workers.models import zoo

GGUF = {kind.name: kind for kind in (Type.F16, Type.BF16, *AS_STORED)}
SETTINGS = {"int4": {"quantize": "int4"}, "int8": {"quantize": "int8"}, "float16 keys": {"kv_cache_dtype": "float16"}}
CHECKPOINTS = ["W4A16 asymmetric act-order", "W8A8", "FP8 channel", "block FP8", "MXFP4", "AWQ", "GPTQ 4 act-order"]
HAVE_A_COPY = {"F16", "BF16", "Q8_0", "int8", "float16 keys", "W8A8", "FP8 channel", "block FP8"}
COMMON = {"prompt": LOOP, "max_tokens": 40, "ignore_eos": True, "logprobs": 1}
REQUESTS = [COMMON, *(COMMON | {"temperature": 1, "seed": seed, "frequency_penalty": 0.3} for seed in (1, 2))]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    tokenizer = tiny_tokenizer()
    folder = zoo.write_model(tmp_path_factory.mktemp("original"), "llama", WIDE | {"vocab_size": len(tokenizer)})
    tokenizer.save_pretrained(folder)
    return folder


def written_as(name, original, folder):
    if name in CHECKPOINTS:
        layers = writers.layers_in((writers.LAYERS, name))
        return writers.rewrite(original, folder, writers.FORMATS[name].config, layers)[0]
    if name in GGUF:
        (metadata, tensors), kind = files.contents_of(original), GGUF[name]
        tensors = of_types(tensors, [kind]) if name.endswith("_K") else files.quantized(tensors, kind)
        return files.write(folder / "model.gguf", metadata, tensors)
    return original


@pytest.mark.parametrize("name", [*GGUF, *CHECKPOINTS, *SETTINGS])
def test_answers_are_the_same_with_any_draft_and_after_a_move(original, tmp_path, name):
    model, settings = str(written_as(name, original, tmp_path)), SETTINGS.get(name, {})
    plain, small = make_engine(model, **settings), settings | {"kv_cache_tokens": 96, "step_tokens": 7}
    engines = [make_engine(model, draft, **small) for draft in ("ngram", model, str(original))]
    if name in HAVE_A_COPY:
        engines += [make_engine(model, "self", **small), make_engine(model, model, with_copy=True, **small)]
    expected, drafting = list(map(outcome, run(plain, *REQUESTS))), {"draft_tokens": 3}
    for engine in engines:
        results = run(engine, *(fields | drafting for fields in REQUESTS))
        assert list(map(outcome, results)) == expected
        assert engine.stats().preemptions > 0
        assert engine is engines[0] or sum(result.drafted for result in results) > 0
        assert outcome(resumed(engine, engines[1], 4, **REQUESTS[1], **drafting)) == expected[1]
