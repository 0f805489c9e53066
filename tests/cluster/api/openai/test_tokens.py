"""`/tokenize` and `/detokenize`, held to the tokenizer itself and to the prompts that are served."""

import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from tandem.cluster.api.openai.tokens import TokenizeBody, decode
from tandem.workers import limits
from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.errors import InvalidRequest
from tandem.workers.frontend.preprocessor import Preprocessor
from tandem.workers.processors.registry import Registry
from tests.servers import CONTEXT, MODEL, user

TOOLS = [{"type": "function", "function": {"name": "time", "description": "The time now."}}]


@pytest.fixture(scope="module")
def post(smol_server):
    return lambda path, **fields: requests.post(smol_server.http + path, json=fields).json()


@pytest.fixture(scope="module")
def smol():
    return ModelInfo.load(MODEL)


@pytest.fixture(scope="module")
def llama_like():
    """It adds a start token, and a space before the first word."""
    backend = Tokenizer(models.Unigram([(name, -1.0) for name in ("<unk>", "<s>", "▁", "▁a", "a", "b")], unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", unk_token="<unk>")
    return ModelInfo("tiny", tokenizer, len(tokenizer), 64, ())


@pytest.mark.parametrize("text", ["", " Hello, 世界 🦊\n", "<|im_start|>user", "word " * 20_000], ids=len)
def test_a_text_comes_back_from_its_tokens(post, smol, text):
    tokens = smol.tokenizer.encode(text)
    assert post("/tokenize", prompt=text) == {"tokens": tokens, "count": len(tokens), "max_model_len": CONTEXT}
    assert post("/detokenize", model=MODEL, tokens=tokens) == {"prompt": text}


def test_a_conversations_tokens_are_the_prompt_of_its_chat_completion(post):
    asked, sampling = {"messages": user("What time is it?"), "tools": TOOLS}, {"seed": 1, "max_tokens": 4}
    tokens = post("/tokenize", **asked)["tokens"]
    assert len(tokens) == post("/v1/chat/completions", **asked, **sampling)["usage"]["prompt_tokens"]
    prompt = post("/detokenize", tokens=tokens)["prompt"]
    assert "The time now." in prompt and prompt.endswith("<|im_start|>assistant\n")
    assert post("/tokenize", **asked, add_generation_prompt=False)["tokens"] == tokens[:-4]


@settings(max_examples=200)
@given(st.lists(st.integers(0, 400), max_size=8))
def test_any_ids_decode_as_the_tokenizer_decodes_them(smol, llama_like, numbers):
    for info in (smol, llama_like):
        ids = [number % info.vocab_size for number in numbers]
        assert decode(ids, info) == info.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize(("special", "ids"), [(None, (1, 3)), (True, (1, 3)), (False, (3,))])
def test_a_prompt_gets_its_start_token_unless_told_not_to(llama_like, special, ids):
    request = TokenizeBody(prompt="a", add_special_tokens=special).request({})
    assert Preprocessor(llama_like, Registry(), 64).tokenize(request) == ids


def test_the_text_of_ids_is_bounded(smol, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MESSAGE_BYTES", 20)
    with pytest.raises(InvalidRequest, match=r"tokens: .* at most 20 bytes \(got 24\)"):
        decode([1, 1], smol)


@pytest.mark.parametrize(
    ("path", "fields", "param", "said"),
    [
        ("/tokenize", {"prompt": "a", "messages": user("a")}, None, "exactly one"),
        ("/tokenize", {"prompt": "a", "tools": TOOLS}, "tools", "needs messages"),
        ("/tokenize", {"content": "a"}, "content", "use prompt"),
        ("/tokenize", {"messages": [{"role": "user", "content": 1}]}, "messages.0.content", "string"),
        ("/detokenize", {"tokens": [1, -1]}, "tokens.1", "(got -1)"),
        ("/detokenize", {"tokens": [49152]}, "tokens", "vocabulary's size, 49152"),
    ],
)
def test_a_bad_body_is_refused_by_name(post, path, fields, param, said):
    error = post(path, **fields)["error"]
    assert error["param"] == param and said in error["message"]
