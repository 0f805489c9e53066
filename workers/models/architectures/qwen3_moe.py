"""Qwen3-MoE: Qwen3 with a mixture of experts in all of its layers, or in some."""

from tandem.workers.models.architectures.llama import FeedForward, Llama
from tandem.workers.models.architectures.moe import SparseMoE
from tandem.workers.models.ops import WeightLoader


class Qwen3Moe(Llama):
    model_types = ("qwen3_moe",)

    def window(self, index: int) -> int | None:
        return self.config.sliding_window

    def has_qk_norm(self) -> bool:
        return True

    def load_mlp(self, load: WeightLoader, layer: str, index: int) -> FeedForward:
        config = self.config
        if index in config.mlp_only_layers or not config.num_experts or (index + 1) % config.decoder_sparse_step:
            return super().load_mlp(load, layer, index)
        return SparseMoE(config, load, layer, config.moe_intermediate_size, renormalize=config.norm_topk_prob)
