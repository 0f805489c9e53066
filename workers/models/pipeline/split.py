"""Which layers each stage gets, and how a large batch is cut so that the stages work on it at once."""

from itertools import pairwise

import numpy as np

from tandem.workers.checkpoint.base import open_checkpoint
from tandem.workers.checkpoint.hf_types import PreTrainedConfig
from tandem.workers.config import EngineConfig
from tandem.workers.errors import StartupError, quote
from tandem.workers.models.architectures import rope
from tandem.workers.models.base import Batch, Part
from tandem.workers.models.parts import check_part
from tandem.workers.models.support import check_config


def stage_layers(config: EngineConfig) -> list[range]:
    """The layers of each of the target's stages, or `StartupError`. No weights are read or downloaded."""
    model_config = open_checkpoint(config.model, config.revision, weights=False).config
    check_config(config.model, model_config)
    return split_layers(config.model, model_config, config.pipeline_parallel_size)


def split_layers(name: str, config: PreTrainedConfig, stages: int) -> list[range]:
    """Ranges that take about the same time, with the head counted in the last."""
    check_part(name, config, Part(range(1)))
    if stages > (layers := config.num_hidden_layers):
        raise StartupError(
            f"pipeline_parallel_size: must be at most the {layers} layers of model {quote(name)} (got {stages})"
        )
    head = config.vocab_size * config.hidden_size / _layer_weights(config)
    last = max(1, int((layers + head) / stages - head))  # rounded down: that stage also drafts and samples
    bounds = [index * (layers - last) // (stages - 1) for index in range(stages)]
    return [range(first, end) for first, end in pairwise([*bounds, layers])]


def _layer_weights(config: PreTrainedConfig) -> int:
    """That one token is multiplied by."""
    heads = config.num_attention_heads + (config.num_key_value_heads or config.num_attention_heads)
    inner = getattr(config, "moe_intermediate_size", config.intermediate_size)
    experts = getattr(config, "num_experts_per_tok", 1)
    return int(config.hidden_size * (2 * heads * rope.head_size(config) + 3 * experts * inner))


def split_batch(batch: Batch, count: int) -> list[Batch]:
    """Micro-batches of consecutive rows. A span may be cut, so they must run in order."""
    if count <= 1:
        return [batch]
    rows = len(batch.token_ids)
    return [_rows(batch, first, end) for first, end in pairwise(rows * index // count for index in range(count + 1))]


def _rows(batch: Batch, first: int, end: int) -> Batch:
    spans = np.flatnonzero((batch.starts[:-1] < end) & (batch.starts[1:] > first))
    starts = batch.starts[spans[0] : spans[-1] + 2].clip(first, end) - first
    wanted = batch.logit_rows[(batch.logit_rows >= first) & (batch.logit_rows < end)] - first
    return Batch(batch.token_ids[first:end], batch.positions[first:end], starts, batch.block_tables[spans], wanted)
