"""A stream that goes on in another gateway, from what its client has received."""

import asyncio
import json
import random
import struct
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import count, cycle
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.cluster.answer import JobProgress, Received, Usage, join
from tandem.cluster.gateway import served_model
from tandem.cluster.gateway.resume import History, TokenWriter, sealed
from tandem.cluster.request_builder import parse_request
from tandem.testing.tiny_model import write_tiny_model
from tandem.workers import limits
from tandem.workers.config import EngineConfig
from tandem.workers.engine import SpeculativeEngine
from tandem.workers.errors import InvalidRequest, ModelChanged, Overloaded, Unavailable, Unimplemented
from tandem.workers.protocol import Finished, Piece, Progress
from tests.cluster.gateway.local import LocalWorker, gateway_of
from tests.workers.frontend.chat import templates
from tests.workers.frontend.chat.rig import ASK, TOOLS, Rig

DATED = "{{ strftime_now('%A %d %B %Y, %H:%M:%S.%f') }}" + templates.OPENS_THOUGHT
PLAIN = {"prompt": "the red fox", "seed": 1, "max_tokens": 24, "ignore_eos": True, "draft_tokens": 0}
CALL = {"messages": ASK, "tools": TOOLS, "tool_choice": "weather", "thinking_budget": 6, "max_tokens": 120}
MORNING = datetime(2031, 12, 31, 9)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    model = write_tiny_model(tmp_path_factory.mktemp("dated"), tokenizer=Rig(DATED).tokenizer)
    engine = SpeculativeEngine()
    engine.setup(EngineConfig(model=str(model), self_draft="off", threads=1, kv_cache_tokens=4096))
    return engine


@pytest.fixture
def worker(engine):
    yield LocalWorker(engine)
    assert engine.stats().used_blocks == 0


@pytest.fixture
def gateway(worker, engine):
    return lambda **how: gateway_of(worker, engine.preprocessor, **how)


@pytest.fixture(autouse=True)
def set_date(monkeypatch):
    """Each look at the clock finds it a day later."""

    def set_date(moment):
        days = count()
        clock = SimpleNamespace(now=lambda: moment + timedelta(next(days)))
        monkeypatch.setattr(served_model, "datetime", clock)

    set_date(MORNING)
    return set_date


async def read(gateway, fields, received=None, parts=None):
    """So many parts, or all. They are added to `received`."""
    taken, resumed = [], received if received and received.resume_token else None
    with await gateway.open(parse_request(fields), resumable=True, received=resumed) as stream:
        async for part in stream:
            taken.append(part)
            if received:
                received.add(part)
            if len(taken) == parts:
                break
    return taken


async def resumed_after_every_part(gateways, fields):
    received, parts = Received(), []
    for gateway in cycle(gateways):
        parts += await read(gateway, fields, received, 1)
        if parts[-1].usage:
            return parts
    return None


def begun(gateway, fields, parts=3):
    asyncio.run(read(gateway, fields, received := Received(), parts))
    return received


def forged(engine, gateway, fields, token_ids, **state):
    """A resume token that a real gateway would have sent, had the model written `token_ids`."""
    job = engine.preprocessor.prepare(parse_request(fields), now=MORNING)
    progress = JobProgress(job)
    progress.token_ids = [token_ids]
    vars(progress).update(state)
    return Received(TokenWriter(job, gateway.model()._digest, MORNING)(progress, f"{job.id}.1"), {0: token_ids})


@pytest.mark.parametrize(
    "fields",
    [
        PLAIN | {"logprobs": 2, "prompt_logprobs": 1, "prompt": "the red fox " * 30},
        PLAIN | {"n": 3, "ignore_eos": False, "stop_token_ids": list(range(40, 70)), "repetition_penalty": 1.5},
        PLAIN | {"max_tokens": 0, "prompt_logprobs": 0, "prompt": "a quick dog " * 60},
        {"prompt": "a", "seed": 2, "regex": r"(\d{3}é-){4}"},
        CALL | {"seed": 3, "n": 2, "stop": ["never"]},
    ],
    ids=["logprobs", "choices that end apart", "scores alone", "regex", "thought and call"],
)
def test_an_answer_is_the_same_though_it_is_resumed_after_every_part(gateway, set_date, fields):
    parts = asyncio.run(resumed_after_every_part([gateway(), gateway()], fields))
    set_date(MORNING)
    answer, truth = join(parts), join(asyncio.run(read(gateway(), fields)))
    for choice in (*answer.choices, *truth.choices):
        choice.origins = []  # they tell how a token came about, which depends on the speed
    assert answer.choices == truth.choices
    assert answer.usage.resumes == len(parts) - 1 > 0
    assert len({part.request_id for part in parts}) == 1
    for name in ("prompt_tokens", "completion_tokens", "reasoning_tokens"):
        assert getattr(answer.usage, name) == getattr(truth.usage, name)
    assert sum(choice.finish_reason is not None for part in parts for choice in part.choices) == len(truth.choices)


def test_text_that_a_stop_string_holds_back_is_neither_lost_nor_repeated(gateway, engine):
    letters = engine.preprocessor.tokenize(parse_request({"prompt": "x"})) + tuple(Rig(DATED).spelled("yz"))
    fields = PLAIN | {"max_tokens": 200, "allowed_token_ids": letters[-3:], "stop": ["xyzx", "zzzz"], "n": 2}
    parts = asyncio.run(resumed_after_every_part([gateway()], fields))
    answer = join(parts)
    assert answer.choices == join(asyncio.run(read(gateway(), fields))).choices
    assert all(choice.matched_stop for choice in answer.choices)
    assert any(choice.token_ids and not choice.text for part in parts[:-1] for choice in part.choices)


def test_an_unseeded_answer_is_one_answer_with_the_call_id_of_its_first_gateway(gateway, engine):
    answer = join(asyncio.run(resumed_after_every_part([gateway(), gateway()], CALL | {"temperature": 1})))
    [choice] = answer.choices
    job = replace(engine.preprocessor.prepare(parse_request(CALL | {"temperature": 1})), id=answer.request_id)
    at_once = JobProgress(job, engine.preprocessor.parsers(job)).record([Finished("", token_ids=choice.token_ids)])
    assert choice.message == at_once.choices[0].message
    assert choice.tool_calls[0].id


def test_a_stream_with_a_dated_template_survives_the_loss_of_its_worker(gateway, worker, set_date):
    fields = {"messages": ASK, "seed": 1, "max_tokens": 20, "ignore_eos": True, "draft_tokens": 0, "logprobs": 0}

    async def with_crashes():
        parts = []
        with await gateway().open(parse_request(fields)) as stream:
            async for part in stream:
                parts.append(part)
                if len(parts) in (3, 19):
                    worker.crash()
        return join(parts)

    answer = asyncio.run(with_crashes())
    next_day = join(asyncio.run(read(gateway(), fields)))
    set_date(MORNING)
    assert answer.choices == join(asyncio.run(read(gateway(), fields))).choices != next_day.choices
    assert answer.usage.migrations == 2


@pytest.mark.parametrize("start", ["", "\n", "  ", " \n "])
@pytest.mark.parametrize("form", ["%d %b %Y", "%B %-d, %Y, 100%% at %H:%M", "%%Y %%%Y", "", "%x %é %"])
def test_a_template_renders_at_a_fixed_time_as_transformers_does_at_that_time(start, form, monkeypatch):
    source = start + "{% if strftime_now is defined %}{{ strftime_now('%Y') | int - 1 }}{% endif %}"
    rig = Rig(f"{source}{{{{ strftime_now('{form}') }}}}{templates.PLAIN}")
    prompt, _ = rig.chat.render(parse_request({"messages": ASK}), MORNING)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: MORNING))
    assert prompt == rig.tokenizer.apply_chat_template(ASK, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize("family", templates.BY_FORMAT)
def test_a_parser_that_is_restored_at_any_token_goes_on_as_the_first_would(family):
    rig = Rig(templates.BY_FORMAT[family])
    fields = {"messages": ASK, "tools": TOOLS, "tool_choice": "required", "thinking_budget": 8, "stop": ['"}x']}
    job = rig.preprocessor.prepare(request := parse_request(fields))
    tokens = next(filter(None, (rig.sample(job, random.Random(seed), 150) for seed in range(9))))
    progress, received, parts = JobProgress(job, rig.preprocessor.parsers(job)), Received(), []
    for token in tokens:
        parts.append(part := progress.record([Piece("", token_ids=(token,))]))
        part.resume_token = TokenWriter(progress.job, lambda: b"", MORNING)(progress, f"{progress.job.id}.1")
        received.add(part)
        progress = History.read(received, request).restore(rig.preprocessor, replace(job, id="a" * 32))
    answer, truth = join([*parts, progress.record([Finished("", token_ids=(rig.end,))])]), rig.answer(job, tokens)
    assert (answer.choices, answer.usage.reasoning_tokens) == (truth.choices, truth.usage.reasoning_tokens)
    assert json.loads(answer.choices[0].tool_calls[0].arguments) is not None


@pytest.mark.parametrize(
    "other", [{"weights": "new"}, {"quantize": "int8"}, {"revision": "b"}, {"max_context": 20}, {"device": "cuda"}]
)
def test_a_resume_onto_other_weights_is_refused_by_name(gateway, other):
    with pytest.raises(ModelChanged, match="model: 'tiny' has other weights"):
        asyncio.run(read(gateway(**other), PLAIN, begun(gateway(), PLAIN)))


def test_settings_that_change_no_answer_do_not_stand_in_the_way(gateway):
    assert asyncio.run(read(gateway(draft="none", model="/elsewhere"), PLAIN, begun(gateway(), PLAIN)))[-1].usage


def test_a_gateway_that_does_not_know_its_weights_yet_asks_for_patience(gateway):
    starting = gateway(weights="")
    starting.model().link.serving = False
    with pytest.raises(Unavailable, match="no ready worker"):
        asyncio.run(read(starting, PLAIN, begun(gateway(), PLAIN)))


def test_an_engine_that_cannot_resume_gives_no_token_and_takes_none(gateway):
    assert not begun(gateway(can_resume=False), PLAIN).resume_token
    with pytest.raises(Unimplemented, match="cannot resume"):
        asyncio.run(read(gateway(can_resume=False), PLAIN, begun(gateway(), PLAIN)))


@pytest.mark.parametrize(
    ("changed", "said"),
    [
        ({"prompt": "another"}, "request: must be the one that began"),
        ({"n": 2}, "resume_token: .* n of 2"),
        ({"max_tokens": 3}, "choices: choice 0 can have at most 2"),
        ({"prompt_logprobs": 0}, "resume_token: the request gives"),
        ({"processors": ["absent"]}, "absent"),
    ],
)
def test_a_resumed_request_is_checked_like_any_other(gateway, changed, said):
    with pytest.raises(InvalidRequest, match=said):
        asyncio.run(read(gateway(), PLAIN | changed, begun(gateway(), PLAIN)))


@pytest.mark.parametrize(
    ("token_ids", "said"),
    [
        ({0: [1, 2]}, "had 3 token ids"),
        ({0: [1, 2, 3], 1: [4]}, "index must be below n"),
        ({0: [1, 2, 2**32 - 1]}, "below the vocabulary's size"),
        ({0: [1, 2, 3]}, "the token ids that were received"),
    ],
)
def test_token_ids_that_do_not_fit_are_refused(gateway, token_ids, said):
    with pytest.raises(InvalidRequest, match=f"choices: .*{said}"):
        asyncio.run(read(gateway(), PLAIN, replace(begun(gateway(), PLAIN), token_ids=token_ids)))


def test_the_token_ids_of_two_choices_cannot_change_places(gateway):
    received = begun(gateway(), fields := PLAIN | {"n": 2})
    first, second = received.token_ids.values()
    assert len(first) == len(second)
    with pytest.raises(InvalidRequest, match="each choice's own"):
        asyncio.run(read(gateway(), fields, replace(received, token_ids={0: second, 1: first})))


def test_a_token_with_any_bit_changed_is_refused(gateway):
    received, request = begun(gateway(), PLAIN), parse_request(PLAIN)
    size = len(received.resume_token)
    for bit in range(8 * size):
        token = (int.from_bytes(received.resume_token) ^ 1 << bit).to_bytes(size)
        with pytest.raises(InvalidRequest, match=r"resume_token: .* unchanged"):
            History.read(replace(received, resume_token=token), request)


@pytest.mark.parametrize(
    "fields",
    [
        PLAIN | {"stop": ["e t", "<eos>"], "ignore_eos": False, "bad_words": ["fox"], "frequency_penalty": 1},
        {"prompt": "a", "regex": r"(?s:.){3,}", "logprobs": 1, "min_tokens": 5},
        {"messages": ASK, "thinking_budget": 3, "stop": ["x"], "skip_special_tokens": False},
        CALL | {"tool_choice": "auto", "stop": ['"']},
    ],
    ids=["plain", "regex", "thought", "tools"],
)
def test_any_forged_history_is_continued_or_refused_as_invalid(gateway, engine, fields):
    """Among them are histories that no model would write: past their end, inside a character, or with stray markers."""
    second, rig = gateway(), Rig(DATED)
    texts = ("<eos>", "<think>", "</think>", "</think><tool_call>\n", "</tool_call>", '{"name": "time"', "e t", "}")
    runs = st.sampled_from([rig.ids(text) for text in texts]) | st.integers(0, len(rig.tokenizer) - 1).map(
        lambda t: [t]
    )

    @settings(max_examples=25)
    @given(st.lists(runs, max_size=8), st.sampled_from([0, 3, 2**31 - 1]))
    def check(runs, text_length):
        ids = [token for run in runs for token in run]
        asked = fields | {"seed": 1, "max_tokens": len(ids) + 6}
        received = forged(engine, second, asked, ids.copy(), text_lengths=[text_length])
        try:
            parts = asyncio.run(asyncio.wait_for(read(second, asked, received), 60))
        except InvalidRequest:
            return
        assert len(ids) < parts[-1].usage.completion_tokens <= len(ids) + 6

    check()


def test_a_forged_history_cannot_outgrow_the_context_in_the_gateway_or_on_the_worker(gateway, engine):
    fields, context = {"prompt_token_ids": [5]}, engine.preprocessor.max_context
    with pytest.raises(InvalidRequest, match=f"at most {context - 2} token ids"):
        asyncio.run(read(gateway(), fields, forged(engine, gateway(), fields, [5] * (context - 1))))
    job = engine.preprocessor.prepare(parse_request(fields))
    with pytest.raises(InvalidRequest, match=f"fewer than {context - 1} token ids"):
        engine.add(replace(job, max_tokens=2 * context, progress=(Progress((5,) * context),)))


@pytest.mark.parametrize(
    ("fields", "text"),
    [({"prompt": "a", "regex": "[0-9]{9}"}, "12x4"), (CALL, 'hm</think><tool_call>\n{"name": "rm", "arguments": {')],
)
def test_a_forged_history_that_breaks_the_grammar_gets_no_token(gateway, engine, fields, text):
    received = forged(engine, gateway(), fields, Rig(DATED).ids(text))
    before = list(received.token_ids[0])
    with pytest.raises(InvalidRequest, match="the output so far breaks it"):
        asyncio.run(read(gateway(), fields, received))
    assert received.token_ids[0] == before


def test_the_time_to_parse_a_history_is_bounded(gateway, engine, monkeypatch):
    monkeypatch.setattr(limits, "MAX_REPLAY_SECONDS", 0)
    with pytest.raises(InvalidRequest, match="within 0 s of CPU time"):
        asyncio.run(read(gateway(), CALL, forged(engine, gateway(), CALL, [5] * 100)))


def test_a_resume_has_no_claim_on_a_full_queue_and_none_on_the_ids_of_its_first_attempts(gateway, worker):
    received = begun(gateway(), PLAIN)
    worker.refusals = 1
    with pytest.raises(Overloaded):
        asyncio.run(read(gateway(), PLAIN, received))
    asyncio.run(read(gateway(), PLAIN, received))
    assert len({attempt.id for attempt in worker.attempts}) == 3


def test_a_resume_names_the_attempt_that_gave_its_last_part(gateway, worker):
    async def scenario():
        with await gateway().open(parse_request(PLAIN), resumable=True) as stream:
            (received := Received()).add(await anext(stream))
            worker.crash()
            while len(received.token_ids[0]) < 6:
                received.add(await anext(stream))
        for _ in range(2):
            await read(gateway(), PLAIN, received, 1)

    asyncio.run(scenario())
    ids = [attempt.id for attempt in worker.attempts]
    assert [attempt.replaces for attempt in worker.attempts] == ["", "", ids[1], ids[2]]


def test_no_metric_is_taken_from_a_clients_counts(gateway, engine):
    second = gateway()
    received = forged(engine, second, PLAIN, [5] * 4, usage=Usage(*[10**6] * 9))
    asyncio.run(read(second, PLAIN, received))
    usage = second.shared.metrics.of("tiny").usage
    assert (usage.completion_tokens, usage.cached_tokens, usage.drafted_tokens, usage.resumes) == (20, 0, 0, 1)


def test_a_forged_token_is_refused_or_gives_an_answer_within_the_limits(gateway):
    fields, second = PLAIN | {"prompt": None, "messages": ASK, "max_tokens": 5, "n": 2, "prompt_logprobs": 0}, gateway()
    sound = begun(gateway(), fields)

    @settings(max_examples=150)
    @given(st.integers(0, len(sound.resume_token) - 8), st.sampled_from([0, 1, 2, 255, 2**31 - 1, 2**32 - 1]))
    def check(place, value):
        token = bytearray(sound.resume_token)
        token[place : place + 4] = struct.pack("<I", value)
        received = Received(sealed(bytes(token[:-4])), {index: list(ids) for index, ids in sound.token_ids.items()})
        try:
            asyncio.run(read(second, fields, received))
        except (InvalidRequest, ModelChanged):
            return
        assert max(map(len, received.token_ids.values())) == 5

    check()
