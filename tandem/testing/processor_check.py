"""`check_processor`: tests that a plugin's results do not change with speculation, batching or failover."""

import hashlib
import json
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from tandem.testing.tiny_model import write_tiny_model
from tandem.workers.checkpoint.hf_types import PreTrainedTokenizerBase
from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.config import EngineConfig
from tandem.workers.engine import SpeculativeEngine
from tandem.workers.errors import RequestError, StartupError
from tandem.workers.frontend.preprocessor import Preprocessor
from tandem.workers.models.load import load_model
from tandem.workers.processors.base import LogitsProcessor, Tokens
from tandem.workers.processors.faults import describe
from tandem.workers.processors.plugin_call import has_batch
from tandem.workers.processors.registry import Registry
from tandem.workers.protocol import Failed, Finished, Job, Progress
from tandem.workers.request import Processor, Request

PROMPTS = ("red fox red fox red fox red", "1, 2, 3, 4, 5,")
CONTEXT = 1024

_SECOND_RUN = (
    "Something other than its own calls decides the result: state on the class or in a module, the clock, or "
    "unseeded random numbers. Keep all state on the instance, and take any seed as a parameter."
)
_FORK = "The draft's fork shares state with the original. Make fork() copy all that __call__ changes."
_NOT_PURE = "It declares pure = True but keeps state, which the draft's calls then change. Remove `pure = True`."
_SHARED_STATE = "Instances share state. Create it in __init__, not on the class or in a module."
_RESUME = "Its state does not follow from the calls that it got, so another worker cannot rebuild it."


class ProcessorCheckFailed(AssertionError):
    """The message says in which run and at which token the processor's result differed, and the likely cause."""


@dataclass(frozen=True, slots=True)
class Report:
    runs: int  # answers that were compared with the plain run's
    tokens: int  # in those answers
    fork_failures: int  # these cost speed, never correctness


def check_processor(
    cls: Any,
    params: Mapping[str, Any] | BaseModel | None = None,
    *,
    prompts: Sequence[str] = PROMPTS,
    max_tokens: int = 24,
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> Report:
    """Run a processor through the real engine on a tiny random model, or raise `ProcessorCheckFailed`.

    Greedy and seeded answers to `prompts` must be the same in a second run, with speculation, beside another
    request and across a resume. The model has 352 tokens, or those of `tokenizer`.
    """
    text = params.model_dump_json(by_alias=True) if isinstance(params, BaseModel) else json.dumps(dict(params or {}))
    with tempfile.TemporaryDirectory() as folder:
        try:
            checker = _Checker(cls, Path(folder), tokenizer)
            named = Processor(name=checker.name, params_json=text)
            for prompt in prompts:
                for sampling in ({"temperature": 0}, {"temperature": 1, "seed": 7}):
                    checker.compare({"prompt": prompt, "max_tokens": max_tokens, "processors": [named], **sampling})
        except (StartupError, RequestError) as error:
            raise ProcessorCheckFailed(str(error)) from None
    if failures := checker.engine.stats().fork_failures:
        message = f"the processor's fork failed {failures} times: answers are right, but drafts go without it"
        warnings.warn(message, stacklevel=2)
    return Report(checker.runs, checker.tokens, failures)


class _Checker:
    """An engine that records one plugin's calls: a difference in its logits counts even if no token changes."""

    def __init__(self, plugin: Any, folder: Path, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self.name, self.runs, self.tokens = "your_processor", 0, 0
        plain_registry, registry = Registry(), Registry()
        plain_registry.add(self.name, plugin)
        self._cls = plain_registry.get(self.name)
        registry.add(self.name, self._recording(self._cls))
        self._results: dict[tuple[Tokens, bytes], bytes] = {}  # (history, input digest): output digest
        self._mismatches: list[int] = []  # output positions
        self._calls: list[tuple[Any, Tokens, Tensor]] = []
        target = str(write_tiny_model(folder / "target", tokenizer=tokenizer, max_context=CONTEXT))
        draft = str(write_tiny_model(folder / "draft", tokenizer=tokenizer, max_context=CONTEXT, noise=0.1))
        config = EngineConfig(model=target, draft=draft, device="cpu", kv_cache_tokens=4 * CONTEXT)
        self._preprocessor = Preprocessor(ModelInfo.load(target), registry, CONTEXT)
        self.engine = SpeculativeEngine()
        models = load_model(target, config), load_model(draft, config, draft=True)
        self.engine.assemble(config, self._preprocessor, *models)

    def compare(self, fields: dict[str, Any]) -> None:
        def job(draft_tokens: int, **more: Any) -> Job:
            return self._preprocessor.prepare(Request.parse({**fields, "draft_tokens": draft_tokens, **more}))

        self._calls.clear()
        self._results.clear()
        plain = self._run("a plain run", job(0))
        first_calls = list(self._calls)
        self._expect(plain, "a second plain run", _SECOND_RUN, job(0))
        self._expect(plain, "a run beside another request", _SHARED_STATE, job(0), job(0, prompt="hello world"))
        self._expect(plain, "a run with speculation", _NOT_PURE if self._cls.pure else _FORK, job(4))
        for cut in sorted({1, len(plain) // 2, len(plain) - 1} - {0, len(plain)}):
            resumed = replace(job(4), progress=(Progress(plain[:cut]),))
            self._expect(plain, f"a run resumed after {cut} tokens", _NOT_PURE if self._cls.pure else _RESUME, resumed)
        if self._cls.pure and has_batch(self._cls) and first_calls:
            self._compare_batch(first_calls)

    def _expect(self, plain: tuple[int, ...], run: str, cause: str, *jobs: Job) -> None:
        tokens = self._run(run, *jobs)
        self.runs, self.tokens = self.runs + 1, self.tokens + len(tokens)
        if self._mismatches:
            what = f"for output token {min(self._mismatches)} it returned other logits from the same history and logits"
        elif tokens != plain:
            at = next((i for i, (a, b) in enumerate(zip(tokens, plain, strict=False)) if a != b), 0)
            what = f"from output token {at} the answer is {list(tokens[at : at + 4])}, not {list(plain[at : at + 4])}"
        else:
            return
        raise ProcessorCheckFailed(f"{self._cls.__name__} differs in {run}: {what}. {cause}")

    def _run(self, run: str, *jobs: Job) -> tuple[int, ...]:
        """The tokens of the first job."""
        tokens = jobs[0].progress[0].token_ids if jobs[0].progress else ()
        unfinished = {job.id for job in jobs}
        for job in jobs:
            self.engine.add(job)
        while unfinished:
            for output in self.engine.step():
                if isinstance(output, Failed):
                    raise ProcessorCheckFailed(f"{self._cls.__name__} fails in {run}: {output.error}")
                tokens += output.token_ids if output.job_id == jobs[0].id else ()
                if isinstance(output, Finished):
                    unfinished.remove(output.job_id)
        return tokens

    def _compare_batch(self, calls: list[tuple[Any, Tokens, Tensor]]) -> None:
        instances = [self._cls(self._preprocessor.model_info.tokenizer, params) for params, _, _ in calls]
        histories, rows = [tokens for _, tokens, _ in calls], torch.stack([row for _, _, row in calls])
        alone = [each(tokens, row.clone()) for each, tokens, row in zip(instances, histories, rows, strict=True)]
        try:
            same = torch.equal(self._cls.batch(instances, histories, rows).float(), torch.stack(alone).float())
        except Exception as error:
            raise ProcessorCheckFailed(f"{self._cls.__name__}.batch fails: {describe(error)}") from error
        if not same:
            raise ProcessorCheckFailed(
                f"{self._cls.__name__}.batch gives other logits than __call__ does row by row, so an answer would "
                "depend on its batch. Make them agree bit for bit, or remove batch."
            )

    def _recording(self, cls: type[LogitsProcessor]) -> type:
        def call(processor: LogitsProcessor, tokens: Tokens, logits: Tensor) -> Tensor:
            if getattr(processor, "_runs_on_the_draft", False):  # a fork's state depends on the draft's logits
                return cls.__call__(processor, tokens, logits)
            before = logits.clone()
            if len(self._calls) < 4:
                self._calls.append((processor.params, tokens, before))
            returned = cls.__call__(processor, tokens, logits)
            if isinstance(returned, Tensor):
                digest = _digest(returned)
                if self._results.setdefault((tokens, _digest(before)), digest) != digest:
                    self._mismatches.append(len(tokens.output))
            return returned

        def fork(processor: LogitsProcessor) -> LogitsProcessor:
            forked = cls.fork(processor)
            if forked is not processor:
                vars(forked)["_runs_on_the_draft"] = True
            return forked

        return type(cls.__name__, (cls,), {"__call__": call, "fork": fork})


def _digest(row: Tensor) -> bytes:
    return hashlib.blake2b(row.detach().float().numpy().tobytes(), digest_size=16).digest()
