"""The ops on a CPU. Each appends kernel calls to one native program, which then runs a whole pass without Python."""

from dataclasses import dataclass
from itertools import accumulate, count
from weakref import WeakValueDictionary

from torch import Tensor

from tandem.workers.models.cpu.experts import Experts
from tandem.workers.models.cpu.formats.base import PADDING, pad_rows
from tandem.workers.models.cpu.jit.kernel import Kernel
from tandem.workers.models.cpu.jit.memory import round_up
from tandem.workers.models.cpu.jit.program import Argument, Program
from tandem.workers.models.cpu.kernels import attention, rowwise
from tandem.workers.models.cpu.kernels.inputs import InputFormat
from tandem.workers.models.cpu.kv_cache import KVCache
from tandem.workers.models.cpu.matrix import Linear, WriteInputs
from tandem.workers.models.ops import RMSNorm


@dataclass(eq=False)
class Rows:
    """Float32 activations. `buffer` and `count` name parameters of the program."""

    buffer: str
    count: str
    width: int  # floats from one row to the next; the padding holds zeros


@dataclass
class Deferred:
    """An op that only `linear` and `moe` can take. Its kernel then writes straight into the product's input format."""

    count: str
    write: WriteInputs


class CpuOps:
    def __init__(self, program: Program, kv_cache: KVCache) -> None:
        self.row_bytes: dict[str, int] = {}  # each buffer that the program needs, and its size for one row
        self.weight_bytes = 0  # that a pass of one row reads
        self.mixtures: list[Experts] = []
        self.input: Rows | None = None  # each pass provides this buffer and those of `kept`
        self.kept: list[Rows] = []
        self.kept_size = 0
        self._program, self._kv_cache = program, kv_cache
        self._live: WeakValueDictionary[str, Rows] = WeakValueDictionary()

    def embed(self, table: Linear, scale: float) -> Rows:
        out = self._rows("embed", "rows", table.depth)
        table.add_look_up(self._program, ids="token_ids", rows=out.count, out=out.buffer)
        if scale != 1:
            self._scale(out, scale, out.buffer)
        return out

    def input_hidden(self, size: int) -> Rows:
        self.input = Rows("input", "rows", round_up(size, PADDING))
        return self.input

    def keep_hidden(self, x: Rows, size: int, scale: float = 1.0) -> None:
        self.kept.append(out := Rows(f"kept {len(self.kept)}", "rows", x.width))
        self.kept_size = size
        if x.count == "rows":
            self._scale(x, scale, out.buffer)
        else:
            assert scale == 1
            self._program.add(
                rowwise.scatter, units=x.count, source=x.buffer, indices="logit_rows", width=x.width, out=out.buffer
            )

    def rms_norm(self, x: Rows, norm: RMSNorm) -> Deferred:
        return self._defer(rowwise.rms_norm, x, x.width, **_norm_arguments(norm, x.width))

    def normed(self, x: Rows, norm: RMSNorm) -> Rows:
        out = self._rows("normed", x.count, x.width)
        self._place_normed(x, norm, out, 0, x.width)  # the padding too, which a product may have added to
        return out

    def concat_normed(self, *parts: tuple[Rows, RMSNorm]) -> Rows:
        *firsts, size = accumulate((len(norm.weight) for _, norm in parts), initial=0)
        out = self._rows(f"concat {size}", parts[0][0].count, round_up(size, PADDING))
        for (x, norm), first in zip(parts, firsts, strict=True):
            self._place_normed(x, norm, out, first, len(norm.weight))
        return out

    def add_normed(self, x: Rows, norm: RMSNorm, residual: Rows) -> Rows:
        assert x.width == residual.width
        arguments = _norm_arguments(norm, x.width)
        self._program.add(
            rowwise.add_normed, units=x.count, source=x.buffer, width=x.width, out=residual.buffer, **arguments
        )
        return residual

    def linear(self, x: Rows | Deferred, weight: Linear, residual: Rows | None = None) -> Rows:
        inputs = x if isinstance(x, Deferred) else self._defer(rowwise.copy, x, x.width)
        out = residual or self._rows("linear", x.count, weight.width)
        weight.add_product(self._program, inputs.write, rows=x.count, out=out.buffer, accumulate=residual is not None)
        self._account_for(weight)
        return out

    def attention(self, qkv: Rows, layer: int, cos_sin_cache: Tensor | None, qk_norm: RMSNorm | None) -> Rows:
        shape = self._kv_cache.layers[layer]
        assert cos_sin_cache is not None or qk_norm is None
        if cos_sin_cache is not None:
            self._program.add(
                attention.rotate,
                shape.head_size,
                units=qkv.count,
                qkv=qkv.buffer,
                width=qkv.width,
                heads=shape.heads,
                kv_heads=shape.kv_heads,
                positions="positions",
                cos_sin_cache=cos_sin_cache.numpy(),
                norm_weight=qk_norm.weight.numpy() if qk_norm else None,
                epsilon=float(qk_norm.epsilon) if qk_norm else 0.0,
            )
        size = shape.heads * shape.head_size
        out = self._rows(f"attention {size}", qkv.count, round_up(size, PADDING))
        self._kv_cache.add_attention(
            self._program, layer, qkv=qkv.buffer, width=qkv.width, out=out.buffer, out_width=out.width
        )
        return out

    def silu_mul(self, gate_up: Rows) -> Deferred:
        return self._defer(rowwise.silu_mul, gate_up, gate_up.width // 2)

    def gelu_mul(self, gate_up: Rows) -> Deferred:
        return self._defer(rowwise.gelu_mul, gate_up, gate_up.width // 2)

    def moe(self, x: Deferred, experts: Experts, residual: Rows) -> Rows:
        assert experts.width == residual.width
        experts.add_mixture(self._program, x.write, rows=x.count, out=residual.buffer)
        self._account_for(experts)
        self.mixtures.append(experts)
        return residual

    def logit_rows(self, x: Rows) -> Rows:
        out = self._rows("logit rows", "wanted", x.width)
        self._program.add(
            rowwise.gather, units=out.count, source=x.buffer, indices="logit_rows", width=x.width, out=out.buffer
        )
        return out

    def _place_normed(self, x: Rows, norm: RMSNorm, out: Rows, first: int, count: int) -> None:
        arguments = _norm_arguments(norm, x.width)
        arguments.update(source=x.buffer, width=x.width, out=out.buffer)
        self._program.add(
            rowwise.place_normed, units=x.count, out_width=out.width, first=first, count=count, **arguments
        )

    def _scale(self, x: Rows, factor: float, out: str) -> None:
        self._program.add(rowwise.scale, units=x.count, source=x.buffer, width=x.width, factor=float(factor), out=out)

    def _account_for(self, weights: Linear | Experts) -> None:
        self.row_bytes |= {name: max(size, self.row_bytes.get(name, 0)) for name, size in weights.row_bytes.items()}
        self.weight_bytes += weights.nbytes

    def _defer(self, kernel: Kernel, x: Rows, width: int, **arguments: Argument) -> Deferred:
        def write(inputs: InputFormat, buffer: str) -> None:
            common: dict[str, Argument] = {"source": x.buffer, "width": width, "x": buffer, "rows": x.count}
            self._program.add(kernel, inputs, units=x.count, **common, **arguments)

        return Deferred(x.count, write)

    def _rows(self, op: str, rows: str, width: int) -> Rows:
        """A buffer is used again once the architecture holds no reference to its last contents."""
        buffer = next(name for number in count() if (name := f"{op} {rows} {width} {number}") not in self._live)
        self.row_bytes[buffer] = 4 * width
        self._live[buffer] = out = Rows(buffer, rows, width)
        return out


def _norm_arguments(norm: RMSNorm, width: int) -> dict[str, Argument]:
    weight = pad_rows(norm.weight, width).numpy()
    return {"size": float(len(norm.weight)), "weight": weight, "epsilon": float(norm.epsilon)}
