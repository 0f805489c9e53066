"""`tandem batch` on the lines of OpenAI's Batch API."""

import pytest
import requests
from openai.types import Completion
from openai.types.chat import ChatCompletion
from typer.testing import CliRunner

from tandem.cluster.cli import app
from tests.cluster.cli.test_batch import records, write
from tests.servers import MODEL, user

CHAT = {"model": MODEL, "messages": user("Say hi."), "max_completion_tokens": 20, "temperature": 0, "logprobs": True}
SCORES = {"prompt": ["1, 2,", [5, 6, 7]], "n": 2, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
IDS = {"prompt": "1, 2,", "max_tokens": 2, "temperature": 0, "return_token_ids": True}


def line(name, body=CHAT, **others):
    url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return {"custom_id": name, "method": "POST", "url": url, "body": body} | others


@pytest.fixture
def batch(smol_server, tmp_path):
    def batch(*lines, flags=()):
        """What it printed, and all the records so far."""
        arguments = ["batch", str(write(tmp_path / "in.jsonl", *lines)), "--server", smol_server.grpc, *flags]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).output, records(tmp_path / "in.results.jsonl")

    return batch


def test_each_line_gets_the_reply_of_its_http_route(batch, smol_server):
    lines = {each["custom_id"]: each for each in (line("chat"), line("scores", SCORES), line("ids", IDS))}
    printed, results = batch(*lines.values())
    assert "3 answered, 0 failed" in printed
    for result in results:
        asked, reply = lines.pop(result["custom_id"]), result["response"]["body"]
        expected = requests.post(smol_server.http + asked["url"], json=asked["body"]).json()
        assert (result["error"], result["response"]["status_code"]) == (None, 200)
        for name in ("choices", "model", "object", "system_fingerprint"):
            assert reply[name] == expected[name]
        assert reply["usage"]["total_tokens"] == expected["usage"]["total_tokens"]
        if result["custom_id"] != "scores":  # the SDK's type has no place for the first token's null
            (ChatCompletion if asked["body"] is CHAT else Completion).model_validate(reply)


def test_a_second_run_does_only_what_is_new_cut_short_or_to_be_retried(batch, tmp_path):
    a, b, bad = line("a", IDS), line("b", IDS), line("bad", IDS | {"top_p": 7})
    batch(a, bad, b, flags=["--concurrency", "1"])
    output = tmp_path / "in.results.jsonl"
    output.write_bytes(output.read_bytes()[:-20])
    printed, results = batch(bad, b, line("a", dict(reversed(IDS.items()))))
    assert "2 answered, 1 failed (2 from an earlier run)" in printed
    assert [result["custom_id"] for result in results] == ["a", "bad", "b"]
    assert [result["custom_id"] for result in batch(a, bad, b, flags=["--retry-errors"])[1][3:]] == ["bad"]


def test_flags_are_defaults_for_what_a_body_leaves_out(batch):
    bodies = [{"prompt": "a"}, {"prompt": "a", "n_predict": 1}, {"messages": user("a"), "max_completion_tokens": 2}]
    flags = ["--max-tokens", "3", "--ignore-eos", "--concurrency", "1"]
    _, results = batch(*(line(str(index), body) for index, body in enumerate(bodies)), flags=flags)
    assert [result["response"]["body"]["usage"]["completion_tokens"] for result in results] == [3, 1, 2]


def test_a_bad_line_gets_an_error_in_the_same_shape_and_the_others_go_on(batch):
    bad = [
        ("{oops", None, 400, "must be one JSON object"),
        (line("good", IDS | {"seed": 1}), None, 400, "custom_id of line 1"),
        (line(7), None, 400, "custom_id: must be a text"),
        (line("a", url="/v1/embeddings"), "a", 400, "url: must be /v1/chat/completions or"),
        (line("b", method="GET"), "b", 400, "method: must be 'POST'"),
        (line("c") | {"body": "{}"}, "c", 400, "body: must be a JSON object"),
        ({"custom_id": "d", "prompt": "a"}, "d", 400, "put the request in body"),
        (line("e", CHAT | {"model": "gpt-4o"}), "e", 404, MODEL),
        (line("f", CHAT | {"stream": True}), "f", 400, "stream: "),
        (line("g", CHAT | {"guided_regex": "("}), "g", 400, "guided_regex: "),
    ]
    printed, (good, *results) = batch(line("good", IDS), *(each[0] for each in bad), flags=["--concurrency", "1"])
    assert f"1 answered, {len(bad)} failed" in printed and good["error"] is None
    for result, (_, name, status, said) in zip(results, bad, strict=True):
        assert (result["custom_id"], result["response"]["status_code"]) == (name, status)
        assert said in result["error"]["message"] == result["response"]["body"]["error"]["message"]
