"""SmolLM3: Llama with some layers that have no positional encoding."""

from torch import Tensor

from tandem.workers.models.architectures.llama import Llama, window_by_layer_type
from tandem.workers.models.ops import WeightLoader


class SmolLM3(Llama):
    model_types = ("smollm3",)

    def cos_sin_caches(self, load: WeightLoader, positions: int) -> list[Tensor | None]:
        rotated = self.config.no_rope_layers  # despite its name, 1 marks a layer with rotary positions
        return [
            cache if rotated[index] else None for index, cache in enumerate(super().cos_sin_caches(load, positions))
        ]

    def window(self, index: int) -> int | None:
        return window_by_layer_type(self.config, index)
