"""A mixture of experts on a CPU: each expert is packed as any linear layer is, and one call multiplies all in use."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tandem.workers.models.cpu.formats.base import BAND_ROWS, Packed, WeightFormat
from tandem.workers.models.cpu.jit.emit import F32, I8, Function, Value
from tandem.workers.models.cpu.jit.kernel import Bytes, Floats, Int, Ints, Kernel
from tandem.workers.models.cpu.jit.program import Argument, Program
from tandem.workers.models.cpu.jit.thread_pool import Words
from tandem.workers.models.cpu.kernels import moe
from tandem.workers.models.cpu.kernels.inputs import FloatInputs, InputFormat
from tandem.workers.models.cpu.matrix import Linear, Matrix, WriteInputs
from tandem.workers.models.ops import Routing


class Experts:
    def __init__(self, router: Linear, gate_up: Sequence[Linear], down: Sequence[Linear], routing: Routing) -> None:
        assert [matrix.format.inputs for matrix in router.matrices] == [FloatInputs()]
        self._router, self._gate_up, self._down, self._routing = router, gate_up, down, routing
        self._count, self.width = len(down), down[0].width
        self._expert_bytes = np.array([a.nbytes + b.nbytes for a, b in zip(gate_up, down, strict=True)])
        self._starts, self._active = np.zeros((2, self._count + 1), np.int32)  # as `moe.group` leaves them
        self.nbytes = router.nbytes + routing.top_k * int(self._expert_bytes.mean())  # that one row reads
        slot_bytes = {"chosen": 4, "shares": 4, "slots": 4, "gate_up": 4 * gate_up[0].width, "down": 4 * self.width}
        slot_bytes["x"] = max(linear.row_bytes["x"] for linear in (*gate_up, *down))
        self.row_bytes = {f"moe {name}": routing.top_k * size for name, size in slot_bytes.items()}
        self.row_bytes |= {"moe logits": 4 * router.width, **router.row_bytes}

    @property
    def bytes_read(self) -> int:
        """By the last pass."""
        return self._router.nbytes + int(self._expert_bytes[self._active[1 : 1 + self._active[0]]].sum())

    def add_mixture(self, program: Program, write: WriteInputs, *, rows: str, out: str) -> None:
        """Add the mixture's result to `out`. The program must be given the buffers of `row_bytes`."""
        top_k = self._routing.top_k
        choices: dict[str, Argument] = {"experts": self._count, "top_k": top_k, "chosen": "moe chosen"}
        self._router.add_product(program, write, rows=rows, out="moe logits")  # which leaves its float input in "x"
        program.add(
            moe.route,
            units=rows,
            logits="moe logits",
            width=self._router.width,
            renormalize=self._routing.renormalize,
            shares="moe shares",
            **choices,
        )
        program.add(
            moe.group, units=1, rows=rows, slots="moe slots", starts=self._starts, active=self._active, **choices
        )
        self._add_products(program, self._gate_up, rows=rows, source="x", gated=False, out="moe gate_up")
        self._add_products(program, self._down, rows=rows, source="moe gate_up", gated=True, out="moe down")
        program.add(
            moe.combine,
            units=rows,
            source="moe down",
            width=self.width,
            top_k=top_k,
            slots="moe slots",
            shares="moe shares",
            out=out,
        )

    def _add_products(
        self, program: Program, linears: Sequence[Linear], *, rows: str, source: str, gated: bool, out: str
    ) -> None:
        top_k, depth = self._routing.top_k, linears[0].depth
        common: dict[str, Argument] = {"x": "moe x", "rows": rows, "top_k": top_k}
        written: InputFormat | None = None
        for matrices in _alike(linears):
            some = next(iter(matrices.values()))
            inputs, ordered = some.format.inputs, some.input_order is not None
            weights, orders = np.zeros(self._count, np.int64), np.zeros((self._count, depth * ordered), np.int32)
            for expert, matrix in matrices.items():
                weights[expert] = program.keep(matrix.data)
                if matrix.input_order is not None:
                    orders[expert] = matrix.input_order
            if ordered or inputs != written:
                pairs: dict[str, Argument] = {"chosen": "moe chosen", "slots": "moe slots", "orders": orders}
                program.add(
                    moe.write_inputs, inputs, gated, ordered, units=rows, source=source, width=depth, **pairs, **common
                )
            written, panels = None if ordered else inputs, some.width // program.chip.panel
            program.add(
                multiply_experts,
                some.format,
                units=top_k * panels,
                starts=self._starts,
                active=self._active,
                panels=panels,
                out=out,
                width=linears[0].width,
                first=some.first,
                **some.arguments | {"weights": weights},
                **common,
            )


def _alike(linears: Sequence[Linear]) -> list[dict[int, Matrix]]:
    """The experts' matrices, in sets that one call can multiply. There is one set unless their formats differ."""
    sets: dict[object, dict[int, Matrix]] = defaultdict(dict)
    for expert, linear in enumerate(linears):
        for matrix in linear.matrices:
            sets[matrix.format, matrix.first, matrix.width, matrix.input_order is None][expert] = matrix
    return list(sets.values())


@Kernel
def multiply_experts(
    f: Function,
    form: WeightFormat,
    *,
    unit: Value,
    x: Bytes,
    rows: Int,
    top_k: Int,
    starts: Ints,
    active: Ints,
    weights: Words,
    plane: Int,
    depth: Int,
    panels: Int,
    out: Floats,
    width: Int,
    first: Int,
) -> None:
    """out[slot, first:] = x[slot] @ W.T, with each slot's own expert. One whose `weights` are null is passed over.

    There are `top_k` * `panels` units, whatever the rows. They share the active experts' panels equally and in order,
    so each thread reads long runs of weights.
    """
    size, sums = f.chip.panel, f.stack(F32, BAND_ROWS * f.chip.panel)
    with f.loop(unit * active[0] // top_k, (unit + 1) * active[0] // top_k) as index:
        expert, panel = active[1 + index // panels], index % panels
        matrix, end = Packed(f.pointer(weights[expert], I8), plane, depth), starts[expert + 1]
        with f.when(matrix.data.is_set()), f.loop(starts[expert], end, BAND_ROWS) as band:
            height = (end - band).min(BAND_ROWS)
            with f.loop(0, height) as row:
                (sums + row * size).store(f.floats(0, size))
            form.multiply(f, matrix, panel, x + band * form.inputs.chunk_bytes, rows * top_k, height, sums)
            with f.loop(0, height) as row:
                (out + (band + row) * width + first + panel * size).store((sums + row * size).load(size))
