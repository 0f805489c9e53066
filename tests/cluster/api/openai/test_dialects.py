"""What clients of vLLM, llama.cpp and Ollama send."""

import json

import openai
import pytest
import requests

from tandem.cluster.answer import Answer, Choice
from tandem.cluster.api.openai.bodies import ChatBody, CompletionBody
from tandem.cluster.api.openai.replies import ChatReply
from tandem.workers import limits
from tests.cluster.api.openai.test_routes import ASK, COUNT, chat, complete, saying
from tests.servers import CONTEXT

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the SDK, of /v1/completions

SCHEMA = {"type": "integer"}
# The defaults in each project's own documentation, but for those of sampling that Tandem has too.
VLLM = """{"use_beam_search": false, "length_penalty": 1.0, "stop_token_ids": [], "include_stop_str_in_output": false,
"ignore_eos": false, "min_tokens": 0, "skip_special_tokens": true, "spaces_between_special_tokens": true,
"truncate_prompt_tokens": null, "prompt_logprobs": null, "bad_words": [], "echo": false, "add_special_tokens": false,
"documents": null, "chat_template": null, "structured_outputs": null, "priority": 0, "include_reasoning": true,
"return_tokens_as_token_ids": false, "cache_salt": null, "vllm_xargs": null, "best_of": 1}"""
LLAMA_CPP = """{"dynatemp_range": 0.0, "dynatemp_exponent": 1.0, "n_predict": -1, "n_indent": 0, "n_keep": 0,
"n_cache_reuse": 0, "typical_p": 1.0, "repeat_last_n": 64, "presence_penalty": 0.0, "frequency_penalty": 0.0,
"dry_multiplier": 0.0, "dry_base": 1.75, "dry_allowed_length": 2, "dry_penalty_last_n": 64, "xtc_probability": 0.0,
"dry_sequence_breakers": ["\\n", ":"], "xtc_threshold": 0.1, "mirostat": 0, "mirostat_tau": 5.0, "mirostat_eta": 0.1,
"grammar": "", "logit_bias": [], "n_probs": 0, "min_keep": 0, "t_max_predict_ms": 0, "id_slot": -1, "lora": [],
"cache_prompt": true, "return_tokens": false, "timings_per_token": false, "post_sampling_probs": false,
"samplers": ["dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"], "reasoning_format": "auto"}"""


def request_of(kind=ChatBody, **fields):
    source = {"messages": ASK} if kind is ChatBody else {"prompt": "a"}
    [request] = kind.read(json.dumps(source | fields | {"request_id": "a"}).encode()).requests({})
    return request


def processor(name, **params):
    return {"name": name, "params": params}


@pytest.mark.parametrize("defaults", [VLLM, LLAMA_CPP], ids=["vllm", "llama.cpp"])
def test_a_servers_defaults_change_no_answer_and_need_nothing_of_an_engine(api, defaults):
    assert chat(api, extra=json.loads(defaults)).choices == chat(api).choices
    assert set(request_of(**json.loads(defaults)).given()) - {"add_special_tokens"} == set(request_of().given())


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"top_k": -1}, {"top_k": 0}),
        ({"max_tokens": -1}, {}),
        ({"n_predict": 5, "n_cmpl": 2}, {"max_tokens": 5, "n": 2}),
        ({"n_predict": 5, "max_tokens": 5}, {"max_tokens": 5}),
        ({"n_predict": -1, "max_completion_tokens": 5}, {"max_tokens": 5}),
        ({"n_probs": 3}, {"logprobs": True, "top_logprobs": 3}),
        ({"repeat_penalty": 1.2}, {"repetition_penalty": 1.2}),
        ({"repeat_penalty": 1.2, "repeat_last_n": 0}, {"repetition_penalty": 1}),
        (
            {"repeat_penalty": 1.2, "presence_penalty": 0.5, "repeat_last_n": 8},
            {
                "repetition_penalty": 1,
                "processors": [
                    processor("repetition_penalty", penalty=1.2, window=8),
                    processor("presence_penalty", penalty=0.5, window=8),
                ],
            },
        ),
        (
            {"dry_multiplier": 0.5, "dry_base": 2, "dry_penalty_last_n": 9},
            {"processors": [processor("dry", multiplier=0.5, base=2.0, window=9)]},
        ),
        ({"logit_bias": [[7, 1.5], [8, False]]}, {"logit_bias": {7: 1.5, 8: -limits.MAX_LOGIT_BIAS}}),
        ({"structured_outputs": {"json": SCHEMA}}, {"json_schema": SCHEMA}),
        ({"structured_outputs": {"json_object": True}}, {"json_schema": {"type": "object"}}),
        ({"structured_outputs": {"regex": "a+", "json": None}}, {"regex": "a+"}),
        ({"structured_outputs": {"choice": ["a", "b"]}}, {"allowed_texts": ["a", "b"]}),
        ({"structured_outputs": {"grammar": 'root ::= "a"'}}, {"grammar": 'root ::= "a"'}),
        ({"guided_json": json.dumps(SCHEMA)}, {"json_schema": SCHEMA}),
        ({"guided_regex": "a+"}, {"regex": "a+"}),
        ({"guided_choice": ["a"]}, {"allowed_texts": ["a"]}),
        ({"guided_grammar": 'start: "a"'}, {"grammar": 'start: "a"'}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"json_schema": SCHEMA}),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, {"json_schema": SCHEMA}),
        ({"thinking_token_budget": 9}, {"thinking_budget": 9}),
        ({"reasoning_budget_tokens": 0, "thinking_budget_tokens": -1}, {"thinking_budget": 0}),
        ({"reasoning": {"effort": "low"}, "keep_alive": "5m"}, {"reasoning_effort": "low"}),
        ({"documents": [{"text": "a"}]}, {"chat_template_kwargs": {"documents": [{"text": "a"}]}}),
    ],
    ids=lambda fields: "+".join(fields),
)
def test_another_servers_field_gives_the_request_that_ours_gives(theirs, ours):
    assert request_of(**theirs) == request_of(**ours)


def test_minus_one_lifts_a_completions_default_of_16_tokens():
    sizes = [request_of(CompletionBody, **fields).max_tokens for fields in ({}, {"n_predict": -1}, {"max_tokens": -1})]
    assert sizes == [16, None, None]


@pytest.mark.parametrize(
    ("fields", "param", "said"),
    [
        ({"use_beam_search": True}, "use_beam_search", "n choices"),
        ({"mirostat": 2}, "mirostat", "not supported"),
        ({"typical_p": 0.9}, "typical_p", "not supported"),
        ({"samplers": ["temperature", "top_k"]}, "samplers", "order is fixed"),
        ({"chat_template": "{{ 1 }}"}, "chat_template", "--chat-template"),
        ({"logit_bias": [["Hello", -1]]}, "logit_bias", "/tokenize"),
        ({"logit_bias": [[1]]}, "logit_bias", "must be like"),
        ({"top_k": -2}, "top_k", "(got -2)"),
        ({"prompt_logprobs": -1}, "prompt_logprobs", "(got -1)"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "(got 0)"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repeat_penalty", "differs from repetition_penalty"),
        ({"thinking_token_budget": -5}, "thinking_token_budget", "(got -5)"),
        ({"dry_multiplier": 1, "dry_base": 99}, "dry_multiplier", "base"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex", "structured_outputs.regex: "),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag", "not permitted"),
        ({"guided_choice": ["a"], "response_format": {"type": "json_object"}}, "guided_choice", "response_format"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_what_would_change_the_answer_and_is_lacking_or_wrong_is_refused_by_the_clients_name(api, fields, param, said):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(api, extra=fields)
    assert caught.value.param == param
    assert said in caught.value.body["message"]


def test_the_stop_string_and_special_tokens_can_be_kept(api):
    [kept] = complete(api, stop="7,", extra={"include_stop_str_in_output": True}).choices
    assert (kept.text, kept.stop_reason) == (" 6, 7,", "7,")
    [comma] = complete(api, extra={"stop_token_ids": [28], "include_stop_str_in_output": True}).choices
    assert (comma.text, comma.stop_reason) == (" 6,", 28)
    special = {"logit_bias": {"1": 100}, "max_tokens": 2}
    texts = [complete(api, **special, extra={"skip_special_tokens": skip}).choices[0].text for skip in (True, False)]
    assert texts == ["", "<|im_start|>" * 2]


def test_a_prompt_can_be_cut_to_its_last_tokens(api, client):
    long, extra = "word " * CONTEXT + COUNT, {"return_token_ids": True}
    [cut] = complete(api, long, extra | {"truncate_prompt_tokens": 6}, max_tokens=2, echo=True).choices
    assert (cut.prompt_token_ids, cut.text) == (client.tokenize(long)[-6:], " 4, 5, 6")


def test_tokens_can_be_named_by_id_and_a_prefill_echoed(api):
    [choice] = complete(
        api, max_tokens=2, extra={"return_tokens_as_token_ids": True, "n_probs": 1, "return_tokens": True}
    ).choices
    assert choice.logprobs.tokens == [f"token_id:{token}" for token in choice.token_ids]
    messages = [*ASK, {"role": "assistant", "content": "A ripe"}]
    extra = {"continue_final_message": True, "echo": True, **saying(" pear")}
    assert chat(api, messages, extra).choices[0].message.content == "A ripe pear"
    assert "".join(c.choices[0].delta.content or "" for c in chat(api, messages, extra, stream=True)) == "A ripe pear"


def test_the_thought_can_be_left_out_of_a_reply():
    body = ChatBody.model_validate({"messages": ASK, "include_reasoning": False})
    part = Answer(choices=[Choice(text="a", reasoning_content="secret")])
    assert "secret" not in str([ChatReply(body, "m", ()).whole(part), *ChatReply(body, "m", ()).chunks(part, 1)])


def test_a_base_url_without_v1_serves_conversations(smol_server, api):
    reply = requests.post(
        f"{smol_server.http}/chat/completions", json={"messages": ASK, "n_predict": 8, "temperature": 0}
    )
    assert reply.json()["choices"][0]["message"]["content"] == chat(api).choices[0].message.content
