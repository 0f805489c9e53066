"""What is known of a model without its weights: tokenizer, sizes, end tokens, sampling defaults."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from tandem.workers.checkpoint.base import open_checkpoint
from tandem.workers.checkpoint.encoder import Encoder
from tandem.workers.checkpoint.hf_types import PreTrainedConfig, PreTrainedTokenizerBase
from tandem.workers.checkpoint.token_bytes import TokenBytes, unsupported_decoder
from tandem.workers.errors import StartupError, quote

SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
FALLBACK_CONTEXT = 2048
EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts")


@dataclass(frozen=True, eq=False)
class ModelInfo:
    name: str
    tokenizer: PreTrainedTokenizerBase
    vocab_size: int  # columns of the logits, which may be padded past the tokenizer's last id
    max_context: int
    end_token_ids: tuple[int, ...]
    defaults: dict[str, float] = field(default_factory=dict)

    @cached_property
    def encode(self) -> Encoder:
        return Encoder(self.tokenizer)

    @cached_property
    def token_bytes(self) -> TokenBytes:
        return TokenBytes(self.tokenizer, self.vocab_size)

    @classmethod
    def load(cls, name: str, revision: str | None = None) -> Self:
        checkpoint = open_checkpoint(name, revision, weights=False)
        config, tokenizer = checkpoint.config.get_text_config(), checkpoint.tokenizer()
        if step := unsupported_decoder(tokenizer):
            raise StartupError(
                f"model {quote(name)} is not supported: with its tokenizer's decoder ({step}), a token's text "
                "depends on the tokens around it; see docs/models.md"
            )
        generation = checkpoint.generation_config()
        ends = generation.get("eos_token_id", getattr(config, "eos_token_id", None))
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
        return cls(
            name=name,
            tokenizer=tokenizer,
            vocab_size=config.vocab_size,
            max_context=context_of(config),
            end_token_ids=tuple(dict.fromkeys(end for end in ends if end is not None and end < config.vocab_size)),
            defaults={key: generation[key] for key in SAMPLING_DEFAULTS if generation.get(key) is not None},
        )

    def check_draft(self, draft: Self) -> None:
        """Refuse a draft whose ids mean other tokens. Either vocabulary may be the longer one."""
        ours, theirs = ({i: token for token, i in info.tokenizer.get_vocab().items()} for info in (self, draft))
        for token_id in sorted(ours.keys() & theirs.keys()):
            if ours[token_id] == theirs[token_id] or token_id >= min(self.vocab_size, draft.vocab_size):
                continue
            if self.token_bytes.token(token_id) != draft.token_bytes.token(token_id):  # GGUF spells some in another way
                raise StartupError(
                    f"draft {quote(draft.name)} has another tokenizer than {quote(self.name)} (token {token_id} is "
                    f"{quote(theirs[token_id])}, not {quote(ours[token_id])}): use a draft of its family, or 'ngram'"
                )


def context_of(config: PreTrainedConfig) -> int:
    sizes = (getattr(config.get_text_config(), key, None) for key in CONTEXT_KEYS)
    return next(filter(None, sizes), FALLBACK_CONTEXT)


def expert_share_of(config: PreTrainedConfig) -> float:
    """The share of a layer's experts that one token uses, which is 1 for a dense model."""
    values = ([getattr(config.get_text_config(), key, None) for key in keys] for keys in (TOP_K_KEYS, EXPERT_KEYS))
    top_k, experts = (next((each for each in found if isinstance(each, int)), 0) for found in values)
    return top_k / experts if 0 < top_k < experts else 1.0
