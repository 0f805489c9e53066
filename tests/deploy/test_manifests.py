"""What an API server does not check: that the manifests agree with each other, with Tandem and with KubeRay's rules."""

import ipaddress
import re

import pytest
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

import tandem
from tandem.cluster.settings import Settings
from tests.deploy.image import stages
from tests.deploy.manifests import COMPONENTS, OVERLAYS, of_kind, pods, render, settings, the
from tests.deploy.tools import CHECKOUT

RAY_DRAIN_SECONDS = 30


@pytest.fixture(params=OVERLAYS)
def objects(request):
    return render(request.param)


def selects(selector, pod):
    labels = pod["metadata"]["labels"]
    expressions = selector.get("matchExpressions", [])
    assert all(expression["operator"] == "In" for expression in expressions)
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(expression["key"]) in expression["values"] for expression in expressions
    )


def allows(objects, pod, direction, peer, port):
    """Whether the NetworkPolicies let a TCP connection pass. `peer` is a pod of the namespace, or an address."""

    def names(entry):
        if "podSelector" in entry:
            return isinstance(peer, dict) and selects(entry["podSelector"], peer)
        ranges = [entry["ipBlock"]["cidr"], *entry["ipBlock"]["except"]]
        holds = [isinstance(peer, str) and ipaddress.ip_address(peer) in ipaddress.ip_network(r) for r in ranges]
        return holds[0] and not any(holds[1:])

    side = {"ingress": "from", "egress": "to"}[direction]
    policies = [policy["spec"] for policy in of_kind(objects, "NetworkPolicy")]
    policies = [p for p in policies if selects(p["podSelector"], pod) and direction.title() in p["policyTypes"]]
    return not policies or any(
        (side not in rule or any(map(names, rule[side])))
        and ("ports" not in rule or {"protocol": "TCP", "port": port} in rule["ports"])
        for policy in policies
        for rule in policy.get(direction, [])
    )


def test_rays_autoscaler_sees_one_worker_or_stage_in_each_pod_and_none_on_the_head(objects):
    models = Settings(**settings(objects)).served().values()
    cluster = the(objects, "RayCluster")
    head, workers = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"].values()
    assert head["resources"]["CPU"] == 0
    for wanted in models:
        assert workers["resources"]["CPU"] == wanted.threads
        assert workers["resources"].get("GPU", 0) == {"cpu": 0, "cuda": wanted.worker_gpus}[wanted.device]
    least = [wanted.workers * wanted.pipeline_parallel_size for wanted in models]
    most = [wanted.max_workers * wanted.pipeline_parallel_size for wanted in models]
    replacement = max(most) if len(models) > 1 else 0
    assert (workers["min_workers"], workers["max_workers"]) == (sum(least), sum(most) + replacement)


def test_the_ray_cluster_keeps_the_rules_that_kuberay_checks_and_its_schema_does_not(objects):
    spec = the(objects, "RayCluster")["spec"]
    assert tuple(map(int, spec["rayVersion"].split("."))) >= (2, 53)  # tokens, and probes that need no wget
    assert spec["enableInTreeAutoscaling"] and "enableK8sTokenAuth" not in spec["authOptions"]
    assert not {"networkPolicy", "tlsOptions", "historyServerOptions"} & set(spec)  # behind feature gates
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        assert group.get("minReplicas", 0) <= group.get("replicas", 0) <= group.get("maxReplicas", 0)
        assert "resources" not in group and "labels" not in group["rayStartParams"]
        assert group["template"]["spec"].get("restartPolicy", "Never") == "Never"
        variables = {entry["name"] for entry in group["template"]["spec"]["containers"][0].get("env", [])}
        assert not variables & {"RAY_enable_autoscaler_v2", "RAY_REDIS_ADDRESS", "REDIS_USERNAME"}


def test_the_ray_version_is_the_one_that_the_image_installs(objects):
    pinned = re.search(r"^ray==(\S+)", (CHECKOUT / "constraints.txt").read_text(), re.MULTILINE)[1]
    assert the(objects, "RayCluster")["spec"]["rayVersion"] == pinned


def test_every_container_has_the_one_image_its_user_and_a_memory_limit(objects):
    user = dict(stages()["final"])["USER"]
    for pod in pods(objects).values():
        assert "{runAsUser}:{runAsGroup}".format(**pod["spec"]["securityContext"]) == user
        for container in pod["spec"]["containers"]:
            assert container["image"] == f"registry.example.com/tandem:{tandem.__version__}"
            assert container["resources"]["requests"]["memory"] == container["resources"]["limits"]["memory"]


def test_a_change_of_settings_restarts_the_ray_cluster_as_well_as_the_gateways():
    before, after = render("cpu"), render("cpu", edits=(("settings.yaml", "1.7B", "360M"),))
    for kind in ("RayCluster", "Deployment"):
        assert the(before, kind)["spec"] != the(after, kind)["spec"]
    assert the(after, "RayCluster")["spec"]["upgradeStrategy"] == the(after, "Deployment")["spec"]["strategy"]


def test_with_two_models_a_change_of_settings_restarts_nothing():
    before, after = render("two-models"), render("two-models", edits=(("settings.yaml", "1.7B", "360M"),))
    assert [old["kind"] for old, new in zip(before, after, strict=True) if old != new] == ["ConfigMap"]
    mounts = pods(after)["gateway"]["spec"]["containers"][0]["volumeMounts"]
    assert not any("subPath" in mount for mount in mounts)  # the kubelet would never update such a file


def test_the_evictions_that_a_budget_allows_leave_one_split_worker_whole():
    objects = render("split")
    wanted, pod = Settings(**settings(objects)), pods(objects)["worker"]
    budgets = [budget["spec"] for budget in of_kind(objects, "PodDisruptionBudget")]
    [kept] = (budget["minAvailable"] for budget in budgets if selects(budget["selector"], pod))
    assert wanted.pipeline_parallel_size > 1
    assert 0 < wanted.workers * wanted.pipeline_parallel_size - kept < wanted.workers


def test_the_gateways_variables_are_settings_and_its_grace_period_outlasts_the_drain(objects):
    head, worker, gateway = (pod["spec"] for pod in pods(objects).values())
    env = {entry["name"]: entry.get("value", "secret") for entry in gateway["containers"][0]["env"]}
    given = {name[7:].lower(): value for name, value in env.items() if re.match("TANDEM_(?!CONFIG)", name)}
    wanted = Settings(**given)
    assert gateway["terminationGracePeriodSeconds"] > wanted.drain_delay + wanted.drain_timeout + 10
    assert min(head["terminationGracePeriodSeconds"], worker["terminationGracePeriodSeconds"]) > RAY_DRAIN_SECONDS


def test_secrets_are_only_referred_to(objects):
    assert not of_kind(objects, "Secret")
    for pod in pods(objects).values():
        for entry in (entry for container in pod["spec"]["containers"] for entry in container["env"]):
            assert ("secretKeyRef" in entry.get("valueFrom", {})) == entry["name"].endswith(("_TOKEN", "_KEY"))


def test_the_service_leads_to_the_gateways_ports_and_each_role_has_one_budget(objects):
    service, roles = the(objects, "Service")["spec"], pods(objects)
    assert [role for role, pod in roles.items() if selects({"matchLabels": service["selector"]}, pod)] == ["gateway"]
    ports = {port["name"]: port["containerPort"] for port in roles["gateway"]["spec"]["containers"][0]["ports"]}
    assert [ports[port["targetPort"]] for port in service["ports"]] == [Settings().port, Settings().http_port]
    for pod in roles.values():
        assert sum(selects(budget["spec"]["selector"], pod) for budget in of_kind(objects, "PodDisruptionBudget")) == 1


def test_rays_ports_are_open_to_tandems_pods_alone(objects):
    roles, stranger = pods(objects), {"metadata": {"labels": {"app": "other"}}}
    for role, pod in roles.items():
        for port in (6379, 8265, 10001, 10002, 52365, 8000, 50051):
            for peer in roles.values():
                assert allows(objects, peer, "egress", pod, port) and allows(objects, pod, "ingress", peer, port)
            for peer in (stranger, "203.0.113.1"):
                assert allows(objects, pod, "ingress", peer, port) == (role == "gateway" and port in (8000, 50051))


def test_pods_reach_dns_the_hub_and_the_api_server_as_their_role_needs(objects):
    for role, pod in pods(objects).items():
        assert allows(objects, pod, "egress", "10.96.0.10", 53)
        assert allows(objects, pod, "egress", "203.0.113.1", 443)
        assert allows(objects, pod, "egress", "10.96.0.1", 443) == (role == "head")
        assert not allows(objects, pod, "egress", "169.254.0.1", 80)


@pytest.mark.parametrize(
    "edits", [(), (("kustomization.yaml", "# - ../../components/shared", "- ../../components/pod"),)]
)
def test_the_default_needs_no_storage_class(edits):
    objects = render("cpu", edits=edits)
    assert not of_kind(objects, "PersistentVolumeClaim") and "claimName" not in str(objects)


def test_with_the_shared_cache_gateways_and_workers_mount_one_claim():
    objects = render("cpu", COMPONENTS)
    shared = {
        "name": "models",
        "persistentVolumeClaim": {"claimName": the(objects, "PersistentVolumeClaim")["metadata"]["name"]},
    }
    assert all(shared in pods(objects)[role]["spec"]["volumes"] for role in ("gateway", "worker"))
