"""Drives the real engine in this process."""

from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import torch

from tandem.workers.checkpoint.base import open_head
from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.config import EngineConfig
from tandem.workers.engine import SpeculativeEngine
from tandem.workers.frontend.preprocessor import Preprocessor, context_limit
from tandem.workers.models.base import BLOCK_SIZE
from tandem.workers.models.eagle.load import load_head, target_part
from tandem.workers.models.load import load_model
from tandem.workers.models.self_draft import SelfDraft
from tandem.workers.processors.registry import Registry
from tandem.workers.protocol import Failed, Finished, Progress
from tandem.workers.request import Request
from tandem.workers.speculation.proposers.draft_model import DraftModelProposer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COUNT = "1, 2, 3, 4, 5,"
LOOP = "red fox red fox red fox red"

load_model_info = cache(ModelInfo.load)


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    texts: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    origins: list = field(default_factory=list)
    reason: object = None
    matched_stop: str = ""

    @property
    def text(self):
        return "".join(self.texts)


@dataclass
class Result:
    """A job's outputs, added up. The fields of its first choice can be read from it directly."""

    choices: list
    error: object = None
    drafted: int = 0
    accepted: int = 0
    cached: int = 0
    steps: int = 0
    scores: list = field(default_factory=list)

    def __getattr__(self, name):
        return getattr(self.__dict__["choices"][0], name)

    @property
    def done(self):
        return self.error is not None or all(choice.reason for choice in self.choices)

    @property
    def progress(self):
        return tuple(Progress(tuple(c.tokens), len(c.text), c.reason is not None) for c in self.choices)

    def record(self, output):
        assert not self.done, "an output came after its job's end"
        if isinstance(output, Failed):
            self.error = output.error
            return
        choice = self.choices[output.index]
        assert choice.reason is None, "a piece came after its choice's end"
        assert not (output.prompt_logprobs and any(each.tokens for each in self.choices)), "a score came after a token"
        self.scores += output.prompt_logprobs
        choice.tokens += output.token_ids
        choice.texts.append(output.text)
        choice.logprobs += output.logprobs
        choice.origins += output.origins
        if isinstance(output, Finished):
            choice.reason, choice.matched_stop = output.reason, output.matched_stop
        self.drafted += output.drafted_tokens
        self.accepted += sum(origin.name == "ACCEPTED" for origin in output.origins)
        self.cached += output.cached_tokens
        self.steps += output.target_steps


def submit(engine, fields):
    """Add a request, greedy unless it says otherwise."""
    job = engine.preprocessor.prepare(Request.parse({"temperature": 0, **fields}))
    engine.add(job)
    return job, Result([Answer() for _ in range(job.request.n)])


def drive(engine, results, steps=None):
    """Step until the jobs in `results`, by id, are over, or until `steps` steps have yielded something."""
    unfinished = {job_id for job_id, result in results.items() if not result.done}
    while unfinished and steps != 0:
        outputs = engine.step()
        for output in outputs:
            results[output.job_id].record(output)
        unfinished -= {output.job_id for output in outputs if results[output.job_id].done}
        if steps and outputs:
            steps -= 1


def run(engine, *requests):
    results = {job.id: result for job, result in (submit(engine, fields) for fields in requests)}
    drive(engine, results)
    assert engine.stats().used_blocks == 0
    return list(results.values())


def ask(engine, **fields):
    return run(engine, fields)[0]


def resumed(engine, other, after_steps, **fields):
    """Start a request on one engine and finish it on another."""
    job, result = submit(engine, fields)
    drive(engine, {job.id: result}, after_steps)
    engine.abort(job.id)
    if not result.done:
        other.add(replace(job, progress=result.progress, scored=len(result.scores)))
        drive(other, {job.id: result})
    return result


def assemble(model_info, target, draft, config, plugins=None, seed=0, self_draft=None):
    registry = Registry.load({})
    for name, cls in (plugins or {}).items():
        registry.add(name, cls)
    engine = SpeculativeEngine()
    engine.assemble(
        config,
        Preprocessor(model_info, registry, context_limit(model_info, config)),
        target,
        draft,
        seed,
        self_draft=self_draft,
    )
    engine.shares.request_seconds = engine.shares.step_seconds = np.inf  # a busy machine must not change a step count
    return engine


def make_engine(model, draft="none", plugins=None, *, exact_draft=False, with_copy=False, **settings):
    """With `exact_draft` the draft keeps its precision, so a target as its own draft is always right."""
    config = EngineConfig(model=model, draft=draft, **{"kv_cache_tokens": 4096, **settings})
    head = open_head(config.draft_model)
    target = load_model(model, config, part=target_part(head, config))
    if head:
        drafter = load_head(head, config, target, rounded=not exact_draft)
    else:
        drafter = load_model(draft, config, draft=not exact_draft) if config.draft_model else None
    copy = SelfDraft(load_model(model, config, self_draft=True), target) if with_copy or draft == "self" else None
    return assemble(load_model_info(model), target, drafter, config, plugins, self_draft=copy)


def like_a_gpu(engine):
    """Draft, verify and run ahead as on a GPU, but with the CPU's kernels, which need no interpreter."""
    engine.verifier.all_positions = engine.verifier.sampler.on_gpu = engine.run_ahead.enabled = True
    for proposer in engine.drafter.proposers:
        proposer.launches = isinstance(proposer, DraftModelProposer)
    return engine


class TableModel:
    """Logits looked up by the last two tokens, which it reads from a paged pool as a real model would."""

    device = torch.device("cpu")
    block_bytes = 64
    recurrent_state = None
    expert_share = 1.0

    def __init__(self, table, max_context=256):
        self.table = np.asarray(table, np.float32)  # [token before last, last token, next token]
        self.vocab_size = self.table.shape[-1]
        self.max_context = max_context
        self.rows = 0

    def allocate(self, blocks):
        self.pool = np.zeros((blocks, BLOCK_SIZE), np.int64)

    def forward(self, batch):
        assert batch.positions.max() < self.max_context
        self.rows += len(batch.token_ids)
        owners = np.repeat(np.arange(len(batch.block_tables)), np.diff(batch.starts))

        def places(positions):
            return batch.block_tables[owners, positions // BLOCK_SIZE], positions % BLOCK_SIZE

        self.pool[places(batch.positions)] = batch.token_ids
        before = self.pool[places(np.maximum(batch.positions - 1, 0))]
        return torch.from_numpy(self.table[before, batch.token_ids][batch.logit_rows])


class TableCopy(TableModel):
    """A table of its own over the target's cache."""

    def __init__(self, table, target):
        super().__init__(table)
        self.target = target

    def allocate(self, blocks):
        self.pool = self.target.pool


@cache
def letters_model_info(letters):
    """Token 0 is the end, and each further token is one of `letters`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    names = ["<|end|>", *letters.replace(" ", "Ġ")]
    backend = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
    return ModelInfo("letters", tokenizer, len(names), 256, (0,))


def table_engine(table, draft="none", plugins=None, letters="abc ", seed=0, copy=None, **settings):
    """`draft` is 'none', 'ngram', a table or a model. `copy` is the table of a self draft."""
    named = isinstance(draft, str)
    config = EngineConfig(model="letters", draft=draft if named else "table", **settings)
    drafter = None if named else TableModel(draft) if isinstance(draft, np.ndarray) else draft
    target = TableModel(table)
    self_draft = None if copy is None else TableCopy(copy, target)
    return assemble(letters_model_info(letters), target, drafter, config, plugins, seed, self_draft)
