"""The kernels around the products of a mixture of experts.

Each row chooses `top_k` experts, and each such pair of a row and an expert gets a slot. An expert's slots are
consecutive, so they are the rows of one product. A slot's place decides where its result lies, never its bits.
"""

from collections.abc import Callable

from tandem.workers.models.cpu.jit.emit import F32, I32, I64, Function, Pointer, Value, Variable
from tandem.workers.models.cpu.jit.kernel import Bytes, Floats, Int, Ints, Kernel
from tandem.workers.models.cpu.kernels.inputs import CHUNK, InputFormat
from tandem.workers.models.cpu.kernels.vector_math import VECTOR, exp, silu


@Kernel
def route(
    f: Function,
    *,
    unit: Value,
    logits: Floats,
    width: Int,
    experts: Int,
    top_k: Int,
    renormalize: Int,
    chosen: Ints,
    shares: Floats,
) -> None:
    """One row's experts, best first, and their shares of its softmax. Of equal logits the lower expert wins."""
    logits, chosen, shares = logits + unit * width, chosen + unit * top_k, shares + unit * top_k
    last = Variable(f.value(2**63 - 1))
    with f.loop(0, top_k) as rank:
        best = Variable(f.value(-(2**63)))
        with f.loop(0, experts) as expert:
            # As integers even NaNs have an order, so a row always gets `top_k` different experts.
            bits = (logits[expert] + 0.0).bits_as(I32)
            key = (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(I64) << 32 | (experts - expert)
            best.set((key < last.get()).where(key.max(best.get()), best.get()))
        last.set(best.get())
        chosen[rank] = (experts - (best.get() & 0xFFFFFFFF)).to(I32)
    largest, total = logits[chosen[0]], Variable(f.value(0, F32))
    with f.loop(0, top_k) as rank:
        shares[rank] = exp(logits[chosen[rank]] - largest)
        total.set(total.get() + shares[rank])
    with f.when(renormalize.equals(0)):
        total.set(f.value(0, F32))
        with f.loop(0, experts) as expert:
            total.set(total.get() + exp(logits[expert] - largest))
    with f.loop(0, top_k) as rank:
        shares[rank] = shares[rank] / total.get()


@Kernel
def group(
    f: Function, *, rows: Int, experts: Int, top_k: Int, chosen: Ints, slots: Ints, starts: Ints, active: Ints
) -> None:
    """A counting sort. Expert e gets the slots starts[e] to starts[e + 1].

    `active` gets the number of experts that have any, and then those experts.
    """
    ends = starts + 1
    with f.loop(0, experts) as expert:
        ends[expert] = 0
    with f.loop(0, rows * top_k) as pair:
        ends[chosen[pair]] = (ends[chosen[pair]] + 1).to(I32)
    total, used = Variable(f.value(0)), Variable(f.value(0))
    with f.loop(0, experts) as expert:
        count = ends[expert]
        ends[expert] = total.get().to(I32)
        total.set(total.get() + count)
        with f.when(count > 0):
            used.set(used.get() + 1)
            active[used.get()] = expert.to(I32)
    active[0] = used.get().to(I32)
    with f.loop(0, rows * top_k) as pair:
        slots[pair] = ends[chosen[pair]].to(I32)
        ends[chosen[pair]] = (slots[pair] + 1).to(I32)


@Kernel
def write_inputs(
    f: Function,
    inputs: InputFormat,
    gated: bool,
    ordered: bool,
    *,
    unit: Value,
    source: Floats,
    width: Int,
    rows: Int,
    top_k: Int,
    chosen: Ints,
    slots: Ints,
    orders: Ints,
    x: Bytes,
) -> None:
    """Write the inputs of one row's slots.

    Each is that row of `source`, which is laid out as `FloatInputs`; or if `gated`, silu(gate) * up of the slot's own
    gates and ups in `source`. If `ordered`, depth i for expert e comes from depth orders[e, i].
    """
    with f.loop(unit * top_k, (unit + 1) * top_k) as pair:
        slot, order = slots[pair], orders + chosen[pair] * width

        def load(place: Callable[[Value], Pointer], depth: Value) -> Value:
            if not ordered:
                return place(depth).load(VECTOR)
            gathered = f.stack(F32, VECTOR)
            with f.loop(0, VECTOR) as lane:
                gathered[lane] = place(order[depth + lane]).load()
            return gathered.load(VECTOR)

        def values(depth: Value) -> Value:
            if not gated:
                return load(lambda at: source + (at // CHUNK * rows + unit) * CHUNK + at % CHUNK, depth)
            gates = source + slot * width * 2
            return silu(load(lambda at: gates + at, depth)) * load(lambda at: gates + width + at, depth)

        inputs.write(f, values, width, x, rows * top_k, slot)


@Kernel
def combine(
    f: Function, *, unit: Value, source: Floats, width: Int, top_k: Int, slots: Ints, shares: Floats, out: Floats
) -> None:
    """Add to one row of `out` the weighted sum of its experts' results, which is taken best expert first."""
    with f.loop(0, width, VECTOR) as depth:
        total = Variable(f.floats(0, VECTOR))
        with f.loop(unit * top_k, (unit + 1) * top_k) as pair:
            total.set(f.fma((source + slots[pair] * width + depth).load(VECTOR), shares[pair], total.get()))
        place = out + unit * width + depth
        place.store(place.load(VECTOR) + total.get())
