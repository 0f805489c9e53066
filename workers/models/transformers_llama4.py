"""Two changes to Llama 4's class in transformers, without which it cannot take a packed batch at a useful speed."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter


def separate_experts() -> list[WeightConverter]:
    """Quantized checkpoints store each expert as three linear layers, which transformers has no conversion for."""
    experts = "feed_forward.experts"
    gate, up, down = (f"{experts}.*.{name}_proj.weight" for name in ("gate", "up", "down"))
    return [
        WeightConverter([gate, up], f"{experts}.gate_up_proj", [MergeModulelist(0), Concatenate(1)]),
        WeightConverter(down, f"{experts}.down_proj", [MergeModulelist(0)]),
    ]


def adapt_llama4(model: Any) -> None:
    """Call this before the model's weights are packed."""
    call: dict[str, Tensor] = {}
    model.register_forward_pre_hook(lambda _model, _args, kwargs: call.update(kwargs), with_kwargs=True)
    for layer in model.model.layers:
        attention, mixture = layer.self_attn, layer.feed_forward
        if attention.attn_temperature_tuning and not attention.use_rope:
            attention.attn_temperature_tuning = False
            attention.q_proj.register_forward_hook(partial(_scale_queries, attention, call))
        if layer.is_moe_layer:
            mixture.experts.is_transposed = True  # marks its weights as stacks of [inputs, outputs]
            mixture.forward = partial(_run_chosen_experts, mixture)


def _scale_queries(attention: Any, call: dict[str, Tensor], _projection: Any, _args: Any, queries: Tensor) -> Tensor:
    """Queries grow with their position. The class takes a row's place in the batch for that."""
    steps = (call["position_ids"] + 1) // attention.floor_scale
    return (queries * (1 + attention.attn_scale * steps.float().log1p())[..., None]).to(queries.dtype)


def _run_chosen_experts(mixture: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """The class gives every row to every expert, as zeros if the router did not choose it."""
    rows, experts = hidden.flatten(0, 1), mixture.experts
    scores, logits = mixture.router(rows)
    out = mixture.shared_expert(rows)
    for expert in scores.any(0).nonzero()[:, 0].tolist():
        chosen = scores[:, expert].nonzero()[:, 0]
        gate, up = torch.matmul(rows[chosen] * scores[chosen, expert, None], experts.gate_up_proj[expert]).chunk(2, -1)
        out.index_add_(0, chosen, torch.matmul(up * experts.act_fn(gate), experts.down_proj[expert]))
    return out, logits
