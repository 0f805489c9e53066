"""Real gateways, with a real engine stepped on their event loop in place of the router and its workers."""

import asyncio
import pickle
from types import SimpleNamespace

from tandem.cluster.engine_class import DEFAULT_ENGINE, EngineCapabilities
from tandem.cluster.gateway.gateway import Gateway
from tandem.cluster.gateway.served_model import ServedModel
from tandem.cluster.messages import Cause, OutputBatch
from tandem.cluster.settings import Settings
from tandem.workers.errors import Overloaded, RequestError
from tandem.workers.protocol import Failed, Finished


class LocalWorker:
    def __init__(self, engine):
        self.engine = engine
        self.attempts = []
        self.refusals = 0  # new attempts that find the queue full
        self.steps_left = float("inf")
        self._streams, self._open, self._task = {}, {}, None

    def submit(self, attempt, stream):
        self.attempts.append(attempt)
        if self.refusals and not attempt.resumed:
            self.refusals -= 1
            return stream.fail(Overloaded("the queue is full"))
        job = pickle.loads(attempt.job)
        try:
            self.engine.add(job)
        except RequestError as error:
            return stream.fail(error)
        self._streams[job.id], self._open[job.id] = stream, attempt.choices
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._run())
        return stream.admit()

    def cancel(self, attempt_id):
        self._streams.pop(attempt_id, None)
        self.engine.abort(attempt_id)

    def crash(self):
        for attempt_id, stream in list(self._streams.items()):
            self.cancel(attempt_id)
            stream.recover(Cause.WORKER_LOST, "it died")

    async def _run(self):
        while self._streams:
            if self.steps_left <= 0:
                await asyncio.sleep(0.005)
                continue
            by_job = {}
            for output in self.engine.step():
                by_job.setdefault(output.job_id, []).append(output)
            self.steps_left -= bool(by_job)
            for job_id, outputs in by_job.items():
                self._open[job_id] -= sum(isinstance(output, Finished) for output in outputs)
                last = isinstance(outputs[-1], Failed) or not self._open[job_id]
                stream = self._streams.pop(job_id) if last else self._streams[job_id]
                stream.receive(OutputBatch(job_id, pickle.dumps(outputs), last, "w"))
            for _ in range(3):  # a reader gets each step's part by itself
                await asyncio.sleep(0)


def gateway_of(worker, preprocessor, weights="old", can_resume=True, **engine_config):
    settings = Settings(port=0, **engine_config)
    config = SimpleNamespace(
        engine=DEFAULT_ENGINE,
        engine_config=settings.engine_config().model_dump(),
        max_queue=8,
        max_sequences=8,
        placement=SimpleNamespace(max_workers=1, device=settings.device),
    )
    link = SimpleNamespace(config=config, weights=weights, serving=True, submit=worker.submit, cancel=worker.cancel)
    capabilities = EngineCapabilities(DEFAULT_ENGINE, EngineCapabilities.of(DEFAULT_ENGINE).honours, can_resume)
    gateway = Gateway(settings)
    gateway.serve([ServedModel("tiny", settings, preprocessor, capabilities, link, gateway.shared)])
    return gateway
