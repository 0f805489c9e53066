"""A weight matrix, packed for the product kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from tandem.workers.models.cpu.jit.chip import Chip
from tandem.workers.models.cpu.jit.emit import F32, I8, I16, I32, Function, Value
from tandem.workers.models.cpu.jit.kernel import Bytes, Floats, Int, Ints, Kernel
from tandem.workers.models.cpu.jit.memory import Arena, round_up
from tandem.workers.models.cpu.jit.program import Program
from tandem.workers.models.cpu.jit.thread_pool import ThreadPool
from tandem.workers.models.cpu.kernels.layout import CHUNK, GROUP, PLANES, Format, Lines, column_offset, load_floats
from tandem.workers.models.cpu.kernels.linear import multiply
from tandem.workers.models.cpu.kernels.rowwise import SPAN, largest_size, nearest

PAGE = 4096
LOSSLESS = {torch.float32: Format.FLOAT32, torch.float16: Format.FLOAT16, torch.bfloat16: Format.BFLOAT16}


class Packer:
    """Makes one model's matrices."""

    def __init__(self, chip: Chip, team: ThreadPool, *, int8: bool) -> None:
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
        groups = width // self.chip.panel * depth // GROUP
        plane = round_up(groups * form.group_bytes(self.chip), PAGE) + PAGE // PLANES  # on other sets of the cache
        data = self._arena.take(PLANES * plane + (2 * width * depth // GROUP if self.int8 else 0))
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
                plane=plane,
                start=start,
            )
            program.run({}, work=source.numel())
        bias = np.zeros(width, np.float32) if any(b is not None for b in biases) else None
        for start, values in zip(starts, biases, strict=False):
            if bias is not None and values is not None:
                bias[start : start + len(values)] = values.detach().float().numpy()
        return Matrix(form, data, plane, bias, width, depth)


@dataclass(frozen=True, eq=False)
class Matrix:
    form: Format
    data: NDArray[np.uint8]
    plane: int  # bytes from one plane to the next
    bias: NDArray[np.float32] | None
    width: int  # padded, as is depth
    depth: int

    @property
    def input_bytes(self) -> int:
        """Of one row."""
        return -(-self.depth // CHUNK) * self.form.input_bytes

    def add_product(self, program: Program, *, x: str, rows: str, out: str, residual: str | None = None) -> None:
        program.add(
            multiply,
            self.form,
            units=self.width // program.chip.panel,
            x=x,
            rows=rows,
            weights=self.data,
            plane=self.plane,
            groups=self.depth // GROUP,
            bias=self.bias,
            residual=residual,
            out=out,
            width=self.width,
        )

    def add_lookup(self, program: Program, *, ids: str, rows: str, out: str) -> None:
        """Read columns back as an embedding table's rows, so that a tied head is stored once."""
        program.add(
            look_up,
            self.form,
            units=rows,
            ids=ids,
            weights=self.data,
            plane=self.plane,
            groups=self.depth // GROUP,
            out=out,
        )


def pad_rows(tensor: torch.Tensor, width: int) -> torch.Tensor:
    """Contiguous, with zeros after each row up to `width`."""
    missing = width - tensor.shape[-1]
    return (torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor).contiguous()


@Kernel
def scatter(
    f: Function,
    form: Format,
    *,
    unit: Value,
    source: Bytes,
    count: Int,
    groups: Int,
    weights: Bytes,
    plane: Int,
    start: Int,
) -> None:
    """Copy GROUP rows of `source` to their columns, bit for bit."""
    element = I32 if form is Format.FLOAT32 else I16
    with f.loop(0, groups) as group, f.loop(unit * GROUP, (unit * GROUP + GROUP).min(count)) as row:
        values = source.cast(element) + (row * groups + group) * GROUP
        (values + 2 * GROUP).prefetch()
        lines = _column(Lines.of(form, weights, plane), groups, start + row).skip(group)
        for depth in range(GROUP):
            lines.line(depth // PLANES, depth % PLANES).store((values + depth).load())


@Kernel
def quantize(
    f: Function,
    form: Format,
    *,
    unit: Value,
    source: Bytes,
    count: Int,
    groups: Int,
    weights: Bytes,
    plane: Int,
    start: Int,
) -> None:
    """Round GROUP rows of `source`, whose format is `form`, to int8."""
    with f.loop(0, groups) as group, f.loop(unit * GROUP, (unit * GROUP + GROUP).min(count)) as row:
        values = source + (row * groups + group) * (GROUP * form.column_bytes)
        (values + 2 * GROUP * form.column_bytes).prefetch()
        parts = [load_floats(form, values + depth * form.column_bytes, SPAN) for depth in range(0, GROUP, SPAN)]
        # The scale is rounded up to bfloat16 first, so that storing it loses nothing and no weight passes 127.
        scale = ((largest_size(parts) / 127 + 1e-30).bits_as(I32) + 0xFFFF) >> 16
        inverse = 1 / (scale << 16).bits_as(F32)
        lines = _column(Lines.of(Format.INT8, weights, plane), groups, start + row).skip(group)
        lines.scales.store(scale.to(I16))
        rounded = [nearest(part * inverse).to(I8).bits_as(I16, SPAN // 2) for part in parts]
        for index, pair in enumerate(pairs.lane(lane) for pairs in rounded for lane in range(SPAN // 2)):
            lines.line(index // PLANES, index % PLANES).store(pair)


@Kernel
def look_up(
    f: Function, form: Format, *, unit: Value, ids: Ints, weights: Bytes, plane: Int, groups: Int, out: Floats
) -> None:
    column = _column(Lines.of(form, weights, plane), groups, ids[unit])
    with f.loop(0, groups) as group, f.loop(0, GROUP) as depth:
        lines = column.skip(group)
        if form is Format.INT8:
            pair = lines.line(depth // 2 // PLANES, depth // 2 % PLANES)
            value = pair[depth % 2].to(F32) * load_floats(Format.BFLOAT16, lines.scales)
        else:
            value = load_floats(form, lines.line(depth // PLANES, depth % PLANES))
        out[(unit * groups + group) * GROUP + depth] = value


def _column(matrix: Lines, groups: Value, column: Value) -> Lines:
    """The lines of a column's panel, moved along to that column."""
    chip, form = column.f.chip, matrix.form
    panel = matrix.skip(column // chip.panel * groups)
    scales = panel.scales + column_offset(Format.BFLOAT16, chip, column)
    return Lines(form, panel.first + column_offset(form, chip, column), panel.plane, scales)
