"""Scores of prompts and `system_fingerprint`, through every API of a real server."""

import json

import openai
import pytest

from tandem.cluster.answer import Answer, Choice
from tandem.cluster.api.openai.bodies import CompletionBody
from tandem.cluster.api.openai.replies import CompletionReply, Prompt
from tandem.workers.protocol import Logprob
from tests.cluster.api.openai.test_routes import ASK, COUNT, chat, complete
from tests.servers import CONTEXT

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the SDK, of /v1/completions

TEXT = "Crème brûlée is sweet, and 寿司 is not. Both are sold in the market on the river's left bank."


def test_every_api_gives_the_same_scores_and_the_same_fingerprint(api, client, llm, run):
    asked = {"max_tokens": 0, "prompt_logprobs": 2}
    answer, local = client.generate(TEXT, **asked), llm.generate(TEXT, **asked)
    scores = answer.prompt_logprobs
    assert [entry.token_id for entry in scores] == client.tokenize(TEXT)
    assert scores == local.prompt_logprobs == client.stream(TEXT, **asked).result().prompt_logprobs
    assert (answer.token_ids, answer.finish_reason, answer.usage.completion_tokens) == ([], "length", 0)
    reply = complete(api, TEXT, {"prompt_logprobs": 2}, max_tokens=0)
    first, *rest = reply.choices[0].prompt_logprobs
    assert first is None
    for entry, shown in zip(scores[1:], rest, strict=True):
        ranks = {str(each.token_id): (each.logprob, rank) for rank, each in enumerate(entry.top, 1)}
        ranks[str(entry.token_id)] = entry.logprob, entry.rank
        assert {token: (each["logprob"], each["rank"]) for token, each in shown.items()} == ranks
    printed = json.loads(run("generate", TEXT, "--raw", "--json", "--max-tokens", 0, "--prompt-logprobs", 0).stdout)
    assert [each["logprob"] for each in printed["choices"][0]["prompt_logprobs"]] == [each.logprob for each in scores]
    chunks = [*chat(api, stream=True, stream_options={"include_usage": True})]
    [fingerprint] = {each.system_fingerprint for each in (answer, local, reply, *chunks)}
    assert fingerprint.startswith("fp_") and printed["system_fingerprint"] == fingerprint


@pytest.mark.parametrize("max_tokens", [0, 2])
@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_puts_each_prompts_logprobs_before_each_of_its_choices_streamed_or_not(api, client, max_tokens, as_ids):
    texts = [TEXT, "a", COUNT]
    prompts = [client.tokenize(text) for text in texts] if as_ids else texts
    asked = {"n": 2, "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    whole, chunks = complete(api, prompts, **asked), list(complete(api, prompts, **asked, stream=True))
    assert [choice.index for choice in whole.choices] == list(range(6))
    for choice in whole.choices:
        text, columns = texts[choice.index // 2], choice.logprobs
        [same] = client.generate(text, max_tokens=max_tokens, prompt_logprobs=0, logprobs=0, temperature=0).choices
        entries = same.prompt_logprobs + same.logprobs
        assert (choice.text, choice.finish_reason) == (text + same.text, "length")
        assert columns.token_logprobs == [None, *(entry.logprob for entry in entries[1:])]
        assert [top and len(top) for top in columns.top_logprobs] == [None, *(min(2, e.rank) for e in entries[1:])]
        for token, offset in zip(columns.tokens, columns.text_offset, strict=True):
            assert "\\x" in token or choice.text.startswith(token, offset)
        own = [piece for chunk in chunks for piece in chunk.choices if piece.index == choice.index]
        assert "".join(piece.text for piece in own) == choice.text
        for name, column in columns:
            assert [each for piece in own for each in getattr(piece.logprobs, name)] == column


def test_after_an_echo_the_end_token_is_listed_so_that_the_last_entry_is_never_the_prompts(api, client):
    [choice] = complete(api, echo=True, logprobs=1, max_tokens=1, logit_bias={"2": 100}).choices
    assert (choice.text, choice.finish_reason) == (COUNT, "stop")
    assert choice.logprobs.tokens[len(client.tokenize(COUNT)) :] == ["<|im_end|>"]


def test_offsets_skip_a_start_token_and_a_space_that_the_tokenizer_added():
    reply = CompletionReply(CompletionBody(prompt="Hi you", echo=True, logprobs=0), "m", ())
    reply.begin([Prompt((1, 2, 3), "Hi you")])
    *scores, own = (Logprob(0, -1.0, token) for token in (b"<s>", b" Hi", b" you", b"!"))
    whole = reply.whole(Answer(choices=[Choice(text="!", token_ids=[0], logprobs=[own], prompt_logprobs=scores)]))
    assert whole["choices"][0]["logprobs"]["text_offset"] == [0, 0, 2, 6]


def test_echo_alone_needs_no_answer(api):
    [choice] = complete(api, echo=True, max_tokens=0).choices
    assert (choice.text, choice.logprobs) == (COUNT, None)


def test_a_conversations_scores_and_ids_come_once_beside_its_choices(api, client):
    asked = {"extra": {"prompt_logprobs": 0, "return_token_ids": True}, "n": 2}
    whole, (first, *others) = chat(api, **asked), chat(api, **asked, stream=True)
    assert whole.prompt_token_ids == first.prompt_token_ids == client.tokenize(ASK)
    assert [int(*entry) for entry in whole.prompt_logprobs[1:]] == whole.prompt_token_ids[1:]
    assert first.prompt_logprobs == whole.prompt_logprobs
    assert others and not any(chunk.model_extra for chunk in others)


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_would_hold_too_many_scores_is_refused_before_they_are_computed(api, stream):
    with pytest.raises(openai.BadRequestError, match="at most 524288") as caught:
        complete(api, [5] * CONTEXT, n=25, echo=True, logprobs=20, max_tokens=0, stream=stream)
    assert caught.value.param == "echo"
