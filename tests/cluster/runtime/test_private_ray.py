import ipaddress
import os
import re
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from benchmarks.support import free_engine
from benchmarks.support.server import ROOT, Server, isolated

# Besides loopback, the namespace has an address and a default route that lead nowhere: Ray takes them if it may.
DEAD_END = "ip link add out type veth peer name nowhere && ip address add 192.0.2.2/24 dev out && ip link set out up"
DEAD_END += " && ip link set nowhere up && ip route add default via 192.0.2.1"
SCENARIO = """
import sys
from benchmarks.support import free_engine
from benchmarks.support.server import Server
with Server("--model", sys.argv[1], "--engine", free_engine.NAME) as server:
    assert server.stub.Generate(free_engine.ask()).usage.completion_tokens == 5
"""


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_the_private_ray_listens_on_and_connects_to_loopback_only(tiny_model, tmp_path, tool):
    namespace = isolated() or pytest.skip("this user cannot make namespaces")
    calls = "trace=connect,bind,listen,sendto,sendmmsg"
    trace = [tool("strace"), "--seccomp-bpf", "-f", "-yy", "-s", "0", "-e", calls, "-o", tmp_path / "trace"]
    plain = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    command = [*namespace, "sh", "-c", f'{DEAD_END} && "$@"', "sh", *trace, sys.executable, "-c", SCENARIO, tiny_model]
    done = subprocess.run(command, cwd=ROOT, env=plain, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = (tmp_path / "trace").read_text().splitlines()
    sent = [line for line in lines if "bind(" not in line]
    reached = {found for line in sent for found in re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', line)}
    listened = [found for line in lines for found in re.findall(r"listen\(\d+<TCP(?:v6)?:\[\[?(.+?)\]?:\d+\]>", line)]
    assert reached and len(listened) >= 6  # two APIs, Ray's head and node, the router, the worker
    assert [address for address in {*reached, *listened} if not is_loopback(address)] == []


@pytest.mark.parametrize("name", ["raylet", "gcs_server"])
def test_losing_a_process_of_the_private_ray_ends_the_server_with_one_line_and_leaves_nothing(tiny_model, name):
    with Server("--model", tiny_model, "--engine", free_engine.NAME) as server:
        call = server.stub.GenerateStream(free_engine.ask(2, pace=100))
        next(call)
        [process] = [process for process in server.processes() if process.name() == name]
        folder, before = Path(process.environ()["HOME"]), len(server.log())
        process.kill()
        assert server.process.wait(20) == 1
        assert call.code() == grpc.StatusCode.UNAVAILABLE
        [line] = [line for line in server.log()[before:].splitlines() if not re.search(" (INFO|WARNING) ", line)]
        assert line.startswith(f"Error: the private Ray is lost, because its {name} ended")
        assert (server.processes(), folder.exists()) == ([], False)
