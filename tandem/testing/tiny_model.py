"""A two-layer random Llama that needs no download, for tests and for checking plugins."""

from pathlib import Path

from tandem.workers.checkpoint.hf_types import PreTrainedTokenizerBase

CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
CORPUS = [
    "the quick red fox jumps over the lazy dog and the red fox runs into the wood",
    "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12",
    '{"name": "Ada", "age": 36, "tags": ["one", "two"], "ok": true, "none": null}',
    "user assistant system hello world, what is the answer to this question?",
]


def tiny_tokenizer() -> PreTrainedTokenizerBase:
    """Every byte, a few dozen merges, and two special tokens: <|end|> is 0 and <|start|> is 1."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=352,
        special_tokens=["<|end|>", "<|start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(CORPUS, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", chat_template=CHAT_TEMPLATE)


def write_tiny_model(
    folder: Path,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    seed: int = 0,
    noise: float = 0.0,
    max_context: int = 1024,
) -> Path:
    """Save the model in `folder`. `noise` adds that much relative noise to the weights of `seed`."""
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig

    tokenizer = tokenizer or tiny_tokenizer()
    vocab, width, inner, kv_width = len(tokenizer), 64, 128, 32
    shapes = {"model.embed_tokens": (vocab, width), "lm_head": (vocab, width), "model.norm": (width,)}
    layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv_width, width),
        "self_attn.v_proj": (kv_width, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    base, perturbation = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(seed + 1_000_003)
    weights = {}
    for name, shape in shapes.items():
        drawn = torch.randn(shape, generator=base) + noise * torch.randn(shape, generator=perturbation)
        # Large lm_head weights give distributions with a few likely tokens, as a trained model's are.
        scale = {"model.embed_tokens": 1.0, "lm_head": 3 / width**0.5}.get(name, shape[-1] ** -0.5)
        weights[f"{name}.weight"] = (torch.ones(shape) if len(shape) == 1 else drawn * scale).bfloat16()
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    tokenizer.save_pretrained(folder)
    LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=vocab,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=max_context,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        tie_word_embeddings=False,
        dtype="bfloat16",
    ).save_pretrained(folder)
    return folder
