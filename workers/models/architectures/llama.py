"""The Llama family: Llama, Mistral, Qwen2 and Qwen3."""

from tandem.workers.checkpoint.hf_types import PreTrainedConfig
from tandem.workers.models.architectures import rope
from tandem.workers.models.ops import Activation, AttentionLayer, Ops, WeightLoader


class DecoderLayer:
    def __init__(self, config: PreTrainedConfig, attention: AttentionLayer, load: WeightLoader, name: str) -> None:
        hidden, inner, epsilon = config.hidden_size, config.intermediate_size, config.rms_norm_eps
        q, kv = attention.heads * attention.head_size, attention.kv_heads * attention.head_size
        attn, mlp = f"{name}.self_attn", f"{name}.mlp"
        self.input_norm = load.norm(f"{name}.input_layernorm", size=hidden, epsilon=epsilon)
        self.qkv_proj = load.linear({f"{attn}.q_proj": q, f"{attn}.k_proj": kv, f"{attn}.v_proj": kv}, hidden)
        self.qk_norm = None
        if config.model_type == "qwen3":
            self.qk_norm = load.norm(f"{attn}.q_norm", f"{attn}.k_norm", size=attention.head_size, epsilon=epsilon)
        self.o_proj = load.linear({f"{attn}.o_proj": hidden}, q)
        self.mlp_norm = load.norm(f"{name}.post_attention_layernorm", size=hidden, epsilon=epsilon)
        self.gate_up_proj = load.linear({f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, hidden, gated=True)
        self.down_proj = load.linear({f"{mlp}.down_proj": hidden}, inner)


class Llama:
    def forward(self, ops: Ops) -> Activation:
        hidden = ops.embed(self.embed_tokens)
        for index, layer in enumerate(self.layers):
            qkv = ops.linear(ops.rms_norm(hidden, layer.input_norm), layer.qkv_proj)
            attended = ops.attention(qkv, index, self.cos_sin_cache, layer.qk_norm)
            if layer is self.layers[-1]:  # the other rows were needed only for their keys and values
                hidden, attended = ops.logit_rows(hidden), ops.logit_rows(attended)
            hidden = ops.linear(attended, layer.o_proj, residual=hidden)
            gate_up = ops.linear(ops.rms_norm(hidden, layer.mlp_norm), layer.gate_up_proj)
            hidden = ops.linear(ops.silu_mul(gate_up), layer.down_proj, residual=hidden)
        return ops.rms_norm(hidden, self.norm)

    def compute_logits(self, ops: Ops, hidden: Activation) -> Activation:
        return ops.linear(hidden, self.lm_head)

    def __init__(self, config: PreTrainedConfig, load: WeightLoader, max_context: int) -> None:
        heads, size = config.num_attention_heads, rope.head_size(config)
        self.vocab_size: int = config.vocab_size
        self.attention_layers = [
            AttentionLayer(heads, config.num_key_value_heads or heads, size, size**-0.5, _window(config, index))
            for index in range(config.num_hidden_layers)
        ]
        self.cos_sin_cache = load.constant(rope.cos_sin_cache(config, max_context))
        self.embed_tokens, self.lm_head = load.embedding_and_head(
            ("model.embed_tokens", "lm_head"), config.vocab_size, config.hidden_size, tied=config.tie_word_embeddings
        )
        self.layers = [
            DecoderLayer(config, attention, load, f"model.layers.{index}")
            for index, attention in enumerate(self.attention_layers)
        ]
        self.norm = load.norm("model.norm", size=config.hidden_size, epsilon=config.rms_norm_eps)

    @staticmethod
    def supports(config: PreTrainedConfig) -> bool:
        """Whether this class computes exactly what the configuration describes."""
        family = config.model_type in ("llama", "mistral", "qwen2", "qwen3")
        return family and config.hidden_act == "silu" and rope.is_supported(config)


def _window(config: PreTrainedConfig, layer: int) -> int | None:
    if config.model_type in ("qwen2", "qwen3"):
        return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None
    return config.sliding_window if config.model_type == "mistral" else None
