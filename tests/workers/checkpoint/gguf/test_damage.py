"""Whatever is wrong with a file, start-up ends with one line, and nothing large is allocated."""

import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.workers.checkpoint.base import open_checkpoint
from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.errors import StartupError
from tests.workers.checkpoint.gguf import files

ABSURD = [0, 1, 2, 9, 255, 2**15, 2**22, 2**31 - 1, 2**32 - 1, 2**40, 2**62, 2**63, 2**64 - 1]


def refusal(path):
    """Its message; None if the file can be used."""
    try:
        ModelInfo.load(str(path))
        weights = open_checkpoint(str(path)).weights()
        for key, shape in weights.shapes.items():
            assert weights.read(key, *shape).shape == shape
    except StartupError as error:
        assert str(error).isprintable() and len(str(error)) < 700
        return str(error)
    return None


@pytest.fixture(scope="module")
def sound(contents, tmp_path_factory):
    """A file's bytes, the place of each number in its header, and the header's length."""
    path = tmp_path_factory.mktemp("sound") / "sound.gguf"
    reader = gguf.GGUFReader(files.write(path, contents[0], files.quantized(contents[1], Type.Q4_0)))
    assert refusal(path) is None
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors[:6])]
    parts = [part for field in fields for part in field.parts[:7] if part.itemsize > 1]
    places = [(part.ctypes.data - reader.data.ctypes.data, part.itemsize) for part in parts]
    return path.read_bytes(), places, int(reader.data_offset)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged") / "damaged.gguf"


@settings(max_examples=60)
@given(st.data())
def test_a_file_that_is_cut_off_anywhere_is_refused(sound, scratch, data):
    content, _, header = sound
    scratch.write_bytes(content[: data.draw(st.integers(0, header) | st.integers(header, len(content) - 33))])
    assert any(cause in refusal(scratch) for cause in ("cut off after", "ends inside its header", "it has only"))


@settings(max_examples=250)
@given(st.data())
def test_an_absurd_number_in_the_header_allocates_nothing_large(sound, scratch, data):
    content, places, _ = sound
    (place, size), number = data.draw(st.sampled_from(places)), data.draw(st.sampled_from(ABSURD))
    scratch.write_bytes(content[:place] + number.to_bytes(8, "little")[:size] + content[place + size :])
    tracemalloc.start()
    try:
        refusal(scratch)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@settings(max_examples=250)
@given(st.data())
def test_damage_to_the_header_is_refused_in_one_line_or_does_no_harm(sound, scratch, data):
    content, _, header = sound
    place, length = data.draw(st.randoms(use_true_random=False)).randrange(header), data.draw(st.integers(1, 8))
    scratch.write_bytes(
        content[:place] + data.draw(st.binary(min_size=length, max_size=length)) + content[place + length :]
    )
    refusal(scratch)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<!DOCTYPE html>\n<html>", "begins with b'<!DOCTYPE html>"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"tjgg" + bytes(60), "came before GGUF"),
        (struct.pack("<4sIQQ", b"GGUF", 1, 0, 0), "version 1"),
        (struct.pack(">4sIQQ", b"GGUF", 3, 0, 0), "big-endian"),
        (struct.pack("<4sIQQ", b"GGUF", 3, 2**60, 0), f"claims {2**60} tensors"),
        (struct.pack("<4sIQQQ", b"GGUF", 3, 0, 1, 2**50), "header claims"),
        (struct.pack("<4sIQQQcIIQ", b"GGUF", 3, 0, 1, 1, b"k", 9, 8, 2**40), f"an array of {2**40} values"),
        (struct.pack("<4sIQQ", b"GGUF", 3, 0, 0), "names no architecture"),
    ],
)
def test_a_file_of_another_kind_is_refused_for_what_it_is(scratch, content, cause):
    scratch.write_bytes(content)
    assert cause in refusal(scratch)


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "mamba\n"}, {}, r"architecture is 'mamba\n'"),
        ({"general.type": "adapter"}, {}, "LoRA adapter"),
        ({"general.architecture": "clip"}, {}, "projector"),
        ({"llama.pooling_type": 3}, {}, "embedding or ranking model"),
        ({"llama.block_count": None}, {}, "llama.block_count: Field required"),
        ({"llama.block_count": 3}, {}, "lacks the tensor 'blk.2.attn_norm.weight'"),
        ({"llama.block_count": 1}, {}, "no part of a llama model"),
        ({"llama.context_length": 2**31 - 1}, {}, "context_length"),
        ({"llama.feed_forward_length": 99}, {}, "(128, 64), but its metadata imply (99, 64)"),
        ({"llama.attention.head_count_kv": [2, 2]}, {}, "layer by layer"),
        ({"llama.rope.freq_base": float("nan")}, {}, "rope_freq_base"),
        ({"llama.rope.dimension_count": 8}, {}, "rotation has 8"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "'longrope'"),
        ({"tokenizer.ggml.model": "bert"}, {}, "tokenizer is 'bert'"),
        ({"tokenizer.ggml.pre": "brand-new"}, {}, "pre-tokenizer 'brand-new' is unknown"),
        ({"tokenizer.ggml.merges": None}, {}, "lacks tokenizer.ggml.merges"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "token_type has 1 values"),
        ({"tokenizer.chat_template": 7}, {}, "is not text"),
        ({}, {"output_norm.weight": np.full(64, np.nan, np.float32)}, "holds an infinity or a NaN"),
        ({}, {"blk.0.ffn_up.weight": (Type.Q8_0, np.full((128, 68), 255, np.uint8))}, "holds an infinity or a NaN"),
        ({}, {"blk.0.ffn_up.weight": np.zeros((128, 64), np.int8)}, "type I8"),
        ({}, {"blk.0.ffn_up.scale": np.ones(1, np.float32)}, "'blk.0.ffn_up.scale' is no part"),
    ],
)
def test_a_model_that_cannot_be_followed_is_refused_by_name(contents, scratch, metadata, tensors, cause):
    assert cause in refusal(files.write(scratch, contents[0] | metadata, contents[1] | tensors))
