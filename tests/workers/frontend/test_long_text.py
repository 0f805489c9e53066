from functools import partial
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.workers import limits
from tandem.workers.errors import InvalidRequest
from tandem.workers.frontend.long_text import SHORT_CHARS, encode_in_parts, encode_start
from tests.workers.harness import SMOL, load_model_info
from tests.workers.processors.rows import byte_level, ids_of, sentencepiece

PHRASES = [" the lazy dog", "\n\n1. Go on", " it's 12345 ", "  x = {a: b}", " 你好，世界 ", " é <|start|> a", "\t a b"]


@pytest.mark.parametrize("model_info", [byte_level, sentencepiece, partial(load_model_info, SMOL)])
@given(st.lists(st.sampled_from(PHRASES), min_size=10, max_size=30), st.integers(40, 90))
@settings(max_examples=25)
def test_a_long_text_is_tokenized_in_parts_to_the_same_ids(model_info, phrases, most):
    text, encode = "".join(phrases), partial(ids_of, model_info=model_info())
    with patch.object(limits, "MAX_UNBROKEN_CHARS", most):
        assert list(encode_in_parts(text, encode, "prompt")) == encode(text)


def test_the_tokenizer_never_gets_more_than_one_part():
    sizes = []
    ids = encode_in_parts("你好，世界。" * 200_000, lambda part: sizes.append(len(part)) or part.encode(), "prompt")
    assert len(ids) == 3 * 1_200_000 and max(sizes) <= limits.MAX_UNBROKEN_CHARS


def test_a_text_that_cannot_be_cut_is_refused_by_the_limit_before_it_is_tokenized():
    with pytest.raises(InvalidRequest, match=f"prompt: .* {limits.MAX_UNBROKEN_CHARS} characters"):
        encode_in_parts("龘" * 4_000_000, lambda _: 1 / 0, "prompt")


def test_only_the_useful_start_of_a_prediction_is_tokenized():
    sizes = []
    assert len(encode_start("a" * 2**20, lambda part: sizes.append(len(part)) or part.encode(), 100)) == 100
    assert sizes == [SHORT_CHARS]
