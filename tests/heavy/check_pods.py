"""The containers' own commands, environment, user, mounts and probes, each pod on a test host of its own.

The tests share one cluster, and depend on their order.
"""

import os
import shutil
from importlib.metadata import entry_points

import pytest

from tests.deploy.api_server import ApiServer, kuberay_crd
from tests.deploy.caller import BOOST, Caller, Refused
from tests.deploy.hosts import BRIDGE, PROJECT, PYTHON, Host, Network, require_namespaces
from tests.deploy.image import build
from tests.deploy.kubelet import Pod
from tests.deploy.manifests import head_service, pods, render, the
from tests.deploy.tools import run, tool, wait_until

ADDRESSES = {"head": "192.0.2.10", "gateway": "192.0.2.11", "worker": "192.0.2.12", "worker-2": "192.0.2.13"}
SECRETS = {"tandem-secrets": {"auth_token": "a-token-for-ray", "api_key": "a-key-for-clients"}}
REQUEST = {"prompt": "the red fox", "max_tokens": 16, "ignore_eos": True, "seed": 7, "processors": [BOOST]}
SHARED_CACHE = "shared-cache"  # its volume holds the tiny model
# A tiny model on pods of one core. The RayCluster starts with one of them, so Tandem's second worker needs another.
EDITS = (
    ("settings.yaml", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "/cache/tiny"),
    ("settings.yaml", "HuggingFaceTB/SmolLM2-135M-Instruct", "ngram\nkv_cache_tokens: 4096"),
    ("settings.yaml", "threads: 8", "threads: 1"),
    ("workers.yaml", 'cpu: "8"', 'cpu: "1"'),
    ("workers.yaml", "eplicas, value: 2", "eplicas, value: 1"),
)


class Cluster:
    def __init__(self, network, folder):
        self.network, self.folder, self.image = network, folder, build(folder)
        self.objects, self.secrets = render("cpu", (SHARED_CACHE,), EDITS), dict(SECRETS)
        self.hosts = {name: Host(network, name, address) for name, address in ADDRESSES.items()}
        self.caller = Caller(network, ADDRESSES["gateway"], SECRETS["tandem-secrets"]["api_key"])
        self.pods = {}

    def start(self, name):
        manifest = pods(self.objects)[name.partition("-")[0]]
        manifest["metadata"]["name"] = name
        names = {head_service(the(self.objects, "RayCluster")): ADDRESSES["head"]}
        options = {"objects": self.objects, "secrets": self.secrets, "names": names}
        self.pods[name] = Pod(manifest, self.hosts[name], self.image, self.folder, **options).start()
        return self.pods[name]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, request):
    require_namespaces()
    tool("tini")
    if "boost" not in entry_points(group="tandem.logits_processors").names:
        pytest.skip("the example plugin is not installed: pip install ./examples/plugin")
    if any(os.stat(path).st_mode & 0o005 != 0o005 for path in (*PROJECT, *PYTHON)):
        pytest.skip("the pods' user cannot read the checkout or Python: chmod o+rX them")
    folder = tmp_path_factory.mktemp("pods")
    model = shutil.copytree(request.getfixturevalue("tiny_model"), folder / "tandem-models/tiny")
    run("chmod", "-R", "a+rX", model)
    with Network() as network:
        cluster = Cluster(network, folder)
        cluster.start("gateway")  # before the head, as may happen
        cluster.start("head").wait_for()
        yield cluster


def test_a_gateway_without_workers_is_alive_and_not_ready(cluster):
    gateway = cluster.pods["gateway"].wait_for("startupProbe", "livenessProbe")
    assert not gateway.passes("readinessProbe")


def test_once_the_probes_pass_a_request_that_names_the_plugin_is_answered_from_the_worker_pod(cluster):
    cluster.start("worker").wait_for()
    cluster.pods["gateway"].wait_for()
    assert list(cluster.caller.ready_workers().values()) == ["worker"]
    answer = cluster.caller.generate(**REQUEST)
    assert len(answer) == 16 and answer != cluster.caller.generate(**REQUEST | {"processors": []})


def test_the_gateway_wants_the_key_from_the_secret(cluster):
    with pytest.raises(Refused, match="UNAUTHENTICATED"):
        Caller(cluster.network, ADDRESSES["gateway"], "wrong").generate(**REQUEST)


def test_a_worker_without_a_pod_makes_the_autoscaler_ask_for_one(cluster, tmp_path):
    crd, ray_cluster = kuberay_crd(), the(cluster.objects, "RayCluster")
    with ApiServer(tmp_path, cluster.network.enter, BRIDGE) as server:
        server.define(crd)
        for item in (the(cluster.objects, "Namespace"), ray_cluster):
            assert server.create(item) == ""
        for name in ("head", "worker"):
            server.run_pod(cluster.pods[name].manifest, ADDRESSES[name])
        account = cluster.folder / "account"
        account.mkdir()
        shutil.copy(server.certificate, account / "ca.crt")
        (account / "token").write_text(server.token)
        env = {"KUBERNETES_SERVICE_HOST": BRIDGE, "KUBERNETES_SERVICE_PORT_HTTPS": str(server.port)}
        head = cluster.pods["head"].start(1, env, {"/var/run/secrets/kubernetes.io/serviceaccount": account})

        def replicas():
            return server.read(ray_cluster)["spec"]["workerGroupSpecs"][0]["replicas"]

        try:
            wait_until(lambda: replicas() != 1, "a change of replicas", 180, head.log)
            assert replicas() == 2
        finally:
            head.boxes.pop().kill()


def test_a_deleted_worker_pod_leaves_within_its_grace_period_and_another_gives_the_same_answer(cluster):
    answer = cluster.caller.generate(**REQUEST)
    cluster.start("worker-2").wait_for()
    wait_until(lambda: len(cluster.caller.ready_workers()) == 2, "the second worker's start", 400)
    cluster.pods["worker"].delete()
    assert "received SIGTERM" in cluster.pods["worker"].log()
    assert cluster.caller.generate(**REQUEST) == answer
    assert list(cluster.caller.ready_workers().values()) == ["worker-2"]


def test_a_gateway_exits_cleanly_and_its_successor_with_tls_adopts_the_workers(cluster, tmp_path):
    workers, answer = cluster.caller.ready_workers(), cluster.caller.generate(**REQUEST)
    assert cluster.pods["gateway"].delete() == 0

    certificate, key = tmp_path / "tls.crt", tmp_path / "tls.key"
    subject = ["-subj", "/CN=tandem", "-addext", f"subjectAltName=IP:{ADDRESSES['gateway']}"]
    run(tool("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, "-out", certificate, "-keyout", key)
    cluster.secrets["tandem-tls"] = {path.name: path.read_text() for path in (certificate, key)}
    cluster.objects = render("cpu", (SHARED_CACHE, "tls"), EDITS)
    cluster.start("gateway").wait_for()
    caller = Caller(cluster.network, ADDRESSES["gateway"], SECRETS["tandem-secrets"]["api_key"], certificate)
    assert caller.ready_workers() == workers and caller.generate(**REQUEST) == answer
