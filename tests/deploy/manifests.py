"""The manifests as kustomize renders them, and the pods that Kubernetes and KubeRay would make of them."""

import copy
import functools
import shutil
import tempfile
from pathlib import Path

import yaml

from tests.deploy.tools import CHECKOUT, run, tool

OVERLAYS = ["cpu", "gpu", "two-models", "split"]
COMPONENTS = ("tls", "shared-cache")


@functools.cache
def render(overlay, components=(), edits=()):
    """The objects of an overlay, with components switched on and (file, old, new) edits made, as a user would."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(CHECKOUT / "deploy/kubernetes", f"{scratch}/kubernetes"), "overlays", overlay)
        switches = [("kustomization.yaml", f"# - ../../components/{c}", f"- ../../components/{c}") for c in components]
        for name, old, new in (*switches, *edits):
            text = (folder / name).read_text()
            assert old in text, f"{name} does not hold {old!r}"
            (folder / name).write_text(text.replace(old, new))
        return tuple(yaml.safe_load_all(run(tool("kustomize"), "build", folder)))


def of_kind(objects, kind):
    return [item for item in objects if item["kind"] == kind]


def the(objects, kind):
    (item,) = of_kind(objects, kind)
    return item


def settings(objects):
    return yaml.safe_load(the(objects, "ConfigMap")["data"]["settings.yaml"])


def pods(objects):
    """One pod of each role."""
    cluster, deployment = the(objects, "RayCluster"), the(objects, "Deployment")
    (workers,) = cluster["spec"]["workerGroupSpecs"]
    return {
        "head": _ray_pod(cluster, cluster["spec"]["headGroupSpec"], "head"),
        "worker": _ray_pod(cluster, workers, "worker"),
        "gateway": _pod(deployment, deployment["spec"]["template"], "gateway"),
    }


def head_service(cluster):
    return f"{cluster['metadata']['name']}-head-svc"


def _pod(owner, template, role):
    pod = {"apiVersion": "v1", "kind": "Pod", **copy.deepcopy(template)}
    pod["metadata"] |= {"name": role, "namespace": owner["metadata"]["namespace"]}
    return pod


def _ray_pod(cluster, group, role):
    """What KubeRay 1.7 adds to a group's template (its common/pod.go), as far as these manifests depend on it."""
    pod, name, spec = _pod(cluster, group["template"], role), cluster["metadata"]["name"], cluster["spec"]
    group_name = group.get("groupName", "headgroup")
    pod["metadata"]["labels"] |= {"ray.io/cluster": name, "ray.io/node-type": role, "ray.io/group": group_name}
    pod["spec"]["restartPolicy"] = "Never"
    (container,) = pod["spec"]["containers"]
    address = f"{'127.0.0.1' if role == 'head' else head_service(cluster)}:6379"

    limits = container["resources"]["limits"]
    flags = {"metrics-export-port": 8080, "dashboard-agent-listen-port": 52365, "memory": _bytes(limits["memory"])}
    flags |= {flag: limits[key] for flag, key in (("num-cpus", "cpu"), ("num-gpus", "nvidia.com/gpu")) if key in limits}
    flags |= group["rayStartParams"]
    start = "ray start --head --no-monitor" if role == "head" else f"ray start --address={address}"
    start += "".join(f" --{flag}={value}" for flag, value in flags.items())
    container |= {"command": ["/bin/bash", "-c", "--"], "args": [f"ulimit -n 65536; {start} --block"]}
    for probe in ("livenessProbe", "readinessProbe"):
        container.setdefault(probe, {"httpGet": {"path": "/api/healthz", "port": 52365}})

    token = {"secretKeyRef": {"name": spec["authOptions"]["secretName"], "key": "auth_token"}}
    auth = [*_env(RAY_AUTH_MODE=spec["authOptions"]["mode"]), {"name": "RAY_AUTH_TOKEN", "valueFrom": token}]
    container["env"] = [
        *container.get("env", []),
        *auth,
        *_env(RAY_ADDRESS=address, RAY_CLUSTER_NAME=name, RAY_NODE_TYPE_NAME=group_name),
        *_env(RAY_USAGE_STATS_KUBERAY_IN_USE="1"),
        {"name": "RAY_CLOUD_INSTANCE_ID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
    ]
    container["volumeMounts"].append({"name": "shared-mem", "mountPath": "/dev/shm"})
    pod["spec"]["volumes"].append({"name": "shared-mem", "emptyDir": {"medium": "Memory"}})
    if role == "head":
        _add_autoscaler(cluster, pod, auth)
    return pod


def _add_autoscaler(cluster, pod, auth):
    options, (head,) = cluster["spec"]["autoscalerOptions"], pod["spec"]["containers"]
    name, namespace = cluster["metadata"]["name"], cluster["metadata"]["namespace"]
    logs = {"name": "ray-logs", "mountPath": "/tmp/ray"}
    pod["spec"]["volumes"].append({"name": "ray-logs", "emptyDir": {}})
    head["volumeMounts"].append(logs)
    head["env"] += _env(RAY_enable_autoscaler_v2=str(options["version"] == "v2").lower())
    pod["spec"]["containers"].append(
        {
            "name": "autoscaler",
            "image": head["image"],
            "command": head["command"],
            "args": [f"ray kuberay-autoscaler --cluster-name {name} --cluster-namespace {namespace}"],
            "env": [*auth, *_env(RAY_HEAD_POD_NAME=pod["metadata"]["name"], KUBERAY_CRD_VER="v1")],
            "resources": options["resources"],
            "securityContext": options["securityContext"],
            "volumeMounts": [*options["volumeMounts"], logs],
        }
    )


def _env(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def _bytes(quantity):
    return int(quantity[:-2]) * {"Mi": 2**20, "Gi": 2**30}[quantity[-2:]]
