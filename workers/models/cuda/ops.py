"""The Llama family on a GPU: four matrix products and six small kernels a layer, replayed from graphs."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

from tandem.workers.models.architectures.llama import Llama
from tandem.workers.models.base import Batch
from tandem.workers.models.cuda.attention import Heads
from tandem.workers.models.cuda.graphs import Graphs
from tandem.workers.models.cuda.kv_cache import Pool
from tandem.workers.models.cuda.layout import Layout
from tandem.workers.models.cuda.rowwise import gate, normalize, rotate_and_store
from tandem.workers.models.support import check_batch

Linear = tuple[Tensor, Tensor | None]  # weight and bias


class Tensors(Protocol):
    """Weights by their names in a checkpoint. Each is read once."""

    def __contains__(self, key: str) -> bool: ...

    def read(self, key: str, *shape: int) -> Tensor: ...


@dataclass(frozen=True, slots=True)
class Layer:
    attention_gain: Tensor
    qkv: Linear
    head_gains: Tensor | None
    output: Linear
    network_gain: Tensor
    gate_up: Linear
    down: Linear


class GpuLlama:
    def __init__(
        self,
        llama: Llama,
        weights: Tensors,
        max_context: int,
        device: torch.device,
        dtype: torch.dtype,
        tables: tuple[str, str] | None = None,
    ) -> None:
        """`tables` names the layers that hold the embedding and the head, if they may not be the usual ones."""
        self.vocab_size, self.max_context, self.device = llama.vocab_size, max_context, device
        size = llama.head_size
        layers = [Heads(llama.heads, llama.kv_heads, size, size**-0.5, window) for window in llama.windows]
        self._pool = Pool(layers, device, dtype)
        self.block_bytes = self._pool.block_bytes
        reader = _Reader(llama, weights, device, dtype)
        table, head = tables or ("model.embed_tokens", "model.embed_tokens" if llama.tied else "lm_head")
        tied = table == head
        self._embedding = reader.join({f"{table}.weight": llama.vocab_size}, llama.width)
        self._head = self._embedding if tied else reader.join({f"{head}.weight": llama.vocab_size}, llama.width)
        self._layers = [reader.layer(f"model.layers.{index}") for index in range(llama.layers)]
        self._gain = reader.join({"model.norm.weight": llama.width})
        self._turns, self._epsilon = llama.turns(max_context).to(device), llama.epsilon
        self.weight_bytes = reader.bytes - (0 if tied else self._embedding.nbytes)  # that one pass reads
        self._graphs: Graphs | None = None

    def allocate(self, blocks: int) -> None:
        self._graphs = None
        self._pool.allocate(blocks)
        self._graphs = Graphs(self._run, self._pool, self.max_context)

    def forward(self, batch: Batch) -> Tensor:
        check_batch(batch, self.vocab_size, self.max_context, self._pool.blocks)
        assert self._graphs
        hidden, layout = self._graphs(batch)
        # The head stays outside the graphs: it takes the wanted rows alone, and its result is the caller's own.
        return linear(hidden.index_select(0, layout.logit_rows[: len(batch.logit_rows)]), self._head).float()

    def _run(self, layout: Layout) -> Tensor:
        """Each row's last hidden state, normalised: [rows, width]."""
        pool, epsilon = self._pool, self._epsilon
        hidden, update = embedding(layout.token_ids, self._embedding), None
        for index, layer in enumerate(self._layers):
            qkv = linear(normalize(hidden, update, layer.attention_gain, epsilon), *layer.qkv)
            keys, values, heads = pool.keys[index], pool.values[index], pool.layers[index]
            rotate_and_store(qkv, keys, values, layout, heads, self._turns, layer.head_gains, epsilon)
            update = linear(pool.attend(index, qkv, layout), *layer.output)
            inner = gate(linear(normalize(hidden, update, layer.network_gain, epsilon), *layer.gate_up))
            update = linear(inner, *layer.down)
        return normalize(hidden, update, self._gain, epsilon)


class _Reader:
    """Copies each tensor from its file to its final place on the device."""

    def __init__(self, llama: Llama, weights: Tensors, device: torch.device, dtype: torch.dtype) -> None:
        self.llama, self.weights, self.device, self.dtype = llama, weights, device, dtype
        self.bytes = 0

    def layer(self, prefix: str) -> Layer:
        llama, attention, network = self.llama, f"{prefix}.self_attn", f"{prefix}.mlp"
        mixed, kv = llama.heads * llama.head_size, llama.kv_heads * llama.head_size
        norms = {f"{attention}.{name}_norm.weight": llama.head_size for name in "qk"}
        qkv = {f"{attention}.q_proj": mixed, f"{attention}.k_proj": kv, f"{attention}.v_proj": kv}
        return Layer(
            attention_gain=self.join({f"{prefix}.input_layernorm.weight": llama.width}),
            qkv=self.linear(qkv, llama.width),
            head_gains=self.join(norms) if llama.head_norms else None,
            output=self.linear({f"{attention}.o_proj": llama.width}, mixed),
            network_gain=self.join({f"{prefix}.post_attention_layernorm.weight": llama.width}),
            gate_up=self.linear({f"{network}.{name}_proj": llama.inner for name in ("gate", "up")}, llama.width),
            down=self.linear({f"{network}.down_proj": llama.width}, llama.inner),
        )

    def linear(self, outputs: dict[str, int], inputs: int) -> Linear:
        biases = {f"{name}.bias": count for name, count in outputs.items()}
        bias = self.join(biases) if any(name in self.weights for name in biases) else None
        return self.join({f"{name}.weight": count for name, count in outputs.items()}, inputs), bias

    def join(self, lengths: dict[str, int], *rest: int) -> Tensor:
        """The named tensors, end to end along their first axis."""
        joined = torch.empty((sum(lengths.values()), *rest), dtype=self.dtype, device=self.device)
        for name, place in zip(lengths, joined.split(list(lengths.values())), strict=True):
            place.copy_(self.weights.read(name, *place.shape))
        self.bytes += joined.nbytes
        return joined
