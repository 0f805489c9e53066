"""What one engine needs to know in order to start."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from tandem.workers.fields import FlagGroup

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SELF, NGRAM, NO_DRAFT = "self", "ngram", "none"

model_flag, worker_flag = FlagGroup("Model"), FlagGroup("Workers")


class EngineConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str = model_flag(
        DEFAULT_MODEL, "The target: a hub id, a folder or a GGUF.", metavar="ID_OR_PATH", min_length=1
    )
    revision: str | None = model_flag(
        None, "The target's branch, tag or commit on the hub. Default: main.", metavar="REV", min_length=1
    )
    draft: str | None = model_flag(
        None,
        "A model, an EAGLE-3 head, self, ngram or none. Default: the default model's draft, else self or ngram.",
        metavar="SOURCE",
        min_length=1,
    )
    self_draft: Literal["auto", "off"] = model_flag(
        "auto", "Also draft with a 4-bit copy of the target where it fits.", metavar="auto|off"
    )
    quantize: Literal["int8", "int4"] | None = model_flag(
        None, "Round the target's weights to fewer bits.", metavar="int8|int4"
    )
    max_context: int | None = model_flag(
        None, "Most tokens of prompt and answer. Default: the model's, if it fits.", ge=2
    )
    chat_template: str | None = model_flag(None, "A Jinja file in place of the model's.", metavar="FILE", min_length=1)
    chat_format: str | None = model_flag(
        None, "How it writes thoughts and calls. Default: from the template.", metavar="NAME", min_length=1
    )
    plugins: dict[str, str] = model_flag({}, "A further processor.", "--plugin", metavar="NAME=MODULE:CLASS")

    device: Literal["auto", "cpu", "cuda"] = worker_flag("auto", "Where the models run.", metavar="auto|cpu|cuda")
    pipeline_parallel_size: int = worker_flag(1, "Split each into this many stages, by layers.", ge=1, le=256)
    threads: int | None = worker_flag(None, "CPU threads of each. Default: its share of the cores.", ge=1)
    memory_share: float = worker_flag(
        1.0, "The part of its device's memory that each plans on. Default: its share.", gt=0, le=1
    )
    kv_cache_tokens: int | None = worker_flag(None, "Tokens in the KV cache of each. Default: from memory.", ge=2)
    kv_cache_dtype: Literal["float32", "float16"] | None = worker_flag(
        None, "On a CPU. Default: float16 for GGUF, int4 and quantized checkpoints.", metavar="float32|float16"
    )
    deterministic: bool = worker_flag(
        False, "Equal bits on a GPU in any batch, as on a CPU. Slower.", "--deterministic/--no-deterministic"
    )
    step_tokens: int | None = worker_flag(None, "Most prompt tokens in one step. Default: 256; 1024 on a GPU.", ge=1)
    max_sequences: int = worker_flag(256, "Most choices that each runs at once.", ge=1)

    @property
    def draft_source(self) -> str:
        """`draft`, with its default filled in."""
        return self.draft or (DEFAULT_DRAFT if self.model == DEFAULT_MODEL else NGRAM)

    @property
    def draft_model(self) -> str | None:
        """The draft model's id or folder, if proposals come from one."""
        return None if self.draft_source in (SELF, NGRAM, NO_DRAFT) else self.draft_source
