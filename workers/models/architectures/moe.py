"""A sparse mixture of experts in the place of a layer's MLP, from any of the layouts that checkpoints store it in."""

from collections.abc import Iterator, Sequence

from tandem.workers.checkpoint.hf_types import PreTrainedConfig
from tandem.workers.errors import StartupError
from tandem.workers.models.ops import Activation, ExpertWeights, Ops, Routing, Tensors, WeightLoader

# The names in use. Of each list, the first is the one that an error names if the checkpoint has none.
BLOCKS = ("mlp", "block_sparse_moe")
ROUTERS = ("gate", "router", "router.layer")
SEPARATE = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))  # after "experts.N."
STACKED = (("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight"))


class SparseMoE:
    def __init__(
        self, config: PreTrainedConfig, load: WeightLoader, layer: str, inner: int, *, renormalize: bool = True
    ) -> None:
        tensors, count, hidden = load.tensors, config.num_local_experts, config.hidden_size
        if not 0 < (top_k := config.num_experts_per_tok) <= count:
            raise StartupError(f"config.json has num_experts_per_tok {top_k}, which must be from 1 to {count}")
        routers = [(f"{layer}.{block}", router) for block in BLOCKS for router in ROUTERS]
        block, router = routers[_first_stored(tensors, [f"{block}.{router}.weight" for block, router in routers])]
        self.experts = load.pack_experts(
            tensors.read_weight(f"{block}.{router}.weight", count, hidden),
            _read_experts(tensors, block, count, hidden, inner),
            Routing(top_k, renormalize),
        )

    def forward(self, ops: Ops, x: Activation, residual: Activation) -> Activation:
        return ops.moe(x, self.experts, residual)


def _read_experts(tensors: Tensors, block: str, count: int, hidden: int, inner: int) -> Iterator[ExpertWeights]:
    read = tensors.read_weight
    if stacked := [names for names in STACKED if f"{block}.{names[0]}" in tensors]:
        gate_up = read(f"{block}.{stacked[0][0]}", count, 2 * inner, hidden)
        down = read(f"{block}.{stacked[0][1]}", count, hidden, inner)
        for index in range(count):
            gate, up = (gate_up[part * inner : (part + 1) * inner] for part in (2 * index, 2 * index + 1))
            yield ExpertWeights(gate, up, down[index * hidden : (index + 1) * hidden])
    else:
        names = SEPARATE[_first_stored(tensors, [f"{block}.experts.0.{names[0]}.weight" for names in SEPARATE])]
        for index in range(count):
            keys = [f"{block}.experts.{index}.{name}.weight" for name in names]
            yield ExpertWeights(
                read(keys[0], inner, hidden), read(keys[1], inner, hidden), read(keys[2], hidden, inner)
            )


def _first_stored(tensors: Tensors, keys: Sequence[str]) -> int:
    return next((index for index, key in enumerate(keys) if key in tensors), 0)
