"""A target whose logits follow from its last three tokens, and an EAGLE-3 head that predicts it without error.

A state has the three tokens as one-hot parts: the last, the one before, and the third. The head gets the last from its
embedding and the two others from the state before, so it is right at the second depth only if it gets its own state.
"""

from pathlib import Path

import torch

from tandem.testing.tiny_model import write_tiny_model
from tests.workers.harness import letters_model_info
from tests.workers.models.eagle import heads

LETTERS, TOKENS, SIZE = "abcdefghijklmno", 16, 64
IDS = [token for token in range(TOKENS) if token not in (0, 3, 9)]  # the head's vocabulary
LAYER = {"num_key_value_heads": 4, "head_dim": TOKENS, "attention_bias": True, "rope_theta": heads.THETA}


def write_pair(folder):
    """The folders of the target and the head."""
    target = write_tiny_model(Path(folder, "target"), tokenizer=letters_model_info(LETTERS).tokenizer, max_context=128)
    settings, weights = heads.read(target)
    lm_head = 0.7 * weights["lm_head.weight"].float()
    weights = {key: torch.ones(SIZE) if "norm" in key else 0 * each.float() for key, each in weights.items()}
    weights |= {"model.embed_tokens.weight": torch.eye(TOKENS, SIZE), "lm_head.weight": lm_head}
    for index in range(2):  # each moves one part of the token before into the next part
        norm = (SIZE / (index + 1)) ** 0.5
        weights |= _attention(f"model.layers.{index}", 1, _moves({(0, index): 1 / norm}), _moves({(index + 1, 0): 1}))
    del settings["rope_parameters"]
    heads.save(target, settings | LAYER, weights)

    head = heads.write_head(Path(folder, "head"), target, {"norm_before_residual": True}, LAYER, ids=IDS)
    settings, weights = heads.read(head)
    weights |= {key: torch.ones(SIZE) if "norm" in key else 0 * each for key, each in weights.items() if "." in key}
    # Of the target's three states it takes the middle one. Its third part is empty, unlike that of the next layer's.
    fc = torch.cat([_moves({}), _moves({(0, 0): 1, (1, 1): 1, (2, 0): 1, (0, 2): 3}), _moves({})], 1)
    values = torch.cat([_moves({(0, 0): 3**-0.5}), _moves({(1, 0): 1, (2, 1): 1, (3, 2): 1})], 1)
    shift = _moves({(part, part): 1 for part in range(3)} | {(part, part + 1): -1 for part in range(3)})
    weights |= {"fc.weight": fc, "lm_head.weight": lm_head[IDS], **_attention("layers.0", 0, values, shift)}
    return str(target), heads.save(head, settings, weights)


def _moves(factors):
    """A matrix that adds parts of its input to parts of its output, from {(to, from): factor}."""
    parts = torch.zeros(4, 4)
    for place, factor in factors.items():
        parts[place] = factor
    return torch.kron(parts, torch.eye(TOKENS))


def _attention(layer, distance, values, output):
    """All heads attend to the row `distance` back, by their rotary positions alone."""
    angles = -distance * heads.THETA ** (-torch.arange(0, TOKENS, 2) / TOKENS)
    query, key = (20 * torch.cat([each.cos(), each.sin()]).repeat(4) for each in (angles, 0 * angles))
    tensors = {"q_proj.bias": query, "k_proj.bias": key, "v_proj.bias": 0 * key, "o_proj.bias": 0 * key}
    tensors |= {"q_proj.weight": 0 * values, "k_proj.weight": 0 * values}
    tensors |= {"v_proj.weight": values, "o_proj.weight": output}
    return {f"{layer}.self_attn.{name}": tensor for name, tensor in tensors.items()}
