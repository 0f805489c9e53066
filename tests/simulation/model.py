"""A model that costs only virtual time. Its name is its weights. A token depends on them and on all before it."""

import asyncio
from dataclasses import dataclass
from types import SimpleNamespace
from zlib import crc32

from tandem.cluster.engine_class import EngineCapabilities
from tandem.workers.errors import StartupError
from tandem.workers.protocol import EngineStats, Finished, FinishReason, Job, Piece

ENGINE = f"{__name__}:Engine"
BROKEN = "broken"  # weights with this in their name do not load
POISON = 1  # a request with this `top_k` crashes its worker
VOCABULARY = 251
LOAD_SECONDS = 0.7
STEP_SECONDS = 0.3
TOKENS_PER_STEP = 6


def answer_tokens(weights, request, index, start=()):
    """All the tokens of one choice that begins with `start`. Later choices are shorter."""
    state = crc32(repr((weights, request.prompt_token_ids, request.seed, index)).encode())
    tokens = []
    for position in range(max(1, request.max_tokens - 7 * index)):
        tokens.append(start[position] if position < len(start) else state % VOCABULARY)
        state = crc32(bytes(tokens[-1:]), state)
    return tokens


def text_of(tokens):
    return "".join(f"{token} " for token in tokens)


def undisturbed(weights, request):
    """Each choice's tokens, text and finish reason."""
    choices = [answer_tokens(weights, request, index) for index in range(request.n)]
    return [(tokens, text_of(tokens), "length") for tokens in choices]


@dataclass(slots=True)
class Cursor:
    tokens: list[int]
    position: int
    text_length: int


class Stage:
    """The earlier layers of a split model. They add nothing to a token, but no step ends without them."""

    device_name = "cpu"

    def __init__(self, config):
        self._clock = asyncio.get_running_loop().clock

    def load(self):
        self._clock.sleep(LOAD_SECONDS)

    def forward(self):
        pass


class Engine:
    honours = frozenset({"max_tokens", "n", "seed", "top_k"})
    can_resume = True
    stages = None  # set by a worker that is split

    def setup(self, config):
        self.process = asyncio.get_running_loop()
        self.process.engine = self
        self.weights = config.model
        self.jobs = {}  # by id: its unfinished choices by index
        self.poisoned = set()
        self.hangs = False
        self.max_sequences = 0
        self._call_stage("load")
        self.process.clock.sleep(LOAD_SECONDS)
        if BROKEN in self.weights:
            raise StartupError(f"{self.weights} does not load")

    def add(self, job):
        assert job.id not in self.jobs, "an attempt arrived twice"
        self.jobs[job.id] = choices = {}
        for index in range(job.request.n):
            if not (job.progress and job.progress[index].finished):
                done, sent = (
                    (job.progress[index].token_ids, job.progress[index].text_length) if job.progress else ((), 0)
                )
                choices[index] = Cursor(answer_tokens(self.weights, job.request, index, done), len(done), sent)
        if job.request.top_k == POISON:
            self.poisoned.add(job.id)

    def abort(self, job_id):
        self.jobs.pop(job_id, None)
        self.poisoned.discard(job_id)

    def step(self):
        self._call_stage("forward")
        self.process.clock.sleep(10**6 if self.hangs else STEP_SECONDS)
        if self.poisoned:
            raise SystemExit("poison")
        pieces = [self._advance(job_id, index) for job_id, choices in self.jobs.items() for index in list(choices)]
        self.jobs = {job_id: choices for job_id, choices in self.jobs.items() if choices}
        return pieces

    def _call_stage(self, method):
        if self.stages:
            self.stages.result(self.stages.call(0, method))

    def _advance(self, job_id, index):
        """The text of a step's last token is held back, as if it might begin a stop string."""
        cursor = self.jobs[job_id][index]
        start, cursor.position = cursor.position, cursor.position + TOKENS_PER_STEP
        ends = cursor.position >= len(cursor.tokens)
        text = text_of(cursor.tokens[: cursor.position - (not ends)])[cursor.text_length :]
        cursor.text_length += len(text)
        fields = job_id, text, tuple(cursor.tokens[start : cursor.position]), index
        if not ends:
            return Piece(*fields)
        del self.jobs[job_id][index]
        return Finished(*fields, reason=FinishReason.LENGTH)

    def stats(self):
        used = sum(map(len, self.jobs.values()))
        return EngineStats(used_blocks=used, total_blocks=64, arithmetic=self.weights, max_sequences=self.max_sequences)


class Preprocessor:
    """For prompts of token ids."""

    max_context = 4096
    registry = SimpleNamespace(fingerprints=dict)
    chains = SimpleNamespace(warm_guard=None, is_constrained=lambda request: False)
    chat = SimpleNamespace(template=SimpleNamespace(source=""), format=None)

    def __init__(self, random):
        self._random = random

    def prepare(self, request, **_):
        asyncio.get_running_loop().clock.sleep(0.05 * self._random.random())
        return Job(f"{self._random.getrandbits(128):032x}", request, request.prompt_token_ids, request.max_tokens)

    def check_ids(self, name, ids):
        assert all(token < VOCABULARY for token in ids)

    def parsers(self, job):
        return []


class ModelFiles:
    def __init__(self, random):
        self._random = random

    def fetch(self, settings):
        return EngineCapabilities.of(settings.engine), None

    def fingerprint(self, model):
        return model

    def load(self, engine, config):
        asyncio.get_running_loop().clock.sleep(2 * self._random.random())
        return Preprocessor(self._random), EngineCapabilities.of(engine)
