"""The penalties from counts on the device, in Triton's interpreter, against those from the host's."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton", reason="Triton has no build for this platform, or is not installed")

from tandem.workers.processors.base import Tokens
from tandem.workers.processors.chain import launch
from tandem.workers.processors.device import counts
from tandem.workers.processors.device.counts import TokenCounts
from tandem.workers.processors.device.histories import Histories, Sources
from tandem.workers.processors.device.pending import Pending
from tandem.workers.processors.history import History, View
from tests.workers.processors.rows import byte_level, chain_of, named, processed, random_logits
from tests.workers.processors.test_chain import plugin

pytestmark = pytest.mark.usefixtures("quiet_interpreter")

CPU, VOCAB = torch.device("cpu"), byte_level().vocab_size
TOKENS = st.lists(st.sampled_from([0, 70, 71, VOCAB - 1]), max_size=3)
FIELDS = [
    {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.2},
    {"frequency_penalty": 1.5, "logit_bias": {70: 2}},
    {"processors": [named("repetition_penalty", penalty=0.5)]},
]
STEPS = st.lists(st.dictionaries(st.integers(0, 2), st.tuples(TOKENS, TOKENS), min_size=1, max_size=2), max_size=4)


@given(STEPS)
@settings(max_examples=8)
def test_three_sequences_that_take_turns_in_two_slots_get_the_hosts_penalties(steps):
    table, chains = TokenCounts(2, VOCAB, CPU), [chain_of(**fields) for fields in FIELDS]
    histories = [History(prompt, list(prompt)) for prompt in ((70,), (5, 5), (71, 0))]
    for step in steps:
        pending, views, rows = Pending(2, CPU), [], []
        pending.extend(torch.tensor([71, 70]))
        for owner, (index, (accepted, draft)) in enumerate(step.items()):
            history = histories[index]
            history.ids += accepted
            views.append(View(history, len(history.ids), (*draft, ~owner)))
            output = history.ids[len(history.prompt) :]
            rows += [(index, owner, 0, output), (index, owner, len(draft) + 1, [*output, *draft, 71 - owner])]
        indices, owners, aheads, outputs = zip(*rows, strict=True)
        logits, tokens = random_logits(len(rows)), Histories(Sources(views, pending, table), owners, aheads)
        assert not launch([chains[index] for index in indices], tokens, logits, on_gpu=True).read()
        for index, output, ours, before in zip(indices, outputs, logits, random_logits(len(rows)), strict=True):
            assert torch.allclose(ours, processed(chains[index], output, histories[index].prompt, before), atol=1e-6)
    assert not any(history.indexes for history in histories), "the host counted too"


def test_a_step_uploads_only_the_tokens_that_are_new(monkeypatch):
    table, history, upload, sizes = TokenCounts(1, VOCAB, CPU), History((1, 2), [1, 2, *range(300)]), counts.upload, []
    table.update([View(history, 300)])
    monkeypatch.setattr(counts, "upload", lambda values, device: sizes.append(len(values)) or upload(values, device))
    table.update([View(history, 302)])
    assert sizes == [2, 2] and table.table[0, :300].tolist() == [2, 3, 3] + [2] * 297


def test_counts_that_ran_out_of_memory_halfway_are_right_at_the_next_try(monkeypatch):
    table, old, new = TokenCounts(1, VOCAB, CPU), History((1,), [1, 1]), History((2,), [2, 3])
    table.update([View(old, 2)])
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(counts, "upload", lambda *_: (_ for _ in ()).throw(torch.OutOfMemoryError()))
        table.update([View(new, 2)])
    table.update([View(new, 2)])
    assert table.table[0, :5].tolist() == [0, 0, 1, 2, 0]


def test_a_replayed_plugin_sees_the_bits_that_the_kernel_gave_it():
    seen, history = [], History((1,), [1, *[token for token in range(40) for _ in range(token % 7)]])
    recording = plugin(lambda self, row: seen.append(row) or row)
    view, logits = View(history, len(history.ids)), random_logits(1)
    first, second = (chain_of(**recording, frequency_penalty=0.3) for _ in range(2))
    tokens = Histories(Sources([view], counts=TokenCounts(1, VOCAB, CPU)), [0], [0])
    assert not launch([first], tokens, logits.clone(), on_gpu=True).read()
    assert second.replay(Tokens.of(view), logits[0], TokenCounts(1, VOCAB, CPU)) is None
    assert torch.equal(*seen) and not history.indexes


def test_a_logit_that_a_listed_penalty_makes_infinite_stays_finite():
    logits = torch.zeros(1, VOCAB).index_fill(1, torch.tensor([70]), torch.finfo(torch.float32).max)
    sources = Sources([View(History((70,), [70]), 1)], counts=TokenCounts(1, VOCAB, CPU))
    assert not launch([chain_of(**FIELDS[2])], Histories(sources, [0], [0]), logits, on_gpu=True).read()
    assert logits.isfinite().all() and logits.argmax() == 70
