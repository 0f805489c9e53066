"""transformers' classes for annotations only. Importing the real ones takes seconds, so at run time they are `Any`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase
else:
    PreTrainedConfig = PreTrainedTokenizerBase = Any
