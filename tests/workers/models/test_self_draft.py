import logging

import numpy as np
import pytest

from tandem.testing.tiny_model import write_tiny_model
from tandem.workers.config import EngineConfig
from tandem.workers.engine import SpeculativeEngine
from tandem.workers.errors import StartupError
from tandem.workers.models import self_draft
from tandem.workers.models.base import BLOCK_SIZE, Batch, Span
from tandem.workers.models.load import load_model
from tests.workers.harness import LOOP, ask, make_engine
from tests.workers.models import zoo


def proposers_of(model, **settings):
    engine = SpeculativeEngine()
    engine.setup(EngineConfig(model=model, device="cpu", kv_cache_tokens=256, **settings))
    return [proposer.name for proposer in engine.drafter.proposers if proposer.cost]


def test_a_target_without_a_draft_gets_a_copy_and_start_up_says_what_it_takes(tiny_model, caplog):
    with caplog.at_level(logging.INFO, "tandem"):
        assert proposers_of(tiny_model) == ["self"]
    assert "copy of the target takes 0.00 GB" in caplog.text


@pytest.mark.parametrize(
    "settings", [{"draft": "ngram"}, {"draft": "none"}, {"self_draft": "off"}, {"quantize": "int4"}]
)
def test_there_is_no_copy_where_it_is_turned_off_or_would_not_help(tiny_model, settings):
    assert proposers_of(tiny_model, **settings) == []


def test_only_a_much_smaller_draft_model_gets_a_copy_beside_it(tiny_model, tiny_draft, monkeypatch):
    assert proposers_of(tiny_model, draft=tiny_draft) == ["draft model"]
    monkeypatch.setattr(self_draft, "SMALL_DRAFT", 1)
    assert proposers_of(tiny_model, draft=tiny_draft) == ["self", "draft model"]


def test_when_memory_is_short_the_copy_is_made_only_if_asked_for(tiny_model, monkeypatch):
    monkeypatch.setattr(self_draft, "free_ram", lambda: 200_000)
    assert (proposers_of(tiny_model), proposers_of(tiny_model, draft="self")) == ([], ["self"])


def test_a_copy_of_a_4_bit_target_is_refused_by_name(tiny_model):
    with pytest.raises(StartupError, match=r"'self' is not possible.*fewer than 8 bits"):
        proposers_of(tiny_model, draft="self", quantize="int4")


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_copy_reads_the_targets_keys_and_values(folder_of, name):
    config, tokens = EngineConfig(model=str(folder_of(name)), draft="self", device="cpu"), zoo.some_tokens(30)
    target = load_model(config.model, config)
    copy = self_draft.load_self_draft(config, target, None, zoo.CONTEXT)
    separate = load_model(config.model, EngineConfig(device="cpu", quantize="int4", kv_cache_dtype="float32"))
    zoo.logits_of(target, tokens[:-1])
    on_its_own_cache = zoo.logits_of(separate, tokens)[-1:]
    separate.kv_cache.data[:] = target.kv_cache.data
    copy.allocate(2)
    last = Batch.pack([Span(tokens[-1:], 29, [0, 1], 1)])
    assert zoo.same_bits(copy.forward(last), separate.forward(last))
    assert not zoo.same_bits(copy.forward(last), on_its_own_cache)


@pytest.mark.parametrize("settings", [{}, {"quantize": "int8", "kv_cache_dtype": "float16"}])
def test_the_targets_cache_ends_as_it_would_have_without_the_copy(tmp_path, tiny_draft, settings):
    model, caches = str(write_tiny_model(tmp_path)), []
    for engine in (make_engine(model, **settings), make_engine(model, tiny_draft, with_copy=True, **settings)):
        result = ask(engine, prompt=LOOP, max_tokens=70, ignore_eos=True, draft_tokens=5)
        pool, blocks = engine.scheduler.pool, engine.target.kv_cache.data.reshape(engine.scheduler.pool.total, -1)
        caches.append({key: blocks[block].copy() for key, block in pool._by_hash.items()})
    assert 0 < result.accepted < result.drafted
    assert caches[0].keys() == caches[1].keys() and len(caches[0]) >= 70 // BLOCK_SIZE
    assert all(np.array_equal(caches[0][key], caches[1][key]) for key in caches[0])
