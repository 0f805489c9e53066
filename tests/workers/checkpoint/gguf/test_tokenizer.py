from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, pre_tokenizers

from tandem.workers.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from tandem.workers.checkpoint.gguf.tokenizer import StoredVocabulary, build_tokenizer
from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.config import EngineConfig
from tandem.workers.frontend.preprocessor import Preprocessor
from tandem.workers.request import Request
from tests.workers.checkpoint.gguf import files

PIECES = ["▁a", "bc", "ab", "▁ab", "aa", "abc", "cb", "▁c", "aaa", "▁", "a", "b", "c"]  # the best first
SCORES = {piece: -float(rank) for rank, piece in enumerate(PIECES)} | {"▁" * count: -1e9 for count in (2, 3, 4)}
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(SCORES)]


@cache
def sentencepiece(**more):
    types, scores = [2, 3, 3] + [6] * 256 + [1] * len(SCORES), [SCORES.get(token, 0.0) for token in TOKENS]
    own = {"model": "llama", "tokens": TOKENS, "token_type": types, "scores": scores, **more}
    vocabulary = StoredVocabulary.read({f"tokenizer.ggml.{key}": value for key, value in own.items()})
    return ModelInfo("sentencepiece", build_tokenizer(vocabulary, {}), len(TOKENS), 256, (2,))


def merged(text):
    """SentencePiece, as plainly as it can be written."""
    parts = list(text.replace(" ", "▁"))
    while pairs := [at for at in range(len(parts) - 1) if parts[at] + parts[at + 1] in SCORES]:
        at = max(pairs, key=lambda at: SCORES[parts[at] + parts[at + 1]])
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    names = ([part] if part in SCORES else [f"<0x{byte:02X}>" for byte in part.encode()] for part in parts)
    return [TOKENS.index(name) for some in names for name in some]


@given(st.text("abc   é\n", min_size=1, max_size=30))
def test_sentencepiece_joins_the_best_pair_first_and_decodes_to_the_text(text):
    info, bare = sentencepiece(), sentencepiece(add_space_prefix=False, add_bos_token=False)
    assert info.encode(f"{text}</s>{text}", add_special_tokens=True) == [1, *merged(f" {text}"), 2, *merged(f" {text}")]
    assert bare.encode(text, add_special_tokens=True) == merged(text)
    assert b"".join(map(bare.token_bytes.text, merged(text))) == text.encode()
    assert (info.token_bytes.adds_prefix_space, bare.token_bytes.adds_prefix_space) == (True, False)


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("gpt-2", ["I", "'", "M", " camelCase", " 12345", "\n", "\n", "1"]),
        ("smollm", ["I", "'", "M", " camelCase", " ", *"12345", "\n\n", "1"]),
        ("llama-bpe", ["I", "'M", " camelCase", " ", "123", "45", "\n\n", "1"]),
        ("qwen2", ["I", "'M", " camelCase", " ", *"12345", "\n\n", "1"]),
        ("tekken", ["I", "'M", " camel", "Case", " ", *"12345", "\n\n", "1"]),
        ("gpt-4o", ["I'M", " camel", "Case", " ", "123", "45", "\n\n", "1"]),
    ],
)
def test_each_family_splits_text_in_its_own_way(name, pieces):
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PRE_TOKENIZERS[name].patterns]
    assert [piece for piece, _ in pre_tokenizers.Sequence(steps).pre_tokenize_str("".join(pieces))] == pieces


def test_a_file_renders_and_tokenizes_as_the_folder_that_it_was_made_from(tiny_model, tiny_gguf):
    ours, theirs = (Preprocessor.load(EngineConfig(model=str(path))) for path in (tiny_gguf, tiny_model))
    for request in (
        Request(prompt="the fox's 12 é🙂\n\n<|end|> "),
        Request(messages=[{"role": "user", "content": "hi"}]),
    ):
        assert ours.tokenize(request) == theirs.tokenize(request)


def test_end_tokens_defaults_and_templates_come_from_the_file(contents, tmp_path):
    metadata, tensors = contents
    tokens, types = list(metadata["tokenizer.ggml.tokens"]), list(metadata["tokenizer.ggml.token_type"])
    tokens[-4:], types[-4:] = ["</s>", "<|im_end|>", "<think>", "[PAD]"], [1, 3, 4, 5]
    changes = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types, "tokenizer.ggml.eot_token_id": 1}
    changes |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.top_p": -1.0}
    changes |= {"tokenizer.chat_template.tool_use": "tools"}
    info = ModelInfo.load(str(files.write(tmp_path / "model.gguf", metadata | changes, tensors)))
    last = len(tokens) - 1
    assert (info.end_token_ids, info.defaults) == ((0, 1, last - 2), {"temperature": 0.6, "top_k": 20})
    assert [info.token_bytes.text(last - back) for back in (3, 2, 1, 0)] == [b"</s>", b"", b"<think>", b""]
    assert info.encode("<think><|im_end|>") == [last - 1, last - 2]
    assert info.tokenizer.chat_template == {"default": metadata["tokenizer.chat_template"], "tool_use": "tools"}


@pytest.mark.parametrize("template", ["hi", "{{ bos_token }}hi", "<|start|>hi"])
def test_a_file_that_asks_for_a_start_token_gets_exactly_one(contents, tmp_path, template):
    changes = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 1}
    path = files.write(tmp_path / "m.gguf", contents[0] | changes | {"tokenizer.chat_template": template}, contents[1])
    preprocessor = Preprocessor.load(EngineConfig(model=str(path)))
    for request in (Request(prompt="hi"), Request(messages=[{"role": "user", "content": "?"}])):
        assert list(preprocessor.tokenize(request)) == [1, *preprocessor.model_info.encode("hi")]
