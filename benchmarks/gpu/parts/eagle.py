"""An EAGLE-3 head in the shape of those that are published for the target."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm, LlamaRotaryEmbedding

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.parts.sampler import check_speculation
from benchmarks.gpu.plans import Plan
from benchmarks.gpu.reference import check_rounding, in_float32, module_with
from benchmarks.gpu.results import Result, check, figure
from benchmarks.gpu.streams import Streams, new_prompt, speed_ups
from benchmarks.gpu.weights import RandomWeights
from tandem.workers.checkpoint.eagle import HeadConfig
from tandem.workers.engine import SpeculativeEngine
from tandem.workers.models.base import Batch, FusedModel, Part, Span
from tandem.workers.models.eagle.head import EagleHead
from tandem.workers.models.eagle.load import build_on_gpu
from tandem.workers.models.eagle.tensors import HeadTensors
from tandem.workers.scheduling.block_pool import blocks_for

DEPTH = 3


class ReferenceHead(nn.Module):
    """From transformers' parts, under the names of the `speculators` format. It has no cache."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        config = copy.deepcopy(plan.target)
        config._attn_implementation, size = "sdpa", config.hidden_size
        layer = LlamaDecoderLayer(config, 0)
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(layer.self_attn, name, nn.Linear(2 * size, getattr(layer.self_attn, name).out_features, bias=False))
        layer.hidden_norm, self.norm = (LlamaRMSNorm(size, config.rms_norm_eps) for _ in range(2))
        self.layers, self.rotary = nn.ModuleList([layer]), LlamaRotaryEmbedding(config)
        self.fc = nn.Linear(len(plan.head_layers) * size, size, bias=False)
        self.lm_head = nn.Linear(size, plan.head_vocab, bias=False)

    def forward(self, embedded: Tensor, target_states: Tensor) -> Tensor:
        """Logits after each token past those that `target_states`, [tokens, layers * size], are for."""
        [layer], states = self.layers, self.fc(target_states)
        while len(states) < len(embedded):
            normed, positions = layer.hidden_norm(states), torch.arange(len(states), device=states.device)
            x = torch.cat([layer.input_layernorm(embedded[1 : len(states) + 1]), normed], 1)[None]
            hidden = normed[-1:] + layer.self_attn(x, self.rotary(x, positions[None]), None)[0][0, -1:]
            states = torch.cat([states, hidden + layer.mlp(layer.post_attention_layernorm(hidden))])
        return self.lm_head(self.norm(states[len(target_states) :]))


class HeadWeights(RandomWeights):
    """The head's vocabulary has tokens with odd ids, as x and z are."""

    def __init__(self, bench: Bench) -> None:
        with torch.device("meta"):
            shapes = {key: tuple(each.shape) for key, each in ReferenceHead(bench.plan).named_parameters()}
        shapes["d2t"] = (bench.plan.head_vocab,)
        super().__init__(shapes, bench.plan.target.initializer_range, bench.plan.dtype, bench.device)

    def read(self, key: str, *shape: int) -> Tensor:
        return 1 + torch.arange(*shape) if key == "d2t" else super().read(key, *shape)


def target_and_head(bench: Bench) -> tuple[FusedModel, EagleHead]:
    plan = bench.plan
    settings = {
        "speculators_model_type": "eagle3",
        "transformer_layer_config": plan.target.to_dict() | {"num_hidden_layers": 1},
        "draft_vocab_size": plan.head_vocab,
        "norm_before_residual": True,
    }
    head, target = (
        HeadConfig.parse("random", settings),
        bench.model(plan.target, part=Part(aux_layers=plan.head_layers)),
    )
    tensors = HeadTensors(head, HeadWeights(bench), bench.weights(plan.target))
    return target, build_on_gpu(head, tensors, len(plan.head_layers), target)


def engine_with_head(bench: Bench) -> SpeculativeEngine:
    return bench.engine(*target_and_head(bench))


def logits(bench: Bench) -> Iterator[Result]:
    plan, known = bench.plan, bench.plan.prompt_tokens
    tokens, blocks = new_prompt(plan.target.vocab_size, known + DEPTH), range(blocks_for(known + DEPTH))[::-1]
    theirs, exact = _reference_logits(bench, tokens, known)
    target, head = target_and_head(bench)
    for model in (target, head):
        model.allocate(len(blocks))
    prompt = Batch.pack([Span(tokens[:known], 0, blocks, 0)])
    head.store(prompt, target.run(prompt).hidden_states)
    spans = [Span(tokens[: known + 1], 0, blocks, 1)]
    spans += [Span([tokens[at]], at, blocks, 1) for at in range(known + 1, len(tokens))]
    ours = torch.cat([head.forward(Batch.pack([span])) for span in spans])
    own = ours[:, 1 : 2 * plan.head_vocab : 2]
    yield check_rounding(f"a head's logits at {DEPTH} depths", own, theirs, exact)
    possible = int((ours != -torch.inf).sum()) // DEPTH
    yield check("a head proposes only its own tokens", possible == plan.head_vocab, f"{possible} of {ours.shape[1]}")


def speculation(bench: Bench) -> Iterator[Result]:
    yield check_speculation("speculation with a head", bench.shared(engine_with_head), bench.plan)


def speed(bench: Bench) -> Iterator[Result]:
    engine, plan = bench.shared(engine_with_head), bench.plan
    yield from speed_ups("a head", engine, plan)
    with Streams(engine, plan, plan.crowd, plan.penalized, plan.k) as streams:
        yield from streams.waits(name := f"{plan.crowd} streams, {plan.k} tokens of a head")
    with Streams(engine, plan, plan.crowd, plan.penalized, plan.k) as streams:
        yield figure(f"the device is busy, {name}", 100 * streams.busy_share(), "% of the time")


def _reference_logits(bench: Bench, tokens: list[int], known: int) -> tuple[Tensor, Tensor]:
    """In the model's type, and in float32."""
    plan, weights = bench.plan, HeadWeights(bench)
    module, ids = module_with(plan.target, bench.weights(plan.target)), torch.tensor(tokens, device=bench.device)
    with bench.device:
        head = ReferenceHead(plan)

    def run(dtype: torch.dtype) -> Tensor:
        for key, parameter in head.named_parameters():
            parameter.data = weights.read(key, *parameter.shape).to(dtype)
        return head(module.model.embed_tokens(ids), _hidden_states(module, ids[:known], plan.head_layers)).float()

    theirs = run(plan.dtype)
    with in_float32(module):
        return theirs, run(torch.float32)


def _hidden_states(module: PreTrainedModel, ids: Tensor, layers: tuple[int, ...]) -> Tensor:
    """As they enter those layers, side by side. The one past the last is the final norm."""
    parts, found = [*module.model.layers, module.model.norm], []
    hooks = [parts[index].register_forward_pre_hook(lambda _, args: found.append(args[0][0])) for index in layers]
    module.model(ids[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.cat(found, 1)


CHECKS = (logits, speculation, speed)
