"""A stream against a fake router that the test steps by hand, with the free engine as its worker."""

import asyncio
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.support.free_engine import FreeEngine, detokenize, expected
from tandem.cluster.answer import join
from tandem.cluster.gateway import stream as streams
from tandem.cluster.gateway.failover import RESET_TOKENS
from tandem.cluster.gateway.metrics import Metrics
from tandem.cluster.gateway.stream import Stream
from tandem.cluster.messages import Cause, OutputBatch
from tandem.workers import limits
from tandem.workers.config import EngineConfig
from tandem.workers.errors import DeadlineExceeded, InvalidRequest, RequestError, Unavailable
from tandem.workers.protocol import Job, Logprob, Piece
from tandem.workers.request import Request


class FakeRouter:
    def __init__(self, max_tokens, can_resume=True, parked=None, **fields):
        self.engine, self.attempts = FreeEngine(), []
        self.engine.setup(EngineConfig())
        job = Job("job", Request(prompt_token_ids=[5], **fields), (5,), max_tokens)
        self.stream = Stream(job, self, Metrics(), lambda _: None, can_resume=can_resume, parked=parked)

    async def start(self):
        self.stream.admit()
        await self.stream.start()
        return self.stream

    def submit(self, attempt, stream):
        assert not self.engine.jobs
        self.attempts.append(attempt)
        self.engine.add(pickle.loads(attempt.job))

    def cancel(self, attempt_id):
        self.engine.abort(attempt_id)

    def step(self, times=1):
        for _ in range(times):
            if self.engine.jobs:
                outputs = pickle.dumps(self.engine.step())
                self.stream.receive(OutputBatch(self.attempts[-1].id, outputs, not self.engine.jobs, "w"))

    def lose(self, cause=Cause.WORKER_LOST):
        if self.engine.jobs:
            self.engine.step()  # its outputs never arrive
            self.engine.jobs.clear()
            self.stream.recover(cause, "it died")


async def read(stream):
    return join([part async for part in stream])


@settings(max_examples=40)
@given(st.integers(1, 3), st.lists(st.tuples(st.integers(0, 25), st.sampled_from(list(Cause)[:3])), max_size=3))
def test_an_answer_has_no_gap_and_no_repeat_wherever_its_attempts_are_lost(n, losses):
    async def scenario():
        router = FakeRouter(40, n=n, logprobs=1)
        stream = await router.start()
        for steps, cause in losses:
            router.step(steps)
            router.lose(cause)
        router.step(40)
        return await read(stream), router.attempts

    answer, attempts = asyncio.run(scenario())
    for index, choice in enumerate(answer.choices):
        tokens = expected([5], 40, index=index)
        assert (choice.token_ids, choice.text) == (tokens, detokenize(tokens))
        assert [entry.token_id for entry in choice.logprobs] == tokens
    assert answer.usage.completion_tokens == 40 * n
    assert len({attempt.id for attempt in attempts}) == len(attempts)


def test_only_crashes_in_isolation_end_a_request():
    async def scenario():
        router = FakeRouter(99)
        stream = await router.start()
        for _ in range(4):
            router.step()
            router.lose(Cause.ROUTER_LOST)
            router.lose()
        assert [attempt.isolated for attempt in router.attempts[::2]] == [False, False, True, True]
        assert len((await anext(stream)).choices[0].token_ids) == 4
        with pytest.raises(RequestError, match="also when run alone: it died"):
            await anext(stream)

    asyncio.run(scenario())


def test_an_isolated_request_that_makes_progress_is_no_longer_isolated():
    async def scenario():
        router = FakeRouter(999)
        stream = await router.start()
        for _ in range(10):
            for _ in range(3):
                router.lose()
            assert router.attempts[-1].isolated
            router.step(RESET_TOKENS)
            assert not router.attempts[-1].isolated
        router.step(999)
        assert (await read(stream)).choices[0].token_ids == expected([5], 999)

    asyncio.run(scenario())


def test_an_engine_that_cannot_resume_starts_again_only_what_had_not_started():
    async def scenario():
        router = FakeRouter(9, can_resume=False)
        stream = await router.start()
        router.lose()
        router.step(2)
        router.lose()
        assert (await anext(stream)).choices[0].token_ids == expected([5], 2)
        with pytest.raises(Unavailable, match="cannot resume"):
            await anext(stream)

    asyncio.run(scenario())


def test_a_request_whose_client_lags_leaves_its_worker_and_goes_on_when_the_client_does():
    async def scenario():
        router = FakeRouter(1000, logprobs=20)
        stream = await router.start()
        router.step(1000)
        first = await anext(stream)
        assert 22 * len(first.choices[0].token_ids) <= streams.MAX_UNREAD
        assert not router.engine.jobs
        rest = asyncio.create_task(read(stream))
        while not rest.done():
            router.step()
            await asyncio.sleep(0)
        assert join([first, rest.result()]).choices[0].token_ids == expected([5], 1000)

    asyncio.run(scenario())


@pytest.mark.parametrize("can_resume", [True, False])
def test_a_stream_that_nobody_reads_is_ended_in_time(can_resume, monkeypatch):
    monkeypatch.setattr(streams, "MAX_UNREAD", 10)
    monkeypatch.setattr(limits, "MAX_UNREAD_SECONDS", 0.01)

    async def scenario():
        router = FakeRouter(1000, can_resume)
        stream = await router.start()
        router.step(9)
        await anext(stream)
        await asyncio.sleep(0.03)
        assert not stream.code
        if can_resume:
            reading = asyncio.ensure_future(anext(stream))
            await asyncio.sleep(0)
            router.step()
            await reading
        router.step(9)
        await asyncio.sleep(0.03)
        assert (stream.code, router.engine.jobs) == ("DEADLINE_EXCEEDED", {})
        with pytest.raises(DeadlineExceeded, match="read nothing"):
            await anext(stream)

    asyncio.run(scenario())


def test_a_whole_answer_is_refused_only_once_it_has_outgrown_its_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_WHOLE_ANSWER", 10)

    async def whole(tokens, **fields):
        router = FakeRouter(tokens, **fields)
        stream = await router.start()
        router.step(tokens)
        return await streams.read_whole(stream, stream)

    assert asyncio.run(whole(10)).size == 10
    for tokens, fields in [(11, {}), (6, {"n": 2}), (6, {"logprobs": 1})]:
        with pytest.raises(InvalidRequest, match=r"at most 10 .* as a stream"):
            asyncio.run(whole(tokens, **fields))


def test_past_the_count_of_parked_streams_the_oldest_ends(monkeypatch):
    monkeypatch.setattr(streams, "MAX_UNREAD", 10)
    monkeypatch.setattr(limits, "MAX_PARKED_STREAMS", 2)

    async def scenario():
        parked, started = {}, []
        for index in range(4):
            router = FakeRouter(1000, parked=parked)
            started.append(await router.start())
            router.step(9)
            if index == 1:
                await anext(started[0])  # so it is parked no longer
        assert [stream.code for stream in started] == ["", "RESOURCE_EXHAUSTED", "", ""]
        assert list(parked) == started[2:]
        with pytest.raises(RequestError, match="at most 2 answers"):
            await anext(started[1])

    asyncio.run(scenario())


def test_scores_count_as_unread_and_as_progress_but_not_as_the_first_token(monkeypatch):
    async def scenario():
        router = FakeRouter(3, prompt_logprobs=1)
        stream = await router.start()
        scores = pickle.dumps([Piece("job", prompt_logprobs=(Logprob(5, -1.0, b"a"),) * 30)])
        for _ in range(2):
            stream.receive(OutputBatch(router.attempts[0].id, scores, False, "w"))
        assert not router.engine.jobs and not stream.first_token_at
        assert len((await anext(stream)).choices[0].prompt_logprobs) == 60
        reading = asyncio.create_task(anext(stream))
        await asyncio.sleep(0)
        router.step()
        await reading
        assert stream.first_token_at
        return [pickle.loads(attempt.job).scored for attempt in router.attempts]

    monkeypatch.setattr(streams, "MAX_UNREAD", 50)
    assert asyncio.run(scenario()) == [0, 60]


@given(st.lists(st.sampled_from(["read", "a", "b"]), max_size=12))
def test_a_resume_token_covers_exactly_what_was_read_however_far_the_reader_lags(events):
    def token(progress, attempt):
        return f"{attempt} {len(progress.token_ids[0])}".encode()

    async def scenario():
        router = FakeRouter(99)
        stream = router.stream = Stream(router.stream.job, router, Metrics(), lambda _: None, resume_token=token)
        await router.start()
        made = taken = 0
        for event in events + ["read"] * len(events):
            if event != "read":
                stream.receive(OutputBatch(event, pickle.dumps(router.engine.step()), False, event))
                made += 1
            elif taken < made:
                part = await anext(stream)
                taken += len(part.choices[0].token_ids)
                assert part.resume_token == f"{part.worker_id} {taken}".encode()

    asyncio.run(scenario())
