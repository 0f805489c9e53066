"""What every API calls: it checks the key, finds a request's model by name, and drains."""

import asyncio
import contextlib
import hashlib
import hmac
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from tandem.cluster.gateway.body_budget import BodyBudget
from tandem.cluster.gateway.metrics import Generation
from tandem.cluster.gateway.served_model import ServedModel, Shared
from tandem.cluster.gateway.status import overview_of, status_of
from tandem.cluster.gateway.stream import Stream
from tandem.cluster.settings import Settings
from tandem.cluster.tasks import in_thread
from tandem.protos import inference_pb2 as pb
from tandem.workers.errors import Overloaded, RequestError, Unauthenticated, Unavailable, UnknownModel, quote
from tandem.workers.request import Request

log = logging.getLogger(__name__)


class Gateway:
    """Runs on one event loop. It exists before `serve`, so that the APIs can answer probes during start-up."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.models: dict[str, ServedModel] = {}  # by name
        self._names: list[str] = []  # also of the models that this gateway cannot load; the first is the default
        self.incoming: list[ServedModel] = []  # those of a change under way, which no request can name yet
        self.retiring: list[ServedModel] = []  # those that were replaced or removed, until their last request ends
        self.changed = asyncio.Event()  # set when `ready`, `can_answer` or `models` may have changed
        self.bodies = BodyBudget()
        tracer = None
        if settings.otlp_traces_endpoint:
            from tandem.cluster.gateway.tracing import Tracer, exporter_for  # a gateway without traces loads no SDK

            tracer = Tracer(exporter_for(settings.otlp_traces_endpoint))
        self.shared = Shared(tracer=tracer)
        key = settings.read_api_key()
        self._key_digest = key and hashlib.sha256(key.encode()).digest()
        self._draining = False
        self._refusing = False
        self._parsing = 0  # requests whose model is not known yet

    def serve(self, models: Sequence[ServedModel], names: Sequence[str] = ()) -> None:
        """Give all later requests to these models. The others go on with the requests that they have."""
        self.retiring += [model for model in self.models.values() if model not in models]
        self.incoming = [model for model in self.incoming if model not in models]
        self.models = {model.name: model for model in models}
        self._names = list(names or self.models)
        for model in models:
            model.link.on_change = self.changed.set
        self.changed.set()

    def release(self, model: ServedModel) -> None:
        """Forget an incoming model, or a retiring one that is idle."""
        (self.incoming if model in self.incoming else self.retiring).remove(model)
        model.close()

    @property
    def ready(self) -> bool:
        """One model that can answer is enough, so that a failing one does not take the others out of service."""
        return any(map(self.can_answer, self.models))

    def can_answer(self, name: str) -> bool:
        return name in self.models and self.models[name].link.serving and not self._draining

    def is_unknown(self, name: str) -> bool:
        """Never while the gateway is starting, when it knows no name yet."""
        return bool(self._names) and name not in self._names

    def model(self, name: str | None = None) -> ServedModel:
        """The default one, if there is no name. Enter its `arrival` before the next `await`, or it may be gone."""
        self.served()
        if (name := name or self._names[0]) in self.models:
            return self.models[name]
        if name in self._names:
            raise Unavailable(f"this gateway cannot load the files of model {quote(name)}: see its log")
        raise UnknownModel.among(self._names, name)

    def served(self) -> list[ServedModel]:
        if not self.models:
            raise Unavailable("the server is still starting: try again once it is ready")
        return list(self.models.values())

    def authorize(self, authorization: str | None) -> None:
        """Digests are compared, so the time taken tells neither the key nor its length."""
        if self._key_digest:
            scheme, _, key = (authorization or "").strip().partition(" ")
            digest = hashlib.sha256(key.strip().encode(errors="replace")).digest()
            if not (hmac.compare_digest(digest, self._key_digest) and scheme.lower() == "bearer"):
                self.shared.metrics.requests[Unauthenticated.code] += 1
                raise Unauthenticated("the API key is missing or wrong: send it as 'authorization: Bearer KEY'")

    async def open(self, request: Request, **how: Any) -> Stream:
        """`ServedModel.open` of the model that the request names."""
        with self.counting_refusals(request.request_id):
            model = self._admit(request)
        return await model.open(request, **how)

    async def tokenize(self, request: Request) -> tuple[int, ...]:
        return await self._admit(request).tokenize(request)

    async def status(self, name: str | None = None) -> pb.GetStatusResponse:
        """Of the model with that name, or of all."""
        groups = self.served(), self.incoming, self.retiring
        chosen = [[model for model in group if not name or model.name == name] for group in groups]
        if not any(chosen):
            raise UnknownModel.among(self.models, str(name))
        return await status_of(*chosen)

    async def metrics(self) -> bytes:
        models = self._held()
        overviews = await asyncio.gather(*(overview_of(model, 2) for model in models))
        generations = [
            Generation(
                model.link,
                model.name,
                self.can_answer(model.name),
                len(model.streams),
                model.link.routers_lost,
                overview,
            )
            for model, overview in zip(models, overviews, strict=True)
        ]
        return self.shared.metrics.render(ready=self.ready, generations=generations)

    async def send_last_traces(self, seconds: float) -> None:
        if self.shared.tracer:
            await asyncio.wait([in_thread(self.shared.tracer.close)], timeout=seconds)

    def count_refusal(self, error: RequestError, request_id: str = "") -> None:
        self.shared.count_refusal(error, request_id)

    @contextlib.contextmanager
    def counting_refusals(self, request_id: str = "") -> Iterator[None]:
        """Count a request that is refused before it reaches its model's `open`."""
        try:
            yield
        except RequestError as error:
            self.count_refusal(error, request_id)
            raise

    @contextlib.contextmanager
    def parsing(self) -> Iterator[None]:
        """Count a request while its body is parsed: their number is bounded, and a drain waits for them."""
        most = sum(model.most_arriving for model in self.served())
        self._check_open()
        if self._parsing >= most:
            raise Overloaded(f"{most} requests are already waiting to be taken in: try again later")
        self._parsing += 1
        try:
            yield
        finally:
            self._parsing -= 1

    async def drain(self, delay: float) -> None:
        """Turn not ready, take requests for `delay` seconds more, and return when the last one has ended."""
        self._draining = True
        self.changed.set()
        await asyncio.sleep(delay)
        self._refusing = True
        if streams := sum(len(model.streams) for model in self._held()):
            log.info("finishing %d request(s); signal again to stop now", streams)
        while self._parsing or not all(model.is_idle for model in self._held()):
            await asyncio.sleep(0.05)

    def abandon(self, reason: str) -> None:
        """End every stream with UNAVAILABLE."""
        self._draining = self._refusing = True
        self.changed.set()
        for stream in [stream for model in self._held() for stream in model.streams]:
            stream.fail(Unavailable(f"{reason}: ask again"))

    def _held(self) -> list[ServedModel]:
        return [*self.models.values(), *self.retiring]

    def _admit(self, request: Request) -> ServedModel:
        model = self.model(request.model)
        self._check_open()
        return model

    def _check_open(self) -> None:
        if self._refusing:
            raise Unavailable("this server is shutting down: ask another, or again later")
