"""A row's bits depend on its sequence's tokens alone."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tandem.workers.models.cpu.formats.base import BAND_ROWS
from tests.workers.models import zoo
from tests.workers.models.invariance import check_invariance

CASES = [
    ("llama", "fused", False),
    ("mistral", "fused", True),
    ("qwen3", "fused", False),
    ("llama", "transformers", True),
    ("gemma2", "transformers", False),
    ("gpt2", "transformers", False),
    ("mixtral", "transformers", False),
    ("gpt_oss", "transformers", False),
    ("gemma4", "transformers", False),
    ("llama4", "transformers", False),
    ("qwen3_5_moe", "transformers", False),
    ("nemotron_h", "transformers", False),
]


@pytest.mark.parametrize(("name", "path", "int8"), CASES)
def test_bits_do_not_depend_on_batch_chunks_blocks_threads_or_stale_slots(folder_of, shared_work, name, path, int8):
    models = [zoo.load(folder_of(name), path, threads=threads, int8=int8) for threads in (1, 3)]
    check_invariance(models, examples=40 if path == "fused" else 8)


@pytest.mark.parametrize("rounding", [{}, {"int8": True}, {"int4": True}], ids=["floats", "int8", "int4"])
@pytest.mark.parametrize("name", zoo.BEYOND_LLAMA)
def test_nor_do_they_in_the_other_fused_architectures(folder_of, shared_work, name, rounding):
    check_invariance([zoo.load(folder_of(name), "fused", threads=each, **rounding) for each in (1, 3)], examples=8)


@pytest.mark.parametrize("int8", [False, True])
def test_bits_do_not_depend_on_the_width_or_number_of_vector_registers(folder_of, int8):
    tokens = zoo.some_tokens(BAND_ROWS + 9)
    expected = zoo.logits_of(zoo.load(folder_of("qwen2"), "fused", int8=int8), tokens)
    for lanes, registers in ((16, 32), (8, 16), (4, 32)):
        model = zoo.load(folder_of("qwen2"), "fused", int8=int8, lanes=lanes, registers=registers)
        for count in (*range(1, 8), len(tokens)):
            assert zoo.same_bits(zoo.logits_of(model, tokens[:count]), expected[:count])


def test_models_that_run_at_once_on_other_threads_do_not_disturb_each_other(folder_of, shared_work):
    models, tokens = [zoo.load(folder_of("llama"), "fused", threads=3) for _ in range(3)], zoo.some_tokens(20)
    expected = zoo.logits_of(models[0], tokens)

    def agrees(model):
        return all(zoo.same_bits(zoo.logits_of(model, tokens), expected) for _ in range(100))

    with ThreadPoolExecutor(len(models)) as threads:
        assert all(threads.map(agrees, models))
