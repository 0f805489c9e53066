"""Stops and text, under every kind of speculation and at every position of an accepted block."""

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.config import EngineConfig
from tandem.workers.protocol import FinishReason, Origin
from tandem.workers.request import Request
from tests.workers.harness import COUNT, LOOP, SMOL, TableModel, ask, assemble, load_model_info, run

WAYS = ["off", "draft", "ngram", "self"]
STOP, LENGTH = FinishReason.STOP, FinishReason.LENGTH


class Reciter(TableModel):
    """Says `script` whatever it is told, but for a slip at every `slips`-th position."""

    def __init__(self, script, vocab_size, slips=0):
        self.script, self.vocab_size, self.slips, self.max_context = np.array(script), vocab_size, slips, 256

    def forward(self, batch):
        positions = batch.positions[batch.logit_rows] + 1
        tokens = self.script[np.minimum(positions, len(self.script) - 1)]
        if self.slips:
            tokens = np.where(positions % self.slips == 0, 5, tokens)
        return 20 * torch.nn.functional.one_hot(torch.from_numpy(tokens), self.vocab_size).float()


def recite(way, model_info, answer, **fields):
    """A request to a model whose answer is the token ids `answer`, and then the end token."""
    engine = assemble(
        model_info, Reciter([0], model_info.vocab_size), None, EngineConfig(draft="none", max_context=256)
    )
    given = fields if "messages" in fields or "prompt" in fields else {"prompt_token_ids": [*answer, 5], **fields}
    script = [*engine.preprocessor.tokenize(Request.parse(given)), *answer, model_info.end_token_ids[0], 5]
    draft = {"draft": Reciter(script, model_info.vocab_size, 3), "self": Reciter(script, model_info.vocab_size)}.get(
        way
    )
    config = EngineConfig(draft={"off": "none", "ngram": "ngram"}.get(way, "reciter"), max_context=256)
    engine = assemble(model_info, Reciter(script, model_info.vocab_size), draft, config)
    return lambda **more: ask(engine, **given, **{"draft_tokens": 6, **more})


def reciting(way, text):
    model_info = load_model_info(SMOL)
    answer = model_info.tokenizer.encode(text)
    return recite(way, model_info, answer), answer


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("length", range(1, 10))
def test_nothing_follows_an_end_token_in_the_middle_of_a_block(way, length):
    say, answer = reciting(way, " a b c d e f g h i"[: 2 * length])
    result = say(logprobs=0)
    assert (result.tokens, result.text, result.reason) == ([*answer, 2], " a b c d e f g h i"[: 2 * length], STOP)
    assert [logprob.token_id for logprob in result.logprobs] == result.tokens


@pytest.mark.parametrize("way", WAYS)
def test_a_stop_id_ends_the_answer_and_adds_no_text(way):
    say, answer = reciting(way, " a b c d e f g h i")
    for at, token in enumerate(answer):
        result = say(stop_token_ids=[token])
        assert (result.tokens, result.text, result.reason) == (answer[: at + 1], " a b c d e f g h i"[: 2 * at], STOP)


@pytest.mark.parametrize("way", WAYS)
def test_ignore_eos_goes_past_the_end_token(way):
    say, answer = reciting(way, " a b")
    result = say(ignore_eos=True, max_tokens=5)
    assert (result.tokens, result.reason) == ([*answer, 2, 5, 5], LENGTH)


@pytest.mark.parametrize("way", WAYS)
def test_whichever_of_a_stop_and_max_tokens_comes_first_decides(smol_engines, way):
    full = " 6, 7, 8, 9, 10"  # one token a character
    requests = [{"prompt": COUNT, "stop": ["8"], "max_tokens": most, "draft_tokens": 6} for most in range(1, 12)]
    for most, result in enumerate(run(smol_engines[way], *requests), 1):
        expected = (full[:most], LENGTH, "") if most < 8 else (" 6, 7, ", STOP, "8")
        assert (result.text, result.reason, result.matched_stop) == expected
        assert len(result.tokens) == min(most, 8)


@pytest.mark.parametrize("way", WAYS)
def test_the_text_ends_just_before_a_stop_wherever_it_lies_in_the_tokens(way):
    text = " lighthouse keepers wander far beyond"
    say, _ = reciting(way, text)
    for start in range(len(text) - 1):
        for stop in {text[start : start + size] for size in (2, 7, 18)}:
            result = say(stop=[stop])
            assert (result.text, result.matched_stop) == (text[: text.index(stop)], stop)


@pytest.mark.parametrize("way", WAYS)
def test_no_stop_ends_the_answer_before_min_tokens(way):
    say, answer = reciting(way, " x y x y x y x y x y")
    for least in range(9):
        result = say(stop=["x"], min_tokens=least)
        assert (result.tokens, result.text) == (answer[: least + least % 2 + 1], " x y" * ((least + 1) // 2) + " ")


def test_text_that_may_begin_a_stop_is_held_back_then_sent_or_flushed(smol_engines):
    fields = {"prompt": COUNT, "stop": ["7, 9"]}
    assert ask(smol_engines["off"], **fields, max_tokens=8).texts == [" ", "6", ",", " ", "", "", "", "7, 8"]
    for engine in smol_engines.values():
        results = run(engine, *(fields | {"max_tokens": most, "draft_tokens": 3} for most in range(4, 10)))
        assert [result.text for result in results] == [" 6, 7, 8,"[:most] for most in range(4, 10)]


@pytest.mark.parametrize("way", WAYS)
def test_emoji_and_chinese_are_streamed_as_whole_characters(way):
    text = "灯塔 🦊🧑‍🚀 守护者 é"
    say, answer = reciting(way, text)
    assert len(answer) > len(text)
    assert say().text == text
    for most in range(1, len(answer)):
        assert text.startswith(say(max_tokens=most).text)


@pytest.fixture(scope="module")
def sentencepiece():
    names = ["</s>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"foxred"]
    merges = [("▁", "f"), ("o", "x"), ("▁f", "ox"), ("▁", "r"), ("e", "d"), ("▁r", "ed")]
    names += [left + right for left, right in merges]
    backend = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    template = "{{ bos_token }}{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    return ModelInfo("sentencepiece", tokenizer, len(names), 256, (0,))


@pytest.mark.parametrize("way", WAYS)
def test_sentencepiece_keeps_the_spaces_between_pieces_and_after_a_prompt(sentencepiece, way):
    answer = sentencepiece.tokenizer.encode("red fox  🦊 red", add_special_tokens=False)
    assert recite(way, sentencepiece, answer, prompt=LOOP)().text == " red fox  🦊 red"
    assert recite(way, sentencepiece, answer, messages=[{"role": "user", "content": LOOP}])().text == "red fox  🦊 red"


@pytest.mark.parametrize(
    "given", [{"prompt": "fox"}, {"prompt": "<s>fox"}, {"messages": [{"role": "user", "content": "fox"}]}]
)
def test_the_start_token_appears_once(sentencepiece, given):
    engine = assemble(sentencepiece, Reciter([0], sentencepiece.vocab_size), None, EngineConfig(draft="none"))
    prompt = engine.preprocessor.prepare(Request.parse(given)).prompt
    assert (prompt[0], prompt.count(1)) == (1, 1)


@pytest.mark.parametrize("way", WAYS)
def test_logprobs_are_the_targets_own_at_every_position(engines, tiny_model, way):
    fields = {"temperature": 0.7, "top_k": 5, "frequency_penalty": 1, "logprobs": 3, "draft_tokens": 4}
    result = ask(engines[way], prompt=LOOP, max_tokens=20, ignore_eos=True, **fields)
    prompt = load_model_info(tiny_model).tokenizer.encode(LOOP)
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    with torch.no_grad():
        rows = model(torch.tensor([prompt + result.tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    for token, logprob, row in zip(result.tokens, result.logprobs, rows, strict=True):
        assert (logprob.token_id, logprob.logprob) == (token, pytest.approx(row[token].item(), abs=1e-4))
        assert [top.token_id for top in logprob.top] == row.topk(3).indices.tolist()
        assert [top.logprob for top in logprob.top] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)


def test_each_token_is_marked_accepted_recovered_or_bonus():
    model_info = load_model_info(SMOL)
    result = recite("draft", model_info, list(range(100, 108)), prompt="a")(draft_tokens=4)  # slips at 3, 6 and 9
    bonus, accepted, recovered = Origin.BONUS, Origin.ACCEPTED, Origin.RECOVERED
    assert result.origins == [bonus, accepted, recovered, accepted, accepted, recovered, accepted, accepted, recovered]
    assert result.steps == 4


@pytest.mark.parametrize("way", WAYS)
def test_a_stop_string_that_is_kept_ends_the_text_even_inside_a_token(way):
    say, _ = reciting(way, " one two three four")
    result = say(stop=["o thr"], include_stop_str_in_output=True)
    assert (result.text, result.matched_stop) == (" one two thr", "o thr")


def test_special_tokens_are_written_only_on_request_and_the_end_token_only_as_a_stop_string_is():
    say, _ = reciting("self", " a<|im_start|> b")
    assert say(include_stop_str_in_output=True).text == " a b"
    assert say(skip_special_tokens=False).text == " a<|im_start|> b"
    assert say(skip_special_tokens=False, stop=["<|im_start|>"]).text == " a"
    assert say(skip_special_tokens=False, include_stop_str_in_output=True).text == " a<|im_start|> b<|im_end|>"
