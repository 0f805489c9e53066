"""The sampler against its definitions, the built-in processors against the CPU's, and both inside the engine."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.gpu import probes
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.plans import Plan
from benchmarks.gpu.results import Result, check, figure, plural
from benchmarks.gpu.streams import GREEDY, succeed
from tandem.workers.engine import SpeculativeEngine
from tandem.workers.models.base import Batch, Span
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.chain import process
from tandem.workers.request import Request
from tandem.workers.sampling import noise
from tandem.workers.sampling.rows import Row
from tandem.workers.scheduling.block_pool import blocks_for
from tandem.workers.scheduling.sequence import Sequence
from tandem.workers.speculation.scheduled import Scheduled

LIMITS = ({"top_p": 0.9}, {"min_p": 0.05}, {"top_k": 200, "top_p": 0.9})  # draws are made under the last
PROCESSORS: tuple[dict[str, Any], ...] = (
    {"logit_bias": {70: 2.0}, "repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2},
    {"allowed_token_ids": [0, 5, 70], "min_tokens": 4},
    {"bad_words": ["fox"], "processors": [{"name": "no_repeat_ngram", "params_json": '{"size": 2}'}]},
    {"processors": [{"name": "dry"}]},
    {"regex": "[a-z]+"},
    {"regex": "red fox[a-z]+"},
)
MOST_SIGMAS = 4.5  # a right sampler goes beyond once in 300,000 checks


def small_engine(bench: Bench) -> SpeculativeEngine:
    """The draft's shape has the target's vocabulary, and starts sooner."""
    plan = bench.plan
    return bench.engine(bench.model(plan.draft), bench.model(plan.draft), kv_cache_tokens=plan.max_context)


def distributions(bench: Bench) -> Iterator[Result]:
    engine, plan = bench.shared(small_engine), bench.plan
    sampler, device, vocab = engine.verifier.sampler, engine.target.device, engine.target.vocab_size
    generator = torch.Generator().manual_seed(0)
    target = torch.randn(vocab, generator=generator)
    draft = target + 0.3 * torch.randn(vocab, generator=generator)
    rows = [sampling_row(engine, temperature=0.7, **limits) for limits in LIMITS]
    processed = torch.stack([*[target] * len(rows), draft]).to(device)
    sampler.process_logits(sampler.rows([*rows, rows[-1]]), processed)
    exacts = torch.stack([_distribution(target, row.request) for row in rows])
    gap = (processed[:-1].softmax(1).cpu() - exacts).abs().sum(1).max().item() / 2
    yield check("temperature, top-k, top-p, min-p", gap < 1e-4, f"{gap:.0e} of the probability is misplaced")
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
        yield check(name, sigmas < MOST_SIGMAS, f"{plan.draws} draws, chi-square at {sigmas:+.1f} sigma")

    seeded = sampling_row(engine, temperature=1, seed=7)
    rows = [replace(seeded, position=position) for position in range(size // 8)]
    drawn = sampler.draw(sampler.rows(rows), target.to(device).expand(len(rows), -1)).tolist()
    defined = [int((target.numpy() + _gumbel(noise.shared_key(7, 0, row.position), vocab)).argmax()) for row in rows]
    yield check("shared noise", drawn == defined, f"{len(rows)} seeded draws against the noise's definition")


def processors(bench: Bench) -> Iterator[Result]:
    """The built-ins give on the device what they give on CPU."""
    engine = bench.shared(small_engine)
    logits = torch.randn(len(PROCESSORS), engine.target.vocab_size, generator=torch.Generator().manual_seed(0))
    results, errors = [logits.clone(), logits.to(engine.target.device, copy=True)], {}
    for result in results:
        chains = [sampling_row(engine, **fields).chain for fields in PROCESSORS]
        errors |= process(
            chains, [Tokens((70, 71, 70, 71), (70, 71) * (not row.get("regex"))) for row in PROCESSORS], result
        )
    same = torch.allclose(results[1].cpu(), results[0], atol=1e-5) and bool((results[0] != logits).any(1).all())
    yield check("built-in processors", same and not errors, "; ".join(map(str, errors.values())) or "against the CPU")


def speculation(bench: Bench) -> Iterator[Result]:
    yield check_speculation("speculation under processors", bench.shared(small_engine), bench.plan)


def costs(bench: Bench) -> Iterator[Result]:
    engine, count = bench.shared(small_engine), bench.plan.crowd
    sampler, logits = engine.verifier.sampler, torch.randn(count, engine.target.vocab_size, device=bench.device)
    cases = {"greedy": GREEDY, "noise": {"temperature": 1}, "top-p": {"temperature": 0.7, "top_p": 0.9}}
    for name, fields in cases.items():
        rows = sampler.rows([sampling_row(engine, **fields)] * count)

        def sample(rows: Any = rows) -> None:
            sampler.process_logits(rows, processed := logits.clone())
            sampler.draw(rows, processed)

        seconds = probes.median_seconds(sample, bench.plan.steps, bench.device)
        yield figure(f"sampling {plural(count, 'row')}, {name}", 1e3 * seconds, "ms")


def check_speculation(name: str, engine: SpeculativeEngine, plan: Plan) -> Result:
    """Speculate under processors, by both acceptance rules. With two letters, half of a random draft is right."""
    prompt, count = (5, 6, 7), plan.answer_tokens
    fields = {"prompt_token_ids": prompt, "max_tokens": count, "temperature": 2, "logprobs": 1, "draft_tokens": 2}
    fields |= {"regex": f"[xz]{{{2 * count}}}", "frequency_penalty": 0.1}
    answers, gaps = succeed(engine, [fields, fields | {"seed": 1}]), []
    for answer in answers:
        again = Span([*prompt, *answer.tokens[:-1]], 0, range(blocks_for(len(prompt) + count)), len(answer.tokens))
        logprobs = engine.target.forward(Batch.pack([again])).log_softmax(1)[range(again.wanted), answer.tokens]
        gaps += np.subtract(logprobs.tolist(), answer.logprobs).tolist()
    gap = float(np.abs(gaps).mean())  # keys left by a rejected proposal would make it about 1
    obeyed = all(re.fullmatch(f"[xz]{{{count}}}", answer.text) for answer in answers)
    accepted = sum(answer.accepted for answer in answers)
    detail = f"{accepted} of {len(gaps)} tokens accepted, logprobs {gap:.3f} off a plain pass"
    return check(name, obeyed and accepted > 0 and gap < 0.2, detail)


def sampling_row(engine: SpeculativeEngine, **fields: Any) -> Row:
    """The first token of a request with these fields."""
    preprocessor = engine.preprocessor
    job = preprocessor.prepare(Request.parse({"prompt_token_ids": [0], **fields}))
    sequence = Sequence(job, 0, preprocessor.chains.build(job.request), preprocessor.model_info)
    return Scheduled(sequence, 1).row(0, sequence.chain)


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


CHECKS = (distributions, processors, speculation, costs)
