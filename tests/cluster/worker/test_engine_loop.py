import pickle
import sys
import threading

import pytest

from benchmarks.support.free_engine import FreeEngine, expected
from benchmarks.support.server import until
from tandem.cluster.messages import Attempt
from tandem.cluster.worker.engine_loop import EngineLoop
from tandem.workers.config import EngineConfig
from tandem.workers.errors import InvalidRequest
from tandem.workers.processors.base import LogitsProcessor
from tandem.workers.protocol import Job, Piece
from tandem.workers.request import Request


def started(engine):
    engine.setup(EngineConfig())
    loop = EngineLoop(lambda: engine)
    loop.begin("first")
    return loop


def submit(loop, name, tokens=5, session="first", **fields):
    job = Job(name, Request(prompt_token_ids=[5], **fields), (5,), tokens)
    loop.send(session, {name: Attempt(name, pickle.dumps(job))})


def outputs_of(loop, name, session="first"):
    outputs, ended = [], set()
    while name not in ended:
        assert not loop.fault
        more, ended = loop.collect(session, 1)
        outputs += more.get(name, [])
    return outputs


def test_the_engine_runs_on_while_nobody_collects_and_is_not_stepped_when_idle():
    class Counting(FreeEngine):
        steps = 0

        def step(self):
            self.steps += 1
            return super().step()

    loop = started(engine := Counting())
    submit(loop, "a", 500)
    until(lambda: engine.steps >= 500)
    assert [piece.token_ids[0] for piece in outputs_of(loop, "a")] == expected([5], 500)
    loop.collect("first", 0.05)
    assert engine.steps == 500


def test_a_new_session_aborts_what_the_old_one_left_and_shuts_it_out():
    loop = started(engine := FreeEngine())
    submit(loop, "orphan", 10**9, presence_penalty=0.001)
    until(lambda: engine.jobs)
    loop.begin("second")
    submit(loop, "late", 10**9)
    submit(loop, "b", session="second")
    assert loop.collect("first", 1) is None
    assert len(outputs_of(loop, "b", "second")) == 5
    assert engine.jobs == {}


def test_an_error_of_a_class_of_the_engines_own_travels_as_one_of_tandems():
    class CustomError(InvalidRequest): ...

    class Refusing(FreeEngine):
        def add(self, job):
            raise CustomError("not this one")

    submit(loop := started(Refusing()), "a")
    [failed] = pickle.loads(pickle.dumps(outputs_of(loop, "a")))
    assert (type(failed.error), str(failed.error)) == (InvalidRequest, "not this one")


def test_a_piece_for_a_choice_that_does_not_exist_fails_its_job_alone():
    class Miscounting(FreeEngine):
        def step(self):
            return [Piece(job_id, index=7) for job_id in self.jobs]

    submit(loop := started(engine := Miscounting()), "a")
    assert "choice 7" in str(outputs_of(loop, "a")[-1].error)
    assert engine.jobs == {}


@pytest.mark.parametrize(("step", "fault"), [(lambda: [{}], "must return a list of Piece"), (sys.exit, "SystemExit")])
def test_an_engine_that_breaks_says_how(step, fault):
    engine = FreeEngine()
    engine.step = step
    submit(loop := started(engine), "a")
    assert fault in until(lambda: loop.fault)


@pytest.mark.parametrize("batched", [False, True])
def test_a_processor_that_never_returns_is_named_long_before_a_step_would_time_out(batched):
    release = threading.Event()

    class Stuck(LogitsProcessor):
        def __call__(self, tokens, logits):
            release.wait()

        @classmethod
        def batch(cls, instances, tokens, logits):
            release.wait()

    engine = FreeEngine()
    engine.step = lambda: (
        (Stuck.batch([], [], None) if batched else Stuck(None, None)(None, None)) or FreeEngine.step(engine)
    )
    submit(loop := started(engine), "a")
    try:
        assert until(lambda: loop.hang(9999, 0.1)) == "processor Stuck has not returned for 0.1 s"
        assert loop.hang(0.1, 9999) == "a step has not returned for 0.1 s"
    finally:
        release.set()
    outputs_of(loop, "a")
    until(lambda: not loop.hang(0.1, 0.1))
