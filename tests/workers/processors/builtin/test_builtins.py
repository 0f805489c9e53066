import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.workers.errors import InvalidRequest
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.builtin.penalties import FrequencyPenalty
from tandem.workers.processors.chain import process
from tests.workers.processors.rows import (
    END,
    SECOND_END,
    allowed,
    byte_level,
    chain_of,
    ids_of,
    named,
    processed,
    random_logits,
    sentencepiece,
)

LETTERS = st.sampled_from([70, 71, 72])
PROMPTS, OUTPUTS = st.lists(LETTERS, min_size=1, max_size=12), st.lists(LETTERS, max_size=12)
EVERYTHING = set(range(byte_level().vocab_size))


@given(PROMPTS, OUTPUTS, st.sampled_from([0.5, 1.3, 100.0]))
@settings(max_examples=30)
def test_the_repetition_penalty_equals_transformers(prompt, output, penalty):
    theirs = transformers.RepetitionPenaltyLogitsProcessor(penalty)(torch.tensor([prompt + output]), random_logits())
    assert torch.equal(processed(chain_of(repetition_penalty=penalty), output, prompt), theirs[0])


@given(PROMPTS, OUTPUTS, st.integers(1, 5))
def test_no_repeat_ngram_equals_transformers(prompt, output, size):
    theirs = transformers.NoRepeatNGramLogitsProcessor(size)(torch.tensor([prompt + output]), random_logits())
    assert torch.equal(processed(chain_of(processors=[named("no_repeat_ngram", size=size)]), output, prompt), theirs[0])


def test_frequency_and_presence_count_the_output_and_not_the_prompt():
    row = processed(chain_of(frequency_penalty=0.5, presence_penalty=2), [7, 8, 7, 7], [9, 7], torch.zeros(12))
    assert row.tolist() == [0] * 7 + [-3.5, -2.5] + [0] * 3


def test_with_a_window_the_penalties_see_only_the_last_tokens_of_prompt_and_output():
    def row(name, penalty):
        chain = chain_of(processors=[named(name, penalty=penalty, window=4)])
        return processed(chain, [2, 3], [0, 1, 2], torch.ones(5)).tolist()

    assert row("repetition_penalty", 2) == row("presence_penalty", 0.5) == [1, 0.5, 0.5, 0.5, 1]
    assert row("frequency_penalty", 0.5) == [1, 0.5, 0, 0.5, 1]


def test_the_bias_comes_before_the_penalties():
    row = processed(chain_of(logit_bias={3: 8}, repetition_penalty=2, frequency_penalty=1), [3], [5], torch.zeros(6))
    assert row[3] == 8 / 2 - 1


@given(PROMPTS, OUTPUTS, st.integers(1, 3), st.sampled_from([None, 5]), st.booleans())
def test_dry_penalises_each_token_by_the_longest_repeat_that_it_would_extend(prompt, output, free, window, breaks):
    breaker = 72 if breaks else None
    history = (prompt + output)[-(window or 0) :]
    expected = torch.zeros(80)
    for token_id in {70, 71, 72} - {breaker}:
        for length in range(free, len(history)):
            run = [*history[-length:], token_id]
            if breaker not in run and any(history[at : at + length + 1] == run for at in range(len(history))):
                expected[token_id] = -0.8 * 1.75 ** (length - free)
    breakers = [byte_level().token_bytes.text(72).decode()] if breaks else []
    chain = chain_of(processors=[named("dry", allowed_length=free, window=window, sequence_breakers=breakers)])
    assert torch.equal(processed(chain, output, prompt, torch.zeros(80)), expected)


def test_dry_stays_finite_on_an_endless_repeat():
    assert processed(chain_of(processors=[named("dry", base=16, multiplier=100)]), [70] * 500).isfinite().all()


@pytest.mark.parametrize("model_info", [byte_level, sentencepiece])
@pytest.mark.parametrize("word", ["fox", " fox"])
def test_a_bad_word_is_banned_with_and_without_a_leading_space(model_info, word):
    model_info = model_info()
    chain = chain_of(model_info, bad_words=[word])
    for text in ("red fox", "red\nfox"):
        *prefix, last = ids_of(text, model_info)
        assert last not in allowed(chain, prefix, model_info=model_info)


def test_a_bad_phrase_is_matched_across_prompt_and_output_and_only_its_last_token_is_banned():
    *prefix, last = ids_of(" lazy dog jumps")
    chain = chain_of(bad_words=["lazy dog jumps"])
    for cut in range(len(prefix) + 1):
        assert allowed(chain, prefix[cut:], [5, *prefix[:cut]]) == EVERYTHING - {last}
    assert allowed(chain, prefix[:-1]) == EVERYTHING


def test_a_special_token_is_banned_by_its_name():
    assert SECOND_END not in allowed(chain_of(bad_words=["<|start|>"]))


def test_allowed_ids_keep_their_logits_and_nothing_else_is_left():
    assert allowed(chain_of(allowed_token_ids=[9, 4, 9])) == {4, 9}
    assert processed(chain_of(allowed_token_ids=[9, 4]))[9] == random_logits()[0, 9]


def test_min_tokens_bans_whatever_would_end_the_answer():
    assert allowed(chain_of(min_tokens=2, stop_token_ids=[9]), [5]) == EVERYTHING - {END, SECOND_END, 9}
    assert allowed(chain_of(min_tokens=2, stop_token_ids=[9]), [5, 5]) == EVERYTHING
    assert allowed(chain_of(min_tokens=2, stop_token_ids=[9], ignore_eos=True)) == EVERYTHING - {9}


def test_min_tokens_has_no_effect_where_it_would_empty_the_row():
    assert allowed(chain_of(min_tokens=2, allowed_token_ids=[END])) == {END}


def test_processors_that_leave_no_token_are_an_invalid_request():
    with pytest.raises(InvalidRequest, match=r"bad_words.*no token"):
        processed(chain_of(allowed_token_ids=ids_of(" fox"), bad_words=["fox"]))


MIXES = [
    {},
    {"logit_bias": {70: 3.3}, "repetition_penalty": 1.3},
    {"frequency_penalty": 0.7, "presence_penalty": -0.1, "min_tokens": 6},
    {"frequency_penalty": 0.3, "bad_words": ["fox", "ef"], "repetition_penalty": 0.9},
    {"allowed_token_ids": [END, 70, 71, 72, 99], "min_tokens": 3},
    {"allowed_token_ids": [END], "min_tokens": 30},
    {"processors": [named("dry"), named("no_repeat_ngram", size=2), named("frequency_penalty", penalty=1)]},
    {"regex": "[e-g]*x?"},
    {"regex": "[e-g]{0,3} red fox", "logit_bias": {71: 1}},
    {"allowed_texts": ["the lazy dog"]},
]


@given(st.lists(st.tuples(st.sampled_from(MIXES), PROMPTS, OUTPUTS), min_size=2, max_size=12), st.booleans())
@settings(max_examples=60)
def test_a_rows_bits_do_not_depend_on_its_batch(rows, strided):
    tokens = [Tokens(tuple(prompt), tuple(output)) for _, prompt, output in rows]
    before = random_logits(len(rows))
    together = torch.cat([before, before], 1)[:, : before.shape[1]] if strided else before.clone()
    errors = process([chain_of(**fields) for fields, _, _ in rows], tokens, together)
    for row, (fields, _, _) in enumerate(rows):
        alone = before[row : row + 1].clone()
        assert bool(process([chain_of(**fields)], [tokens[row]], alone)) == (row in errors)
        assert row in errors or torch.equal(alone[0].view(torch.int32), together[row].view(torch.int32))


def test_a_built_in_is_an_ordinary_processor_that_a_plugin_can_extend():
    class Doubled(FrequencyPenalty):
        pure = False

        def __call__(self, tokens, logits):
            return 2 * super().__call__(tokens, logits)

    chain = chain_of(plugins={"doubled": Doubled}, processors=[named("doubled", penalty=1)])
    assert processed(chain, [1, 1], logits=torch.zeros(2)).tolist() == [0, -4]
    assert processed(chain.fork(), [1], logits=torch.zeros(2)).tolist() == [0, -2]
