"""What is built, and how much of it is run."""

from dataclasses import dataclass

import torch
from transformers import LlamaConfig, Qwen3Config

CONTEXT = 4096


def _llama(vocab: int, width: int, inner: int, layers: int, heads: int, kv_heads: int, *, tied: bool) -> LlamaConfig:
    return LlamaConfig(
        vocab_size=vocab,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        tie_word_embeddings=tied,
        max_position_embeddings=CONTEXT,
        rope_parameters={"rope_type": "default", "rope_theta": 500_000.0},
        initializer_range=1.25 / width**0.5,  # attention is then sharp enough that a wrong key moves the logits
    )


def _variant(width: int, layers: int, heads: int, kv_heads: int, window: int) -> Qwen3Config:
    """What Llama lacks: biases, norms per head, and a window in the later half of the layers."""
    return Qwen3Config(
        vocab_size=400,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=width // heads,
        attention_bias=True,
        use_sliding_window=True,
        sliding_window=window,
        max_window_layers=layers // 2,
        max_position_embeddings=CONTEXT,
        initializer_range=1.25 / width**0.5,
    )


@dataclass(frozen=True)
class Plan:
    target: LlamaConfig
    draft: LlamaConfig
    variant: Qwen3Config  # only its logits are checked
    dtype: torch.dtype
    max_context: int
    kv_cache_tokens: int | None
    chunks: tuple[tuple[int, int], ...]  # for the check of logits: each pass's tokens of two sequences
    draws: int  # for each check of a distribution
    answer_tokens: int  # for the check of the engine
    streams: tuple[int, ...]
    ks: tuple[int, ...]  # proposals of one verification
    prompt_tokens: int
    steps: int  # timed, for each figure


# The shapes of Llama 3.1 8B and Llama 3.2 1B. The first chunk is too long for a graph; the others meet several.
REAL = Plan(
    target=_llama(128_256, 4096, 14_336, 32, 32, 8, tied=False),
    draft=_llama(128_256, 2048, 8192, 16, 32, 8, tied=True),
    variant=_variant(1792, 4, 14, 2, window=100),
    dtype=torch.bfloat16,
    max_context=CONTEXT,
    kv_cache_tokens=None,
    chunks=((1500, 15), (300, 1), (17, 33), (5, 5), (5, 0), (1, 1), (0, 1), (1, 0)),
    draws=51_200,
    answer_tokens=48,
    streams=(1, 8, 64),
    ks=(1, 2, 4, 8),
    prompt_tokens=128,
    steps=32,
)
TOY = Plan(
    target=_llama(400, 32, 48, 1, 1, 1, tied=False),
    draft=_llama(400, 16, 32, 1, 1, 1, tied=True),
    variant=_variant(16, 1, 1, 1, window=2),
    dtype=torch.float16,  # the interpreter has no bfloat16
    max_context=16,
    kv_cache_tokens=64,
    chunks=((3, 1), (1, 2)),
    draws=64,
    answer_tokens=5,
    streams=(1,),
    ks=(4,),
    prompt_tokens=2,
    steps=1,
)
