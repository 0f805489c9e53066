"""Each architecture, written once over the ops. A model that none of them supports runs through transformers."""

from tandem.workers.checkpoint.hf_types import PreTrainedConfig
from tandem.workers.models.architectures.gemma3 import Gemma3
from tandem.workers.models.architectures.granite import Granite
from tandem.workers.models.architectures.granite_moe import GraniteMoe
from tandem.workers.models.architectures.llama import Llama
from tandem.workers.models.architectures.mixtral import Mixtral
from tandem.workers.models.architectures.qwen3_moe import Qwen3Moe
from tandem.workers.models.architectures.smollm3 import SmolLM3

ARCHITECTURES = (Llama, SmolLM3, Granite, Gemma3, Mixtral, Qwen3Moe, GraniteMoe)


def architecture_of(config: PreTrainedConfig) -> type[Llama] | None:
    return next((each for each in ARCHITECTURES if each.supports(config)), None)
