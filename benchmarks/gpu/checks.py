"""Whether the device computes what it should."""

import math
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from benchmarks.gpu.plans import Plan
from benchmarks.gpu.reference import exact_logits_at, logits_at
from benchmarks.gpu.timings import sampling_row
from tandem.workers.engine import SpeculativeEngine
from tandem.workers.models.base import Batch, Model, Span
from tandem.workers.models.cuda.weights.loader import CudaLoader
from tandem.workers.models.ops import ExpertWeights, Routing
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.chain import process
from tandem.workers.protocol import Failed, Finished, Origin, Piece
from tandem.workers.request import Request
from tandem.workers.sampling import noise
from tandem.workers.scheduling.block_pool import blocks_for

LIMITS = ({"top_p": 0.9}, {"min_p": 0.05}, {"top_k": 200, "top_p": 0.9})  # draws are made under the last
PROCESSORS: tuple[dict[str, Any], ...] = (
    {"logit_bias": {70: 2.0}, "repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2},
    {"allowed_token_ids": [0, 5, 70], "min_tokens": 4},
    {"bad_words": ["fox"], "processors": [{"name": "no_repeat_ngram", "params_json": '{"size": 2}'}]},
    {"processors": [{"name": "dry"}]},
    {"regex": "[a-z]+"},
    {"regex": "red fox[a-z]+"},
)
WANTED = 5  # of each chunk's last tokens
MOST_SIGMAS = 4.5  # a right sampler goes beyond once in 300,000 checks


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


class Logits:
    """Rounding is measured: our logits may differ from float32's twice as much as transformers' own do."""

    def __init__(self, module: PreTrainedModel, plan: Plan) -> None:
        chance, self._chunks = random.Random(0), plan.chunks
        counts = list(zip(*plan.chunks, strict=True))
        self._texts = [chance.choices(range(module.config.vocab_size), k=sum(each)) for each in counts]
        places = [
            [at for end, count in zip(accumulate(each), each, strict=True) for at in range(end - count, end)[-WANTED:]]
            for each in counts
        ]
        self._exact = exact_logits_at(module, self._texts, places)
        self._theirs = self._error(logits_at(module, self._texts, places))

    def check(self, name: str, model: Model) -> Check:
        size = max(blocks_for(len(text)) for text in self._texts)
        model.allocate(2 * size)
        blocks, done = random.Random(0).sample(range(2 * size), 2 * size), [0, 0]
        rows: list[list[Tensor]] = [[], []]
        for counts in self._chunks:
            spans = {
                i: Span(self._texts[i][done[i] : done[i] + count], done[i], blocks[i::2], min(count, WANTED))
                for i, count in enumerate(counts)
                if count
            }
            logits = model.forward(Batch.pack(list(spans.values())))
            for i, part in zip(spans, logits.split([span.wanted for span in spans.values()]), strict=True):
                rows[i].append(part)
                done[i] += counts[i]
        ours = self._error(torch.cat(rows[0] + rows[1]))
        detail = f"worst row {ours:.2%} off float32; transformers' is {self._theirs:.2%} off"
        return Check(f"logits, {name}", ours <= 2 * self._theirs, detail)

    def _error(self, logits: Tensor) -> float:
        return ((logits - self._exact).norm(dim=1) / self._exact.norm(dim=1)).max().item()


def check_experts(plan: Plan, device: torch.device) -> Check:
    """One layer against its definition in float32. In a whole model, rounding sends some rows to other experts."""
    torch.manual_seed(0)
    size, rows, experts, top_k = plan.variant.hidden_size, sum(plan.chunks[0]), 6, 2
    x = torch.randn(rows, size, device=device).to(plan.dtype)
    shapes = (experts, size), (experts, 2 * size, size), (experts, size, size)
    router, gate_up, down = ((torch.randn(shape, device=device) / size**0.5).to(plan.dtype) for shape in shapes)
    each = [ExpertWeights(*both.chunk(2), own) for both, own in zip(gate_up, down, strict=True)]
    layer = CudaLoader(None, device, plan.dtype).pack_experts(router, each, Routing(top_k, renormalize=True))
    ours = layer.mix(x, torch.zeros(rows, dtype=torch.int32, device=device)).float()

    best = torch.nn.functional.linear(x.float(), router.float()).topk(top_k)
    shares = torch.zeros(rows, experts, device=device).scatter(1, best.indices, best.values.softmax(1))
    gates, ups = torch.einsum("rh,eih->rei", x.float(), gate_up.float()).chunk(2, 2)
    exact = torch.einsum("rei,ehi->rh", shares[..., None] * torch.nn.functional.silu(gates) * ups, down.float())
    error, most = ((ours - exact).norm(dim=1) / exact.norm(dim=1)).max().item(), 4 * torch.finfo(plan.dtype).eps
    return Check(
        "a mixture of experts", error <= most, f"the worst row is off by {error:.1e}, and may be by {most:.1e}"
    )


def check_sampler(engine: SpeculativeEngine, plan: Plan) -> Iterator[Check]:
    sampler, device, vocab = engine.verifier.sampler, engine.target.device, engine.target.vocab_size
    generator = torch.Generator().manual_seed(0)
    target = torch.randn(vocab, generator=generator)
    draft = target + 0.3 * torch.randn(vocab, generator=generator)
    rows = [sampling_row(engine, temperature=0.7, **limits) for limits in LIMITS]
    processed = torch.stack([*[target] * len(rows), draft]).to(device)
    sampler.process_logits(sampler.rows([*rows, rows[-1]]), processed)
    exacts = torch.stack([_distribution(target, row.request) for row in rows])
    gap = (processed[:-1].softmax(1).cpu() - exacts).abs().sum(1).max().item() / 2
    yield Check("temperature, top-k, top-p, min-p", gap < 1e-4, f"{gap:.0e} of the probability is misplaced")
    row, exact, processed = rows[-1], exacts[-1], processed[-2:]

    plain, recovered, size = [], [], min(256, plan.draws)
    batch, (p, q) = sampler.rows([row] * size), processed[:, None].expand(-1, size, -1)
    for _ in range(plan.draws // size):
        plain.append(sampler.draw(batch, p))
        tested, proposals = p.contiguous(), sampler.draw(batch, q).tolist()
        sampler.rejection_sample(tested, range(size), proposals, q.softmax(1), range(size))
        recovered.append(sampler.draw(batch, tested))
    for name, draws in (("sampling", plain), ("rejection sampling", recovered)):
        sigmas = chi_square_sigmas(torch.cat(draws).cpu(), exact)
        yield Check(name, sigmas < MOST_SIGMAS, f"{plan.draws} draws, chi-square at {sigmas:+.1f} sigma")

    seeded = sampling_row(engine, temperature=1, seed=7)
    rows = [replace(seeded, position=position) for position in range(size // 8)]
    drawn = sampler.draw(sampler.rows(rows), target.to(device).expand(len(rows), -1)).tolist()
    defined = [int((target.numpy() + _gumbel(noise.shared_key(7, 0, row.position), vocab)).argmax()) for row in rows]
    yield Check("shared noise", drawn == defined, f"{len(rows)} seeded draws against the noise's definition")


def check_processors(engine: SpeculativeEngine) -> Check:
    """The built-ins give on the device what they give on CPU."""
    logits = torch.randn(len(PROCESSORS), engine.target.vocab_size, generator=torch.Generator().manual_seed(0))
    results, errors = [logits.clone(), logits.to(engine.target.device, copy=True)], {}
    for result in results:
        chains = [sampling_row(engine, **fields).chain for fields in PROCESSORS]
        errors |= process(
            chains, [Tokens((70, 71, 70, 71), (70, 71) * (not row.get("regex"))) for row in PROCESSORS], result
        )
    same = torch.allclose(results[1].cpu(), results[0], atol=1e-5) and bool((results[0] != logits).any(1).all())
    return Check("built-in processors", same and not errors, "; ".join(map(str, errors.values())) or "against the CPU")


def check_engine(engine: SpeculativeEngine, plan: Plan) -> Check:
    """Speculate under processors, by both acceptance rules. With two letters, half of all proposals are right."""
    prompt, count = (5, 6, 7), plan.answer_tokens
    rules = {"regex": f"[xz]{{{2 * count}}}", "frequency_penalty": 0.1, "logprobs": 1, "draft_tokens": 2}
    pieces: dict[str, list[Piece]] = {}
    for fields in ({"temperature": 2}, {"temperature": 2, "seed": 1}):
        job = engine.preprocessor.prepare(
            Request.parse({"prompt_token_ids": prompt, "max_tokens": count, **rules, **fields})
        )
        engine.add(job)
        pieces[job.id] = []
    while not all(some and isinstance(some[-1], Finished) for some in pieces.values()):
        for output in engine.step():
            if isinstance(output, Failed):
                return Check("speculation under processors", False, str(output.error))
            pieces[output.job_id].append(output)
    gaps, accepted, obeyed = [], 0, True
    for some in pieces.values():
        tokens = [token for piece in some for token in piece.token_ids]
        obeyed &= bool(re.fullmatch(f"[xz]{{{count}}}", "".join(piece.text for piece in some)))
        accepted += sum(piece.origins.count(Origin.ACCEPTED) for piece in some)
        again = Span([*prompt, *tokens[:-1]], 0, range(blocks_for(len(prompt) + count)), len(tokens))
        logprobs = engine.target.forward(Batch.pack([again])).log_softmax(1)[range(len(tokens)), tokens].tolist()
        gaps += np.subtract(logprobs, [each.logprob for piece in some for each in piece.logprobs]).tolist()
    gap = float(np.abs(gaps).mean())  # keys left by a rejected proposal would make it about 1
    detail = f"{accepted} of {len(gaps)} tokens accepted, logprobs {gap:.3f} off a plain pass"
    return Check("speculation under processors", obeyed and accepted > 0 and gap < 0.2, detail)


def _distribution(logits: Tensor, request: Request) -> Tensor:
    """By the definition: sorted, and in float64."""
    ranked, order = (logits.double() / request.temperature).sort(descending=True)
    p = ranked[: request.top_k].softmax(0)
    p = p[(p.cumsum(0) - p < (request.top_p or 1)) & (p >= (request.min_p or 0) * p[0])]
    return torch.zeros_like(ranked).index_copy(0, order[: len(p)], p / p.sum())


def chi_square_sigmas(draws: Tensor, p: Tensor) -> float:
    """Pearson's statistic as standard deviations (Wilson and Hilferty), over bins that expect 5 draws or more."""
    if draws.min() < 0 or not p[draws].all():
        return math.inf
    expected, seen = p * len(draws), draws.bincount(minlength=len(p))
    bins: list[list[float]] = [[0.0, 0.0]]
    for token in expected.argsort()[-int(p.count_nonzero()) :].tolist():
        if bins[-1][0] >= 5:
            bins.append([0.0, 0.0])
        bins[-1] = [bins[-1][0] + expected[token].item(), bins[-1][1] + seen[token].item()]
    statistic, freedom = sum((got - due) ** 2 / due for due, got in bins), len(bins) - 1
    return ((statistic / freedom) ** (1 / 3) - 1 + 2 / (9 * freedom)) / math.sqrt(2 / (9 * freedom))


def _gumbel(key: int, vocab: int) -> np.ndarray:
    z = np.uint64(key) + np.arange(1, vocab + 1, dtype=np.uint64) * np.uint64(noise.GOLDEN)
    z = (z ^ z >> 30) * np.uint64(noise.MIX_1)
    z = (z ^ z >> 27) * np.uint64(noise.MIX_2)
    return -np.log(-np.log1p(-(((z ^ z >> 31) >> 12) + 0.5) * 2.0**-52))
