"""The decoder of an EAGLE-3 head. The row of a token reads its embedding and a state of the position before it.

That state is the target's, or, for a draft token, the one that this decoder gave for the token before.
"""

from torch import Tensor

from tandem.workers.checkpoint.eagle import HeadConfig, unsupported
from tandem.workers.models.architectures import rope
from tandem.workers.models.architectures.llama import MLP, DecoderLayer
from tandem.workers.models.base import WHOLE
from tandem.workers.models.ops import Activation, AttentionLayer, Linear, Ops, RMSNorm, WeightLoader


class Eagle3:
    expert_share, part, has_head = 1.0, WHOLE, True

    def forward(self, ops: Ops) -> Activation:
        size = self.config.hidden_size
        embedded, hidden = ops.embed(self.embed_tokens, 1.0), ops.input_hidden(size)
        x = ops.concat_normed((embedded, self.layers[0].input_norm), (hidden, self.hidden_norm))
        if self.options.norm_before_residual:
            hidden = ops.normed(hidden, self.hidden_norm)
        for index, layer in enumerate(self.layers):
            qkv = ops.linear(ops.rms_norm(hidden, layer.input_norm) if index else x, layer.qkv_proj)
            attended = ops.attention(qkv, index, layer.cos_sin_cache, layer.qk_norm)
            if layer is self.layers[-1]:  # the other rows were needed only for their keys and values
                hidden, attended = ops.logit_rows(hidden), ops.logit_rows(attended)
            hidden = ops.linear(attended, layer.o_proj, residual=hidden)
            hidden = layer.mlp.forward(ops, ops.rms_norm(hidden, layer.post_attention_norm), residual=hidden)
        ops.keep_hidden(hidden, size)
        return ops.rms_norm(hidden, self.norm)

    def compute_logits(self, ops: Ops, hidden: Activation) -> Activation:
        return ops.linear(hidden, self.lm_head)

    def __init__(self, head: HeadConfig, load: WeightLoader, max_context: int, embedding: Linear | None = None) -> None:
        """`embedding` is the target's table, if the head shares it."""
        self.config, self.options = head.layer, head.options
        self.vocab_size: int = head.layer.vocab_size  # of its inputs; its logits are for the draft vocabulary
        config, hidden = self.config, head.layer.hidden_size
        heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, rope.head_size(config)
        # The first token has no state before it, and so no row.
        self.attention_layers = [
            AttentionLayer(heads, kv_heads or heads, size, size**-0.5, self.window(index), first_position=1)
            for index in range(config.num_hidden_layers)
        ]
        self.embed_tokens = embedding or load.linear({"embed_tokens": config.vocab_size}, hidden, table=True)
        self.lm_head = load.linear({"lm_head": head.draft_vocab_size}, hidden, table=True)
        cos_sin_cache = load.constant(rope.cos_sin_cache(config, max_context))
        self.layers = [self.load_layer(load, index, cos_sin_cache) for index in range(config.num_hidden_layers)]
        self.hidden_norm, self.norm = self.load_norm(load, "layers.0.hidden_norm"), self.load_norm(load, "norm")

    @staticmethod
    def check(head: HeadConfig) -> None:
        """Refuse a config that this class would not compute exactly."""
        config = head.layer
        for holds, fault in (
            (config.num_hidden_layers > 0, "it has no layer"),
            (config.hidden_act == "silu", "its activation is not SiLU"),
            (rope.is_supported(config), "its rotary positions are partial, or change with the sequence's length"),
            (config.num_attention_heads % (config.num_key_value_heads or 1) == 0, "its heads form unequal groups"),
        ):
            if not holds:
                raise unsupported(head.name, fault)

    def window(self, index: int) -> int | None:
        kinds = getattr(self.config, "layer_types", None) or ()
        is_sliding = index < len(kinds) and kinds[index] == "sliding_attention"
        return getattr(self.config, "sliding_window", None) if is_sliding else None

    def load_layer(self, load: WeightLoader, index: int, cos_sin_cache: Tensor) -> DecoderLayer:
        name, attention, hidden = f"layers.{index}", self.attention_layers[index], self.config.hidden_size
        attn, size = f"{name}.self_attn", attention.head_size
        q, kv = attention.heads * size, attention.kv_heads * size
        has_qk_norm, inputs = self.config.model_type == "qwen3", hidden if index else 2 * hidden
        return DecoderLayer(
            input_norm=self.load_norm(load, f"{name}.input_layernorm"),
            qkv_proj=load.linear({f"{attn}.q_proj": q, f"{attn}.k_proj": kv, f"{attn}.v_proj": kv}, inputs),
            qk_norm=self.load_norm(load, f"{attn}.q_norm", f"{attn}.k_norm", size=size) if has_qk_norm else None,
            cos_sin_cache=cos_sin_cache,
            o_proj=load.linear({f"{attn}.o_proj": hidden}, q),
            post_attention_norm=self.load_norm(load, f"{name}.post_attention_layernorm"),
            mlp=MLP(load, f"{name}.mlp", hidden, self.config.intermediate_size),
        )

    def load_norm(self, load: WeightLoader, *names: str, size: int | None = None) -> RMSNorm:
        return load.norm(*names, size=size or self.config.hidden_size, epsilon=self.config.rms_norm_eps)
