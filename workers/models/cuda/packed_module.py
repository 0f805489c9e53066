"""Gives a model's own class in transformers our weight formats, our experts and float32 logits."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from tandem.workers.models.cuda.weights import moe
from tandem.workers.models.cuda.weights.linear import DenseLinear, Linear, PackedLinear
from tandem.workers.models.cuda.weights.loader import CudaLoader
from tandem.workers.models.transformers_loader import PACKED_LAYERS, stored_matrices, widen


class PackedWeights(TorchFunctionMode):
    """Moves a module to the device, with its quantized weights packed. If there are `layers`, call it `with` this."""

    def __init__(self, module: Any, loader: CudaLoader) -> None:
        super().__init__()
        self._loader = loader
        self.layers: dict[int, Linear] = {}  # by the id of the parameter that each replaces
        embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
        for part in list(module.modules()):
            if isinstance(part, PACKED_LAYERS):
                is_table = part is head or getattr(part, "num_embeddings", 0) == len(embedding.weight)
                if is_table or not isinstance(part, nn.Embedding):
                    self._take_layer(part, table=is_table)
            elif hasattr(part, "has_gate"):  # an attribute of the experts that follow transformers' interface
                up, down = self._take_experts(part, "gate_up_proj" if part.has_gate else "up_proj", "down_proj")
                part.forward = partial(_run_experts, part, up, down)
            elif getattr(part, "is_moe_layer", False) and module.config.model_type == "llama4_text":
                up, down = self._take_experts(part.feed_forward.experts, "gate_up_proj", "down_proj")
                part.feed_forward.forward = partial(_run_llama4_mixture, part.feed_forward, up, down)
        widen(module, loader.device)
        if type(head) is nn.Linear:
            layer = self.layers.get(id(head.weight)) or DenseLinear(head.weight, None)
            head.forward = partial(_product, layer, bias=head.bias, dtype=torch.float32)  # type: ignore[method-assign]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name == "linear" and (layer := self.layers.get(id(args[1]))):
            return _product(layer, args[0], *args[2:], **kwargs)
        if name == "addmm" and (layer := self.layers.get(id(args[2]))) and not kwargs:
            return _product(layer, args[1], args[0])
        if name == "embedding" and (layer := self.layers.get(id(args[1]))):
            return layer.look_up(args[0].flatten().contiguous()).unflatten(0, args[0].shape)
        return func(*args, **kwargs)

    def _take_layer(self, part: Any, *, table: bool) -> None:
        weight = part.weight
        if id(weight) not in self.layers and ((stored := stored_matrices(weight)) or self._loader.precision):
            weights = stored[0] if stored else [weight.data.T if isinstance(part, Conv1D) else weight.data]
            self.layers[id(weight)] = self._loader.pack(weights, [None] * len(weights), table=table)
            weight.data = self._placeholder(weight)

    def _take_experts(self, experts: Any, *names: str) -> list[PackedLinear]:
        layers = []
        for name in names:
            weight = getattr(experts, name)
            stack = stored_matrices(weight) or [[each.T if experts.is_transposed else each] for each in weight.data]
            layers.append(self._loader.pack_stack(stack, getattr(experts, f"{name}_bias", None)))
            setattr(experts, name, nn.Parameter(self._placeholder(weight), requires_grad=False))
        return layers

    def _placeholder(self, weight: Tensor) -> Tensor:
        """It takes no memory. Code that still reads the values gets NaN, which start-up detects."""
        return torch.full((), math.nan, dtype=weight.dtype, device=self._loader.device).expand(weight.shape)


def _product(layer: Linear, x: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    out = layer.multiply(x.reshape(-1, x.shape[-1]).to(layer.dtype), dtype or x.dtype)
    return (out if bias is None else out.add_(bias)).view(*x.shape[:-1], out.shape[1])


def _run_experts(
    experts: Any, up: PackedLinear, down: PackedLinear, hidden: Tensor, chosen: Tensor, shares: Tensor
) -> Tensor:
    routes = moe.group(chosen.to(torch.int32).contiguous(), len(experts.down_proj))
    inner = up.multiply(hidden.to(up.dtype), routes=routes)
    inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
    results = down.multiply(inner.to(down.dtype), routes=routes)
    if getattr(experts, "has_post_expert_norm", False):
        results = experts._apply_post_expert_norm(results, chosen.flatten()).contiguous()
    return moe.combine(results, shares.contiguous(), routes).to(hidden.dtype)


def _run_llama4_mixture(mixture: Any, up: PackedLinear, down: PackedLinear, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Its scores scale an expert's inputs, and not its results."""
    rows = hidden.flatten(0, 1)
    scores, logits = mixture.router(rows)
    scores, chosen = scores.topk(mixture.top_k)
    routes = moe.group(chosen.to(torch.int32), mixture.num_experts)
    gate, inner = up.multiply((rows[:, None] * scores[..., None]).flatten(0, 1), routes=routes).chunk(2, -1)
    results = down.multiply(inner * mixture.experts.act_fn(gate), routes=routes)
    return mixture.shared_expert(rows) + results.view(*chosen.shape, -1).sum(1), logits
