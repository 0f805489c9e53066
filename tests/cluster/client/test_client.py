"""`Client`, `AsyncClient` and `LLM`: the same calls, with the same results and errors."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

import pytest
from pydantic import BaseModel, Field, RootModel, field_validator
from typing_extensions import TypedDict

import tandem
from benchmarks.support.server import until
from tandem.cluster.request_builder import build_request
from tests.servers import CONTEXT, user

COUNT = "1, 2, 3, 4, 5,"
ENDLESS = {"n": 64, "ignore_eos": True}  # left to run, it takes far longer than a test waits


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    age: int = Field(ge=0, le=30)


@pytest.fixture(params=["client", "llm"])
def caller(request):
    return request.getfixturevalue(request.param)


def test_importing_tandem_and_its_clients_loads_nothing_heavy():
    code = (
        "import sys, tandem; bare = set(sys.modules); [getattr(tandem, name) for name in tandem.__all__];"
        "print(sorted(bare & {'grpc', 'pydantic'}), sorted(set(sys.modules) & {'torch', 'ray', 'transformers'}))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[] []\n"


def test_text_token_ids_and_messages_are_all_inputs(caller):
    asked = {"temperature": 0, "max_tokens": 6}
    assert caller.generate(COUNT, **asked).text == caller.generate(caller.tokenize(COUNT), **asked).text == " 6, 7,"
    assert caller.chat("Hi", **asked).token_ids == caller.generate(caller.tokenize(user("Hi")), **asked).token_ids


def test_a_stream_joins_to_the_whole_answer(caller):
    asked = {"seed": 1, "n": 2, "max_tokens": 8, "logprobs": 1, "draft_tokens": 0}
    whole = caller.generate(COUNT, **asked)
    with caller.stream(COUNT, **asked) as stream:
        pieces = list(stream)
    assert stream.result().choices == whole.choices
    assert "".join(c.text for piece in pieces for c in piece.choices if c.index == 1) == whole.choices[1].text
    assert pieces[-1].usage.completion_tokens == whole.usage.completion_tokens == 16


def test_a_pydantic_class_comes_back_parsed(caller):
    pet = caller.chat("Invent a pet.", schema=Pet, temperature=0).parsed
    assert isinstance(pet, Pet)
    assert caller.stream(user("Invent a pet."), schema=Pet, temperature=0).result().parsed == pet


def test_a_class_admits_no_key_that_parsing_would_drop():
    @dataclass
    class Toy:
        name: str

    class Vet(TypedDict):
        name: str

    class Notes(BaseModel, extra="allow"):
        date: str

    class Home(BaseModel):
        pets: RootModel[list[Pet]]
        toy: Toy
        vet: Vet
        notes: Notes
        meals: dict[str, int]
        neighbour: "Home | None"

    definitions = json.loads(build_request("a", {}, Home).json_schema)["$defs"]
    extras = {name: part["additionalProperties"] for name, part in definitions.items() if "properties" in part}
    assert extras == {"Home": False, "Pet": False, "Toy": False, "Vet": False, "Notes": True}
    assert definitions["Home"]["properties"]["meals"]["additionalProperties"] == {"type": "integer"}


def test_an_answer_that_cannot_be_parsed_says_why_and_is_kept(client):
    class Picky(Pet):
        @field_validator("age")
        @classmethod
        def refuse(cls, age):
            raise ValueError("too old")

    with pytest.raises(tandem.ParseError, match="cut off after 3 tokens") as caught:
        client.chat("A pet?", schema=Pet, max_tokens=3)
    assert caught.value.completion.text.startswith("{")
    with pytest.raises(tandem.ParseError, match="age: too old"):
        client.chat("A pet?", schema=Picky)


def test_processors_are_listed_and_named_in_each_form(caller):
    class Params(BaseModel):
        text: str

    [say] = [info for info in caller.processors() if info.name == "say"]
    assert say.params_schema["required"] == ["text"]
    for form in ({"say": {"text": "é!"}}, {"say": Params(text="é!")}, [{"name": "say", "params": {"text": "é!"}}]):
        assert caller.generate("a", processors=form).text == "é!"


@pytest.mark.parametrize(
    ("prompt", "options", "kind", "said"),
    [
        ("", {}, tandem.InvalidRequest, "prompt"),
        (["a", "b"], {}, tandem.InvalidRequest, "list of texts"),
        (b"ab", {}, tandem.InvalidRequest, "must be a text"),
        ("a", {"temprature": 1}, tandem.InvalidRequest, "temprature"),
        ("a", {"schema": {"type": "object"}}, tandem.InvalidRequest, "json_schema"),
        ("a", {"processors": {"say": {"text": object()}}}, tandem.InvalidRequest, "plain JSON"),
        ("a " * CONTEXT, {}, tandem.InvalidRequest, f"context of {CONTEXT}"),
        ("a", {"processors": {"fail_after": {"tokens": 1}}, "min_tokens": 5}, tandem.ProcessorError, "fail_after"),
    ],
    ids=range(8),
)
def test_a_fault_raises_its_own_exception_from_a_call_and_from_a_stream(caller, prompt, options, kind, said):
    with pytest.raises(kind, match=said):
        caller.generate(prompt, **options)
    with pytest.raises(kind, match=said):
        caller.stream(prompt, **options).result()


def test_a_failed_stream_never_passes_for_a_whole_answer(caller):
    stream = caller.stream("a", processors={"fail_after": {"tokens": 2}}, min_tokens=5)
    for _ in range(2):
        with pytest.raises(tandem.ProcessorError):
            stream.result()


def test_a_deadline_and_a_missing_server_have_their_own_exceptions(smol_server):
    with tandem.Client(smol_server.grpc, timeout=0.2) as hasty, pytest.raises(tandem.DeadlineExceeded):
        hasty.generate("a", **ENDLESS)
    until(smol_server.is_idle, seconds=30)
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        with pytest.raises(tandem.Unavailable, match="start one with `tandem serve`"):
            tandem.Client(f"127.0.0.1:{taken.getsockname()[1]}").status()
    with pytest.raises(tandem.TandemError, match="gRPC host and port"):
        tandem.Client(smol_server.http)


def test_leaving_a_stream_cancels_its_work(smol_server, client):
    for _ in client.stream("a", **ENDLESS):
        assert not smol_server.is_idle()
        break
    until(smol_server.is_idle, seconds=30)


def test_the_async_client_has_the_same_calls(smol_server, client):
    remote = tandem.AsyncClient(smol_server.grpc)  # made outside any event loop

    async def use():
        async with remote:
            counted, pet = await asyncio.gather(
                remote.generate(COUNT, temperature=0, max_tokens=6), remote.chat("A pet?", schema=Pet)
            )
            stream = remote.stream(COUNT, temperature=0, max_tokens=6)
            assert "".join([piece.text async for piece in stream]) == (await stream.result()).text == counted.text
            assert isinstance(pet.parsed, Pet)
            assert await remote.tokenize(COUNT) == client.tokenize(COUNT)
            assert await remote.processors() == client.processors()
            with pytest.raises(tandem.InvalidRequest, match="nope"):
                await remote.stream("a", processors=["nope"]).result()
            async with remote.stream("a", **ENDLESS) as endless:
                await anext(endless)
                assert (await remote.status()).workers[0].running_requests == 1
            await asyncio.to_thread(until, smol_server.is_idle, seconds=30)

    asyncio.run(use())


def test_batches_threads_and_interleaved_streams_share_an_llm_without_changing_answers(llm):
    prompts, asked = [COUNT, "a, b, c,", user("Hi")], {"seed": 5, "max_tokens": 6}
    alone = [llm.generate(prompt, **asked).token_ids for prompt in prompts]
    assert [each.token_ids for each in llm.generate_many(prompts, **asked)] == alone
    streams = [llm.stream(prompt, **asked) for prompt in prompts]
    assert [stream.result().token_ids for stream in reversed(streams)] == alone[::-1]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: llm.generate(prompt, **asked).token_ids, prompts)) == alone
    with pytest.raises(tandem.InvalidRequest, match=r"prompts\[1\]"):
        llm.generate_many(["a", ""])


def test_an_llm_is_usable_after_ctrl_c_and_after_a_stream_is_left(llm, monkeypatch, request):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    target = llm._engine.target
    forward = target.forward
    next(llm.stream("a", ignore_eos=True))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(target, "forward", lambda batch: (os.kill(os.getpid(), signal.SIGINT), forward(batch))[1])
        llm.generate("b", ignore_eos=True, max_tokens=50)
    assert llm.generate(COUNT, temperature=0, max_tokens=2).text == " 6"
    assert llm._engine.stats().used_blocks == 0


def test_an_llm_takes_a_draft_and_refuses_work_once_closed(tiny_model, tiny_draft):
    with tandem.LLM(tiny_model, draft=tiny_draft, kv_cache_tokens=256, threads=1) as tiny:
        assert tiny.generate("red fox", draft_tokens=3, max_tokens=20, ignore_eos=True).usage.drafted_tokens > 0
        stream = tiny.stream("red fox")
    for call in (stream.result, lambda: tiny.generate("a")):
        with pytest.raises(tandem.Unavailable, match="closed"):
            call()
    with pytest.raises(tandem.StartupError, match="max_contxt"):
        tandem.LLM(tiny_model, max_contxt=5)
