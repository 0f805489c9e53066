"""What a recurrent layer computes, and the slots that hold its state, on any device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tandem.workers.models.recurrent.scan_layout import ScanLayout, input_rows


@dataclass(frozen=True, slots=True, eq=False)
class RecurrentLayer:
    """A short causal convolution and SiLU, and then for each head a matrix S of [key_size, value_size]:

        S = exp(log_decay) * S
        S = S + outer(key, beta * (value - key @ S))      without `delta_rule`: outer(key, beta * value)
        out = query @ S + skip * value

    A row of its inputs is the queries, keys and values before the convolution, then each head's log_decay and beta.
    """

    key_heads: int  # each serves consecutive heads
    heads: int
    key_size: int
    value_size: int
    conv_weight: Tensor  # float32 [taps, channels], the oldest tap first
    conv_bias: Tensor  # float32 [channels]
    skip: Tensor  # float32 [heads]
    delta_rule: bool  # with it, keys are also scaled to a length of 1, and queries to one of key_size ** -0.5

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    @property
    def width(self) -> int:
        return self.channels + 2 * self.heads


NORM_EPSILON = 1e-6  # added to the squared length of a query or key

# (inputs [rows of the layout's table, width], matrices [slots, size of all heads' S], layout) -> [scan rows, values].
# It reads and writes the matrices, whose order within a slot is its own affair.
Scan = Callable[[Tensor, Tensor, ScanLayout], Tensor]


class StateSlots:
    """A slot has, for each layer, the matrices at one position and the inputs of the rows around that position."""

    def __init__(self, layers: Sequence[RecurrentLayer], scans: Sequence[Scan], device: torch.device) -> None:
        self._layers, self._scans, self._device = layers, scans, device
        [self.taps] = {len(layer.conv_weight) for layer in layers}
        self._sizes = [layer.heads * layer.key_size * layer.value_size for layer in layers]
        self.slot_bytes = 4 * (sum(self._sizes) + input_rows(self.taps) * sum(layer.width for layer in layers))
        self.allocate(0)

    def allocate(self, slots: int) -> None:
        """They are not cleared: a pass reads only what an earlier one has saved."""
        self.slots, self.matrices, self.inputs = slots, list[Tensor](), list[Tensor]()
        for layer, size in zip(self._layers, self._sizes, strict=True):
            self.matrices.append(torch.empty(slots, size, device=self._device))
            self.inputs.append(torch.empty(slots * input_rows(self.taps), layer.width, device=self._device))

    def run(self, index: int, inputs: Tensor, layout: ScanLayout) -> Tensor:
        """One layer's outputs for the batch's rows: [rows, width] -> [rows, heads * value_size]."""
        stored = self.inputs[index]
        if inputs.shape != (len(layout.new_rows), stored.shape[1]):
            raise ValueError(f"recurrent layer {index} got {tuple(inputs.shape)} for {len(layout.new_rows)} tokens")
        table = torch.cat([stored.new_zeros(1, stored.shape[1]), inputs.float(), stored.index_select(0, layout.loaded)])
        out = self._scans[index](table, self.matrices[index], layout)
        stored.index_copy_(0, layout.stored_at, table.index_select(0, layout.stored))
        return out.index_select(0, layout.new_rows)
