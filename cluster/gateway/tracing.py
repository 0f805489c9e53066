"""OpenTelemetry traces. A request's spans are made when it ends, from the times that its stream noted.

No span holds a client's text but its `request_id` and its `tracestate`. An error is given by its status code alone,
since a message may quote the prompt.
"""

import logging
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

import tandem
from tandem.cluster.gateway.stream import AttemptTimes, Stream
from tandem.workers.request import Request

_SAMPLING = ("max_tokens", "temperature", "top_k", "top_p", "frequency_penalty", "presence_penalty")


def exporter_for(endpoint: str) -> SpanExporter:
    """OTLP over HTTP for a URL with a path, else over gRPC."""
    url = urlsplit(endpoint)
    if url.path.strip("/"):
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as OverHttp

        return OverHttp(endpoint)
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc

    return OverGrpc(url.netloc, insecure=url.scheme != "https")


class Tracer:
    """It has a provider of its own, and leaves the process's global one to Ray and to plugins."""

    def __init__(self, exporter: SpanExporter) -> None:
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)  # it logs a client's malformed header
        ours = Resource.create({"service.name": "tandem", "service.version": tandem.__version__})
        self._provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("tandem", tandem.__version__)
        self._propagator = TraceContextTextMapPropagator()

    def refused(self, model: str, request: Request, headers: Mapping[str, Any], arrived: float, code: str) -> None:
        _end(self._start(model, request, headers, arrived), time.monotonic(), code)

    def closed(self, model: str, stream: Stream, headers: Mapping[str, Any]) -> None:
        now, usage = time.monotonic(), stream.progress.usage
        span = self._start(model, stream.job.request, headers, stream.arrived)
        if span.is_recording():
            span.set_attributes(
                {
                    "gen_ai.usage.input_tokens": usage.prompt_tokens,
                    "gen_ai.usage.output_tokens": usage.completion_tokens,
                    "tandem.cached_tokens": usage.cached_tokens,
                    "tandem.drafted_tokens": usage.drafted_tokens,
                    "tandem.accepted_tokens": usage.accepted_tokens,
                    "tandem.migrations": usage.migrations,
                    "tandem.resumes": usage.resumes,
                }
            )
            if stream.first_token_at:
                span.set_attribute("tandem.time_to_first_token", stream.first_token_at - stream.arrived)
            self._child(span, "preprocess", stream.arrived).end(_nanoseconds(stream.prepared))
            for attempt in stream.attempts:
                self._add_attempt(span, attempt)
        _end(span, now, stream.code)

    def close(self) -> None:
        """Send the spans that are left. It blocks while the collector does not answer."""
        self._provider.shutdown()

    def _start(self, model: str, request: Request, headers: Mapping[str, Any], arrived: float) -> trace.Span:
        operation = "chat" if request.messages else "text_completion"
        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "tandem",
            "gen_ai.request.model": model,
            "gen_ai.request.choice.count": request.n,
            "gen_ai.response.id": request.request_id or None,
            **{f"gen_ai.request.{name}": getattr(request, name) for name in _SAMPLING},
        }
        return self._tracer.start_span(
            f"{operation} {model}",
            self._propagator.extract(headers, Context()),
            trace.SpanKind.SERVER,
            {name: value for name, value in attributes.items() if value is not None},
            start_time=_nanoseconds(arrived),
        )

    def _add_attempt(self, parent: trace.Span, times: AttemptTimes) -> None:
        span = self._child(parent, "attempt", times.submitted)
        span.set_attribute("tandem.attempt.outcome", times.outcome)
        if times.worker_id:
            span.set_attribute("tandem.worker.id", times.worker_id)
            edges = times.submitted, times.placed, times.first_token or times.ended, times.ended
            for place, name in enumerate(("queue", "prefill", "decode")[: 3 if times.first_token else 2]):
                self._child(span, name, edges[place]).end(_nanoseconds(edges[place + 1]))
        span.end(_nanoseconds(times.ended))

    def _child(self, parent: trace.Span, name: str, began: float) -> trace.Span:
        return self._tracer.start_span(name, trace.set_span_in_context(parent), start_time=_nanoseconds(began))


def _end(span: trace.Span, moment: float, code: str) -> None:
    span.set_attribute("tandem.status", code)
    if code not in ("OK", "CANCELLED"):
        span.set_attribute("error.type", code)
        span.set_status(trace.StatusCode.ERROR)
    span.end(_nanoseconds(moment))


def _nanoseconds(moment: float) -> int:
    """From `time.monotonic` to Unix time."""
    return time.time_ns() - round((time.monotonic() - moment) * 1e9)
