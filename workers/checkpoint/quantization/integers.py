"""What AWQ, GPTQ and compressed-tensors share: weight = scale * (code - zero point), with codes packed in words."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from tandem.workers.checkpoint.quantization.layer import Layer, Rows, Tiling
from tandem.workers.checkpoint.quantized import BlockQuantized, Blocks, Scheme

Bits = Literal[4, 8]


def integer_weight(
    tiling: Tiling, block: int, bits: Bits, codes: Rows, scales: Rows, zeros: Rows | None, order: Tensor | None = None
) -> BlockQuantized:
    """Codes and zero points are uint8. Zero points that all lie in the middle of the range take no memory."""
    middle = 2 ** (bits - 1)
    if zeros is not None and (zeros(slice(None)) == middle).all():
        zeros = None
    offsets, scale_type = zeros is not None, str(scales(slice(1)).dtype).removeprefix("torch.")
    zero = 0 if offsets and bits == 4 else middle
    scheme = Scheme(bits, zero, block, scale_type=scale_type, offsets=offsets, sub_offsets=offsets)  # type: ignore[arg-type]

    def read(rows: slice) -> Blocks:
        ordered = codes(rows) if order is None else torch.from_numpy(codes(rows).numpy().take(order.numpy(), 1))
        factors = tiling.spread(scales(rows), block)
        if zeros is None:
            return Blocks(ordered, factors)
        points = (zeros(rows) - zero).view(torch.int8)
        return Blocks(ordered, factors, -factors, sub_offsets=tiling.spread(points, scheme.group))

    return BlockQuantized(scheme, tiling.shape, read, order)


def input_order(layer: Layer, part: str, tiling: Tiling) -> Tensor | None:
    """With act-order, a `g_idx` gives each input's group. This order of the inputs makes each group contiguous."""
    if part not in layer:
        return None
    inputs, count = tiling.shape[1], tiling.grid[1]
    groups, usual = layer.tensor(part, ("I32", "I64"), inputs)().long(), torch.arange(inputs) // tiling.inputs
    if torch.equal(groups, usual) or (groups == -1).all():  # -1 is compressed-tensors' mark for no order
        return None
    if len(outside := groups[(groups < 0) | (groups >= count)]):
        raise layer.error(part, f"with the group {int(outside[0])}, which is outside 0 to {count - 1}")
    in_order, order = groups.sort(stable=True)
    if not torch.equal(in_order, usual):
        raise layer.error(part, f"with uneven groups: each must have {tiling.inputs} inputs")
    return order


def unpack_inputs(words: Tensor, bits: int, inputs: int) -> Tensor:
    """[rows, words] to [rows, inputs], where a word holds consecutive inputs from its lowest bits up."""
    codes = words.contiguous().view(-1).view(torch.uint8)
    if bits == 4:
        pairs = codes.to(torch.int16)
        codes = ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8)
    return codes.view(len(words), -1)[:, :inputs]


def unpack_outputs(words: Tensor, fields: Sequence[int], rows: slice, outputs: int, *, plus: int = 0) -> Tensor:
    """[words, columns] to [rows, columns], where a word holds consecutive outputs and `fields` says in what order."""
    (start, stop, _), each = rows.indices(outputs), len(fields)
    bits = 32 // each
    needed = words[start // each : -(-stop // each)].contiguous() + plus
    shifts = torch.tensor(fields, dtype=torch.int32)[:, None] * bits
    codes = (needed[:, None] >> shifts).to(torch.uint8) & (2**bits - 1)
    return codes.flatten(0, 1)[start % each :][: stop - start]
