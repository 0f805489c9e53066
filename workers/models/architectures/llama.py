"""The Llama family: Llama, Mistral, Qwen2 and Qwen3. The other architectures override what they do differently."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from tandem.workers.checkpoint.hf_types import PreTrainedConfig
from tandem.workers.checkpoint.model_info import expert_share_of
from tandem.workers.models.architectures import rope
from tandem.workers.models.base import WHOLE, Part
from tandem.workers.models.ops import Activation, AttentionLayer, Linear, Ops, RMSNorm, WeightLoader


class FeedForward(Protocol):
    def forward(self, ops: Ops, x: Activation, residual: Activation) -> Activation: ...


class MLP:
    def __init__(self, load: WeightLoader, name: str, hidden: int, inner: int) -> None:
        self.gate_up_proj = load.linear({f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, hidden, gated=True)
        self.down_proj = load.linear({f"{name}.down_proj": hidden}, inner)

    def forward(self, ops: Ops, x: Activation, residual: Activation) -> Activation:
        return ops.linear(ops.silu_mul(ops.linear(x, self.gate_up_proj)), self.down_proj, residual=residual)


@dataclass
class DecoderLayer:
    input_norm: RMSNorm
    qkv_proj: Linear
    qk_norm: RMSNorm | None
    cos_sin_cache: Tensor | None
    o_proj: Linear
    post_attention_norm: RMSNorm
    mlp: FeedForward


class Llama:
    model_types: tuple[str, ...] = ("llama", "mistral", "qwen2", "qwen3")
    embedding_scale = 1.0
    residual_scale = 1.0  # the residual stream is kept divided by this

    def forward(self, ops: Ops) -> Activation:
        size, aux_layers = self.config.hidden_size, self.part.aux_layers
        keeps_last = self.has_head and self.config.num_hidden_layers in aux_layers
        hidden = ops.embed(self.embed_tokens, self.embedding_scale) if self.has_embedding else ops.input_hidden(size)
        for index, layer in enumerate(self.layers):
            if self.layer_numbers[index] in aux_layers:
                ops.keep_hidden(hidden, size, self.residual_scale)
            qkv = ops.linear(ops.rms_norm(hidden, layer.input_norm), layer.qkv_proj)
            attended = ops.attention(qkv, index, layer.cos_sin_cache, layer.qk_norm)
            if self.has_head and not keeps_last and layer is self.layers[-1]:
                # The other rows were needed only for their keys and values.
                hidden, attended = ops.logit_rows(hidden), ops.logit_rows(attended)
            hidden = self.after_attention(ops, layer, attended, hidden)
        if not self.has_head:
            ops.keep_hidden(hidden, size)
            return None
        if keeps_last:
            ops.keep_hidden(hidden, size, self.residual_scale)
            hidden = ops.logit_rows(hidden)
        return ops.rms_norm(hidden, self.norm)

    def after_attention(self, ops: Ops, layer: DecoderLayer, attended: Activation, hidden: Activation) -> Activation:
        hidden = ops.linear(attended, layer.o_proj, residual=hidden)
        return layer.mlp.forward(ops, ops.rms_norm(hidden, layer.post_attention_norm), residual=hidden)

    def compute_logits(self, ops: Ops, hidden: Activation) -> Activation:
        return ops.linear(hidden, self.lm_head)

    def __init__(self, config: PreTrainedConfig, load: WeightLoader, max_context: int, part: Part = WHOLE) -> None:
        self.config, self.part = config, part
        self.layer_numbers = layers = part.layers or range(config.num_hidden_layers)
        self.has_embedding, self.has_head = 0 in layers, config.num_hidden_layers - 1 in layers
        self.vocab_size: int = config.vocab_size
        self.expert_share = expert_share_of(config)
        self.attention_layers = [self.attention_layer(index) for index in layers]
        self.embed_tokens, self.lm_head = load.embedding_and_head(
            ("model.embed_tokens", "lm_head"),
            self.vocab_size,
            config.hidden_size,
            tied=config.tie_word_embeddings,
            wanted=(self.has_embedding, self.has_head),
        )
        cos_sin_caches = self.cos_sin_caches(load, max_context)
        self.layers = [self.load_layer(load, index, cos_sin_caches[index]) for index in layers]
        self.norm = self.load_norm(load, "model.norm")

    @classmethod
    def supports(cls, config: PreTrainedConfig) -> bool:
        """Whether this class computes exactly what the configuration describes."""
        return config.model_type in cls.model_types and config.hidden_act == "silu" and rope.is_supported(config)

    def attention_layer(self, index: int) -> AttentionLayer:
        heads, size = self.config.num_attention_heads, rope.head_size(self.config)
        kv_heads = self.config.num_key_value_heads or heads
        return AttentionLayer(heads, kv_heads, size, self.attention_scale(), self.window(index))

    def attention_scale(self) -> float:
        return rope.head_size(self.config) ** -0.5

    def window(self, index: int) -> int | None:
        config = self.config
        if config.model_type in ("qwen2", "qwen3"):
            return window_by_layer_type(config, index)
        return config.sliding_window if config.model_type == "mistral" else None

    def has_qk_norm(self) -> bool:
        return self.config.model_type == "qwen3"

    def cos_sin_caches(self, load: WeightLoader, positions: int) -> list[Tensor | None]:
        """One for each layer."""
        return [load.constant(rope.cos_sin_cache(self.config, positions))] * self.config.num_hidden_layers

    def load_layer(self, load: WeightLoader, index: int, cos_sin_cache: Tensor | None) -> DecoderLayer:
        name, attention, hidden = f"model.layers.{index}", self.attention_layer(index), self.config.hidden_size
        attn, size = f"{name}.self_attn", attention.head_size
        q, kv = attention.heads * size, attention.kv_heads * size
        return DecoderLayer(
            input_norm=self.load_norm(load, f"{name}.input_layernorm"),
            qkv_proj=load.linear({f"{attn}.q_proj": q, f"{attn}.k_proj": kv, f"{attn}.v_proj": kv}, hidden),
            qk_norm=self.load_norm(load, f"{attn}.q_norm", f"{attn}.k_norm", size=size) if self.has_qk_norm() else None,
            cos_sin_cache=cos_sin_cache,
            o_proj=load.linear({f"{attn}.o_proj": hidden}, q),
            post_attention_norm=self.load_norm(load, f"{name}.post_attention_layernorm"),
            mlp=self.load_mlp(load, name, index),
        )

    def load_norm(self, load: WeightLoader, *names: str, size: int | None = None) -> RMSNorm:
        return load.norm(*names, size=size or self.config.hidden_size, epsilon=self.config.rms_norm_eps)

    def load_mlp(self, load: WeightLoader, layer: str, index: int) -> FeedForward:
        return MLP(load, f"{layer}.mlp", self.config.hidden_size, self.config.intermediate_size)


def window_by_layer_type(config: PreTrainedConfig, index: int) -> int | None:
    return config.sliding_window if config.layer_types[index] == "sliding_attention" else None
