"""Mixtral: Mistral with a mixture of experts in every layer."""

from tandem.workers.models.architectures.llama import Llama
from tandem.workers.models.architectures.moe import SparseMoE
from tandem.workers.models.ops import WeightLoader


class Mixtral(Llama):
    model_types = ("mixtral",)

    def window(self, index: int) -> int | None:
        return self.config.sliding_window

    def load_mlp(self, load: WeightLoader, layer: str, index: int) -> SparseMoE:
        return SparseMoE(self.config, load, layer, self.config.intermediate_size)
