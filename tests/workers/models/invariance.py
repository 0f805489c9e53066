"""A row's bits, under random batches, chunks, blocks, proposals, state slots and stale memory."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.workers.models.base import BLOCK_SIZE, Batch, Span, StatePlan
from tests.workers.models import zoo

LENGTHS = (70, 33, 5)
BLOCKS = 5  # of each sequence
SLOTS = 2


def check_invariance(models, examples):
    sequences = [zoo.some_tokens(length, seed=length) for length in LENGTHS]
    expected = [zoo.logits_of(models[0], tokens) for tokens in sequences]

    @settings(max_examples=examples)
    @given(st.sampled_from(models), st.randoms(use_true_random=True))
    def check(model, random):
        _fill_with_nan(model)
        blocks = random.sample(range(BLOCKS * len(sequences)), BLOCKS * len(sequences))
        done, states = [0] * len(sequences), [(0, None)] * len(sequences)
        while unfinished := [index for index, length in enumerate(LENGTHS) if done[index] < length]:
            spans, checks = [], []
            for index in random.sample(unfinished, random.randint(1, len(unfinished))):
                start = done[index]
                tokens = sequences[index][start : start + random.choice([1, 1, 2, 3, 4, 5, 6, 7, 13, 29])]
                rejected = zoo.some_tokens(random.choice([0, 0, 3]), seed=start)  # proposals, rolled back after
                wanted = random.randint(0, len(tokens))
                done[index] = end = start + len(tokens)
                table = blocks[index * BLOCKS :][: -(-(end + len(rejected)) // BLOCK_SIZE)]
                first = sum(span.wanted for span in spans)
                # The tokens after the last saved state are proposals that hold.
                positions = sorted(random.randint(start, end) for _ in range(SLOTS))
                saves = list(
                    zip(positions, random.sample(range(index * SLOTS, (index + 1) * SLOTS), SLOTS), strict=True)
                )
                spans.append(
                    Span(tokens + rejected, start, table, wanted + len(rejected), StatePlan(*states[index], saves))
                )
                checks.append((slice(first, first + wanted), expected[index][end - wanted : end]))
                states[index] = saves[-1]
                if model.recurrent_state and random.random() < 0.2:  # go on from the earlier state
                    states[index], done[index] = saves[0], saves[0][0]
            logits = model.forward(Batch.pack(spans))
            assert logits.shape == (sum(span.wanted for span in spans), zoo.VOCAB)
            assert all(zoo.same_bits(logits[rows], bits) for rows, bits in checks)

    check()


def _fill_with_nan(model):
    model.allocate(BLOCKS * len(LENGTHS))
    model.kv_cache.data[:] = math.nan
    if state := model.recurrent_state:
        state.allocate(SLOTS * len(LENGTHS))
        for tensor in (*state.matrices, *state.inputs):
            tensor.fill_(math.nan)
