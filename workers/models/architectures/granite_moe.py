"""Granite-MoE: Granite with a mixture of experts in every layer."""

from tandem.workers.models.architectures.granite import Granite
from tandem.workers.models.architectures.moe import SparseMoE
from tandem.workers.models.ops import WeightLoader


class GraniteMoe(Granite):
    model_types = ("granitemoe",)

    def load_mlp(self, load: WeightLoader, layer: str, index: int) -> SparseMoE:
        return SparseMoE(self.config, load, layer, self.config.intermediate_size)
