import math
import shutil
from pathlib import Path

import numpy as np
import pytest

from tandem.workers.models.cpu.formats import base, lines
from tandem.workers.models.cpu.formats.floats import FloatFormat
from tandem.workers.models.cpu.formats.fp8 import Float8Format
from tandem.workers.models.cpu.formats.int8 import Int8Format
from tandem.workers.models.cpu.formats.low_bit import LowBitFormat
from tandem.workers.models.cpu.jit import kernel as jit
from tandem.workers.models.cpu.jit import thread_pool
from tandem.workers.models.cpu.jit.chip import Chip, host
from tandem.workers.models.cpu.jit.emit import Function, Value
from tandem.workers.models.cpu.jit.kernel import Floats, Kernel
from tandem.workers.models.cpu.jit.program import Program
from tandem.workers.models.cpu.kernels import attention, moe, rowwise, vector_math
from tandem.workers.models.cpu.kernels.inputs import Int16Inputs
from tandem.workers.models.cpu.kernels.vector_math import FloatType
from tests.workers.models.schemes import SCHEMES

ELF_MACHINES = {
    Chip.of("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx2,+fma,+f16c,+avx512bw"): 62,
    Chip.of("x86_64-unknown-linux-gnu", "alderlake", "+avx2,+fma,+f16c,+avxvnni"): 62,
    Chip.of("x86_64-unknown-linux-gnu", "icelake-server", "+avx2,+fma,+f16c,+avx512bw,+avx512vnni"): 62,
    Chip.of("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon,+dotprod"): 183,
}
KERNELS = [
    (thread_pool.run_calls,),
    (thread_pool.help_until_closed,),
    *((kernel,) for kernel in (rowwise.gather, rowwise.add_normed, moe.route, moe.group, moe.combine)),
    (moe.write_inputs, Int16Inputs(), True, True),
    (attention.rotate, 64),
    *((kernel, 64, FloatType.FLOAT16) for kernel in (attention.store_kv, attention.attend)),
    *((base.multiply, LowBitFormat(SCHEMES[name])) for name in ("Q8_0", "MXFP4")),
    *((kernel, Int16Inputs()) for kernel in (rowwise.copy, rowwise.rms_norm, rowwise.silu_mul)),
    *((lines.pack, form, FloatType.FLOAT16) for form in (FloatFormat(FloatType.FLOAT16), Int8Format())),
    *(
        (base.multiply, form)
        for form in (FloatFormat(FloatType.FLOAT16), FloatFormat(FloatType.BFLOAT16), Int8Format())
    ),
    (base.look_up, FloatFormat(FloatType.FLOAT16)),
    (base.multiply, Float8Format(128)),
]


@Kernel
def exponentiate(f: Function, *, unit: Value, values: Floats) -> None:
    values[unit] = vector_math.exp(values[unit])


def exp(values):
    values = np.array(values, np.float32)
    program = Program(host(), thread_pool.thread_pool_of(1))
    program.add(exponentiate, units=len(values), values=values)
    program.run({}, work=0)
    return values


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Run a kernel as a new process would, and say whether it was compiled."""
    compiled, compile_kernel = [], Kernel.compile
    thread_pool.thread_pool_of(1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(Kernel, "compile", lambda *args: compiled.append(1) or compile_kernel(*args))

    def run():
        compiled.clear()
        jit._sources.cache_clear()
        monkeypatch.setattr(jit, "_loaded", {})
        assert exp([1.0])[0] == pytest.approx(math.e)
        return bool(compiled)

    yield run
    jit._sources.cache_clear()


def test_only_the_first_start_compiles(start):
    assert [start(), start()] == [True, False]


def test_a_damaged_cache_is_mended(start):
    start()
    (file,) = jit.cache_folder().iterdir()
    file.write_bytes(file.read_bytes()[:-8])
    assert [start(), start()] == [True, False]


def test_kernels_run_where_no_cache_can_be_written(start, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    assert [start(), start()] == [True, True]


def test_a_change_to_any_kernel_source_compiles_again(start, tmp_path, monkeypatch):
    models = shutil.copytree(Path(jit.__file__).parents[2], tmp_path / "models")
    monkeypatch.setattr(jit, "__file__", str(models / "cpu" / "jit" / "kernel.py"))
    start()
    with (models / "cpu" / "kernels" / "inputs.py").open("a") as file:
        file.write("CHUNK = 128\n")
    assert [start(), start()] == [True, False]


def test_each_kind_of_chip_has_its_own_entry(start):
    start()
    exponentiate.address(Chip.of(host().triple, "generic", ""))
    assert len(list(jit.cache_folder().iterdir())) == 2


@pytest.mark.parametrize("chip", ELF_MACHINES, ids=lambda chip: chip.name)
def test_the_kernels_compile_for_avx512_and_arm(chip):
    for kernel, *variant in KERNELS:
        assert kernel.compile(chip, *variant)[18] == ELF_MACHINES[chip]


def test_exp_is_within_two_units_in_the_last_place():
    x = np.linspace(-80, 80, 200_001, dtype=np.float32)
    exact = np.exp(x.astype(np.float64))
    assert (np.abs(exp(x) - exact) <= 2 * np.spacing(exact.astype(np.float32))).all()
    assert np.isnan(exp([math.nan])[0])
