"""What is built, and how much of it is run."""

from dataclasses import dataclass

import torch
from transformers import GptOssConfig, LlamaConfig, Qwen3Config, Qwen3MoeConfig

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


def _qwen3_moe(vocab: int, width: int, layers: int, heads: int, experts: int, top_k: int) -> Qwen3MoeConfig:
    return Qwen3MoeConfig(
        vocab_size=vocab,
        hidden_size=width,
        moe_intermediate_size=3 * width // 8,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=max(1, heads // 8),
        head_dim=2 * width // heads,
        num_experts=experts,
        num_experts_per_tok=top_k,
        norm_topk_prob=True,
        max_position_embeddings=CONTEXT,
        initializer_range=1.25 / width**0.5,
    )


def _gpt_oss(vocab: int, width: int, layers: int, heads: int, head_size: int, experts: int, top_k: int) -> GptOssConfig:
    return GptOssConfig(
        vocab_size=vocab,
        hidden_size=width,
        intermediate_size=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=max(1, heads // 8),
        head_dim=head_size,
        num_local_experts=experts,
        num_experts_per_tok=top_k,
        initializer_range=1.25 / width**0.5,
    )


@dataclass(frozen=True)
class Plan:
    target: LlamaConfig
    draft: LlamaConfig
    variant: Qwen3Config  # only its logits are checked
    mixture: Qwen3MoeConfig
    unfused_mixture: GptOssConfig  # runs through its class in transformers
    head_vocab: int  # of an EAGLE-3 head for the target
    head_layers: tuple[int, ...]  # of the target, that it reads
    dtype: torch.dtype
    max_context: int
    settings: dict[str, int]  # of an engine

    chunks: tuple[tuple[int, int], ...]  # for a check of logits: each pass's tokens of two sequences
    draws: int  # for each check of a distribution
    answer_tokens: int  # for a check of the engine
    formats: tuple[str, ...] | None  # whose products are checked; None is all
    product_rows: tuple[int, ...]  # of those products
    quantized: tuple[str, ...]  # formats of the whole target
    rounded: tuple[str, ...]  # values of --quantize

    sampled: dict[str, float]  # the fields of a timed request that is not greedy
    streams: tuple[int, ...]  # ascending
    ks: tuple[int, ...]  # draft tokens of a step
    prompt_tokens: int
    long_prompt_tokens: int
    warm_steps: int
    steps: int  # timed, for each figure
    rounds: int  # of a comparison, whose sides take turns
    copied_bytes: int  # to measure bandwidth

    @property
    def crowd(self) -> int:
        return self.streams[-1]

    @property
    def penalized(self) -> dict[str, float]:
        return self.sampled | {"frequency_penalty": 0.5}

    @property
    def k(self) -> int:
        return self.ks[len(self.ks) // 2]


REAL = Plan(
    target=_llama(128_256, 4096, 14_336, 32, 32, 8, tied=False),  # Llama 3.1 8B
    draft=_llama(128_256, 2048, 8192, 16, 32, 8, tied=True),  # Llama 3.2 1B
    variant=_variant(1792, 4, 14, 2, window=100),
    mixture=_qwen3_moe(151_936, 2048, 12, 32, experts=128, top_k=8),  # 12 of the 48 layers of Qwen3-30B-A3B
    unfused_mixture=_gpt_oss(201_088, 2880, 6, 64, 64, experts=32, top_k=4),  # 6 of the 24 layers of gpt-oss-20b
    head_vocab=32_000,
    head_layers=(2, 16, 29),
    dtype=torch.bfloat16,
    max_context=CONTEXT,
    settings={},
    # The first chunk is too long for a graph; the others meet several.
    chunks=((1500, 15), (300, 1), (17, 33), (5, 5), (5, 0), (1, 1), (0, 1), (1, 0)),
    draws=51_200,
    answer_tokens=48,
    formats=None,
    product_rows=(1, 40, 200, 400),  # one for each tile, and one for which the weight is widened
    quantized=("AWQ", "Q4_K", "FP8"),
    rounded=("int4", "int8"),
    sampled={"temperature": 0.7, "top_p": 0.9},
    streams=(1, 8, 64, 200),
    ks=(1, 3, 5),
    prompt_tokens=128,
    long_prompt_tokens=4000,
    warm_steps=8,
    steps=32,
    rounds=5,
    copied_bytes=2**30,
)
TOY = Plan(
    target=_llama(400, 32, 48, 1, 1, 1, tied=False),
    draft=_llama(400, 16, 32, 1, 1, 1, tied=True),
    variant=_variant(16, 1, 1, 1, window=2),
    mixture=_qwen3_moe(400, 16, 1, 1, experts=2, top_k=1),
    unfused_mixture=_gpt_oss(400, 16, 1, 1, 16, experts=2, top_k=1),
    head_vocab=200,
    head_layers=(0, 1),
    dtype=torch.float16,  # the interpreter has no bfloat16
    max_context=48,
    settings={"kv_cache_tokens": 128, "step_tokens": 32, "max_sequences": 2},
    chunks=((3, 1), (1, 2)),
    draws=64,
    answer_tokens=5,
    formats=("GPTQ", "FP8"),
    product_rows=(1,),
    quantized=("Q4_K",),
    rounded=("int4",),
    sampled={"temperature": 0.7},  # top-p takes the interpreter long
    streams=(2,),
    ks=(1,),
    prompt_tokens=2,
    long_prompt_tokens=3,
    warm_steps=0,
    steps=1,
    rounds=1,
    copied_bytes=2**16,
)
