"""A row's bits depend on its sequence's tokens alone."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.workers.models.base import BLOCK_SIZE, Batch, Span
from tandem.workers.models.cpu.formats.base import BAND_ROWS
from tests.workers.models import zoo

LENGTHS = (70, 33, 5)
BLOCKS = 5  # of each sequence
CASES = [
    ("llama", "fused", False),
    ("mistral", "fused", True),
    ("qwen3", "fused", False),
    ("llama", "transformers", True),
    ("gemma2", "transformers", False),
    ("gpt2", "transformers", False),
    ("mixtral", "transformers", False),
    ("gpt_oss", "transformers", False),
]


@pytest.mark.parametrize(("name", "path", "int8"), CASES)
def test_bits_do_not_depend_on_batch_chunks_blocks_threads_or_stale_slots(folder_of, shared_work, name, path, int8):
    models = [zoo.load(folder_of(name), path, threads=threads, int8=int8) for threads in (1, 3)]
    sequences = [zoo.some_tokens(length, seed=length) for length in LENGTHS]
    expected = [zoo.logits_of(models[0], tokens) for tokens in sequences]

    @settings(max_examples=40 if path == "fused" else 8)
    @given(st.sampled_from(models), st.randoms(use_true_random=True))
    def check(model, random):
        model.allocate(BLOCKS * len(sequences))
        model.kv_cache.data[:] = math.nan
        blocks = random.sample(range(BLOCKS * len(sequences)), BLOCKS * len(sequences))
        done = [0] * len(sequences)
        while unfinished := [index for index, length in enumerate(LENGTHS) if done[index] < length]:
            spans, checks = [], []
            for index in random.sample(unfinished, random.randint(1, len(unfinished))):
                start = done[index]
                tokens = sequences[index][start : start + random.choice([1, 1, 2, 3, 4, 5, 6, 7, 13, 30])]
                rejected = zoo.some_tokens(random.choice([0, 0, 3]), seed=start)  # proposals, rolled back after
                wanted = random.randint(0, len(tokens))
                done[index] = end = start + len(tokens)
                table = blocks[index * BLOCKS :][: -(-(end + len(rejected)) // BLOCK_SIZE)]
                first = sum(span.wanted for span in spans)
                spans.append(Span(tokens + rejected, start, table, wanted + len(rejected)))
                checks.append((slice(first, first + wanted), expected[index][end - wanted : end]))
            logits = model.forward(Batch.pack(spans))
            assert logits.shape == (sum(span.wanted for span in spans), zoo.VOCAB)
            assert all(zoo.same_bits(logits[rows], bits) for rows, bits in checks)

    check()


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
