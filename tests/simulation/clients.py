"""Clients that never stop asking, and that check every answer."""

import asyncio
import itertools
from collections import Counter

from tandem.cluster.answer import Received, join
from tandem.workers.errors import ModelChanged, Overloaded, RequestError, Unavailable, UnknownModel
from tandem.workers.request import Request
from tests.simulation.changes import OPTIONAL
from tests.simulation.model import POISON, undisturbed

PATIENCE = 300  # seconds after which an answer counts as lost


class WrongAnswer(AssertionError):
    pass


class LostAnswer(AssertionError):
    pass


class Clients:
    def __init__(self, simulation):
        self.counts = Counter()
        self.asking = {}  # tasks
        self._simulation, self._random = simulation, simulation.random
        self._seeds = itertools.count()
        self._lagging = set()  # seeds; such a request leaves its worker, and may go on at another with no fault

    async def keep_asking(self):
        while True:
            await asyncio.shield(self.ask())
            await asyncio.sleep(self._random.expovariate(3))

    def ask(self, **fields):
        random = self._random
        request = Request(
            model=random.choice(("chat", "chat", "chat", "small", "small", OPTIONAL)),
            prompt_token_ids=[random.randrange(4)] * random.choice((3, 40, 200)),
            seed=next(self._seeds),
            max_tokens=random.choice((1, 10, 30, 60, 120)),
            n=random.choice((1, 1, 1, 3)),
            **fields,
        )
        task = asyncio.create_task(self._ask(request))
        self.asking[task] = None
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task):
        del self.asking[task]
        if not task.cancelled() and task.exception():
            self._simulation.clock.errors.append(task.exception())

    async def _ask(self, request):
        leaves_after = self._random.random() * 2 if self._random.random() < 0.1 else None
        try:
            async with asyncio.timeout(leaves_after or PATIENCE):
                parts, possible_weights = await self._read(request)
        except TimeoutError:
            if not leaves_after:
                raise LostAnswer(f"request {request.seed} has had no answer for {PATIENCE} s") from None
            self.counts["left early"] += 1
        except RequestError as error:
            if "also when run alone" not in str(error) or not self._may_be_blamed(request):
                raise LostAnswer(f"request {request.seed} failed: {error!r}") from error
            self.counts["poison, failed" if request.top_k == POISON else "lost two workers while isolated"] += 1
        else:
            if parts:
                self._check(request, parts, possible_weights)

    def _may_be_blamed(self, request):
        """A request is given up when two workers fail while it runs alone. Chance can do that too."""
        alone_on = self._simulation.faults.isolated.get(request.seed, ())
        return request.top_k == POISON or sum(map(self._simulation.faults.has_hit, alone_on)) >= 2

    async def _read(self, request):
        """The answer's parts, through as many gateways as it takes, and the weights that it may come from."""
        lag = self._random.uniform(2, 8) if self._random.random() < 0.1 else 0
        if lag:
            self._lagging.add(request.seed)
        changes, parts, received = self._simulation.changes, [], Received()
        current, known = changes.possible.get(request.model, []), len(changes.asked)

        def possible():
            return current + [asked.get(request.model) for asked in changes.asked[known:]]

        while True:
            gateway, before = self._random.choice(self._simulation.gateways), len(parts)
            try:
                async for part in _call(gateway, request, received if parts else None, lag):
                    parts.append(part)
                    received.add(part)
                    if self._simulation.faults.has_hit(gateway):  # the others may have gone on without it
                        known = 0
                    if part.usage:
                        return parts, possible()
                raise LostAnswer(f"request {request.seed} ended before its last part")
            except Overloaded:
                assert len(parts) == before, "a request that was admitted is never refused"
                self.counts["refused, and asked again"] += 1
            except ModelChanged:
                self.counts["asked anew, since their gateway and their weights were gone"] += 1
                assert len(set(possible())) > 1, "no weights have changed since the request began"
                parts, received = [], Received()
            except UnknownModel:
                if request.model != OPTIONAL or len(parts) > before:
                    raise
                return [], []
            except Unavailable:
                if gateway.is_serving:
                    raise
            await asyncio.sleep(0.5)

    def _check(self, request, parts, possible_weights):
        answer = join(parts)
        got = [(choice.token_ids, choice.text, choice.finish_reason) for choice in answer.choices]
        if not any(got == undisturbed(weights, request) for weights in possible_weights):
            raise WrongAnswer(f"request {request.seed} got what none of {possible_weights} gives: {got}")
        if answer.usage.completion_tokens != sum(len(choice.token_ids) for choice in answer.choices):
            raise WrongAnswer(f"request {request.seed} has the usage {answer.usage}")
        self.counts["answers"] += 1
        if request.seed not in self._lagging:
            self.counts["answers from several workers"] += len({part.worker_id for part in parts}) > 1
        self.counts["answers through several gateways"] += answer.usage.resumes > 0
        self._simulation.trace(request.seed, [part.worker_id for part in parts])


async def _call(gateway, request, received, lag):
    """The parts of a stream. For `lag` seconds after the first, the connection takes no other."""
    connection = asyncio.Queue()

    async def serve():
        pause = lag
        try:
            with await gateway.gateway.open(request, resumable=True, received=received) as stream:
                async for part in stream:
                    connection.put_nowait(part)
                    if pause:
                        pause = await asyncio.sleep(pause)
            connection.put_nowait(None)
        except Exception as error:
            connection.put_nowait(error)

    def disconnect():
        connection.put_nowait(Unavailable("the connection was closed"))

    if not (gateway.alive and gateway.gateway):
        raise Unavailable("the connection was refused")
    gateway.on_death.append(disconnect)
    serving = gateway.create_task(serve())
    try:
        while part := await connection.get():
            if isinstance(part, Exception):
                raise part
            yield part
    finally:
        gateway.on_death.remove(disconnect)
        gateway.call_soon(serving.cancel)
