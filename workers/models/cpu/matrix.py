"""A weight matrix, packed for the product kernel."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from tandem.workers.models.cpu.chip import Chip
from tandem.workers.models.cpu.emit import F32, I8, I16, I32, Function, Pointer, Value
from tandem.workers.models.cpu.formats import CHUNK, GROUP, Format, column_offset, load_floats
from tandem.workers.models.cpu.jit import Bytes, Floats, Int, Ints, Kernel
from tandem.workers.models.cpu.linear import multiply
from tandem.workers.models.cpu.memory import Arena, round_up
from tandem.workers.models.cpu.program import Program
from tandem.workers.models.cpu.rowwise import SPAN, largest_size, nearest
from tandem.workers.models.cpu.team import Team

LOSSLESS = {torch.float32: Format.FLOAT32, torch.float16: Format.FLOAT16, torch.bfloat16: Format.BFLOAT16}


class Packer:
    """Makes one model's matrices."""

    def __init__(self, chip: Chip, team: Team, *, int8: bool) -> None:
        self.chip, self.team, self.int8 = chip, team, int8
        self._arena = Arena()

    def pack(
        self, parts: Sequence[torch.Tensor], biases: Sequence[torch.Tensor | None] = (), *, pad_parts: bool = False
    ) -> Matrix:
        """Join [columns, depth] tensors into one matrix. With `pad_parts`, each starts at a multiple of GROUP."""
        dtype = (
            parts[0].dtype if all(p.dtype == parts[0].dtype and p.dtype in LOSSLESS for p in parts) else torch.float32
        )
        form = Format.INT8 if self.int8 else LOSSLESS[dtype]
        starts = np.cumsum([0, *(round_up(len(part), GROUP if pad_parts else 1) for part in parts)]).tolist()
        width, depth = round_up(starts[-1], GROUP), round_up(parts[0].shape[1], GROUP)
        data = self._arena.take(width // self.chip.panel * depth // GROUP * form.group_bytes(self.chip))
        for start, part in zip(starts, parts, strict=False):
            source = pad_rows(part.detach().to(dtype), depth)
            program = Program(self.chip, self.team)
            program.add(
                quantize if self.int8 else scatter,
                LOSSLESS[dtype],
                units=-(-len(part) // GROUP),
                source=source.data_ptr(),
                count=len(part),
                groups=depth // GROUP,
                weights=data,
                start=start,
            )
            program.run({}, work=source.numel())
        bias = np.zeros(width, np.float32) if any(b is not None for b in biases) else None
        for start, values in zip(starts, biases, strict=False):
            if bias is not None and values is not None:
                bias[start : start + len(values)] = values.detach().float().numpy()
        return Matrix(form, data, bias, width, depth)


class Matrix:
    def __init__(
        self, form: Format, data: NDArray[np.uint8], bias: NDArray[np.float32] | None, width: int, depth: int
    ) -> None:
        self.form, self.data, self.bias = form, data, bias
        self.width, self.depth = width, depth  # both padded
        self.input_bytes = -(-depth // CHUNK) * form.input_bytes  # of one row

    def add_product(self, program: Program, *, x: str, rows: str, out: str, residual: str | None = None) -> None:
        program.add(
            multiply,
            self.form,
            units=self.width // program.chip.panel,
            x=x,
            rows=rows,
            weights=self.data,
            groups=self.depth // GROUP,
            bias=self.bias,
            residual=residual,
            out=out,
            width=self.width,
        )

    def add_lookup(self, program: Program, *, ids: str, rows: str, out: str) -> None:
        """Read columns back as an embedding table's rows, so that a tied head is stored once."""
        program.add(look_up, self.form, units=rows, ids=ids, weights=self.data, groups=self.depth // GROUP, out=out)


def pad_rows(tensor: torch.Tensor, width: int) -> torch.Tensor:
    """Contiguous, with zeros after each row up to `width`."""
    missing = width - tensor.shape[-1]
    return (torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor).contiguous()


@Kernel
def scatter(
    f: Function, form: Format, *, unit: Value, source: Bytes, count: Int, groups: Int, weights: Bytes, start: Int
) -> None:
    """Copy GROUP rows of `source` to their columns, bit for bit."""
    element = I32 if form is Format.FLOAT32 else I16
    with f.loop(0, groups) as group, f.loop(unit * GROUP, (unit * GROUP + GROUP).min(count)) as row:
        values = source.cast(element) + (row * groups + group) * GROUP
        (values + 2 * GROUP).prefetch()
        lines = _group(form, weights, groups, start + row, group) + column_offset(form, f.chip, start + row)
        for depth in range(GROUP):
            (lines + depth * form.line_bytes(f.chip)).store((values + depth).load())


@Kernel
def quantize(
    f: Function, form: Format, *, unit: Value, source: Bytes, count: Int, groups: Int, weights: Bytes, start: Int
) -> None:
    """Round GROUP rows of `source`, whose format is `form`, to int8."""
    line_bytes = Format.INT8.line_bytes(f.chip)
    with f.loop(0, groups) as group, f.loop(unit * GROUP, (unit * GROUP + GROUP).min(count)) as row:
        values = source + (row * groups + group) * (GROUP * form.column_bytes)
        (values + 2 * GROUP * form.column_bytes).prefetch()
        parts = [load_floats(form, values + depth * form.column_bytes, SPAN) for depth in range(0, GROUP, SPAN)]
        # The scale is rounded up to bfloat16 first, so that storing it loses nothing and no weight passes 127.
        scale = ((largest_size(parts) / 127 + 1e-30).bits_as(I32) + 0xFFFF) >> 16
        inverse = 1 / (scale << 16).bits_as(F32)
        lines = _group(Format.INT8, weights, groups, start + row, group)
        (lines + GROUP // 2 * line_bytes + column_offset(Format.BFLOAT16, f.chip, start + row)).store(scale.to(I16))
        lines += column_offset(Format.INT8, f.chip, start + row)
        for index, part in enumerate(parts):
            pairs = nearest(part * inverse).to(I8).bits_as(I16, SPAN // 2)
            for pair in range(SPAN // 2):
                (lines + (index * SPAN // 2 + pair) * line_bytes).store(pairs.lane(pair))


@Kernel
def look_up(f: Function, form: Format, *, unit: Value, ids: Ints, weights: Bytes, groups: Int, out: Floats) -> None:
    column, line_bytes = ids[unit], form.line_bytes(f.chip)
    with f.loop(0, groups) as group, f.loop(0, GROUP) as depth:
        lines = _group(form, weights, groups, column, group)
        own = lines + column_offset(form, f.chip, column)
        if form is Format.INT8:
            scale = lines + GROUP // 2 * line_bytes + column_offset(Format.BFLOAT16, f.chip, column)
            value = own[depth // 2 * line_bytes + depth % 2].to(F32) * load_floats(Format.BFLOAT16, scale)
        else:
            value = load_floats(form, own + depth * line_bytes)
        out[(unit * groups + group) * GROUP + depth] = value


def _group(form: Format, weights: Pointer, groups: Value, column: Value, group: Value) -> Pointer:
    chip = weights.f.chip
    return weights + (column // chip.panel * groups + group) * form.group_bytes(chip)
