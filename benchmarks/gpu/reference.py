"""transformers' side: the random models, their logits, and the speed of `generate`."""

import copy
import time
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from benchmarks.gpu.plans import Plan


def random_model(config: PreTrainedConfig, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    torch.manual_seed(0)
    with device:
        module = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype)
    for name, weight in module.named_parameters():
        if name.endswith(".bias"):
            weight.normal_(0, 0.2)
        elif weight.dim() == 1:
            weight.uniform_(0.75, 1.25)  # a norm weight of 1 would hide its own absence
    return module.eval().requires_grad_(False)


class HandedOver:
    """A model's weights as a checkpoint. Each leaves the model when it is read, so the GPU never holds two copies."""

    def __init__(self, module: PreTrainedModel) -> None:
        self._weights = dict(module.named_parameters())

    def __contains__(self, key: str) -> bool:
        return key in self._weights

    def read(self, key: str, *shape: int) -> Tensor:
        weight = self._weights.pop(key)
        tensor, weight.data = weight.data, weight.new_empty(0)
        return tensor.view(shape)

    read_weight = read


def logits_at(module: PreTrainedModel, texts: Sequence[list[int]], places: Sequence[list[int]]) -> Tensor:
    """The logits at each text's places, text after text."""
    rows = []
    for tokens, wanted in zip(texts, places, strict=True):
        ids, kept = (torch.tensor(each, device=module.device) for each in ([tokens], wanted))
        rows.append(module(ids, logits_to_keep=kept, use_cache=False).logits[0].float())
    return torch.cat(rows)


def exact_logits_at(module: PreTrainedModel, texts: Sequence[list[int]], places: Sequence[list[int]]) -> Tensor:
    """The same in float32. One part is widened at a time, since the whole might not fit."""
    dtype, body, hooks = module.dtype, module.model, []

    def widen(part: torch.nn.Module, *_: object) -> None:
        part.float()

    def narrow(part: torch.nn.Module, *_: object) -> None:
        part.to(dtype)

    for part in (body.embed_tokens, *body.layers, body.norm, module.lm_head):
        hooks += part.register_forward_pre_hook(widen), part.register_forward_hook(narrow)
    logits = logits_at(module, texts, places)
    for hook in hooks:
        hook.remove()
    return logits


def generate_seconds(module: PreTrainedModel, streams: int, plan: Plan) -> float:
    """One step of greedy `generate`, without its prompt: the time between its first token and its last."""
    prompts = torch.randint(module.config.vocab_size, (streams, plan.prompt_tokens), device=module.device)

    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        answer = module.generate(prompts, attention_mask=torch.ones_like(prompts), **options).cpu()
        assert answer.shape[1] == plan.prompt_tokens + tokens
        return time.perf_counter() - start

    tokens = 8 + plan.steps
    whole, first = (min(seconds(count) for _ in range(3)) for count in (1 + tokens, 1))
    return (whole - first) / tokens
