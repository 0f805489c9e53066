"""The Llama family's whole forward pass as one native program."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from tandem.workers.checkpoint.weights import Weights
from tandem.workers.models.architectures.llama import Llama
from tandem.workers.models.base import Batch
from tandem.workers.models.cpu.jit.memory import round_up, zeros
from tandem.workers.models.cpu.jit.program import Program
from tandem.workers.models.cpu.kernels.attention import rotate
from tandem.workers.models.cpu.kernels.layout import GROUP
from tandem.workers.models.cpu.kernels.rowwise import arrange, gate, gather, normalize
from tandem.workers.models.cpu.kv_cache import Attention, Pool
from tandem.workers.models.cpu.matrix import Matrix, Packer, pad_rows
from tandem.workers.models.support import check_batch


class FusedLlama:
    device = torch.device("cpu")

    def __init__(self, llama: Llama, weights: Weights, packer: Packer, max_context: int) -> None:
        self.vocab_size, self.max_context = llama.vocab_size, max_context
        self.pool = Pool(llama.layers, llama.heads, llama.kv_heads, llama.head_size, packer.team.size)
        self.block_bytes = self.pool.block_bytes
        builder = _Builder(llama, weights, packer, self.pool, max_context)
        self._program, self._row_bytes, self._logit_width = builder.program, builder.row_bytes, builder.head.width
        self.weight_bytes = builder.weight_bytes  # that one pass reads
        self._capacity = 0
        self._buffers: dict[str, NDArray[np.uint8]] = {}
        self._addresses: dict[str, int] = {}

    def allocate(self, blocks: int) -> None:
        self.pool.allocate(blocks)

    def forward(self, batch: Batch) -> torch.Tensor:
        check_batch(batch, self.vocab_size, self.max_context, self.pool.blocks)
        rows, wanted = len(batch.token_ids), len(batch.logit_rows)
        if rows > self._capacity:
            self._reserve(rows)
        logits = np.empty((wanted, self._logit_width), np.float32)
        blanks = self.pool.blanks(batch) | self._addresses
        blanks.update(
            rows=rows,
            wanted=wanted,
            token_ids=batch.token_ids.ctypes.data,
            logit_rows=batch.logit_rows.ctypes.data,
            logits=logits.ctypes.data,
        )
        self._program.run(blanks, work=rows * self.weight_bytes // 2)
        return torch.from_numpy(np.ascontiguousarray(logits[:, : self.vocab_size]))

    def _reserve(self, rows: int) -> None:
        self._capacity = round_up(rows, 64)
        self._buffers = {name: zeros(self._capacity * size, np.uint8) for name, size in self._row_bytes.items()}
        self._addresses = {name: buffer.ctypes.data for name, buffer in self._buffers.items()}


class _Builder:
    """Packs the weights one matrix at a time, and lists the steps that use them."""

    def __init__(self, llama: Llama, weights: Weights, packer: Packer, pool: Pool, max_context: int) -> None:
        self.llama, self.weights, self.packer, self.pool = llama, weights, packer, pool
        self.program = Program(packer.chip, packer.team)
        self.width, self.mixed_width = round_up(llama.width, GROUP), round_up(llama.heads * llama.head_size, GROUP)
        self.row_bytes = {  # the buffers that the steps name, and what one row takes of each
            "x": 0,
            "hidden": 4 * self.width,
            "mixed": 4 * self.mixed_width,
            "wanted_hidden": 4 * self.width,
            "wanted_mixed": 4 * self.mixed_width,
        }
        self.weight_bytes = 0
        self.turns = llama.turns(max_context).numpy()

        names = llama.table_names(weights)
        tables = {name: self._matrix({name: llama.vocab_size}, llama.width) for name in set(names)}
        embedding, self.head = (tables[name] for name in names)
        embedding.add_lookup(self.program, ids="token_ids", rows="rows", out="hidden")
        for layer in range(llama.layers - 1):
            self._attention(layer)
            self._feed_forward(layer, "rows", "hidden", "mixed")
        # Once the last keys and values are stored, only the rows that want logits matter.
        self._attention(llama.layers - 1)
        for name, width in (("hidden", self.width), ("mixed", self.mixed_width)):
            self.program.add(gather, units="wanted", source=name, picks="logit_rows", width=width, out=f"wanted_{name}")
        self._feed_forward(llama.layers - 1, "wanted", "wanted_hidden", "wanted_mixed")
        self._normalize("model.norm", "wanted_hidden", "wanted", self.head)
        self._product(self.head, "wanted", "logits")

    def _attention(self, layer: int) -> None:
        llama, prefix = self.llama, f"model.layers.{layer}"
        counts = {"q": llama.heads, "k": llama.kv_heads, "v": llama.kv_heads}
        qkv = self._matrix(
            {f"{prefix}.self_attn.{n}_proj": c * llama.head_size for n, c in counts.items()}, llama.width
        )
        self._normalize(f"{prefix}.input_layernorm", "hidden", "rows", qkv)
        self._product(qkv, "rows", "qkv")
        self.row_bytes["qkv"] = 4 * qkv.width
        gains = None
        if llama.head_norms:
            norms = [self.weights.read(f"{prefix}.self_attn.{n}_norm.weight", llama.head_size) for n in "qk"]
            gains = torch.cat(norms).float().numpy()
        self.program.add(
            rotate,
            llama.head_size,
            units="rows",
            qkv="qkv",
            width=qkv.width,
            heads=llama.heads,
            kv_heads=llama.kv_heads,
            positions="positions",
            turns=self.turns,
            gains=gains,
            epsilon=llama.epsilon,
        )
        attention = Attention(llama.head_size**-0.5, llama.windows[layer])
        self.pool.add_attention(
            self.program, layer, attention, qkv="qkv", width=qkv.width, out="mixed", out_width=self.mixed_width
        )

    def _feed_forward(self, layer: int, rows: str, hidden: str, mixed: str) -> None:
        """Attention's output projection, then the gated network. Both add to `hidden`."""
        llama, prefix = self.llama, f"model.layers.{layer}"
        output = self._matrix({f"{prefix}.self_attn.o_proj": llama.width}, llama.heads * llama.head_size)
        self.program.add(arrange, output.form, units=rows, source=mixed, width=output.depth, x="x", rows=rows)
        self._product(output, rows, hidden, residual=hidden)

        up = self._matrix({f"{prefix}.mlp.{n}_proj": llama.inner for n in ("gate", "up")}, llama.width, pad_parts=True)
        self._normalize(f"{prefix}.post_attention_layernorm", hidden, rows, up)
        self._product(up, rows, "inner")
        self.row_bytes["inner"] = 4 * up.width

        down = self._matrix({f"{prefix}.mlp.down_proj": llama.width}, llama.inner)
        self.program.add(gate, down.form, units=rows, source="inner", width=down.depth, x="x", rows=rows)
        self._product(down, rows, hidden, residual=hidden)

    def _matrix(self, columns: dict[str, int], depth: int, *, pad_parts: bool = False) -> Matrix:
        read = self.weights.read
        parts = [read(f"{name}.weight", count, depth) for name, count in columns.items()]
        biases = [read(f"{name}.bias", n) if f"{name}.bias" in self.weights else None for name, n in columns.items()]
        return self.packer.pack(parts, biases, pad_parts=pad_parts)

    def _normalize(self, name: str, source: str, rows: str, consumer: Matrix) -> None:
        gain = pad_rows(self.weights.read(f"{name}.weight", self.llama.width).to(torch.float32, copy=True), self.width)
        self.program.add(
            normalize,
            consumer.form,
            units=rows,
            source=source,
            width=self.width,
            size=float(self.llama.width),
            gain=gain.numpy(),
            epsilon=self.llama.epsilon,
            x="x",
            rows=rows,
        )

    def _product(self, matrix: Matrix, rows: str, out: str, residual: str | None = None) -> None:
        matrix.add_product(self.program, x="x", rows=rows, out=out, residual=residual)
        self.row_bytes["x"] = max(self.row_bytes["x"], matrix.input_bytes)
        self.weight_bytes += len(matrix.data)
