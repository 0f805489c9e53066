"""The CPU's part of the transformers path."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch

from tandem.workers.models.base import Batch
from tandem.workers.models.cpu.arithmetic import Arithmetic
from tandem.workers.models.cpu.jit.program import Program
from tandem.workers.models.cpu.kv_cache import Attention, Pool
from tandem.workers.models.cpu.matrix import Packer
from tandem.workers.models.transformers_model import Attend, Layer


class CpuBackend:
    device = torch.device("cpu")
    tolerance = 2e-3

    def __init__(self, module: torch.nn.Module, packer: Packer) -> None:
        self._arithmetic, self._packer = Arithmetic(module, packer), packer
        self.block_bytes = 0
        self.pools: list[Pool] = []  # one for each shape of layer
        self._layers: list[tuple[Pool, Program]] = []

    def plan(self, layers: Sequence[Layer]) -> None:
        shapes = [(layer.heads, layer.kv_heads, layer.head_size) for layer in layers]
        pools = {shape: Pool(count, *shape, self._packer.team.size) for shape, count in Counter(shapes).items()}
        for index, (layer, shape) in enumerate(zip(layers, shapes, strict=True)):
            program = Program(self._packer.chip, self._packer.team)
            sinks = None if layer.sinks is None else layer.sinks.detach().float().contiguous().numpy()
            pools[shape].add_attention(
                program,
                shapes[:index].count(shape),
                Attention(layer.scale, layer.window, layer.cap, sinks),
                qkv="qkv",
                width=(layer.heads + 2 * layer.kv_heads) * layer.head_size,
                out="out",
                out_width=layer.heads * layer.head_size,
            )
            self._layers.append((pools[shape], program))
        self.pools = list(pools.values())
        self.block_bytes = sum(pool.block_bytes for pool in self.pools)

    def allocate(self, blocks: int) -> None:
        for pool in self.pools:
            pool.allocate(blocks)

    def arithmetic(self) -> Arithmetic:
        if torch.get_num_threads() > 1:  # torch's threads would cut a tensor at places that depend on its size
            torch.set_num_threads(1)
        return self._arithmetic

    def attention(self, batch: Batch) -> Attend:
        blanks, seen = {pool: pool.blanks(batch) for pool in self.pools}, int(batch.positions.max()) + 1

        def attend(layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            pool, program = self._layers[layer]
            qkv, out = torch.cat([query, key, value], 1).float().contiguous(), torch.empty(query.shape)
            if qkv.shape != (len(batch.positions), pool.heads + 2 * pool.kv_heads, pool.head_size):
                raise ValueError(f"attention layer {layer} got {tuple(qkv.shape)} for {len(batch.positions)} tokens")
            program.run(blanks[pool] | {"qkv": qkv.data_ptr(), "out": out.data_ptr()}, work=2 * out.numel() * seen)
            return out

        return attend
