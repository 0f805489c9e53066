"""`--deterministic`: whether an answer keeps its bits, and what that costs."""

import time
from collections.abc import Iterator

from benchmarks.gpu import probes
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.reference import Logits
from benchmarks.gpu.results import Result, at_most, check, figure, plural
from benchmarks.gpu.streams import Answer, new_prompt, prompt_seconds, step_seconds, succeed
from tandem.workers.engine import SpeculativeEngine
from tandem.workers.models.base import BLOCK_SIZE

MOST_COST = 25  # percent


def deterministic_engine(bench: Bench) -> SpeculativeEngine:
    """It raises `StartupError` if the card fails the model's own test."""
    return bench.engine(bench.model(bench.plan.target, deterministic=True), bench.model(bench.plan.draft))


def answers(bench: Bench) -> Iterator[Result]:
    plan, began = bench.plan, time.perf_counter()
    engine = bench.shared(deterministic_engine)
    yield figure("a start with the self-test", time.perf_counter() - began, "s")
    vocab = engine.target.vocab_size
    # Among two tokens, a random draft is both accepted and rejected.
    fields = plan.penalized | {
        "temperature": 2,
        "seed": 1,
        "logprobs": 1,
        "allowed_token_ids": [5, 6],
        "draft_tokens": 0,
    }
    fields |= {"prompt_token_ids": new_prompt(vocab, BLOCK_SIZE + plan.prompt_tokens), "max_tokens": plan.answer_tokens}
    others = [
        plan.sampled | {"prompt_token_ids": new_prompt(vocab, 1 + index), "max_tokens": 1 + index % plan.answer_tokens}
        for index in range(plan.crowd - 1)
    ]
    [alone] = succeed(engine, [fields])

    def compare(way: str, answer: Answer, evidence: int, counted: str) -> Result:
        """`evidence` is a count that shows that the answer was made in that way."""
        same = sum(a == b for a, b in zip(_bits(answer), _bits(alone), strict=True))
        detail = f"{same} of {len(alone.tokens)} tokens and their logprobs are equal, with {evidence} {counted}"
        return check(f"equal bits {way}", same == len(alone.tokens) and evidence, detail)

    [answer] = succeed(engine, [fields])
    yield compare("from the prefix cache", answer, answer.cached, "cached tokens")
    [answer] = succeed(engine, [fields | {"cache_salt": "draft", "draft_tokens": plan.ks[-1]}])
    yield compare("with a draft", answer, answer.drafted, "draft tokens")
    answer = succeed(engine, [*others, fields | {"cache_salt": "batch"}])[-1]
    yield compare("in a batch", answer, len(others), "other requests")


def cost(bench: Bench) -> Iterator[Result]:
    plan = bench.plan

    def times(engine: SpeculativeEngine) -> dict[str, float]:
        steps = {
            f"{plural(count, 'stream')}": step_seconds(engine, plan, count, plan.sampled) for count in plan.streams
        }
        return steps | {"a prompt": prompt_seconds(engine, plan)}

    slow = times(bench.shared(deterministic_engine))
    bench.release()
    for name, fast in times(bench.engine(bench.model(plan.target))).items():
        detail = f"{1e3 * slow[name]:.2f} ms against {1e3 * fast:.2f}"
        yield at_most(f"equal bits, {name}", 100 * (slow[name] / fast - 1), MOST_COST, "% more time", detail)
    yield probes.spills("with equal bits", bench.device)


def logits(bench: Bench) -> Iterator[Result]:
    """Equal bits could be equally wrong."""
    bench.release()
    config = bench.plan.target
    reference = Logits(config, bench.weights(config), bench.plan)
    yield reference.check("with equal bits", reference.of(bench.model(config, deterministic=True)))


def _bits(answer: Answer) -> list[tuple[int, float]]:
    return list(zip(answer.tokens, answer.logprobs, strict=True))


CHECKS = (answers, cost, logits)
