"""A `RecurrentLayer` in plain torch. All spans take their next row together, so a pass has as many rounds as its
longest span has rows."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from tandem.workers.models.recurrent.scan_layout import NO_SLOT, ScanLayout
from tandem.workers.models.recurrent.state import NORM_EPSILON, RecurrentLayer
from tandem.workers.transfer import upload


def scan(layer: RecurrentLayer, table: Tensor, matrices: Tensor, layout: ScanLayout) -> Tensor:
    query, key, value = _convolve(layer, table, layout.windows)
    log_decay, beta = table[layout.windows[:, -1], layer.channels :, None, None].chunk(2, 1)  # [rows, heads, 1, 1]
    decay, out = log_decay.exp(), layer.skip[:, None, None] * value
    starts = layout.bounds[layout.segments]
    order = np.argsort(-np.diff(starts), kind="stable")  # longest first, so that the unfinished spans are a slice
    lengths, firsts = np.diff(starts)[order], upload(starts[order], table.device, torch.int64)
    states = table.new_zeros(len(order), layer.heads, layer.key_size, layer.value_size)
    saves: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # by the rows taken in: (index, slot)
    for index, span in enumerate(order):
        if layout.sources[span] != NO_SLOT:
            states[index] = matrices[layout.sources[span]].view_as(states[index])
        for segment in range(layout.segments[span], layout.segments[span + 1]):
            if layout.saves[segment] != NO_SLOT:
                saves[layout.bounds[segment + 1] - starts[span]].append((index, layout.saves[segment]))
    for taken in range(lengths[0] + 1):
        for index, slot in saves[taken]:
            matrices[slot] = states[index].flatten()
        if unfinished := int((lengths > taken).sum()):
            rows = firsts[:unfinished] + taken
            state, keys = states[:unfinished].mul_(decay[rows]), key[rows]
            update = value[rows] - keys @ state if layer.delta_rule else value[rows]
            out[rows] += query[rows] @ state.addcmul_(keys.mT, beta[rows] * update)
    return out.flatten(1)


def _convolve(layer: RecurrentLayer, table: Tensor, windows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each as [rows, heads, 1, size]."""
    qkv = layer.conv_bias
    for tap, weight in enumerate(layer.conv_weight):
        qkv = qkv.addcmul(table[windows[:, tap], : layer.channels], weight)
    qkv, keys = torch.nn.functional.silu(qkv), 2 * layer.key_heads * layer.key_size
    query_key = qkv[:, :keys].unflatten(1, (-1, 1, layer.key_size))
    if layer.delta_rule:
        query_key = query_key * (query_key.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt()
        query_key[:, : layer.key_heads] *= layer.key_size**-0.5
    query, key = query_key.repeat_interleave(layer.heads // layer.key_heads, 1).chunk(2, 1)
    return query, key, qkv[:, keys:].unflatten(1, (layer.heads, 1, layer.value_size))
