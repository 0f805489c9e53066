"""From a kernel's Python to the address of its machine code, through a cache on disk."""

import hashlib
import inspect
import os
import tempfile
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import llvmlite
from llvmlite import binding, ir

from tandem.workers.models.cpu.jit.chip import Chip
from tandem.workers.models.cpu.jit.emit import F32, I8, I32, I64, Function, Pointer, Value

# The types of a kernel's arguments. Each travels as 64 bits.
Int = Annotated[Value, I64]
Float = Annotated[Value, F32]
Bytes = Annotated[Pointer, I8]
Ints = Annotated[Pointer, I32]
Floats = Annotated[Pointer, F32]

_DIGEST_BYTES = 32
_lock = threading.Lock()
_loaded: dict[Hashable, tuple[int, Any]] = {}  # an address, and the engine that owns the memory behind it


@dataclass(frozen=True)
class Kernel:
    """A native function of (arguments, unit, thread) that does one unit of a call's work.

    `write(f, *variant, **arguments)` emits it. The variant is fixed when it is compiled; the keyword-only parameters
    are read from memory when it runs, except `unit` and `thread`.
    """

    write: Callable[..., None]

    @cached_property
    def parameters(self) -> dict[str, tuple[type, Any]]:
        hints = get_type_hints(self.write, include_extras=True)
        named = inspect.getfullargspec(self.write).kwonlyargs
        return {n: (hints[n].__origin__, *hints[n].__metadata__) for n in named if n not in ("unit", "thread")}

    def address(self, chip: Chip, *variant: Hashable) -> int:
        with _lock:
            if (key := (self, chip, variant)) not in _loaded:
                _loaded[key] = _link(self._cached_object(chip, variant), chip, self._symbol)
            return _loaded[key][0]

    def compile(self, chip: Chip, *variant: Hashable) -> bytes:
        """An object file, for this machine's chip or any other."""
        module = binding.parse_assembly(str(self._module(chip, variant)))
        module.verify()
        machine = _machine(chip)
        module.data_layout = str(machine.target_data)
        # The kernels are vectorised and unrolled as written. They need only their variables put in registers.
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
        return bytes(machine.emit_object(module))

    @property
    def _symbol(self) -> str:
        return f"tandem_{self.write.__name__}"

    def _module(self, chip: Chip, variant: tuple[Hashable, ...]) -> ir.Module:
        module = ir.Module()
        module.triple = chip.triple
        f = Function(module, chip, self._symbol, arity=3)
        table, unit, thread = f.arguments
        named = inspect.getfullargspec(self.write).kwonlyargs
        arguments: dict[str, Any] = {n: v for n, v in (("unit", unit), ("thread", thread)) if n in named}
        for index, (name, (kind, element)) in enumerate(self.parameters.items()):
            word = f.pointer(table, I64)[index]
            if kind is Pointer:
                arguments[name] = f.pointer(word, element)
            else:
                arguments[name] = word.to(I32).bits_as(F32) if element == F32 else word
        self.write(f, *variant, **arguments)
        f.builder.ret_void()
        return module

    def _cached_object(self, chip: Chip, variant: tuple[Hashable, ...]) -> bytes:
        identity = (_sources(Path(inspect.getfile(self.write))), llvmlite.__version__, chip, variant)
        name = f"{self.write.__name__}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}"
        with suppress(OSError, RuntimeError):  # a RuntimeError says that there is no home folder
            stored = (cache_folder() / name).read_bytes()
            if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
                return stored[_DIGEST_BYTES:]
        code = self.compile(chip, *variant)
        with suppress(OSError, RuntimeError):  # without a cache, every start compiles
            _write_whole(cache_folder() / name, hashlib.sha256(code).digest() + code)
        return code


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tandem" / "kernels"


@cache
def _sources(own: Path) -> str:
    """A digest of all the code that can shape a kernel: its own file, the `cpu` package and the block size's file."""
    cpu = Path(__file__).parents[1]
    files = [own, cpu.parent / "base.py", *sorted(cpu.rglob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _write_whole(path: Path, content: bytes) -> None:
    """Other processes see all of the file or none of it."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(content)
    os.replace(file.name, path)


def _machine(chip: Chip) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    # Left to itself, LLVM splits 512-bit vectors in two on Intel's chips.
    features = chip.features + (",-prefer-256-bit" if chip.has("avx512bw") else "")
    target = binding.Target.from_triple(chip.triple)
    return target.create_target_machine(chip.name, features, opt=3, codemodel="jitdefault", jit=True)


def _link(code: bytes, chip: Chip, symbol: str) -> tuple[int, Any]:
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine(chip))
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(symbol), engine
