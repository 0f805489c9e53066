import contextlib
import json
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import psutil
import pytest

from tandem.workers.errors import InvalidRequest
from tandem.workers.processors.grammar import compiler, guard, guided
from tandem.workers.processors.vocabulary import vocabulary_of
from tests.workers.harness import COUNT, ask, make_engine
from tests.workers.processors.rows import byte_level, check

SLOW = {"type": "integer", "multipleOf": 99999989}


def guard_process():
    own = compiler.guard_of(vocabulary_of(byte_level()))
    own.start()
    return psutil.Process(own._server[0].pid)


def until(condition):
    while not condition():
        time.sleep(0.005)


@pytest.mark.parametrize(
    "fields",
    [
        {"grammar": "\n" * 200_000 + 'root ::= "a"'},
        {"grammar": " \n" * 100_000 + 'start: "a"'},
        {"json_schema": json.dumps({"$schema": [{}] * 30_000})},
    ],
    ids=["gbnf", "lark", "schema"],
)
def test_what_was_quadratic_fits_the_guard_at_ten_times_the_size(fields):
    assert check(**fields)


def test_a_constraint_is_translated_once_and_only_under_the_guard(tiny_model, monkeypatch):
    def from_grammar(*_):
        raise AssertionError("translated outside the guard")

    engine, tasks, run = make_engine(tiny_model, "none"), [], guard.Guard.run
    monkeypatch.setattr(guided.Grammar, "translate", staticmethod(from_grammar))
    monkeypatch.setattr(guard.Guard, "run", lambda *arguments: tasks.append(arguments[1]) or run(*arguments))
    fields = {"prompt": COUNT, "grammar": 'root ::= "once"'}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: check(engine.preprocessor.model_info, grammar=fields["grammar"]), range(4)))
    assert [choice.text for choice in ask(engine, **fields, n=2).choices] == ["once"] * 2
    assert tasks == ["translate"]


def test_the_work_stops_when_its_client_leaves():
    left, process = threading.Event(), guard_process()
    until(lambda: not process.children())
    with ThreadPoolExecutor(1, initializer=guard.client_left.set, initargs=(left,)) as pool:
        work = pool.submit(check, json_schema=json.dumps(SLOW))
        until(process.children)
        [child], seconds = process.children(), 0
        left.set()
        with pytest.raises(CancelledError):
            work.result()
    with contextlib.suppress(psutil.NoSuchProcess):
        while True:
            seconds = sum(child.cpu_times()[:2])
            time.sleep(0.005)
    assert seconds < guard.CPU_SECONDS / 2


def test_a_grammar_that_names_a_token_is_compiled_under_the_guard_too():
    rules = "".join(f"a{i}: a{i + 1}\n" for i in range(15_000))
    with pytest.raises(InvalidRequest, match="chains of references"):
        check(grammar=f'start: <[300]> a0\n{rules}a15000: "a"')


def test_a_guard_whose_process_was_killed_starts_another():
    (process := guard_process()).kill()
    until(lambda: process.status() == psutil.STATUS_ZOMBIE)
    assert check(regex="after a kill")


def test_a_schema_that_is_too_costly_to_relax_keeps_its_shape(monkeypatch):
    run = guard.Guard.run

    def over_limit_at_first(self, task, schemas, shapes_only):
        if not shapes_only:
            raise guard.OverLimit
        return run(self, task, schemas, shapes_only)

    monkeypatch.setattr(guard.Guard, "run", over_limit_at_first)
    schema = {"properties": {"a": {"type": "string", "pattern": "b"}}}
    assert compiler.relaxed(vocabulary_of(byte_level()), [schema]) == [
        ({"properties": {"a": {"type": "string"}}}, ["pattern"])
    ]
