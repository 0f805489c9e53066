"""The recurrent layers of transformers' classes, each as a `RecurrentLayer` between the module's own projections.

transformers has no interface for them as it has for attention, so their `forward` is replaced. Start-up compares the
result with their own.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from tandem.workers.models.recurrent.state import RecurrentLayer

Recur = Callable[[Tensor], Tensor]  # the layer's inputs [rows, width] -> [rows, heads * value_size]


class Mixer(ABC):
    def __init__(self, module: Any) -> None:
        self.module = module
        if module.activation not in ("silu", "swish"):
            raise ValueError(f"its convolution ends in {module.activation!r}, not SiLU")

    @abstractmethod
    def describe(self) -> RecurrentLayer: ...

    @abstractmethod
    def forward(self, hidden: Tensor, recur: Recur) -> Tensor:
        """[1, rows, hidden size] -> the same."""

    def _convolution(self) -> tuple[Tensor, Tensor]:
        weight, bias = self.module.conv1d.weight.data[:, 0].T.float(), self.module.conv1d.bias
        return weight, weight.new_zeros(weight.shape[1]) if bias is None else bias.data.float()


class GatedDeltaNet(Mixer):
    """Qwen3.5's."""

    def describe(self) -> RecurrentLayer:
        module, (weight, bias) = self.module, self._convolution()
        sizes = module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim
        return RecurrentLayer(*sizes, weight.contiguous(), bias, bias.new_zeros(module.num_v_heads), delta_rule=True)

    def forward(self, hidden: Tensor, recur: Recur) -> Tensor:
        module = self.module
        qkv, gate, beta, step = self._project(hidden)
        log_decay = -module.A_log.float().exp() * softplus(step.float() + module.dt_bias)
        out = recur(torch.cat([qkv, log_decay, beta.sigmoid()], -1)[0]).to(hidden.dtype)
        out = module.norm(out.view(-1, module.head_v_dim), gate.reshape(-1, module.head_v_dim))
        return module.out_proj(out.view(*hidden.shape[:2], -1))

    def _project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        module = self.module
        return module.in_proj_qkv(hidden), module.in_proj_z(hidden), module.in_proj_b(hidden), module.in_proj_a(hidden)


class InterleavedGatedDeltaNet(GatedDeltaNet):
    """Qwen3-Next's, whose projections are ordered by head."""

    def _project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        module = self.module
        *qkv, gate, beta, step = module.fix_query_key_value_ordering(
            module.in_proj_qkvz(hidden), module.in_proj_ba(hidden)
        )
        return torch.cat([part.flatten(2) for part in qkv], -1), gate, beta, step


class Mamba2(Mixer):
    """Its C, B and x are the queries, keys and values, and its time step is beta."""

    def describe(self) -> RecurrentLayer:
        module = self.module
        weight, bias = map(self._reorder, self._convolution())
        sizes = module.n_groups, module.num_heads, module.ssm_state_size, module.head_dim
        return RecurrentLayer(*sizes, weight, bias, module.D.data.float(), delta_rule=False)

    def forward(self, hidden: Tensor, recur: Recur) -> Tensor:
        module = self.module
        gate, xbc, step = module.in_proj(hidden).split(
            [module.intermediate_size, module.conv_dim, module.num_heads], -1
        )
        step = softplus(step.float() + module.dt_bias).clamp(*module.time_step_limit)
        out = recur(torch.cat([self._reorder(xbc), -module.A_log.float().exp() * step, step], -1)[0])
        return module.out_proj(module.norm(out[None], gate).to(hidden.dtype))

    def _reorder(self, xbc: Tensor) -> Tensor:
        keys = self.module.n_groups * self.module.ssm_state_size
        return torch.cat(xbc.split([self.module.intermediate_size, keys, keys], -1)[::-1], -1)


MIXERS: dict[str, type[Mixer]] = {  # by model_type
    "qwen3_5_text": GatedDeltaNet,
    "qwen3_5_moe_text": GatedDeltaNet,
    "qwen3_next": InterleavedGatedDeltaNet,
    "nemotron_h": Mamba2,
    "granitemoehybrid": Mamba2,
}


def mixers_of(model: Any) -> list[Mixer]:
    """A recurrent layer is known by its rates of decay, `A_log`."""
    mixer = MIXERS.get(model.config.model_type)
    return [mixer(part) for part in model.modules() if hasattr(part, "A_log")] if mixer else []
