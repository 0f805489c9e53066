"""How `tandem serve` starts, authenticates clients, and ends."""

import os
import signal
import socket
import ssl
import subprocess
import urllib.request

import grpc
import psutil
import pytest

from benchmarks.support import free_engine
from benchmarks.support.free_engine import ask, expected
from benchmarks.support.server import TIMEOUT, Server, until, whole
from tandem.protos import inference_pb2 as pb

KEY = "open-sesame"


def startup_error(*arguments, env=None):
    """The one error line of a server that must not start."""
    server = Server(*arguments, env=env)
    try:
        assert server.process.wait(TIMEOUT) == 1, server.log()
    finally:
        server.stop()
    *progress, error = server.log().splitlines()
    assert error.startswith("Error: "), server.log()
    assert all(" INFO " in line for line in progress), server.log()
    assert server.processes() == []
    return error


@pytest.mark.parametrize("flag", ["--port", "--http-port"])
def test_a_port_in_use_ends_start_up_with_one_line(flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        assert f":{port} (address already in use): choose another {flag} " in startup_error(flag, port)


def test_a_wrong_model_name_ends_start_up_with_one_line():
    assert "'no-such/model' is not a folder" in startup_error("--model", "no-such/model", env={"HF_HUB_OFFLINE": "1"})


def test_a_class_that_is_no_engine_ends_start_up_before_the_model_is_looked_at():
    assert "def step(self)" in startup_error("--model", "no-such/model", "--engine", "fractions:Fraction")


def test_a_draft_with_another_tokenizer_ends_start_up_with_one_line(tiny_model, tmp_path):
    from tandem.testing.tiny_model import write_tiny_model

    tokenizer = write_tiny_model(tmp_path) / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<|start|>", "<|begin|>"))
    assert "has another tokenizer" in startup_error("--model", tiny_model, "--draft", tmp_path)


def test_too_little_memory_ends_start_up_with_one_line(tiny_model):
    assert "memory" in startup_error("--model", tiny_model, "--kv-cache-tokens", 10**12)


def test_a_ray_that_keeps_timing_out_ends_start_up_with_one_line(tiny_model):
    assert "Ray did not start" in startup_error("--model", tiny_model, env={"RAY_gcs_server_port_wait_time_s": "0"})


def test_a_certificate_that_is_none_ends_start_up_with_one_line(tmp_path):
    (tmp_path / "empty").touch()
    assert "must be a PEM certificate" in startup_error(
        "--tls-cert", tmp_path / "empty", "--tls-key", tmp_path / "empty"
    )


def test_ctrl_c_while_ray_starts_leaves_no_process_and_no_file(tiny_model):
    server = Server("--model", tiny_model)
    try:
        until(lambda: "private Ray" in server.log() and len(server.processes()) > 2)
        [watchdog] = psutil.Process(server.process.pid).children()
        folder = watchdog.environ()["HOME"]
        assert os.path.exists(folder)
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(TIMEOUT) == 0
    finally:
        server.stop()
    assert (server.processes(), os.path.exists(folder), "Traceback" in server.log()) == ([], False, False)


def test_both_ports_want_tls_and_the_key_and_sigterm_finishes_the_streams(tiny_model, tmp_path, tool):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    subject = ["-subj", "/CN=tandem", "-addext", "subjectAltName=IP:127.0.0.1"]
    new_key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", key]
    subprocess.run([tool("openssl"), "req", "-x509", *new_key, *subject, "-out", cert], check=True, capture_output=True)
    (tmp_path / "api-key").write_text(f"{KEY}\n")
    flags = ("--tls-cert", cert, "--tls-key", key, "--api-key-file", tmp_path / "api-key", "--drain-timeout", TIMEOUT)
    credentials, keyed = grpc.ssl_channel_credentials(cert.read_bytes()), [("authorization", f"Bearer {KEY}")]
    with Server("--model", tiny_model, "--engine", free_engine.NAME, *flags, credentials=credentials) as server:
        for wrong in ([], [("authorization", "Bearer open")], [("authorization", f"Basic {KEY}")]):
            for call, request in (
                (server.stub.Generate, ask()),
                (server.stub.Tokenize, pb.TokenizeRequest(prompt="a")),
                (server.stub.ListProcessors, pb.ListProcessorsRequest()),
                (server.stub.GetStatus, pb.GetStatusRequest()),
            ):
                assert call.future(request, metadata=wrong).code() == grpc.StatusCode.UNAUTHENTICATED
            assert server.stub.GenerateStream(ask(), metadata=wrong).code() == grpc.StatusCode.UNAUTHENTICATED
        with grpc.insecure_channel(server.grpc) as plain:
            assert plain.unary_unary("/grpc.health.v1.Health/Check").future(b"").code() == grpc.StatusCode.UNAVAILABLE
        https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=cert))
        assert (
            urllib.request.build_opener(urllib.request.ProxyHandler({}), https).open(f"{server.http}/readyz").status
            == 200
        )
        assert server.is_healthy()

        short, holder = (server.stub.GenerateStream(ask(20, pace=pace), metadata=keyed) for pace in (0.1, 100))
        first, _ = next(short), next(holder)
        server.process.send_signal(signal.SIGTERM)
        until(lambda: not server.is_healthy(), "NOT_SERVING")
        until(lambda: server.stub.Generate.future(ask(), metadata=keyed).code() == grpc.StatusCode.UNAVAILABLE)
        assert whole([first, *short]).choices[0].token_ids == expected([5], 20)
        assert server.process.poll() is None
        holder.cancel()
        assert server.process.wait(TIMEOUT) == 0
        assert server.processes() == []
        assert KEY not in server.log()
