"""An unset `max_context` shrinks to what fits."""

import json
import shutil
from dataclasses import replace

import numpy as np
import psutil
import pytest

from benchmarks.support.server import Server
from tandem.protos import inference_pb2 as pb
from tandem.workers.engine import SpeculativeEngine, capacity
from tandem.workers.errors import InvalidRequest, StartupError
from tandem.workers.request import Request
from tests.workers import harness
from tests.workers.harness import Answer, Result, TableModel, drive, table_engine

TABLE = np.zeros((5, 5, 5))


@pytest.fixture
def engine_with(monkeypatch):
    """An engine for a context of 100,000 tokens, with free memory for `tokens`."""
    info = replace(harness.letters_model_info("abc "), max_context=100_000)
    monkeypatch.setattr(harness, "letters_model_info", lambda _: info)
    monkeypatch.setattr(TableModel.__init__, "__defaults__", (100_000,))

    def make(tokens, **settings):
        monkeypatch.setattr(capacity, "free_ram", lambda: tokens // 16 * TableModel.block_bytes)
        return table_engine(TABLE, **settings)

    return make


def test_it_shrinks_only_if_it_must_and_says_so(engine_with, caplog):
    assert (engine_with(140_000).preprocessor.max_context, caplog.text) == (100_000, "")
    assert engine_with(1100).preprocessor.max_context == 512
    assert "max_context is 512" in caplog.text


def test_one_that_is_set_or_that_nothing_can_hold_is_an_error(engine_with):
    for tokens, settings in ((1100, {"max_context": 2000}), (100, {})):
        with pytest.raises(StartupError, match="set --max-context to at most"):
            engine_with(tokens, **settings)


def test_later_workers_take_the_first_ones_context_or_do_not_start(engine_with, monkeypatch):
    record = {}
    monkeypatch.setattr(SpeculativeEngine, "agree_on_context", lambda _, fitting: record.setdefault("tokens", fitting))
    assert [engine_with(tokens).preprocessor.max_context for tokens in (4096, 4000, 10**6)] == [2048] * 3
    with pytest.raises(StartupError, match="too little memory"):
        engine_with(2000)


def test_a_job_that_was_checked_before_the_context_shrank_is_held_to_it(engine_with):
    prepare, engine = engine_with(10**6).preprocessor.prepare, engine_with(1100)
    with pytest.raises(InvalidRequest, match="context of 512"):
        engine.add(prepare(Request(prompt="a" * 600)))
    engine.add(job := prepare(Request(prompt="a" * 500, ignore_eos=True)))
    drive(engine, {job.id: (result := Result([Answer()]))})
    assert len(result.tokens) == 12


def test_a_deployment_states_the_context_that_all_its_workers_use(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "long")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2**20}))
    share = 4e6 / psutil.virtual_memory().total  # about 4 MB
    with Server("--model", folder, "--workers", 2, "--threads", 1, "--memory-share", share) as server:
        context = server.status().max_context
        assert server.log().count(f"max_context is {context}:") == 2
        request = pb.GenerateRequest(prompt_token_ids=[5] * (context - 2), ignore_eos=True)
        assert server.stub.Generate(request).usage.completion_tokens == 2
