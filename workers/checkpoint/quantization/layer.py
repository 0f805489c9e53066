"""What a quantization method is, and its checked view of one weight's tensors."""

from abc import abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from pydantic import BaseModel
from torch import Tensor

from tandem.workers.checkpoint.quantized import Quantized
from tandem.workers.checkpoint.tensor_files import Header, TensorFiles
from tandem.workers.errors import StartupError

SCALE_TYPES = ("F16", "BF16", "F32")
EXPONENT_TYPES = ("U8", "F8_E8M0")  # a scale of 2 ** (byte - 127)
BLOCKS = (256, 128, 64, 32)  # the numbers of inputs that the weight formats can give one scale

Rows = Callable[[slice], Tensor]  # some rows of a tensor that has one for each output


class Layer:
    """The tensors of one quantized weight. A part is named by what follows the layer's name, as in `.qweight`."""

    def __init__(self, files: TensorFiles, key: str) -> None:
        self._files, self.name = files, key.removesuffix(".weight")
        self.weight = key.removeprefix(self.name)  # the part that has the weight's own name
        self.keys: set[str] = set()  # of the parts that were asked for
        self.stack: tuple[int, ...] = ()  # set to (experts,) by a method that finds stacked experts

    def __contains__(self, part: str) -> bool:
        return self.name + part in self._files.headers

    def header(self, part: str, dimensions: Collection[int] = range(5)) -> Header:
        if part not in self:
            raise self._files.error(f"lacks the tensor {self.name}{part}, which its quantization needs")
        self.keys.add(self.name + part)
        header = self._files.headers[self.name + part]
        if len(header.shape) not in dimensions or not header.count:
            raise self.error(part, f"of shape {header.shape}, which its quantization does not allow")
        return header

    def stored_name(self, part: str) -> str:
        """The layer's name in the file, which is the one that a config's patterns match."""
        return self.header(part).key.removesuffix(part)

    def tensor(self, part: str, dtypes: Collection[str], *shape: int) -> Callable[[], Tensor]:
        """Check a part, and return a function that maps it. Axes of length 1 may be stored or left out."""
        header = self.header(part)
        if header.dtype not in dtypes:
            raise self.error(part, f"as {header.dtype}, but its quantization needs {' or '.join(dtypes)}")
        if not fits(header.shape, shape):
            raise self.error(part, f"of shape {header.shape}, but its quantization implies {shape}")
        return lambda: self._files.map(self.name + part).view(shape)

    def scales(self, part: str, dtypes: Collection[str], *shape: int) -> Callable[[], Tensor]:
        stored = self.tensor(part, dtypes, *shape)
        values = stored()
        if not (values.max() < 255 if values.dtype == torch.uint8 else values.isfinite().all()):
            raise self.error(part, "with a scale that is not finite: download it again")
        return stored

    def block(self, part: str, group: int, inputs: int) -> int:
        """The most inputs that a weight format can give one scale, if the checkpoint gives one to each `group`."""
        if block := next((size for size in BLOCKS if group % size == 0 or group >= inputs), None):
            return block
        raise self.error(part, f"with a scale for each {group} inputs, and only multiples of 32 are supported")

    def error(self, part: str, fault: str) -> StartupError:
        return self._files.error(f"has {self.name}{part} {fault}")


class Method(BaseModel):
    """A `quantization_config`. Its other keys say how the weights were found, or which layers were left alone."""

    @abstractmethod
    def weight_of(self, key: str, header: Header) -> str | None:
        """The name of the weight that this tensor shows to be quantized, if any."""

    @abstractmethod
    def read(self, layer: Layer) -> Quantized:
        """Check the layer's tensors. The codes are read later, a few rows at a time."""


@dataclass(frozen=True)
class Tiling:
    """A weight cut into tiles that each have a scale. The last tile in either direction may be short."""

    shape: tuple[int, int]
    outputs: int  # of a tile
    inputs: int

    @property
    def grid(self) -> tuple[int, int]:
        return -(-self.shape[0] // self.outputs), -(-self.shape[1] // self.inputs)

    def by_row(self, grid: Callable[[], Tensor]) -> Rows:
        """The rows of a stack of grids, one for each expert, follow each other."""

        def read(rows: slice) -> Tensor:
            grids, outputs = grid().view(-1, *self.grid), self.shape[0]
            indices = torch.arange(*rows.indices(len(grids) * outputs))
            return grids[indices // outputs, indices % outputs // self.outputs]

        return read

    def spread(self, values: Tensor, size: int) -> Tensor:
        """From a column for each tile to a column for each `size` inputs."""
        return values.index_select(1, torch.arange(0, self.shape[1], size) // self.inputs)


def fits(stored: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return [size for size in stored if size != 1] == [size for size in shape if size != 1]


def widen_scales(scales: Tensor) -> Tensor:
    return scales.view(torch.float8_e8m0fnu).float() if scales.dtype == torch.uint8 else scales.float()
