import pytest

from benchmarks.support import free_engine
from benchmarks.support.free_engine import FreeEngine
from tandem.cluster.engine_class import DEFAULT_ENGINE, EngineCapabilities, load_engine_class
from tandem.workers.errors import StartupError, Unimplemented
from tandem.workers.protocol import Engine
from tandem.workers.request import Request

HERE = "tests.cluster.test_engine_class"


class Unfinished(Engine):
    def add(self, job): ...


class Misshapen(FreeEngine):
    honours = frozenset({"temprature"})

    def __init__(self, path): ...

    def abort(self): ...

    async def step(self): ...


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("no_colon", ["must have the form module:Class"]),
        ("no_such_module:Engine", ["cannot be imported", "No module named 'no_such_module'"]),
        (f"{HERE}:HERE", ["must be a class"]),
        (f"{HERE}:Unfinished", ["def setup(self, config", "def abort(", "def step(", "honours =", "can_resume ="]),
        (f"{HERE}:Misshapen", ["takes no arguments", "def abort(self, job_id", "def step(", "'temprature'"]),
    ],
)
def test_a_class_that_is_no_engine_is_refused_with_all_that_it_lacks(name, parts):
    with pytest.raises(StartupError) as raised:
        load_engine_class(name)
    assert [part for part in parts if part not in str(raised.value)] == []
    assert "def add(" not in str(raised.value)


def test_the_capabilities_taken_for_tandems_own_engine_are_its_true_ones():
    engine, capabilities = load_engine_class(DEFAULT_ENGINE), EngineCapabilities.of(DEFAULT_ENGINE)
    assert (engine.honours, engine.can_resume) == (capabilities.honours, capabilities.can_resume)


def test_only_fields_that_are_set_and_not_honoured_are_refused():
    capabilities = EngineCapabilities.of(free_engine.NAME)
    capabilities.check(
        Request(request_id="a", messages=[{"role": "user", "content": "hi"}], max_tokens=3, ignore_eos=False)
    )
    with pytest.raises(Unimplemented, match=r"^regex, temperature: not supported"):
        capabilities.check(Request(prompt="hi", temperature=0, regex="a", seed=1))
