"""What the kernels need to know of a processor."""

from dataclasses import dataclass
from functools import cache

from llvmlite import binding


@dataclass(frozen=True)
class Chip:
    triple: str
    name: str
    features: str  # in LLVM's spelling: "+avx2,-avx512f"
    lanes: int  # floats in a vector
    registers: int  # vector registers

    @classmethod
    def of(cls, triple: str, name: str, features: str) -> "Chip":
        present = features.split(",")
        if "+avx512bw" in present:
            return cls(triple, name, features, lanes=16, registers=32)
        if triple.startswith("x86"):
            return cls(triple, name, features, lanes=8 if "+avx2" in present else 4, registers=16)
        return cls(triple, name, features, lanes=4, registers=32)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def register_bits(self) -> int:
        return 512 if self.has("avx512bw") else 256 if self.has("avx2") else 128

    @property
    def panel(self) -> int:
        """Output columns whose weights are stored side by side."""
        return 4 * self.lanes

    @property
    def prefetches_to_l2(self) -> bool:
        """On AMD's chips with AVX-512, prefetches into the first-level cache reach only two thirds of the bandwidth."""
        return self.lanes == 16 and self.name.startswith("znver")

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


@cache
def host() -> Chip:
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the chip's name implies them
        features = ""
    return Chip.of(binding.get_process_triple(), binding.get_host_cpu_name(), features)
