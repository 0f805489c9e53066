"""A pass of a hybrid model on CPU, and the part of it that goes to the recurrent layers' kernels.

    python -m benchmarks.recurrence

The model is random: four layers of Qwen3.5, of which three are recurrent, with a small vocabulary.
"""

import argparse
import tempfile
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.kernels import best
from tandem.workers.config import EngineConfig
from tandem.workers.models.base import Batch, Span, StatePlan
from tandem.workers.models.load import load_model
from tandem.workers.models.recurrent.scan_layout import ScanLayout
from tandem.workers.models.recurrent.state import StateSlots
from tandem.workers.scheduling.block_pool import blocks_for

START = 16
PASSES = ((1, 1), (1, 5), (8, 1), (8, 5), (1, 256))  # sequences, and the rows of each


def load_random(hidden_size: int, heads: int) -> Any:
    sizes = {"hidden_size": hidden_size, "intermediate_size": hidden_size * 7 // 2, "linear_num_value_heads": heads}
    config = AutoConfig.for_model("qwen3_5_text", num_hidden_layers=4, vocab_size=1024, **sizes)
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        return load_model(folder, EngineConfig(device="cpu", max_context=1024))


def batch_of(sequences: int, start: int, rows: int) -> Batch:
    """Sequence i goes on from slot i. It saves its state in another, so the pass can be run again."""
    each, spans = blocks_for(START + 256), []
    for index in range(sequences):
        plan = StatePlan(start, index if start else None, [(start + rows, sequences + index if start else index)])
        spans.append(Span(range(rows), start, range(index * each, (index + 1) * each), 1, plan))
    return Batch.pack(spans)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hidden-size", type=int, default=1024, help="5120 in Qwen3.5-27B")
    parser.add_argument("--heads", type=int, default=16, help="of a recurrent layer; 48 in Qwen3.5-27B")
    parser.add_argument("--repeats", type=int, default=10)
    options = parser.parse_args()
    model, most = load_random(options.hidden_size, options.heads), max(sequences for sequences, _ in PASSES)
    state: StateSlots = model.recurrent_state
    model.allocate(most * blocks_for(START + 256))
    state.allocate(2 * most)
    model.forward(batch_of(most, 0, START))
    print(f"a state slot takes {state.slot_bytes / 1e6:.1f} MB\nsequences   rows   pass, ms   recurrence, ms")
    for sequences, rows in PASSES:
        batch = batch_of(sequences, START, rows)
        layout = ScanLayout.of(batch, state.taps, state.slots, model.device)
        inputs = -torch.rand(sequences * rows, state.inputs[0].shape[1]) / 10
        layers = [partial(state.run, index, inputs, layout) for index in range(len(state.inputs))]
        whole, *parts = best([partial(model.forward, batch), *layers], options.repeats)
        print(f"{sequences:9} {rows:6} {1000 * whole:10.2f} {1000 * sum(parts):16.2f}")


if __name__ == "__main__":
    main()
