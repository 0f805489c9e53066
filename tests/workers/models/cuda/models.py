"""Small random models, on the GPU's path in Triton's interpreter. It has no bfloat16, so they use the other types."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tandem.workers.checkpoint.weights import Weights
from tandem.workers.models.base import WHOLE
from tandem.workers.models.cuda.load import build
from tandem.workers.models.support import read_config

CPU = torch.device("cpu")
VOCAB = 96
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
}


def save_random(folder, kind, **settings):
    """Returns transformers' own model. Biases and gains are random too, so that a forgotten one shows."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **{**SHAPE, **settings})
    module = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for weight in module.parameters():
        weight.normal_(0, 0.2) if weight.dim() > 1 else weight.add_(0.3 * torch.randn_like(weight))
    module.save_pretrained(folder)
    return module


def load(folder, dtype=torch.float32, device=CPU, max_context=64, part=WHOLE, **settings):
    return build(read_config("tiny", folder), Weights("tiny", folder), max_context, device, dtype, part, **settings)
