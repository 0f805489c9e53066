"""The official `openai` package, unmodified, against a real server."""

import json
import math
import socket
from typing import Literal
from urllib.parse import urlsplit

import jsonschema
import openai
import pytest
import requests
from pydantic import BaseModel, Field

from benchmarks.support.server import until
from tandem.cluster.answer import Answer, Choice
from tandem.cluster.api.openai.bodies import ChatBody, CompletionBody
from tandem.cluster.api.openai.errors import describe
from tandem.cluster.api.openai.replies import ChatReply
from tandem.workers import errors, limits
from tandem.workers.protocol import Logprob
from tandem.workers.request import TEMPLATE_FIELDS, TOOL_FIELDS, Request
from tests.servers import CONTEXT, MODEL, user

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the SDK, of /v1/completions

COUNT = "1, 2, 3, 4, 5,"
ASK = user("Name a fruit.")


def chat(api, messages=ASK, extra=None, **fields):
    fields = {"max_completion_tokens": 8, "temperature": 0} | fields
    return api.chat.completions.create(model=MODEL, messages=messages, extra_body=extra, **fields)


def complete(api, prompt=COUNT, extra=None, **fields):
    return api.completions.create(model=MODEL, prompt=prompt, extra_body=extra, **{"temperature": 0} | fields)


def saying(text):
    return {"processors": [{"name": "say", "params": {"text": text}}]}


def test_a_seeded_request_gives_the_same_tokens_through_every_api(api, client, llm):
    asked = {"seed": 7, "temperature": 0.9, "n": 2, "max_tokens": 16, "frequency_penalty": 0.5}
    own = {"min_p": 0.02, "processors": {"no_repeat_ngram": {"size": 2}}}
    over_http = api.chat.completions.create(
        model=MODEL, messages=ASK, **asked, extra_body={**own, "return_token_ids": True}
    )
    tokens = [choice.token_ids for choice in over_http.choices]
    assert tokens[0] != tokens[1]
    for caller in (client, llm):
        answer = caller.chat(ASK, **asked, **own)
        assert [choice.token_ids for choice in answer.choices] == tokens
        assert [choice.text for choice in answer.choices] == [choice.message.content for choice in over_http.choices]


def test_every_field_of_a_request_can_be_set_over_http():
    in_tool_choice, of_chat = "allowed_tools", {"messages", "thinking_budget", *TEMPLATE_FIELDS, *TOOL_FIELDS}
    assert Request.model_fields.keys() - ChatBody.model_fields.keys() == {"prompt", "prompt_token_ids", in_tool_choice}
    assert Request.model_fields.keys() - CompletionBody.model_fields.keys() == {"prompt_token_ids", *of_chat}


def test_the_model_is_listed_and_health_is_good(api, smol_server):
    assert [model.id for model in api.models.list()] == [MODEL]
    assert api.models.retrieve(MODEL).max_model_len == CONTEXT
    assert requests.get(f"{smol_server.http}/health").status_code == 200
    with pytest.raises(openai.NotFoundError):
        api.models.retrieve("gpt-4o")


def test_streamed_choices_join_to_the_whole_answer_and_usage_comes_last(api):
    asked = {"n": 2, "seed": 3, "temperature": 1, "logprobs": True}
    whole = chat(api, **asked)
    *chunks, last = chat(api, **asked, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        own = [piece for chunk in chunks for piece in chunk.choices if piece.index == choice.index]
        assert [piece.delta.role for piece in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert "".join(piece.delta.content or "" for piece in own) == choice.message.content
        assert [entry for piece in own for entry in piece.logprobs.content] == choice.logprobs.content
    assert {chunk.usage for chunk in chunks} == {None}
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


def test_a_stream_is_server_sent_events_that_end_with_done(smol_server):
    body = {"prompt": COUNT, "max_tokens": 3, "stream": True, "stream_options": {"continuous_usage_stats": True}}
    reply = requests.post(f"{smol_server.http}/v1/completions", json=body | {"temperature": 0})
    *events, done, rest = reply.text.split("\n\n")
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert (done, rest) == ("data: [DONE]", "")
    assert json.loads(events[-1].removeprefix("data: "))["usage"]["completion_tokens"] == 3


def test_emoji_and_chinese_stream_as_whole_characters(api):
    text = "你好 🦊🎉 世界\u2028é"
    chunks = chat(api, extra=saying(text), max_completion_tokens=40, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text


def test_logprobs_are_the_models_own_and_join_to_the_answer(api, client):
    asked = {"max_tokens": 12, "prediction": "Pear pie."}
    [choice] = chat(api, extra=saying("Pear pie.") | {"prediction": "Pear pie."}, logprobs=True, top_logprobs=3).choices
    [same] = client.chat(ASK, **asked, **saying("Pear pie."), logprobs=3, draft_tokens=0, temperature=0).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content == "Pear pie."
    assert [entry.logprob for entry in entries] == pytest.approx([each.logprob for each in same.logprobs[:-1]])
    assert {len(entry.top_logprobs) for entry in entries} == {3}


def test_a_logprob_of_minus_infinity_is_still_valid_json():
    never = Logprob(5, -math.inf, b"\xf0")
    part = Answer(choices=[Choice(token_ids=[5], logprobs=[Logprob(5, -math.inf, b"a", (never,))])])
    body = ChatBody.model_validate({"messages": ASK, "logprobs": True})
    for payload in (ChatReply(body, "m", ()).whole(part), *ChatReply(body, "m", ()).chunks(part, 1)):
        [entry] = json.loads(json.dumps(payload, allow_nan=False))["choices"][0]["logprobs"]["content"]
        assert entry["logprob"] == entry["top_logprobs"][0]["logprob"] == -9999


def test_stop_max_tokens_and_logit_bias_shape_a_completion(api, client):
    [stopped], [cut] = complete(api, stop="8").choices, complete(api).choices
    assert (stopped.text, stopped.finish_reason) == (" 6, 7, ", "stop")
    assert (cut.text, cut.finish_reason) == (client.generate(COUNT, temperature=0, max_tokens=16).text, "length")
    [fox] = client.tokenize(" fox")
    assert complete(api, max_tokens=2, logit_bias={str(fox): 100}).choices[0].text == " fox fox"


def test_a_completion_takes_several_prompts_token_ids_and_echo(api, client):
    prompts = [COUNT, "a, b, c,"]
    expected = [text + client.generate(text, temperature=0, max_tokens=4).text for text in prompts for _ in range(2)]
    whole = complete(api, prompts, n=2, max_tokens=4, echo=True)
    assert [choice.text for choice in whole.choices] == expected
    assert whole.usage.completion_tokens == 16
    ids, texts = [client.tokenize(text) for text in prompts], [""] * 4
    *chunks, last = complete(
        api, ids, n=2, max_tokens=4, echo=True, stream=True, stream_options={"include_usage": True}
    )
    for chunk in chunks:
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert (texts, last.usage.prompt_tokens) == (expected, sum(map(len, ids)))


def test_a_completions_logprobs_come_in_columns(api):
    [choice] = complete(api, max_tokens=4, logprobs=2).choices
    columns = choice.logprobs
    assert "".join(columns.tokens) == choice.text
    assert columns.text_offset == [len("".join(columns.tokens[:i])) for i in range(4)]
    assert [max(top.values()) for top in columns.top_logprobs] == columns.token_logprobs


def test_text_parts_and_the_developer_role_give_the_same_prompt_as_plain_messages(api, client):
    parts = [{"type": "text", "text": "Name a fruit."}, {"type": "text", "text": "Be brief."}]
    answer = chat(api, [{"role": "developer", "content": "Be kind."}, {"role": "user", "content": parts}])
    plain = [{"role": "system", "content": "Be kind."}, *user("Name a fruit.\nBe brief.")]
    assert answer.usage.prompt_tokens == len(client.tokenize(plain))
    assert answer.choices[0].message.content == client.chat(plain, temperature=0, max_tokens=8).text


def test_usage_counts_cached_and_accepted_tokens(api):
    messages = user("Tell me about the sea. " * 8)
    text = chat(api, messages, max_completion_tokens=16).choices[0].message.content
    prediction = {"type": "content", "content": text}
    again = chat(api, messages, {"draft_tokens": 4}, max_completion_tokens=16, prediction=prediction)
    assert again.choices[0].message.content == text
    assert again.usage.completion_tokens_details.accepted_prediction_tokens >= 8
    assert 0 < again.usage.prompt_tokens_details.cached_tokens < again.usage.prompt_tokens


class Fruit(BaseModel):
    name: str = Field(max_length=12)
    colour: Literal["red", "green", "é"]
    seeds: int = Field(ge=0, le=99)


def test_parse_returns_an_instance_of_a_pydantic_class_whole_or_streamed(api):
    asked = {"model": MODEL, "messages": ASK, "response_format": Fruit, "temperature": 0}
    fruit = api.chat.completions.parse(**asked).choices[0].message.parsed
    assert isinstance(fruit, Fruit)
    with api.chat.completions.stream(**asked) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == fruit


def test_json_object_admits_any_object_and_nothing_else(api):
    def answer(wish):
        asked = {"response_format": {"type": "json_object"}, "max_completion_tokens": 20}
        return chat(api, extra=saying(wish), **asked).choices[0].message.content

    assert json.loads(answer('{"a": [1, null]}')) == {"a": [1, None]}
    assert answer("[1]").startswith("{")


def test_tandems_own_fields_go_in_the_body(api):
    assert chat(api, extra={"regex": "(yes|no)!"}).choices[0].message.content in ("yes!", "no!")
    assert "7" not in complete(api, extra={"bad_words": ["7"], "min_p": 0.1, "top_k": 5}).choices[0].text
    schema = {"enum": [1.5, None]}
    jsonschema.validate(json.loads(chat(api, extra={"json_schema": schema}).choices[0].message.content), schema)
    assert chat(api, extra={"request_id": "mine"}).id == "mine"


def test_what_cannot_change_an_answer_is_accepted(api):
    harmless = {"user": "u", "store": False, "metadata": {"a": "b"}, "modalities": ["text"], "audio": None, "n": None}
    assert chat(api, **harmless).choices[0].message.content == chat(api).choices[0].message.content


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
UNIQUE = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param", "said"),
    [
        ({"reasoning_effort": "hard"}, "reasoning_effort", "must be one of"),
        ({"functions": [{"name": "f"}]}, "functions", "use tools"),
        ({"temprature": 1}, "temprature", "not supported"),
        ({"messages": IMAGE}, "messages.0.content", "image_url"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "user"}]}, "messages.0.content", "only an assistant's"),
        ({"messages": user("word " * CONTEXT)}, "messages", f"context of {CONTEXT}"),
        ({"temperature": -1}, "temperature", "-1"),
        ({"max_completion_tokens": 0}, "max_completion_tokens", "(got 0)"),
        ({"max_tokens": 3}, "max_completion_tokens", "differs"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"logit_bias": {"10000000": 1}}, "logit_bias", "10000000"),
        ({"response_format": UNIQUE}, "response_format", "uniqueItems"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "regex", "response_format"),
        ({"processors": ["sey"]}, "processors", "did you mean 'say'"),
    ],
)
def test_a_bad_request_gets_400_that_names_its_parameter_before_any_piece(api, stream, fields, param, said):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(api, extra=fields, stream=stream)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")
    assert said in caught.value.body["message"]


def test_error_codes_are_those_that_clients_look_for(api):
    with pytest.raises(openai.BadRequestError) as long:
        complete(api, "word " * CONTEXT)
    with pytest.raises(openai.NotFoundError) as unknown:
        chat(api, extra={"model": "gpt-4o"})
    assert (long.value.code, unknown.value.code) == ("context_length_exceeded", "model_not_found")
    kinds = (errors.Unimplemented, errors.Overloaded, errors.Unavailable, errors.DeadlineExceeded)
    assert [describe(kind("x"))[0] for kind in kinds] == [400, 429, 503, 504]


@pytest.mark.parametrize(
    ("data", "content_type", "status"),
    [
        (b"{", "application/json", 400),
        (b"[]", "application/json", 400),
        (b"\xff", "application/json", 400),
        (b"[" * 100_000, "application/json", 400),
        (b'{"prompt": "\\ud800"}', "application/json", 400),
        (b'{"prompt": "a", "top_p": NaN}', "application/json", 400),
        (b'{"prompt": "a", "json_schema": {"const": NaN}}', "application/json", 400),
        (b'{"prompt": [2000000000], "echo": true}', "application/json", 400),
        (b'{"prompt": "a"}', "text/plain", 415),
        (b'{"prompt": "%s"}' % (b"a" * 6_000_000), "application/json", 400),
        (b" " * (limits.MAX_MESSAGE_BYTES + 1), "application/json", 413),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_body_that_cannot_be_read_is_refused_in_openais_shape(smol_server, data, content_type, status):
    reply = requests.post(f"{smol_server.http}/v1/completions", data, headers={"content-type": content_type})
    assert reply.status_code == status
    assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
    assert len(reply.text) < 600


def test_an_unknown_route_is_refused_in_openais_shape(api):
    with pytest.raises(openai.NotFoundError, match="/v1/embeddings"):
        api.embeddings.create(model=MODEL, input="a")


@pytest.mark.parametrize("stream", [False, True])
def test_a_processor_that_fails_at_once_gets_500_with_its_name(api, stream):
    with pytest.raises(openai.InternalServerError, match="fail_after"):
        chat(api, extra={"processors": {"fail_after": {"tokens": 0}}}, stream=stream)


def test_a_failure_in_mid_stream_is_raised_by_the_sdk(api):
    failing = {"processors": {"fail_after": {"tokens": 30}}, "ignore_eos": True}
    stream = complete(api, extra=failing, max_tokens=50, stream=True)
    with pytest.raises(openai.APIError, match="fail_after"):
        list(stream)


@pytest.mark.parametrize("stream", [False, True])
def test_the_work_stops_when_the_client_disconnects(smol_server, client, stream):
    # Left to run, these choices take far longer than the test waits.
    body = json.dumps({"prompt": ["a", "b"], "n": 32, "max_tokens": 1000, "ignore_eos": True, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    address = urlsplit(smol_server.http)
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        until(lambda: client.status().workers[0].used_blocks)
        if stream:
            assert connection.recv(100).startswith(b"HTTP/1.1 200")
    until(smol_server.is_idle, seconds=30)
    assert "Traceback" not in smol_server.log()
