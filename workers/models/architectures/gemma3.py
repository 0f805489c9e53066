"""Gemma 3's text model.

Unlike Llama, it also norms the result of each block, gates with GELU, and gives its sliding and its full layers
different rotary positions.
"""

from dataclasses import replace

from torch import Tensor

from tandem.workers.checkpoint.hf_types import PreTrainedConfig
from tandem.workers.models.architectures import rope
from tandem.workers.models.architectures.llama import MLP, DecoderLayer, Llama, window_by_layer_type
from tandem.workers.models.base import WHOLE, Part
from tandem.workers.models.ops import Activation, Ops, RMSNorm, WeightLoader


class GemmaMLP(MLP):
    def __init__(self, model: Llama, load: WeightLoader, layer: str) -> None:
        super().__init__(load, f"{layer}.mlp", model.config.hidden_size, model.config.intermediate_size)
        self.pre_norm = model.load_norm(load, f"{layer}.pre_feedforward_layernorm")
        self.post_norm = model.load_norm(load, f"{layer}.post_feedforward_layernorm")

    def forward(self, ops: Ops, x: Activation, residual: Activation) -> Activation:
        gate_up = ops.linear(ops.rms_norm(x, self.pre_norm), self.gate_up_proj)
        return ops.add_normed(ops.linear(ops.gelu_mul(gate_up), self.down_proj), self.post_norm, residual)


class Gemma3(Llama):
    model_types = ("gemma3_text",)

    def __init__(self, config: PreTrainedConfig, load: WeightLoader, max_context: int, part: Part = WHOLE) -> None:
        super().__init__(config, load, max_context, part)
        self.embedding_scale = config.hidden_size**0.5

    def after_attention(self, ops: Ops, layer: DecoderLayer, attended: Activation, hidden: Activation) -> Activation:
        hidden = ops.add_normed(ops.linear(attended, layer.o_proj), layer.post_attention_norm, residual=hidden)
        return layer.mlp.forward(ops, hidden, residual=hidden)

    @classmethod
    def supports(cls, config: PreTrainedConfig) -> bool:
        return (
            config.model_type in cls.model_types
            and config.hidden_activation == "gelu_pytorch_tanh"
            and not (
                config.use_bidirectional_attention or config.attn_logit_softcapping or config.final_logit_softcapping
            )
            and all(rope.is_supported(config, kind) for kind in config.layer_types)
        )

    def attention_scale(self) -> float:
        return self.config.query_pre_attn_scalar**-0.5

    def window(self, index: int) -> int | None:
        return window_by_layer_type(self.config, index)

    def has_qk_norm(self) -> bool:
        return True

    def cos_sin_caches(self, load: WeightLoader, positions: int) -> list[Tensor | None]:
        kinds = self.config.layer_types
        caches = {kind: load.constant(rope.cos_sin_cache(self.config, positions, kind)) for kind in set(kinds)}
        return [caches[kind] for kind in kinds]

    def load_norm(self, load: WeightLoader, *names: str, size: int | None = None) -> RMSNorm:
        norm = super().load_norm(load, *names, size=size)
        return replace(norm, weight=norm.weight + 1)

    def load_mlp(self, load: WeightLoader, layer: str, index: int) -> GemmaMLP:
        return GemmaMLP(self, load, layer)
