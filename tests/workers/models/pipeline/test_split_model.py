"""The real engine over real stages, which here are objects in one process. What passes between them is pickled."""

import pickle
from itertools import cycle

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

import tandem
from tandem.testing.tiny_model import tiny_tokenizer
from tandem.workers.config import EngineConfig
from tandem.workers.engine import SpeculativeEngine
from tandem.workers.errors import StartupError
from tandem.workers.models.base import Batch, Part, Span
from tandem.workers.models.load import load_model
from tandem.workers.models.pipeline.model import SplitModel
from tandem.workers.models.pipeline.split import split_batch, split_layers
from tandem.workers.models.pipeline.stage import HiddenStates, Stage
from tests.workers.checkpoint.gguf import files
from tests.workers.harness import ask, run
from tests.workers.models import zoo

TEXT = "the quick red fox jumps over the lazy dog and the red fox runs into the wood. " * 6
SAMPLED = {"max_tokens": 12, "ignore_eos": True, "temperature": 1, "seed": 3, "logprobs": 2}
REQUESTS = [
    SAMPLED | {"prompt": TEXT, "prompt_logprobs": 1},
    SAMPLED | {"prompt": "hello", "n": 3, "draft_tokens": 3, "frequency_penalty": 0.5},
    SAMPLED | {"prompt": "1, 2,", "temperature": 0, "regex": "[0-9, ]{30}", "ignore_eos": False},
]


class LocalStages:
    def __init__(self, config, **first_stage):
        self.stages = [Stage(config) for _ in range(config.pipeline_parallel_size - 1)]
        self.stages[0] = Stage(config.model_copy(update=first_stage))

    def call(self, index, method, *arguments):
        return getattr(self.stages[index], method)(*pickle.loads(pickle.dumps(arguments)))

    def result(self, handle):
        return pickle.loads(pickle.dumps(handle))


def start(model, stages=1, first_stage=None, **settings):
    settings = {"kv_cache_tokens": 1024, "threads": 1, "draft": "ngram"} | settings
    config, engine = EngineConfig(model=str(model), pipeline_parallel_size=stages, **settings), SpeculativeEngine()
    engine.stages = LocalStages(config, **first_stage or {}) if stages > 1 else None
    engine.setup(config)
    return engine


def llama_8b(**sizes):
    return AutoConfig.for_model("llama", intermediate_size=14336, num_key_value_heads=8, **sizes)


def answers(results):
    assert not any(result.error for result in results)
    return [(result.scores, [(choice.tokens, choice.logprobs) for choice in result.choices]) for result in results]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tokenizer = tiny_tokenizer()
    sizes = {"num_hidden_layers": 4, "vocab_size": len(tokenizer), "tie_word_embeddings": True, "eos_token_id": 0}
    folder = zoo.write_model(tmp_path_factory.mktemp("four-layers"), "llama", sizes)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("stages", "settings"), [(2, {"draft": "self"}), (3, {"quantize": "int4"}), (4, {})])
def test_answers_scores_and_the_fingerprint_are_those_of_the_unsplit_model(model, tiny_draft, stages, settings):
    whole, split = (
        start(model, **settings | {"draft": "none"}),
        start(model, stages, **{"draft": tiny_draft} | settings),
    )
    results = run(split, *REQUESTS)
    assert answers(results) == answers(run(whole, *REQUESTS))
    assert results[1].drafted and split.stats().arithmetic == whole.stats().arithmetic
    again = ask(split, **SAMPLED, prompt=TEXT)
    assert again.cached >= 64 and again.logprobs == results[0].logprobs
    if settings.get("draft") == "self":  # a copy that read another cache than its target's would seldom be right
        assert results[1].accepted > results[1].drafted / 3


def test_a_stage_holds_only_its_own_weights_and_keys(model):
    whole, split = start(model), start(model, 4)
    middle = split.stages.stages[1].target
    assert middle.weight_bytes < whole.target.weight_bytes / 4
    assert middle.block_bytes < whole.target.block_bytes / 2.9


def test_the_stage_with_the_least_memory_sizes_the_kv_cache(model):
    split = start(model, 2, {"memory_share": 1e-3}, kv_cache_tokens=None)
    first = split.stages.stages[0]
    assert first.target.kv_cache.blocks == split.capacity.blocks
    assert split.capacity.blocks * first.target.block_bytes == pytest.approx(first.free_bytes() / 2, rel=0.3)


def test_the_hidden_states_of_aux_layers_come_through_every_stage(model):
    config, batch = EngineConfig(model=str(model), threads=1), Batch.pack([Span(range(70), 0, range(5), 2)])
    split_config = config.model_copy(update={"pipeline_parallel_size": 3})
    whole = load_model(config.model, config, part=Part(aux_layers=(0, 2, 4)))
    split = SplitModel(split_config, LocalStages(split_config), (0, 2, 4))
    whole.allocate(5)
    split.allocate(5)
    assert zoo.same_bits(split.launch(batch)().hidden_states, whole.run(batch).hidden_states)


def test_bfloat16_hidden_states_travel_unchanged():
    tensor = torch.randn(3, 2, 5).bfloat16()
    assert torch.equal(pickle.loads(pickle.dumps(HiddenStates.of(tensor))).tensor(), tensor)


def test_what_cannot_be_split_is_refused_by_name(model, tiny_model, folder_of):
    with pytest.raises(StartupError, match=r"pipeline_parallel_size: must be at most the 4 layers .*\(got 5\)"):
        start(model, 5)
    with pytest.raises(StartupError, match="files differ between its stages"):
        start(model, 2, {"model": str(folder_of("llama"))})
    with pytest.raises(StartupError, match="pipeline_parallel_size: stages need a server"):
        tandem.LLM(tiny_model, pipeline_parallel_size=2)
    with pytest.raises(StartupError, match=r"\(gpt2\) cannot be split into stages"):
        split_layers("gpt2", AutoConfig.for_model("gpt2"), 2)


@given(st.integers(2, 80), st.integers(2, 80), st.sampled_from([1000, 128_256, 2_000_000]))
def test_every_layer_is_in_one_stage_and_the_stages_before_the_last_are_even(a, b, vocab):
    stages, layers = sorted((a, b))
    config = llama_8b(num_hidden_layers=layers, vocab_size=vocab)
    ranges = split_layers("m", config, stages)
    assert [layer for each in ranges for layer in each] == list(range(layers)) and len(ranges) == stages
    sizes = [len(each) for each in ranges]
    assert max(sizes[:-1]) - min(sizes[:-1]) <= 1 <= sizes[-1] <= min(sizes[:-1])


def test_the_head_counts_as_the_layers_that_it_costs():
    assert split_layers("m", llama_8b(vocab_size=128_256), 2) == [range(18), range(18, 32)]


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 9)), min_size=1, max_size=6), st.integers(1, 5))
def test_micro_batches_give_each_row_its_own_token_position_blocks_and_logits(spans, count):
    def rows(batch):
        tables = batch.block_tables.repeat(np.diff(batch.starts), 0).tolist()
        wanted = [row in batch.logit_rows for row in range(len(tables))]
        return list(zip(batch.token_ids, batch.positions, tables, wanted, strict=True))

    batch = Batch.pack([Span(range(i, i + n), i, [i, 7], min(n, wanted)) for i, (n, wanted) in enumerate(spans)])
    parts = split_batch(batch, min(count, len(batch.token_ids)))
    assert [row for part in parts for row in rows(part)] == rows(batch)


def test_a_gguf_file_of_several_block_types_gives_the_unsplit_bits(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
    metadata, tensors = files.contents_of(zoo.write_model(tmp_path, "llama", sizes))
    kinds = cycle([gguf.GGMLQuantizationType[name] for name in ("Q4_K", "Q6_K")])
    for (name, matrix), kind in zip([each for each in tensors.items() if each[1].ndim == 2], kinds, strict=False):
        tensors[name] = kind, files.random_blocks(kind, *matrix.shape)
    files.write(tmp_path / "model.gguf", metadata, tensors)
    config, tokens = EngineConfig(model=str(tmp_path / "model.gguf"), pipeline_parallel_size=2), zoo.some_tokens(70)
    expected = zoo.logits_of(load_model(config.model, config), tokens)
    assert expected.isfinite().all()
    assert zoo.same_bits(zoo.logits_of(SplitModel(config, LocalStages(config)), tokens), expected)
