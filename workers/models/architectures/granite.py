"""Granite: Llama with multipliers on the embeddings, the attention scores, each residual update and the logits.

Two of them need no op. The residual stream is kept divided by its multiplier, which the norms that read it cancel once
their epsilon is divided to match. The logits' divisor goes into the last norm's weights.
"""

from dataclasses import replace

from tandem.workers.checkpoint.hf_types import PreTrainedConfig
from tandem.workers.models.architectures.llama import Llama
from tandem.workers.models.base import WHOLE, Part
from tandem.workers.models.ops import RMSNorm, WeightLoader


class Granite(Llama):
    model_types: tuple[str, ...] = ("granite",)

    def __init__(self, config: PreTrainedConfig, load: WeightLoader, max_context: int, part: Part = WHOLE) -> None:
        super().__init__(config, load, max_context, part)
        self.residual_scale = config.residual_multiplier
        self.embedding_scale = config.embedding_multiplier / config.residual_multiplier
        self.norm = replace(self.norm, weight=self.norm.weight / config.logits_scaling)

    @classmethod
    def supports(cls, config: PreTrainedConfig) -> bool:
        return super().supports(config) and config.residual_multiplier > 0

    def attention_scale(self) -> float:
        return self.config.attention_multiplier

    def load_norm(self, load: WeightLoader, *names: str, size: int | None = None) -> RMSNorm:
        norm = super().load_norm(load, *names, size=size)
        return replace(norm, epsilon=norm.epsilon / self.config.residual_multiplier**2)
