"""Text is tokenized as tokenizer.json says, and decoded by its decoder."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tandem.workers.checkpoint.hub import fetch
from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.config import EngineConfig
from tandem.workers.errors import StartupError
from tandem.workers.frontend.detokenizer import Detokenizer
from tandem.workers.frontend.preprocessor import Preprocessor
from tandem.workers.processors.vocabulary import Vocabulary
from tandem.workers.request import Request
from tests.servers import MODEL

LONG = "the quick red fox jumps over the lazy dog, " * 8
WORDS = ["hello", "world", "##s", ".", "n't", "▁hello", "_b", "▁▁", "<0x41>"]


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def edit(folder, change):
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    change(backend)
    backend.save(str(folder / "tokenizer.json"))


def encodings(preprocessor, text):
    vocabulary, request = Vocabulary(preprocessor.model_info), Request(prompt=text, prediction=text)
    return [
        list(preprocessor.tokenize(request)),
        list(preprocessor.prepare(request).prediction),
        vocabulary.encode(text),
    ]


@pytest.mark.parametrize("text", [LONG, "hello"])
def test_what_a_training_script_left_in_the_file_changes_nothing(folder, text):
    expected = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids

    def leave_settings(backend):
        backend.enable_truncation(16)
        backend.enable_padding(length=16, pad_id=0, pad_token="<|end|>")
        backend.model.dropout = 0.9

    edit(folder, leave_settings)
    assert encodings(Preprocessor.load(EngineConfig(model=str(folder))), text) == [expected] * 3


def test_a_plugin_that_truncates_with_the_tokenizer_changes_no_prompt(tiny_model):
    preprocessor = Preprocessor.load(EngineConfig(model=tiny_model))
    before = encodings(preprocessor, LONG)
    preprocessor.model_info.tokenizer(LONG, truncation=True, max_length=4)
    assert encodings(preprocessor, LONG) == before


@pytest.mark.parametrize("named", ["LlamaTokenizerFast", "Qwen2Tokenizer", "GemmaTokenizer", "CodeOfItsOwn"])
def test_the_class_that_a_model_names_does_not_rebuild_its_tokenizer(folder, named):
    config, text = folder / "tokenizer_config.json", "Hello big world 10, 11"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tokenizer_class": named}))
    info = ModelInfo.load(str(folder))
    assert info.encode(text) == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert b"".join(map(info.token_bytes.text, info.encode(text))) == text.encode()


def test_smollm2_keeps_two_line_breaks_before_a_digit_in_one_token():
    info, text = ModelInfo.load(MODEL), "<|im_start|>Steps:\n\n1. Go"
    assert (
        info.encode(text) == Tokenizer.from_file(str(fetch(MODEL, weights=False) / "tokenizer.json")).encode(text).ids
    )
    assert "ĊĊ" in info.tokenizer.convert_ids_to_tokens(info.encode(text))


def test_added_tokens_keep_their_ids_and_their_rules(folder):
    def add(backend):
        from tokenizers import AddedToken

        backend.normalizer = normalizers.Lowercase()
        backend.add_tokens([AddedToken("Word", normalized=True), AddedToken("<Raw>", normalized=False, lstrip=True)])
        backend.add_special_tokens([AddedToken("<last>", rstrip=True)])

    edit(folder, add)
    text = "A WORD  <Raw> <raw> <last>  b"
    assert (
        ModelInfo.load(str(folder)).encode(text) == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    )


def test_an_end_token_that_only_the_config_names_is_the_tokenizers_too(folder):
    (folder / "tokenizer_config.json").write_text("{}")
    assert ModelInfo.load(str(folder)).tokenizer.eos_token == "<|end|>"


@pytest.mark.parametrize(
    "decoder",
    [
        None,
        decoders.WordPiece(),
        decoders.WordPiece(cleanup=False),
        decoders.Metaspace(),
        decoders.Metaspace("_", prepend_scheme="never"),
        decoders.Fuse(),
        decoders.Sequence([decoders.Replace(Regex("[▁_]"), " "), decoders.ByteFallback(), decoders.Fuse()]),
    ],
)
@given(st.sampled_from([0, 5]), st.lists(st.integers(0, len(WORDS) - 1), max_size=8))
def test_an_answer_is_what_the_decoder_makes_of_its_tokens(decoder, first, rest):
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "hello"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Whitespace(), decoder
    token_bytes = ModelInfo("words", PreTrainedTokenizerFast(tokenizer_object=backend), len(WORDS), 64, ()).token_bytes
    text = Detokenizer((), strip_first_space=token_bytes.adds_prefix_space)
    for token in (first, *rest):
        text.push(token_bytes.text(token))
    assert text.take(final=True) == backend.decode([first, *rest])


@pytest.mark.parametrize(
    ("decoder", "named"),
    [
        (decoders.BPEDecoder(), "BPEDecoder"),
        (decoders.CTC(), "CTC"),
        (decoders.Sequence([decoders.Fuse(), decoders.Replace(" .", ".")]), "Replace"),
        (decoders.Sequence([decoders.Fuse(), decoders.Strip(" ", 0, 1)]), "Strip"),
    ],
)
def test_a_decoder_that_a_stream_cannot_follow_is_refused_by_name(folder, decoder, named):
    edit(folder, lambda backend: setattr(backend, "decoder", decoder))
    with pytest.raises(StartupError, match=rf"decoder \({named}\)"):
        ModelInfo.load(str(folder))
