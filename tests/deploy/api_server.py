"""A real kube-apiserver on a real etcd, with no controllers: it stores and validates, and runs nothing."""

import json
import os
import secrets
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from tests.deploy.tools import run, tool, wait_until


def kuberay_crd():
    """The RayCluster CustomResourceDefinition, which is KubeRay's and not part of this project."""
    if not os.environ.get("KUBERAY_CRD"):
        pytest.skip("KUBERAY_CRD does not name the file of KubeRay's RayCluster definition (ray.io_rayclusters.yaml)")
    return yaml.load(Path(os.environ["KUBERAY_CRD"]).read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def collection(item):
    group = "/api/v1" if item["apiVersion"] == "v1" else f"/apis/{item['apiVersion']}"
    namespace = f"/namespaces/{item['metadata']['namespace']}" if "namespace" in item["metadata"] else ""
    return f"{group}{namespace}/{item['kind'].lower().replace('policy', 'policie')}s"


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class ApiServer(ExitStack):
    """On loopback, or at `address` in the network namespace that the command prefix `enter` enters."""

    def __init__(self, folder, enter=(), address="127.0.0.1"):
        super().__init__()
        self.folder, self.enter, self.address, self.token = folder, enter, address, secrets.token_hex(16)
        self.certificate = folder / "apiserver.crt"
        self._store, self._peer, self.port = free_ports(3)

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def _start(self):
        folder, key = self.folder, self.folder / "accounts.key"
        store, peer = (f"http://127.0.0.1:{port}" for port in (self._store, self._peer))
        run(tool("openssl"), "genrsa", "-out", key, "2048")
        (folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        etcd = {"data-dir": folder / "etcd", "listen-client-urls": store, "advertise-client-urls": store}
        etcd |= {"listen-peer-urls": peer, "initial-advertise-peer-urls": peer, "initial-cluster": f"default={peer}"}
        server = {
            "etcd-servers": store,
            "cert-dir": folder,
            "bind-address": self.address,
            "advertise-address": self.address,
            "secure-port": self.port,
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "198.51.100.0/24",
            "token-auth-file": folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": "tests",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "disable-admission-plugins": "ServiceAccount",  # a controller makes the accounts that it looks for
        }
        log = self.enter_context((folder / "log").open("w"))
        for program, flags in (("etcd", etcd), ("kube-apiserver", server)):
            words = [*self.enter, tool(program), *(f"--{flag}={value}" for flag, value in flags.items())]
            self.callback(self.enter_context(subprocess.Popen(words, stdout=log, stderr=log)).kill)
        wait_until(lambda: self.call("GET", "/readyz")[0] == 200, "the API server's start", 180, self.log)

    def log(self):
        return (self.folder / "log").read_text()[-3000:]

    def call(self, method, path, body=None):
        """The status, the body and the warnings of the answer."""
        words = [*self.enter, tool("curl"), "--silent", "--noproxy", "*", "--cacert", self.certificate]
        words += ["--request", method, "--header", f"Authorization: Bearer {self.token}", "--max-time", "60"]
        words += ["--write-out", "%{stderr}%{http_code} %header{warning}"]
        words += ["--json", "@-"] if body else []
        url = f"https://{self.address}:{self.port}{path}"
        done = subprocess.run([*words, url], input=json.dumps(body), capture_output=True, text=True)
        status, _, warnings = done.stderr.partition(" ")
        return int(status), done.stdout, warnings

    def create(self, item, dry_run=False):
        """The server's objection to `item`: an error, a warning, or ''."""
        query = "?fieldValidation=Strict" + "&dryRun=All" * dry_run
        status, body, warnings = self.call("POST", collection(item) + query, item)
        return warnings if status == 201 else f"{status} {body}"

    def read(self, item):
        return json.loads(self.call("GET", f"{collection(item)}/{item['metadata']['name']}")[1])

    def define(self, crd):
        status, body, _ = self.call("POST", collection(crd), crd)
        assert status == 201, body
        wait_until(lambda: self.call("GET", "/apis/ray.io/v1/rayclusters")[0] == 200, "the CRD's start", 120, self.log)

    def run_pod(self, pod, address):
        """Record `pod` as a kubelet would once it runs."""
        assert self.create(pod) == ""
        stored = self.read(pod)
        state = {"state": {"running": {}}, "ready": True, "restartCount": 0, "imageID": ""}
        containers = [{"name": each["name"], "image": each["image"], **state} for each in pod["spec"]["containers"]]
        stored["status"] |= {"phase": "Running", "podIP": address, "containerStatuses": containers}
        status, body, _ = self.call("PUT", f"{collection(pod)}/{pod['metadata']['name']}/status", stored)
        assert status == 200, body
