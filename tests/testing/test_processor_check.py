import itertools
import os

import pytest
from pydantic import BaseModel

from tandem import LogitsProcessor
from tandem.testing import ProcessorCheckFailed, check_processor

QUICK = {"prompts": ["red fox red fox red"], "max_tokens": 12}


class Stateful(LogitsProcessor):
    """Correct: its state depends only on its calls. It changes no sampled token, only the logits."""

    class Params(BaseModel):
        pass

    def __init__(self, tokenizer, params):
        super().__init__(tokenizer, params)
        self.seen = []

    def __call__(self, tokens, logits):
        self.seen.append(float(logits[3]))
        logits[5] -= 100 + abs(sum(self.seen))
        return logits


class Random(Stateful):
    def __call__(self, tokens, logits):
        logits[5] -= 100 + int.from_bytes(os.urandom(2))
        return logits


class SharedAcrossInstances(Stateful):
    def __init__(self, tokenizer, params):
        super().__init__(tokenizer, params)
        SharedAcrossInstances.calls = itertools.count()

    def __call__(self, tokens, logits):
        logits[5] -= 100 + next(SharedAcrossInstances.calls)
        return logits


class ShallowFork(Stateful):
    def fork(self):
        forked = type(self)(self.tokenizer, self.params)
        forked.seen = self.seen
        return forked


class FalselyPure(Stateful):
    pure = True


class WrongBatch(Stateful):
    pure = True

    def __call__(self, tokens, logits):
        return logits - logits.max()

    @classmethod
    def batch(cls, instances, tokens, logits):
        return logits - logits.max()


class ReturnsNone(Stateful):
    def __call__(self, tokens, logits):
        logits[5] = 0


class Unforkable(Stateful):
    def fork(self):
        raise NotImplementedError


def test_a_correct_stateful_processor_passes():
    report = check_processor(Stateful, **QUICK)
    assert report.runs == 12 and report.tokens > 100 and report.fork_failures == 0


@pytest.mark.parametrize(
    ("cls", "explanation"),
    [
        (Random, "second plain run: for output token 0.*unseeded random numbers"),
        (SharedAcrossInstances, "beside another request.*Instances share state"),
        (ShallowFork, "with speculation.*fork shares state"),
        (FalselyPure, "with speculation.*Remove `pure = True`"),
        (WrongBatch, "batch gives other logits"),
        (ReturnsNone, "fails in a plain run.*returned NoneType"),
        (object, "not a subclass"),
    ],
)
def test_each_kind_of_fault_is_explained(cls, explanation):
    with pytest.raises(ProcessorCheckFailed, match=explanation):
        check_processor(cls, **QUICK)


def test_a_fork_that_fails_is_a_warning():
    with pytest.warns(UserWarning, match="fork failed"):
        assert check_processor(Unforkable, **QUICK).fork_failures
