"""How often a step waits for a GPU. An upload from pageable memory counts as a wait."""

import pytest
import torch
from pydantic import BaseModel

pytest.importorskip("triton", reason="Triton has no build for this platform, or is not installed")

from benchmarks.support.fake_gpu import FakeGpu
from tandem import LogitsProcessor
from tandem.workers.models.cuda import graphs
from tandem.workers.processors import chain
from tests.workers.harness import drive, make_engine, submit
from tests.workers.processors.rows import named

pytestmark = pytest.mark.usefixtures("quiet_interpreter")

SAMPLED = {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "min_p": 0.01}
BUILT_INS = {
    "logit_bias": {3: 1.0},
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
    "allowed_token_ids": [0, 1, 2],
    "bad_words": ["fox"],
    "min_tokens": 30,
    "processors": [named("dry"), named("no_repeat_ngram", size=2), named("presence_penalty", penalty=1, window=4)],
}
MIX = [{}, SAMPLED, SAMPLED | {"seed": 1, "logprobs": 2, "n": 2}, BUILT_INS, {"grammar": "start: <[1]>+"}]


class OnDevice(LogitsProcessor):
    """Needs nothing from the host but an index, which it keeps."""

    class Params(BaseModel):
        pass

    pure, banned = True, None

    def __call__(self, tokens, logits):
        if self.banned is None:
            self.banned = torch.tensor([5, 6], device=logits.device)
        return logits.index_fill(0, self.banned, -torch.inf)


class Reading(OnDevice):
    """Reads the tokens."""

    def __call__(self, tokens, logits):
        assert set(tokens.output) <= {1}
        return logits


class Waiting(OnDevice):
    """Reads a logit."""

    def __call__(self, tokens, logits):
        return logits + logits.max().item()


class OwnClockGpu(FakeGpu):
    """A pass takes a second and all else no time, and the host's clock moves only while it waits."""

    now = _free_at = 0.0

    def mark(self):
        return super().mark()[0], max(self.now, self._free_at)

    def wait(self, mark):
        super().wait(mark)
        self.now = max(self.now, mark[1])

    def _replay(self):
        super()._replay()
        self._free_at = self.mark()[1] + 1


@pytest.fixture(scope="module")
def gpu():
    with pytest.MonkeyPatch.context() as patch, OwnClockGpu().installed(patch) as gpu:
        patch.setattr(graphs, "SIZES", (1, 64))
        patch.setattr(chain, "clock", lambda: gpu.now)
        yield gpu


@pytest.fixture(scope="module")
def engine(tiny_model, tiny_draft, gpu):
    plugins = {"on_device": OnDevice, "reading": Reading, "waiting": Waiting}
    engine = make_engine(tiny_model, tiny_draft, plugins, device="cuda")
    engine.drafter.proposers = engine.drafter.proposers[-1:]
    return engine


def one_step(gpu, engine, draft_tokens, *requests):
    """The waits of a step in which all are decoding, and their shares. Every token is 1, so every proposal holds."""
    submitted = [submit(engine, {"prompt": "red fox", "draft_tokens": draft_tokens, **fields}) for fields in requests]
    results = {job.id: result for job, result in submitted}
    while not all(result.choices[-1].tokens[1:] or result.error for result in results.values()):
        drive(engine, results, 1)
    lengths, gpu.waits, gpu.blocking_uploads = [len(result.tokens) for result in results.values()], 0, 0
    drive(engine, results, 1)
    shares = [sequence.chain.share for sequence in engine.scheduler.running]
    for (job_id, result), length in zip(results.items(), lengths, strict=True):
        assert (result.error, len(result.tokens)) == (None, length + draft_tokens + 1)
        engine.abort(job_id)
    assert gpu.blocking_uploads == 0
    return gpu.waits, shares


@pytest.mark.parametrize(("draft_tokens", "waits"), [(0, 1), (1, 2), (9, 2)])
def test_whatever_the_built_ins_a_step_waits_for_its_drafts_and_for_its_tokens(gpu, engine, draft_tokens, waits):
    assert one_step(gpu, engine, draft_tokens, *MIX)[0] == waits


def test_only_a_plugin_that_needs_the_host_waits(gpu, engine):
    def waits(plugin):
        return one_step(gpu, engine, 3, {}, {"processors": [named(plugin)]})[0]

    assert waits("on_device") == 2 < waits("reading")


def test_a_plugin_that_waits_is_not_charged_for_the_pass(gpu, engine):
    began, [share] = gpu.now, one_step(gpu, engine, 0, {"processors": [named("waiting")]})[1]
    assert gpu.now - began >= 3 and (share.row_seconds, share.apart) == (0, False)


def test_a_step_without_proposals_returns_with_the_next_pass_under_way(gpu, engine):
    one_step(gpu, engine, 0, SAMPLED, BUILT_INS)
    assert gpu.mark()[1] == gpu.now + 1
