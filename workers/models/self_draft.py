"""A copy of the target in 4 bits that shares the target's KV cache, and when an engine gets one."""

import logging
from typing import Any

import torch

from tandem.workers.config import SELF, EngineConfig
from tandem.workers.errors import StartupError
from tandem.workers.models.base import BLOCK_SIZE, Batch, Model
from tandem.workers.models.eagle.head import EagleHead
from tandem.workers.models.load import ROUNDED_BYTES, load_model, weight_sizes
from tandem.workers.models.machine import free_ram, most_pool_share
from tandem.workers.models.pipeline.model import SplitModel

log = logging.getLogger(__name__)

FEWEST_BITS = 7.5  # of the target's weights, on average: a copy of fewer would be little cheaper
SMALL_DRAFT = 0.25  # of the target's parameters: a larger draft model costs about what the copy does
SIZE_MARGIN = 1.1  # a copy takes a little more than its weights, and must not cost the context a token


class SelfDraft:
    device = torch.device("cpu")
    block_bytes = 0
    recurrent_state = None

    def __init__(self, copy: Any, target: Any) -> None:
        """Both are models on a CPU, with the same layers."""
        self._copy, self._target = copy, target
        self.vocab_size, self.max_context = target.vocab_size, target.max_context
        self.expert_share = target.expert_share

    def allocate(self, blocks: int) -> None:
        """Call it after the target's."""
        self._copy.kv_cache.share(self._target.kv_cache)

    def forward(self, batch: Batch) -> torch.Tensor:
        return self._copy.forward(batch)


def load_self_draft(config: EngineConfig, target: Model, draft: Model | None, max_context: int) -> Model | None:
    """The copy, if `--draft self` asks for it, or if it would help and memory allows."""
    asked = config.draft == SELF
    if not asked and (config.self_draft == "off" or (config.draft and not draft)):
        return None
    if draft and draft.recurrent_state:  # it follows one run of proposals in a step, so it cannot serve the copy too
        return None
    if isinstance(draft, EagleHead):  # it reads states that the copy does not give
        return None
    parameters, stored_bytes = weight_sizes(config.model, config.revision)
    size = int(parameters * ROUNDED_BYTES["int4"]) // config.pipeline_parallel_size  # in each stage
    split = target if isinstance(target, SplitModel) else None
    if obstacle := _obstacle(config, target, 8 * stored_bytes / parameters):
        if asked:
            raise StartupError(f"draft 'self' is not possible: {obstacle}; name a draft model, or 'ngram'")
        return None
    if not asked:
        if config.draft_model and weight_sizes(config.draft_model)[0] > SMALL_DRAFT * parameters:
            return None
        block_bytes = target.block_bytes + (draft.block_bytes if draft else 0)
        spare_blocks = (config.memory_share * free_ram() - SIZE_MARGIN * size) / block_bytes
        if split:
            spare_blocks = min(spare_blocks, split.spare_blocks(SIZE_MARGIN * size))
        if (config.kv_cache_tokens or max_context) // BLOCK_SIZE > most_pool_share("cpu") * spare_blocks:
            log.info("no self draft: its %.2f GB would leave too little for the KV cache of a full context", size / 1e9)
            return None
    log.info(
        "self draft: a 4-bit copy of the target takes %.2f GB%s%s",
        size / 1e9,
        " in each stage" if split else "",
        "" if asked else " (--self-draft off saves it)",
    )
    return split.load_copy() if split else SelfDraft(load_model(config.model, config, self_draft=True), target)


def _obstacle(config: EngineConfig, target: Model, bits: float) -> str | None:
    if target.device.type != "cpu":
        return "the copy is made only on a CPU"
    if target.recurrent_state:
        return "the target's recurrent state cannot be shared"
    if config.quantize == "int4" or bits < FEWEST_BITS:
        return "the target's weights have fewer than 8 bits already"
    return None
