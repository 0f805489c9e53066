"""transformers' side: a model with the same weights, and our logits held against its own."""

import copy
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from benchmarks.gpu.plans import Plan
from benchmarks.gpu.results import Result, check
from benchmarks.gpu.weights import RandomWeights
from tandem.workers.models.base import Batch, Model, Span
from tandem.workers.scheduling.block_pool import blocks_for

WANTED = 5  # of each chunk's last tokens


def module_with(config: PreTrainedConfig, weights: RandomWeights, **options: Any) -> PreTrainedModel:
    with weights.device:
        module = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=weights.dtype, **options)
    if "lm_head.bias" in weights:
        module.lm_head.bias = torch.nn.Parameter(module.lm_head.weight.new_empty(config.vocab_size))
    for key, parameter in module.named_parameters():
        parameter.data.copy_(weights.read(key, *parameter.shape))
    return module.eval().requires_grad_(False)


@contextmanager
def in_float32(module: PreTrainedModel) -> Iterator[None]:
    """One part is widened at a time, since the whole might not fit."""
    dtype, body, hooks = module.dtype, module.model, []

    def widen(part: torch.nn.Module, *_: object) -> None:
        part.float()

    def narrow(part: torch.nn.Module, *_: object) -> None:
        part.to(dtype)

    for part in (body.embed_tokens, *body.layers, body.norm, module.lm_head):
        hooks += part.register_forward_pre_hook(widen), part.register_forward_hook(narrow)
    yield
    for hook in hooks:
        hook.remove()


def logits_at(module: PreTrainedModel, texts: Sequence[list[int]], places: Sequence[list[int]]) -> Tensor:
    """The logits at each text's places, text after text."""
    rows = []
    for tokens, wanted in zip(texts, places, strict=True):
        ids, kept = (torch.tensor(each, device=module.device) for each in ([tokens], wanted))
        rows.append(module(ids, logits_to_keep=kept, use_cache=False).logits[0].float())
    return torch.cat(rows)


def exact_logits_at(module: PreTrainedModel, texts: Sequence[list[int]], places: Sequence[list[int]]) -> Tensor:
    with in_float32(module):
        return logits_at(module, texts, places)


def row_errors(values: Tensor, exact: Tensor) -> Tensor:
    return (values - exact).norm(dim=1) / exact.norm(dim=1)


def check_rounding(name: str, ours: Tensor, theirs: Tensor, exact: Tensor, quantile: float = 1.0) -> Result:
    """Rounding is measured: our rows may differ from float32's twice as much as the reference's 16-bit rows do."""
    error, usual = (row_errors(each, exact).quantile(quantile).item() for each in (ours, theirs))
    row = "the worst row" if quantile == 1 else f"the row at quantile {quantile:g}"
    detail = f"{row} is {error:.2%} off float32, and transformers' {usual:.2%}"
    return check(name, error <= 2 * usual and ours.isfinite().all(), detail)


class Logits:
    """Of two random texts. It does not keep the module, so that the GPU need not hold the weights twice."""

    def __init__(self, config: PreTrainedConfig, weights: RandomWeights, plan: Plan) -> None:
        chance, self._chunks = random.Random(0), plan.chunks
        counts = list(zip(*plan.chunks, strict=True))
        self._texts = [chance.choices(range(config.vocab_size), k=sum(each)) for each in counts]
        places = [
            [at for end, count in zip(accumulate(each), each, strict=True) for at in range(end - count, end)[-WANTED:]]
            for each in counts
        ]
        module = module_with(config, weights, experts_implementation="eager")
        self._theirs = logits_at(module, self._texts, places)
        self._exact = exact_logits_at(module, self._texts, places)

    def of(self, model: Model) -> Tensor:
        """In ragged chunks and scattered blocks. This gives the model a new KV cache."""
        size = max(blocks_for(len(text)) for text in self._texts)
        model.allocate(2 * size)
        blocks, done = random.Random(0).sample(range(2 * size), 2 * size), [0, 0]
        rows: list[list[Tensor]] = [[], []]
        for counts in self._chunks:
            spans = {
                i: Span(self._texts[i][done[i] : done[i] + count], done[i], blocks[i::2], min(count, WANTED))
                for i, count in enumerate(counts)
                if count
            }
            logits = model.forward(Batch.pack(list(spans.values())))
            for i, part in zip(spans, logits.split([span.wanted for span in spans.values()]), strict=True):
                rows[i].append(part)
                done[i] += counts[i]
        return torch.cat(rows[0] + rows[1])

    def check(self, name: str, ours: Tensor, quantile: float = 1.0) -> Result:
        return check_rounding(f"logits, {name}", ours, self._theirs, self._exact, quantile)
