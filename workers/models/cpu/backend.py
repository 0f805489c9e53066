"""The CPU's part in running a model through its own class in transformers."""

from collections.abc import Sequence

import torch

from tandem.workers.models.base import Batch
from tandem.workers.models.cpu.jit.program import Program
from tandem.workers.models.cpu.kernels import recurrence
from tandem.workers.models.cpu.kernels.vector_math import FloatType
from tandem.workers.models.cpu.kv_cache import KVCache
from tandem.workers.models.cpu.packer import Packer
from tandem.workers.models.cpu.torch_mode import BatchInvariantMode
from tandem.workers.models.ops import AttentionLayer
from tandem.workers.models.recurrent.scan_layout import ScanLayout
from tandem.workers.models.recurrent.state import RecurrentLayer, Scan
from tandem.workers.models.transformers_attention import Attend


class CpuBackend:
    device = torch.device("cpu")

    def __init__(self, module: torch.nn.Module, packer: Packer, kv_type: FloatType = FloatType.FLOAT32) -> None:
        self._kv_type = kv_type
        self._mode, self._packer = BatchInvariantMode(module, packer), packer
        # A last bit can round a key or an input the other way. A lost context moves the logits by about 1.
        self.tolerance = 0.3 if packer.has_low_bit_weights or kv_type is not FloatType.FLOAT32 else 2e-3

    def make_kv_cache(self, layers: Sequence[AttentionLayer]) -> KVCache:
        self._kv_cache = KVCache(layers, self._packer.threads.size, self._kv_type)
        self._programs = [Program(self._packer.chip, self._packer.threads) for _ in layers]
        for index, (layer, program) in enumerate(zip(layers, self._programs, strict=True)):
            queries, keys = layer.heads * layer.head_size, layer.kv_heads * layer.head_size
            self._kv_cache.add_attention(
                program, index, qkv="qkv", width=queries + 2 * keys, out="out", out_width=queries
            )
        return self._kv_cache

    def torch_mode(self) -> BatchInvariantMode:
        if torch.get_num_threads() > 1:  # torch's threads would cut a tensor at places that depend on its size
            torch.set_num_threads(1)
        return self._mode

    def attention(self, batch: Batch) -> Attend:
        context = int(batch.positions.max()) + 1

        def attend(index: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            layer = self._kv_cache.layers[index]
            qkv, out = torch.cat([query, key, value], 1).float().contiguous(), torch.empty(query.shape)
            if qkv.shape != (len(batch.positions), layer.heads + 2 * layer.kv_heads, layer.head_size):
                raise ValueError(f"attention layer {index} got {tuple(qkv.shape)} for {len(batch.positions)} tokens")
            buffers = {"qkv": qkv.data_ptr(), "out": out.data_ptr()}
            parameters = self._kv_cache.parameters(batch)  # anew: they hold only until the next call for them
            self._programs[index].run(parameters | buffers, work=2 * out.numel() * context)
            return out

        return attend

    def scan(self, layer: RecurrentLayer) -> Scan:
        sizes = layer.key_heads, layer.heads, layer.key_size, layer.value_size
        shape = recurrence.Shape(*sizes, len(layer.conv_weight), layer.delta_rule)
        program = Program(self._packer.chip, self._packer.threads)
        shared = {name: name for name in ("table", "windows", "qkv")}
        weight, bias = layer.conv_weight.numpy(), layer.conv_bias.numpy()
        program.add(recurrence.convolve, shape, units="rows", weight=weight, bias=bias, **shared)
        shared |= {name: name for name in ("sources", "segments", "bounds", "saves", "matrices", "slot_size", "out")}
        program.add(recurrence.scan, shape, units="tiles", skip=layer.skip.numpy(), **shared)

        def scan(table: torch.Tensor, matrices: torch.Tensor, layout: ScanLayout) -> torch.Tensor:
            rows, slot_size = len(layout.windows), matrices.shape[1]
            qkv, out = torch.empty(rows, layer.channels), torch.empty(rows, layer.heads * layer.value_size)
            tensors = {"table": table, "windows": layout.windows, "qkv": qkv, "matrices": matrices, "out": out}
            parameters = {name: tensor.data_ptr() for name, tensor in tensors.items()}
            parameters |= {n: getattr(layout, n).ctypes.data for n in ("sources", "segments", "bounds", "saves")}
            parameters |= {"rows": rows, "tiles": len(layout.sources) * shape.tiles, "slot_size": slot_size}
            program.run(parameters, work=4 * rows * slot_size)
            return out

        return scan
