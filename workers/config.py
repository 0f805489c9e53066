"""What one engine needs to know in order to start."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
NGRAM, NO_DRAFT = "ngram", "none"


class EngineConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str = Field(default=DEFAULT_MODEL, min_length=1, description="The target: a hub id or a folder.")
    draft: str | None = Field(
        default=None,
        min_length=1,
        description="A hub id, a folder, 'ngram' or 'none'. Unset: the default model's draft, else 'ngram'.",
    )
    device: Literal["auto", "cpu", "cuda"] = Field(default="auto", description="Where the models run.")
    threads: int | None = Field(default=None, ge=1, description="CPU threads of one worker. Unset: its share.")
    quantize: Literal["int8"] | None = Field(default=None, description="Round the target's weights to 8 bits.")
    max_context: int | None = Field(
        default=None, ge=2, description="Most tokens of prompt and answer together. Unset: the model's."
    )
    kv_cache_tokens: int | None = Field(
        default=None, ge=2, description="Tokens that one worker's KV pool holds. Unset: sized from memory."
    )
    memory_share: float = Field(
        default=1.0, gt=0, le=1, description="The part of its machine's or GPU's memory that one worker may plan on."
    )
    step_tokens: int | None = Field(
        default=None, ge=1, description="Most prompt tokens in one pass of the target. Unset: 256, or 1024 on a GPU."
    )
    max_sequences: int = Field(default=256, ge=1, description="Most choices that one worker runs at once.")
    plugins: dict[str, str] = Field(default={}, description="Further processors, as name: 'module:Class'.")

    @property
    def draft_source(self) -> str:
        """`draft`, with its default filled in."""
        return self.draft or (DEFAULT_DRAFT if self.model == DEFAULT_MODEL else NGRAM)

    @property
    def draft_model(self) -> str | None:
        """The draft model's id or folder, if proposals come from one."""
        return None if self.draft_source in (NGRAM, NO_DRAFT) else self.draft_source
