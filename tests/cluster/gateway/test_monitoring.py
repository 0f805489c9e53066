"""One real server, as a real Prometheus sees it through the dashboard's queries, and as a receiver of OTLP does."""

import json
import re
import subprocess
import threading
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from math import isfinite

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

import tandem
from benchmarks.support import plugins
from benchmarks.support.server import ROOT, Server, until
from tandem.cluster.gateway.gateway import Gateway
from tandem.cluster.settings import Settings
from tandem.protos import inference_pb2 as pb

SECRET = "zebra"
PARENT = "00f067aa0ba902b7"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.requests = []
        self.server = grpc.server(ThreadPoolExecutor(1))
        otlp_grpc.add_TraceServiceServicer_to_server(self, self.server)
        self.url = f"http://127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def Export(self, request, context):
        self.requests.append(request)
        return otlp.ExportTraceServiceResponse()

    def spans(self, trace):
        scopes = (scope for request in self.requests for each in request.resource_spans for scope in each.scope_spans)
        return [span for scope in scopes for span in scope.spans if span.trace_id.hex() == f"{trace:032x}"]

    def trace(self, trace):
        """Its spans by name, once the last has come."""
        until(lambda: any(span.parent_span_id.hex() == PARENT for span in self.spans(trace)), "the trace", 30)
        return {span.name: span for span in self.spans(trace)}


def traceparent(trace, sampled=True):
    return "traceparent", f"00-{trace:032x}-{PARENT}-0{int(sampled)}"


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


def slow(seconds):
    return [pb.Processor(name="faulty", params_json=json.dumps({"seconds": seconds}))]


@pytest.fixture(scope="module")
def collector():
    yield (collector := Collector())
    collector.server.stop(0)


@pytest.fixture(scope="module")
def server(tiny_model, collector):
    flags = ("--served-model-name", "tiny", "--max-sequences", 1, "--threads", 1, "--kv-cache-tokens", 4096)
    flags += ("--self-draft", "off", "--heartbeat-timeout", 120, "--otlp-traces-endpoint", collector.url)
    with Server("--model", tiny_model, *flags, *plugins.FLAGS, env={"OTEL_BSP_SCHEDULE_DELAY": "50"}) as running:
        yield running


def test_a_grpc_request_joins_its_callers_trace_and_its_wait_in_the_queue_shows(server, collector):
    asked = {"prompt": SECRET, "max_tokens": 5, "ignore_eos": True, "draft_tokens": 0}
    holder = server.stub.GenerateStream(pb.GenerateRequest(**asked | {"max_tokens": 400}, processors=slow(0.05)))
    next(holder)
    waiting = server.stub.Generate.future(pb.GenerateRequest(**asked, stop=[SECRET]), metadata=[traceparent(1)])
    until(lambda: server.status().queued_requests)
    threading.Event().wait(0.3)
    holder.cancel()
    answer, spans = waiting.result(), collector.trace(1)
    root, attempt, queue = spans["text_completion tiny"], spans["attempt"], spans["queue"]
    assert {name for name in spans if spans[name].parent_span_id == root.span_id} == {"preprocess", "attempt"}
    assert {name for name in spans if spans[name].parent_span_id == attempt.span_id} == {"queue", "prefill", "decode"}
    assert attributes(attempt) == {"tandem.attempt.outcome": "finished", "tandem.worker.id": answer.worker_id}
    expected = {"gen_ai.usage.output_tokens": 5, "gen_ai.response.id": answer.request_id, "tandem.status": "OK"}
    assert attributes(root).items() >= expected.items()
    waited = (queue.end_time_unix_nano - queue.start_time_unix_nano) / 1e9
    assert 0.3 <= waited <= attributes(root)["tandem.time_to_first_token"]
    assert server.metric("tandem_model_queue_time_seconds_sum", model="tiny") >= waited - 0.01
    assert server.metric("tandem_model_queue_time_seconds_count", model="tiny") == 2


def test_an_http_request_joins_its_trace_and_an_unsampled_one_is_left_out(server, collector):
    body = json.dumps({"messages": [{"role": "user", "content": SECRET}], "max_tokens": 3}).encode()
    for header in (traceparent(2, sampled=False), ("traceparent", SECRET), traceparent(3)):
        headers = dict([header, ("content-type", "application/json")])
        OPENER.open(urllib.request.Request(f"{server.http}/v1/chat/completions", body, headers)).close()
    assert "chat tiny" in collector.trace(3)
    assert not collector.spans(2)


def test_no_span_holds_a_clients_text_though_its_error_does(server, collector):
    early = pb.GenerateRequest(prompt="a", processors=[pb.Processor(name=SECRET)])
    late = pb.GenerateRequest(prompt=SECRET, regex=SECRET, allowed_token_ids=[1])
    for trace, request, said in ((4, early, SECRET), (5, late, "no token")):
        with pytest.raises(grpc.RpcError, match=said):
            server.stub.Generate(request, metadata=[traceparent(trace)])
        span = collector.trace(trace)["text_completion tiny"]
        assert (span.status.code, span.status.message) == (span.status.STATUS_CODE_ERROR, "")
        assert attributes(span)["error.type"] == "INVALID_ARGUMENT"
    assert SECRET.encode() not in b"".join(request.SerializeToString() for request in collector.requests)


def test_traces_are_off_by_default_and_a_url_with_a_path_is_http(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert Gateway(Settings()).shared.tracer is None
    posted = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posted[self.path] = self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as receiver:
        threading.Thread(target=receiver.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{receiver.server_port}/v1/traces"
        tracer = Gateway(Settings(otlp_traces_endpoint=url)).shared.tracer
        tracer.refused("tiny", tandem.Request(prompt="a"), {}, 1.0, "UNAVAILABLE")
        tracer.close()
    [spans] = otlp.ExportTraceServiceRequest.FromString(posted["/v1/traces"]).resource_spans
    assert attributes(spans.resource)["service.name"] == "tandem"
    with pytest.raises(tandem.StartupError, match="otlp_traces_endpoint: must be like http://HOST:4317"):
        Settings.load({"otlp_traces_endpoint": "collector:4317"})


def test_prometheus_answers_each_of_the_dashboards_queries_with_data(server, tool, tmp_path):
    job = {"job_name": "tandem", "static_configs": [{"targets": [server.http.removeprefix("http://")]}]}
    (tmp_path / "prometheus.yml").write_text(
        json.dumps({"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]})
    )
    dashboard = json.loads((ROOT / "deploy/grafana/tandem.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        queries.append(f'count by ({label}) ({series} and on ({label}) {{{label}!="", __name__=~"tandem_.+"}})')
    assert len(queries) > 20

    def has_data(query):
        for name, value in {"$job": "tandem", "$model": "tiny", "$__rate_interval": "1m"}.items():
            query = query.replace(name, value)
        with OPENER.open(f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}") as reply:
            results = json.load(reply)["data"]["result"]
        return results and all(isfinite(float(result["value"][1])) for result in results)

    def all_have_data():
        with tandem.Client(server.grpc) as client:
            client.generate("1, 2," * 9, max_tokens=20, regex="(1, 2, )+", prediction="1, 2, " * 9, draft_tokens=2)
        queries[:] = [query for query in queries if not has_data(query)]
        return not queries

    log = tmp_path / "log"
    command = [tool("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with (
        log.open("w") as file,
        subprocess.Popen([*command, "--web.listen-address=127.0.0.1:0"], cwd=tmp_path, stderr=file) as prometheus,
    ):
        try:
            until(lambda: "Server is ready" in log.read_text(), "Prometheus", 60)
            address = re.search(r'"Listening on" address=(\S+)', log.read_text())[1]
            until(all_have_data, queries, 60)
        finally:
            prometheus.kill()
