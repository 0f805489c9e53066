"""The notation that kernels are written in: Python operators that emit LLVM instructions.

A kernel's Python runs once, to write its machine code. So a Python `for` or `if` is unrolled or decided then, while
`f.loop` and `f.when` become loops and branches. No instruction carries a fast-math flag: LLVM may neither reorder nor
fuse the arithmetic, and a result's bits are those of the operations as written.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from tandem.workers.models.cpu.jit.chip import Chip

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, POINTER, VOID = ir.HalfType(), ir.FloatType(), ir.PointerType(), ir.VoidType()


def _arithmetic(integer: str, floating: str = "", *, swap: bool = False) -> Callable[[Value, Value | float], Value]:
    def operator(self: Value, other: Value | float) -> Value:
        left, right = self.pair(other)[:: -1 if swap else 1]
        return Value(self.f, getattr(self.f.builder, floating if self.is_float else integer)(left, right))

    return operator


def _comparison(symbol: str) -> Callable[[Value, Value | float], Value]:
    def operator(self: Value, other: Value | float) -> Value:
        compare = self.f.builder.fcmp_ordered if self.is_float else self.f.builder.icmp_signed
        return Value(self.f, compare(symbol, *self.pair(other)))

    return operator


class Value:
    """A number or a vector. A number beside a vector is repeated in every lane."""

    def __init__(self, f: Function, raw: Any) -> None:
        self.f, self.raw = f, raw
        self.lanes: int = getattr(raw.type, "count", 0)
        self.element = raw.type.element if self.lanes else raw.type
        self.is_float = self.element in (F16, F32)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swap=True)
    __floordiv__, __rfloordiv__ = _arithmetic("udiv"), _arithmetic("udiv", swap=True)  # of numbers >= 0
    __mod__, __and__, __or__ = _arithmetic("urem"), _arithmetic("and_"), _arithmetic("or_")
    __xor__, shift_right = _arithmetic("xor"), _arithmetic("lshr")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals = _comparison("==")

    def __bool__(self) -> bool:
        raise TypeError("this value is not known until the kernel runs: branch on it with Function.when")

    def pair(self, other: Value | float) -> tuple[Any, Any]:
        other = self.f.value(other, self.element)
        lanes = max(self.lanes, other.lanes)
        return self.splat(lanes).raw, other.splat(lanes).raw

    def splat(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        single = self.f.builder.insert_element(ir.VectorType(self.element, 1)(ir.Undefined), self.raw, I32(0))
        return Value(self.f, single).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int]) -> Value:
        order = ir.VectorType(I32, len(lanes))(list(lanes))
        return Value(self.f, self.f.builder.shuffle_vector(self.raw, self.raw, order))

    def lane(self, index: Value | int) -> Value:
        return Value(self.f, self.f.builder.extract_element(self.raw, self.f.value(index).raw))

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine a power of two of lanes into one number, by halves."""
        if self.lanes == 1:
            return self.lane(0)
        half = self.lanes // 2
        return combine(self.shuffle(range(half)), self.shuffle(range(half, self.lanes))).fold(combine)

    def where(self, yes: Value, no: Value | float) -> Value:
        return Value(self.f, self.f.builder.select(self.raw, *yes.pair(no)))

    def max(self, other: Value | float) -> Value:
        """Of a NaN and a number, `other`. The same holds for `min`."""
        return (self > other).where(self, other)

    def min(self, other: Value | float) -> Value:
        return (self < other).where(self, other)

    def to(self, element: Any) -> Value:
        """The same number in another type. Integers are signed."""
        builder = self.f.builder
        if self.is_float:
            convert = builder.fpext if element == F32 else builder.fptosi
        elif element == F32:
            convert = builder.sitofp
        else:
            convert = builder.sext if element.width > self.element.width else builder.trunc
        return Value(self.f, convert(self.raw, vector(element, self.lanes)))

    def opaque(self) -> Value:
        """The same integer, hidden from the optimiser."""
        signature = ir.FunctionType(self.raw.type, [self.raw.type])
        return Value(self.f, self.f.builder.asm(signature, "", "=r,0", [self.raw], side_effect=False))

    def pinned(self) -> Value:
        """The same vector, computed by this point of the code. LLVM would else reorder sums, and spill registers."""
        chip, kind = self.f.chip, self.raw.type
        if self.lanes * self.element.width > chip.register_bits:
            return self
        constraint = "=v,0" if chip.is_x86 else "=w,0"
        return Value(self.f, self.f.builder.asm(ir.FunctionType(kind, [kind]), "", constraint, [self.raw], True))

    def bits_as(self, element: Any, lanes: int | None = None) -> Value:
        return Value(self.f, self.f.builder.bitcast(self.raw, vector(element, self.lanes if lanes is None else lanes)))

    def apply(self, intrinsic: str, *others: Value) -> Value:
        """One of LLVM's float32 functions, such as sqrt."""
        name = f"llvm.{intrinsic}.{f'v{self.lanes}' if self.lanes else ''}f32"
        return self.f.call(name, self.raw.type, self, *others)


class Pointer:
    """An address, which counts in elements. An integer of 32 bits read through it by index comes back with 64."""

    def __init__(self, f: Function, raw: Any, element: Any) -> None:
        self.f, self.raw, self.element = f, raw, element

    def __add__(self, count: Value | int) -> Pointer:
        moved = self.f.builder.gep(self.raw, [self.f.value(count).raw], source_etype=self.element)
        return Pointer(self.f, moved, self.element)

    def __getitem__(self, index: Value | int) -> Value:
        value = (self + index).load()
        return value.to(I64) if self.element == I32 else value

    def __setitem__(self, index: Value | int, value: Value | float) -> None:
        (self + index).store(self.f.value(value, self.element))

    def cast(self, element: Any) -> Pointer:
        return Pointer(self.f, self.raw, element)

    def load(self, lanes: int = 0) -> Value:
        return Value(self.f, self.f.builder.load(self.raw, typ=vector(self.element, lanes), align=1))

    def store(self, value: Value) -> None:
        self.f.builder.store(value.raw, self.raw, align=1)

    def is_set(self) -> Value:
        return Value(self.f, self.f.builder.ptrtoint(self.raw, I64)) > 0

    def prefetch(self) -> None:
        """Start to fetch this cache line. The address may lie outside any allocation."""
        locality = 2 if self.f.chip.prefetches_to_l2 else 3
        self.f.call("llvm.prefetch.p0", VOID, self, *(self.f.value(flag, I32) for flag in (0, locality, 1)))


class Variable:
    """A value that changes inside a loop. It lives in a register."""

    def __init__(self, initial: Value) -> None:
        self.f, self.type = initial.f, initial.raw.type
        self.slot = self.f.stack(self.type, 1).raw
        self.set(initial)

    def get(self) -> Value:
        return Value(self.f, self.f.builder.load(self.slot, typ=self.type))

    def set(self, value: Value) -> None:
        self.f.builder.store(value.raw, self.slot)


class Function:
    """A function being written. It takes 64-bit integers and returns nothing."""

    def __init__(self, module: ir.Module, chip: Chip, name: str, arity: int) -> None:
        self.module, self.chip = module, chip
        self.raw = ir.Function(module, ir.FunctionType(VOID, [I64] * arity), name)
        self.raw.attributes.add("nounwind")
        self.entry = ir.IRBuilder(self.raw.append_basic_block())
        self.builder = ir.IRBuilder(self.raw.append_basic_block())
        self.entry.position_before(self.entry.branch(self.builder.block))
        self.arguments = [Value(self, argument) for argument in self.raw.args]

    def value(self, number: Value | float, element: Any = I64) -> Value:
        return number if isinstance(number, Value) else Value(self, element(number))

    def floats(self, number: float, lanes: int) -> Value:
        return self.value(number, F32).splat(lanes)

    def pointer(self, address: Value, element: Any) -> Pointer:
        return Pointer(self, self.builder.inttoptr(address.raw, POINTER), element)

    def stack(self, element: Any, count: int) -> Pointer:
        slot = self.entry.alloca(element if count == 1 else ir.ArrayType(element, count))
        slot.type, slot.align = POINTER, 64
        return Pointer(self, slot, element)

    def call(self, name: str, returns: Any, *arguments: Value | Pointer) -> Value:
        """Call an intrinsic of LLVM or a function of the C library."""
        raws = [argument.raw for argument in arguments]
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(returns, [raw.type for raw in raws]), name)
        return Value(self, self.builder.call(self.module.globals[name], raws))

    def fma(self, a: Value, b: Value | float, c: Value | float) -> Value:
        """a * b + c, rounded once on every chip that can."""
        if self.chip.is_x86 and not self.chip.has("fma"):
            return a * b + c
        return a.apply("fma", *(self.value(term, F32).splat(a.lanes) for term in (b, c)))

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.raw.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        counter = Variable(self.value(start))
        with self.repeat(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index + step)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    def each_case(self, value: Value, cases: range) -> Iterator[int]:
        """Write the caller's loop body once per case; the one that equals `value` runs."""
        for case in cases:
            with self.when(value.equals(case)):
                yield case


def vector(element: Any, lanes: int) -> Any:
    return ir.VectorType(element, lanes) if lanes else element
