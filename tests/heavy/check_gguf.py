"""GGUF against llama.cpp, on files that its own tools wrote.

LLAMA_CPP names a checkout in which llama-quantize, llama-perplexity, llama-tokenize and llama-server are built. Its
converter needs the sentencepiece package.
"""

import json
import os
import random
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from benchmarks.support.server import ROOT, until
from tandem.testing.tiny_model import tiny_tokenizer
from tandem.workers.checkpoint.encoder import Encoder
from tandem.workers.checkpoint.gguf.header import read_header
from tandem.workers.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from tandem.workers.checkpoint.gguf.tokenizer import StoredVocabulary, build_tokenizer
from tandem.workers.config import EngineConfig
from tandem.workers.frontend.preprocessor import Preprocessor
from tandem.workers.request import Request
from tests.workers.checkpoint.gguf import files
from tests.workers.checkpoint.gguf.test_weights import FAMILIES
from tests.workers.models import zoo

CHECKOUT = Path(os.environ.get("LLAMA_CPP", ""))
pytestmark = pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP does not name llama.cpp's checkout")

CONTEXT = 96
TEMPLATES_OWN_DATE = {"date_string": "26 Jul 2024"}  # llama-server would give Llama 3.1 today's
# llama.cpp knows a pre-tokenizer by a hash of its tokens, which it cannot have for the tiny one.
CONVERT = """
import sys
folders = sys.argv[1:]
import convert_hf_to_gguf, conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
for folder in folders:
    sys.argv[1:] = [folder, "--outtype", "f32", "--outfile", folder + "/model.gguf"]
    convert_hf_to_gguf.main()
"""
WIDE = ("llama", {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64})
TYPES = "F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4_K Q5_K Q6_K MXFP4 Q2_K Q3_K IQ4_NL IQ4_XS IQ3_S TQ2_0 Q4_K_M"
VOCABULARIES = "command-r deepseek-coder falcon gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 qwen35 refact starcoder"
FRAGMENTS = (
    "the@quick@Red@FOX@camelCase@don't@I'M@we'Ll@1@23@456@78901@3.14@...@?!@(@)@<a>@+=@$@`@~@|@/@_@-@'@\"@#x@"
    "é@Éa@e\u0301@ß@Ωμέγα@привет@Мир@中文@日本語@かな@カナ@한국어@ไทย@नमस्ते@عربي@٣٤@²@½@。@，@…@🙂@€@"
    " @ @ @ @  @     @\n@\n\n@\r\n@\t@ \n @\u00a0@\u3000"
)
TEXT = "".join(random.Random(0).choices(FRAGMENTS.split("@"), k=8000)) + "."


def run(tool, *arguments):
    done = subprocess.run([CHECKOUT / "build/bin" / tool, *map(str, arguments)], capture_output=True)
    assert done.returncode == 0, done.stderr[-3000:].decode(errors="replace")
    return done.stdout


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A float32 file of each family, and of one model whose rows are whole blocks of every type."""
    folders, tokenizer = {}, tiny_tokenizer()
    for name, (kind, sizes) in (FAMILIES | {"wide": WIDE}).items():
        vocab = len(tokenizer) + 8 * kind.startswith("qwen")  # padded, as Qwen's are
        folders[name] = zoo.write_model(tmp_path_factory.mktemp("model"), kind, sizes | {"vocab_size": vocab})
        tokenizer.save_pretrained(folders[name])
    done = subprocess.run([sys.executable, "-c", CONVERT, *folders.values()], cwd=CHECKOUT, capture_output=True)
    assert done.returncode == 0, done.stderr[-3000:].decode()
    return {name: folder / "model.gguf" for name, folder in folders.items()}


def their_log_probs(path, folder):
    """Some tokens, and llama.cpp's log-probabilities at the second half of them but the last. It clips the lowest."""
    saved, exact = folder / "logits", ("-fa", "off", "-ctk", "f32", "-ctv", "f32", "-t", 1, "--no-warmup")
    sizes = ("-c", CONTEXT, "-b", CONTEXT, "--chunks", 1)
    run("llama-perplexity", "-m", path, "-f", ROOT / "README.md", "--save-all-logits", saved, *sizes, *exact)
    content = saved.read_bytes()
    vocab, tokens = int.from_bytes(content[12:16], "little"), np.frombuffer(content, np.int32, CONTEXT, 20)
    row = np.dtype([("scale", "f4", 1), ("least", "f4", 1), ("levels", "u2", vocab + vocab % 2)])
    rows = np.frombuffer(content, row, offset=20 + tokens.nbytes)
    return tokens.tolist(), torch.from_numpy(rows["least"] + rows["scale"] * rows["levels"][:, :vocab])


def our_log_probs(path, tokens):
    return files.logits(path, tokens)[CONTEXT // 2 : -1].log_softmax(1)


def divergence(reference, other):
    """Mean KL divergence. Normalized again, for the clipped tail's sake."""
    reference, other = reference.double().log_softmax(1), other.double().log_softmax(1)
    return float((reference.exp() * (reference - other)).sum(1).mean())


@pytest.mark.parametrize("family", FAMILIES)
def test_each_architecture_gives_the_logits_of_llama_cpp_and_of_transformers(converted, family, tmp_path):
    path = converted[family]
    tokens, theirs = their_log_probs(path, tmp_path)
    difference = float((our_log_probs(path, tokens) - theirs)[theirs > -12].abs().max())
    print(f"\n{family}: log-probabilities differ by at most {difference:.1e}")
    assert difference < 1e-2
    assert files.relative_error(files.logits(path, tokens), zoo.own_logits(path.parent, tokens)) < 1e-4


@pytest.mark.parametrize("kind", TYPES.split())
def test_each_type_is_as_close_to_its_dequantized_values_as_llama_cpp_is(converted, kind, tmp_path):
    path = tmp_path / "quantized.gguf"
    everywhere = ("--tensor-type", f".={kind}", "--token-embedding-type", kind, "--output-tensor-type", kind)
    options, mix = ((), kind) if kind == "Q4_K_M" else (everywhere, "Q8_0")
    run("llama-quantize", *options, converted["wide"], path, mix, 1)
    stored = gguf.GGUFReader(path).tensors
    assert kind.removesuffix("_M") in {tensor.tensor_type.name for tensor in stored}
    metadata = {key: value for key, value in read_header(path).metadata.items() if not key.startswith("GGUF.")}
    values = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in stored}
    tokens, theirs = their_log_probs(path, tmp_path)
    exact = our_log_probs(files.write(tmp_path / "dequantized.gguf", metadata, values), tokens)
    ours, peer = divergence(exact, our_log_probs(path, tokens)), divergence(exact, theirs)
    print(f"\n{kind}: KL from the dequantized model: ours {ours:.1e}, llama.cpp {peer:.1e}")
    assert peer < 0.05 and ours < 1.5 * peer


def encoder_of(path):
    metadata = read_header(path).metadata
    return Encoder(build_tokenizer(StoredVocabulary.read(metadata), metadata))


def their_tokens(path, folder):
    (folder / "text").write_bytes(TEXT.encode())
    return json.loads(run("llama-tokenize", "-m", path, "-f", folder / "text", "--ids", "--no-escape"))


@pytest.mark.parametrize("name", VOCABULARIES.split())
def test_each_vocabulary_of_llama_cpp_gives_its_tokens(name, tmp_path):
    path = CHECKOUT / f"models/ggml-vocab-{name}.gguf"
    encode, texts = encoder_of(path), Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    assert len(texts) > 40 and list(map(encode, texts)) == expected
    assert encode(TEXT, add_special_tokens=True) == their_tokens(path, tmp_path)


@pytest.fixture(scope="module")
def unsplit():
    """A vocabulary whose merges cross every place at which TEXT could be split, so that each split shows."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=4000, special_tokens=["<s>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([TEXT], trainer)
    model = json.loads(backend.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    own = {"model": "gpt2", "tokens": tokens, "merges": [" ".join(pair) for pair in model["merges"]], "bos_token_id": 0}
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()}


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_each_pre_tokenizer_splits_as_in_llama_cpp(unsplit, name, tmp_path):
    metadata = {"general.architecture": "llama", "tokenizer.ggml.pre": name} | unsplit
    path = files.write(tmp_path / "vocabulary.gguf", metadata, {})
    assert encoder_of(path)(TEXT, add_special_tokens=True) == their_tokens(path, tmp_path)


@contextmanager
def llama_server(path):
    """A function that posts to it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [CHECKOUT / "build/bin/llama-server", "-m", path, "--host", "127.0.0.1", "--port", str(port), "--jinja"]

    def post(route, **body):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode())
        with urllib.request.urlopen(request, timeout=60) as reply:
            return json.load(reply)

    def is_ready():
        assert process.poll() is None
        with suppress(OSError):
            return post("tokenize", content="a")

    with subprocess.Popen([*command, "-t", "1", "--log-disable"]) as process:
        try:
            until(is_ready, "llama-server")
            yield post
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("vocabulary", "template"),
    [
        ("qwen2", "Qwen-Qwen2.5-7B-Instruct"),
        ("llama-bpe", "meta-llama-Llama-3.1-8B-Instruct"),
        ("llama-spm", "mistralai-Mistral-Nemo-Instruct-2407"),
        ("llama-spm", "microsoft-Phi-3.5-mini-instruct"),
    ],
)
def test_a_conversation_becomes_the_tokens_that_llama_server_makes_of_it(vocabulary, template, tmp_path):
    stored = read_header(CHECKOUT / f"models/ggml-vocab-{vocabulary}.gguf").metadata
    own = {key: value for key, value in stored.items() if key.startswith("tokenizer.")}
    own["tokenizer.chat_template"] = (CHECKOUT / f"models/templates/{template}.jinja").read_text()
    metadata, tensors = files.contents_of(zoo.write_model(tmp_path, "llama", {"tie_word_embeddings": True}))
    metadata = {key: value for key, value in metadata.items() if not key.startswith("tokenizer.")}
    tensors["token_embd.weight"] = np.zeros((len(own["tokenizer.ggml.tokens"]), 72), np.float16)
    path = files.write(tmp_path / "model.gguf", metadata | own, tensors)
    preprocessor = Preprocessor.load(EngineConfig(model=str(path)))
    turns = [("system", "Be brief."), ("user", " Steps:\n\n1. Go  é🙂"), ("assistant", "Yes.\n"), ("user", TEXT[:300])]
    with llama_server(path) as post:
        for some in (turns, turns[1:2]):
            messages = [{"role": role, "content": content} for role, content in some]
            rendered = post("apply-template", messages=messages, chat_template_kwargs=TEMPLATES_OWN_DATE)["prompt"]
            expected = post("tokenize", content=rendered, add_special=True)["tokens"]
            assert list(preprocessor.tokenize(Request(messages=messages))) == expected
