"""Each architecture, written once over the ops. A model that none of them supports runs through transformers."""

from tandem.workers.models.architectures.llama import Llama

ARCHITECTURES = (Llama,)
