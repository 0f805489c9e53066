"""What an architecture is written in: the ops of a forward pass, and the loader of its weights.

Each device implements both. On a CPU the ops record a native program, so `forward` runs once, at start-up. On a GPU
they launch kernels, under graph capture or not. An architecture must therefore never look inside an activation.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from tandem.workers.checkpoint.quantized import Weight
from tandem.workers.models.base import Part

Activation: TypeAlias = Any  # [rows, size], in the device's own type
Linear: TypeAlias = Any  # a weight and its bias, in one of the device's weight formats
Experts: TypeAlias = Any  # a layer's router and experts, likewise


@dataclass(frozen=True, slots=True, eq=False)
class AttentionLayer:
    """What one attention layer computes, on any device and for any architecture."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None  # tokens that a query sees, itself included
    soft_cap: float | None = None  # scores become soft_cap * tanh(score / soft_cap)
    sinks: Tensor | None = None  # float32 [heads]: a score that takes weight and has no value
    first_position: int = 0  # earlier keys and values are never read, and an earlier query's result is undefined


@dataclass(frozen=True, slots=True)
class RMSNorm:
    weight: Tensor
    epsilon: float


@dataclass(frozen=True, slots=True)
class Routing:
    """A row goes to the `top_k` experts with the largest logits, which are weighted by the logits' softmax."""

    top_k: int
    renormalize: bool  # the softmax is over the chosen experts, and not over all


class ExpertWeights(NamedTuple):
    gate: Weight
    up: Weight
    down: Weight


class Ops(Protocol):
    def embed(self, table: Linear, scale: float) -> Activation:
        """The table's row for each token of the batch, times `scale`."""

    def input_hidden(self, size: int) -> Activation:
        """The hidden states that the pass was given, in the place of `embed`."""

    def keep_hidden(self, x: Activation, size: int, scale: float = 1.0) -> None:
        """Add all rows of the residual stream `x`, times `scale`, to the pass's output. `x` is not changed.

        After `logit_rows`, the other rows are undefined and `scale` is 1.
        """

    def rms_norm(self, x: Activation, norm: RMSNorm) -> Activation: ...

    def normed(self, x: Activation, norm: RMSNorm) -> Activation:
        """rms_norm(x) as a new residual stream."""

    def concat_normed(self, *parts: tuple[Activation, RMSNorm]) -> Activation:
        """The parts' RMS norms side by side, for `linear`. Each part comes from `embed` or `input_hidden`."""

    def add_normed(self, x: Activation, norm: RMSNorm, residual: Activation) -> Activation:
        """rms_norm(x) + residual, for an `x` from `linear`. The result replaces `residual`."""

    def linear(self, x: Activation, weight: Linear, residual: Activation | None = None) -> Activation:
        """x @ weight.T + bias + residual. The result replaces `residual`, which must not be used again."""

    def attention(
        self, qkv: Activation, layer: int, cos_sin_cache: Tensor | None, qk_norm: RMSNorm | None
    ) -> Activation:
        """Rotate queries and keys, store keys and values in the KV cache, and attend over it.

        A row of `qkv` is its queries, keys and values. `qk_norm` comes first, with the queries' weights and the keys'.
        A layer without a `cos_sin_cache` has no positional encoding, and no `qk_norm`.
        """

    def silu_mul(self, gate_up: Activation) -> Activation:
        """silu(gate) * up."""

    def gelu_mul(self, gate_up: Activation) -> Activation:
        """gelu(gate) * up, with GELU's tanh approximation."""

    def moe(self, x: Activation, experts: Experts, residual: Activation) -> Activation:
        """The weighted sum of down(silu(gate(x)) * up(x)) over each row's experts, plus `residual`, which it replaces.

        `x` comes from `rms_norm`. Of experts with equal logits, the first is chosen.
        """

    def logit_rows(self, x: Activation) -> Activation:
        """Says that from here on only the rows that want logits matter. The device may drop the others."""


class Tensors(Protocol):
    """A checkpoint's tensors by name."""

    def __contains__(self, key: str) -> bool: ...

    def read(self, key: str, *shape: int) -> Tensor: ...

    def read_weight(self, key: str, *shape: int) -> Weight:
        """A linear layer's weight, which may be quantized.

        `shape` is [outputs, inputs], or [experts, outputs, inputs] for a stack, which is returned as one matrix.
        """


class WeightLoader(ABC):
    """Takes each tensor from a checkpoint to its place on a device."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors

    def linear(self, outputs: Mapping[str, int], inputs: int, *, gated: bool = False, table: bool = False) -> Linear:
        """The named layers as one, with their outputs side by side.

        `gated` says that `silu_mul` or `gelu_mul` takes the result, and `table` that it is an embedding or a head.
        """
        read = self.tensors.read
        weights = [self.tensors.read_weight(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = [
            read(key, size) if (key := f"{name}.bias") in self.tensors else None for name, size in outputs.items()
        ]
        return self.pack(weights, biases, gated=gated, table=table)

    def embedding_and_head(
        self, names: tuple[str, str], vocab: int, size: int, *, tied: bool, wanted: tuple[bool, bool] = (True, True)
    ) -> tuple[Linear | None, Linear | None]:
        """A tied pair may be stored under either name or both, and is loaded once. One that is not wanted is None."""
        if not any(wanted):
            return None, None
        stored = [name for name in names if f"{name}.weight" in self.tensors]
        tables = (self.tensors.read_weight(f"{name}.weight", vocab, size) for name in stored)
        if tied and stored and (len(stored) == 1 or _are_equal(*tables)):
            names = stored[0], stored[0]
        loaded = {name: self.linear({name: vocab}, size, table=True) for name in dict.fromkeys(compress(names, wanted))}
        return loaded[names[0]] if wanted[0] else None, loaded[names[1]] if wanted[1] else None

    def norm(self, *names: str, size: int, epsilon: float) -> RMSNorm:
        """The named norms' weights, end to end."""
        return RMSNorm(self.constant(torch.cat([self.tensors.read(f"{name}.weight", size) for name in names])), epsilon)

    @abstractmethod
    def constant(self, values: Tensor) -> Tensor:
        """`values` on the device, as float32."""

    @abstractmethod
    def pack(
        self, weights: Sequence[Weight], biases: Sequence[Tensor | None], *, gated: bool, table: bool
    ) -> Linear: ...

    @abstractmethod
    def pack_experts(self, router: Weight, experts: Iterable[ExpertWeights], routing: Routing) -> Experts:
        """The router is never rounded, since a small error in its logits picks another expert."""


def _are_equal(a: Weight, b: Weight) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b)


class Architecture(Protocol):
    """A model family's weights and its forward pass."""

    vocab_size: int
    expert_share: float
    attention_layers: list[AttentionLayer]  # of its part
    part: Part
    has_head: bool  # if not, a pass has no logits, and gives only the hidden states that it keeps

    def forward(self, ops: Ops) -> Activation:
        """The last hidden states."""

    def compute_logits(self, ops: Ops, hidden: Activation) -> Activation: ...
