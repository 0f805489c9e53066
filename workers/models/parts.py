"""Which models can be loaded in part, and how much of a checkpoint a part holds."""

import math
import re

from tandem.workers.checkpoint.base import StoredWeights
from tandem.workers.checkpoint.hf_types import PreTrainedConfig
from tandem.workers.errors import StartupError, quote
from tandem.workers.models.architectures import architecture_of
from tandem.workers.models.base import WHOLE, Part

_LAYER = re.compile(r"model\.layers\.(\d+)\.")


def check_part(name: str, config: PreTrainedConfig, part: Part) -> None:
    if part == WHOLE:
        return
    if part.layers is not None and not architecture_of(config):
        raise StartupError(
            f"model {quote(name)} ({config.model_type}) cannot be split into stages: it runs through its class in "
            "transformers, and only a fused model can; see docs/models.md"
        )
    count = config.get_text_config().num_hidden_layers
    if list(part.aux_layers) != [index for index in range(count + 1) if index in part.aux_layers]:
        raise StartupError(
            f"the layers whose hidden states are asked for must ascend from 0 to {count} in model {quote(name)} "
            f"(got {list(part.aux_layers)})"
        )


def part_share(weights: StoredWeights, config: PreTrainedConfig, part: Part) -> float:
    """The share of the checkpoint's parameters that the part loads."""
    if part.layers is None:
        return 1.0
    in_layers = sum(
        math.prod(shape)
        for key, shape in weights.shapes.items()
        if (found := _LAYER.match(key)) and int(found[1]) in part.layers
    )
    tables = (0 in part.layers) + (config.num_hidden_layers - 1 in part.layers)
    return min(1.0, (in_layers + tables * config.vocab_size * config.hidden_size) / weights.parameters)
