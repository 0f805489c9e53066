"""An engine that costs nothing and needs no torch, for tests of everything around it and for the relay benchmark.

Each token follows from the one before and from its position, so a gap or a repeat shows. Fields are put to other uses:
`presence_penalty` is the seconds between a choice's tokens, and `top_k` asks for a fault at the fifth token.
"""

import os
import time
from dataclasses import dataclass

from tandem.protos import inference_pb2 as pb
from tandem.workers.errors import InvalidRequest, StartupError
from tandem.workers.protocol import EngineStats, Failed, Finished, FinishReason, Job, Logprob, Origin, Piece

EXIT, HANG, RAISE, REFUSE = 1, 2, 3, 4
LONGEST_STEP = 0.2
NAME = "benchmarks.support.free_engine:FreeEngine"


def next_token(last, position, seed=0, index=0):
    return (last * 31 + position * 7 + seed + index * 13) % 256


def expected(prompt, count, seed=0, index=0):
    tokens = [prompt[-1]]
    for position in range(count):
        tokens.append(next_token(tokens[-1], position, seed, index))
    return tokens[1:]


def ask(tokens=5, pace=None, prompt=(5,), **fields):
    return pb.GenerateRequest(prompt_token_ids=prompt, max_tokens=tokens, presence_penalty=pace, **fields)


def detokenize(tokens):
    return "".join(f"{token} " for token in tokens)


@dataclass(slots=True)
class Cursor:
    job: Job
    index: int
    last: int
    position: int
    due: float = 0.0


class FreeEngine:
    honours = frozenset({"max_tokens", "n", "seed", "logprobs", "presence_penalty", "top_k"})
    can_resume = True

    def setup(self, config):
        if refusal := os.environ.get("FREE_ENGINE_REFUSAL"):
            raise StartupError(refusal)
        while (gate := os.environ.get("FREE_ENGINE_GATE")) and os.path.exists(gate):
            time.sleep(0.05)
        self.jobs = {}
        self.device = f"{config.device} gpus={os.environ.get('CUDA_VISIBLE_DEVICES')} threads={config.threads}"
        self.memory = round(1000 * config.memory_share)

    def add(self, job):
        self.jobs[job.id] = cursors = []
        for index in range(job.request.n):
            done = job.progress[index].token_ids if job.progress else ()
            if not (job.progress and job.progress[index].finished):
                cursors.append(Cursor(job, index, (done or job.prompt)[-1], len(done)))

    def abort(self, job_id):
        self.jobs.pop(job_id, None)

    def step(self):
        now, outputs = time.monotonic(), []
        for job_id, cursors in list(self.jobs.items()):
            outputs += [self.advance(cursor, now) for cursor in cursors if cursor.due <= now]
            cursors[:] = [cursor for cursor in cursors if cursor.position < cursor.job.max_tokens]
            if not cursors:
                del self.jobs[job_id]
        if not outputs:
            due = min((cursor.due for cursors in self.jobs.values() for cursor in cursors), default=now)
            time.sleep(min(max(due - now, 0.001), LONGEST_STEP))
        return outputs

    def advance(self, cursor, now):
        job, request = cursor.job, cursor.job.request
        if request.top_k and cursor.position == 4:
            cursor.position = job.max_tokens
            return fault(job)
        token = cursor.last = next_token(cursor.last, cursor.position, request.seed or 0, cursor.index)
        cursor.position += 1
        cursor.due = now + (request.presence_penalty or 0)
        logprobs = ()
        if request.logprobs is not None:
            top = tuple(Logprob(rank, -1.0 - rank, b"t") for rank in range(request.logprobs))
            logprobs = (Logprob(token, -token / 256, b"t", top),)
        fields = (job.id, f"{token} ", (token,), cursor.index, logprobs, (Origin.BONUS,))
        return Piece(*fields) if cursor.position < job.max_tokens else Finished(*fields, reason=FinishReason.LENGTH)

    def stats(self):
        registry = {"stray": "1"} if "FREE_ENGINE_STRAY_PLUGIN" in os.environ else {}
        return EngineStats(self.device, self.memory, len(self.jobs), total_blocks=100_000, registry=registry)


class ForgetfulEngine(FreeEngine):
    can_resume = False


def fault(job):
    if job.request.top_k == EXIT:
        os._exit(1)
    if job.request.top_k == HANG:
        time.sleep(10_000)
    if job.request.top_k == RAISE:
        raise ZeroDivisionError("asked for")
    return Failed(job.id, InvalidRequest("top_k: refused as asked"))
