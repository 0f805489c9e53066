"""Exact dot products of unsigned weight bytes with signed input bytes, by each chip's own instructions.

A quad is four consecutive depths. A vector of weights holds one quad of `lanes` columns, and a vector of inputs holds
that quad of one row, repeated. The sums are integers, so every chip gets the same ones.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from tandem.workers.models.cpu.jit.emit import I8, I16, I32, Function, Value, vector

Quads = Callable[[int], Value]  # the bytes of a quad, by its index
Sums = list[list[Value]]  # [row][vector of columns]

_MULTIPLY_BYTES = {  # by lanes: the feature, and pmaddubsw
    4: ("ssse3", "llvm.x86.ssse3.pmadd.ub.sw.128"),
    8: ("avx2", "llvm.x86.avx2.pmadd.ub.sw"),
    16: ("avx512bw", "llvm.x86.avx512.pmaddubs.w.512"),
}
_MULTIPLY_WORDS = {  # pmaddwd
    4: ("sse2", "llvm.x86.sse2.pmadd.wd"),
    8: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    16: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}
_VNNI = {8: "avxvnni", 16: "avx512vnni"}
_LOOK_UP = {
    4: ("ssse3", "llvm.x86.ssse3.pshuf.b.128"),
    8: ("avx2", "llvm.x86.avx2.pshuf.b"),
    16: ("avx512bw", "llvm.x86.avx512.pshuf.b.512"),
}


def dot_products(
    f: Function,
    weights: Sequence[Quads],
    inputs: Sequence[Quads],
    quads: range,
    largest: int,
    bias: Sequence[Value] = (),
) -> Sums:
    """Each row of `inputs` against each vector of `weights`, over `quads`. No weight exceeds `largest`.

    Weights of 8 bits count from 128. For those, `bias` holds -128 times the sum of each row's inputs.
    """
    chip, zero = f.chip, f.value(0, I32).splat(f.chip.lanes)
    if chip.has("dotprod") and chip.lanes == 4:
        signed = [_mapped(each, lambda codes: codes ^ -128) for each in weights] if bias else weights
        return _accumulate([[zero] * len(weights) for _ in inputs], signed, inputs, quads, _arm_dot)
    initial = [[bias[row].splat(chip.lanes) if bias else zero] * len(weights) for row in range(len(inputs))]
    if chip.has(_VNNI.get(chip.lanes, "none")):
        return _accumulate(initial, weights, inputs, quads, _vnni_dot)
    if not chip.has(_MULTIPLY_BYTES[chip.lanes][0]):
        return _accumulate(initial, weights, inputs, quads, _portable_dot)
    if largest < 128:
        return _add_by_pairs(f, initial, weights, inputs, quads, largest, 1)
    # A pair of products of 8 bits would saturate 16, so the weights' two halves are multiplied separately.
    low, high = ([_mapped(each, lambda codes, at=at: bit_field(codes, at, 4)) for each in weights] for at in (0, 4))  # type: ignore[misc]
    return _add_by_pairs(f, _add_by_pairs(f, initial, low, inputs, quads, 15, 1), high, inputs, quads, 15, 16)


def add_pairs(f: Function, total: Value, a: Value, b: Value) -> Value:
    """total[i] + a[2i] * b[2i] + a[2i + 1] * b[2i + 1], of 16-bit `a` and `b`. It must not overflow."""
    lanes = total.lanes
    if lanes == 16 and f.chip.has("avx512vnni"):
        # The saturating form, because LLVM splits the plain one into two instructions to shorten a chain.
        words = (a.bits_as(I32, lanes), b.bits_as(I32, lanes))
        return f.call("llvm.x86.avx512.vpdpwssds.512", vector(I32, lanes), total, *words)
    feature, instruction = _MULTIPLY_WORDS[lanes]
    if f.chip.has(feature):
        return total + f.call(instruction, vector(I32, lanes), a, b)
    products = a.to(I32) * b.to(I32)
    return total + products.shuffle(range(0, a.lanes, 2)) + products.shuffle(range(1, a.lanes, 2))


def bit_field(data: Value, first: int, count: int, to: int = 0) -> Value:
    """`count` bits of each byte from bit `first` on, moved to bit `to`."""
    words = data.bits_as(I16, data.lanes // 2)  # x86 cannot shift bytes
    moved = words if first == to else words.shift_right(first - to) if first > to else words << (to - first)
    return moved.bits_as(I8, data.lanes) & ((1 << count) - 1 << to)


def look_up_bytes(codes: Value, table: Sequence[int]) -> Value:
    """table[code] for each byte, of which all are under 16."""
    f, kind = codes.f, codes.raw.type
    entries = Value(f, kind(list(table) * (codes.lanes // 16)))
    feature, instruction = _LOOK_UP[codes.lanes // 4]
    if f.chip.has(feature):
        return f.call(instruction, kind, entries, codes)
    if f.chip.has("neon") and codes.lanes == 16:
        return f.call("llvm.aarch64.neon.tbl1.v16i8", kind, entries, codes)
    constants = (f.value(entry, I8).splat(codes.lanes) for entry in table)
    return reduce(lambda rest, entry: codes.equals(entry[0]).where(entry[1], rest), enumerate(constants), codes)


def _mapped(quads: Quads, change: Callable[[Value], Value]) -> Quads:
    return lambda index: change(quads(index))


def _accumulate(
    initial: Sums,
    weights: Sequence[Quads],
    inputs: Sequence[Quads],
    quads: range,
    add: Callable[[Value, Value, Value], Value],
) -> Sums:
    sums = [list(row) for row in initial]
    for quad in quads:
        columns = [each(quad) for each in weights]
        for row, own in zip(inputs, sums, strict=True):
            values = row(quad)
            own[:] = (add(total, column, values).pinned() for total, column in zip(own, columns, strict=True))
    return sums


def _add_by_pairs(
    f: Function, sums: Sums, weights: Sequence[Quads], inputs: Sequence[Quads], quads: range, largest: int, factor: int
) -> Sums:
    """Add `factor` times the products, gathering in 16 bits as many as cannot overflow them."""
    words = 2 * f.chip.lanes
    zero, factors = (f.value(number, I16).splat(words) for number in (0, factor))
    run = 1 << (32767 // (2 * 127 * largest)).bit_length() - 1

    def add(total: Value, column: Value, values: Value) -> Value:
        return total + f.call(_MULTIPLY_BYTES[f.chip.lanes][1], vector(I16, words), column, values)

    for first in range(0, len(quads), run):
        partial = _accumulate([[zero] * len(weights) for _ in inputs], weights, inputs, quads[first : first + run], add)
        pairs = zip(sums, partial, strict=True)
        sums = [[add_pairs(f, total, part, factors) for total, part in zip(*row, strict=True)] for row in pairs]
    return sums


def _vnni_dot(total: Value, weights: Value, inputs: Value) -> Value:
    words = (each.bits_as(I32, total.lanes) for each in (weights, inputs))
    return total.f.call(f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}", total.raw.type, total, *words)


def _arm_dot(total: Value, weights: Value, inputs: Value) -> Value:
    return total.f.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.raw.type, total, weights, inputs)


def _portable_dot(total: Value, weights: Value, inputs: Value) -> Value:
    products = ((weights.to(I16) & 255) * inputs.to(I16)).to(I32)
    return reduce(Value.__add__, (products.shuffle(range(at, products.lanes, 4)) for at in range(4)), total)
