import copy

import pytest

from tests.deploy.api_server import ApiServer, kuberay_crd
from tests.deploy.manifests import COMPONENTS, OVERLAYS, pods, render, the

every_rendering = pytest.mark.parametrize(
    ("overlay", "components"), [(overlay, components) for overlay in OVERLAYS for components in ((), COMPONENTS)]
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    namespace = the(render("cpu"), "Namespace")
    with ApiServer(tmp_path_factory.mktemp("api-server")) as server:
        assert server.create(namespace) == ""
        yield server


@pytest.fixture(scope="module")
def server_with_kuberay(server):
    server.define(kuberay_crd())
    return server


@every_rendering
def test_the_built_in_kinds_pass_strict_validation_without_a_warning(server, overlay, components):
    objects = render(overlay, components)
    assert the(objects, "Namespace") == the(render("cpu"), "Namespace")
    for item in objects:
        if item["kind"] not in ("Namespace", "RayCluster"):
            assert server.create(item, dry_run=True) == ""


@every_rendering
def test_the_ray_cluster_passes_strict_validation(server_with_kuberay, overlay, components):
    assert server_with_kuberay.create(the(render(overlay, components), "RayCluster"), dry_run=True) == ""


@every_rendering
def test_every_pod_is_valid_and_admitted_under_the_restricted_standard(server, overlay, components):
    for pod in pods(render(overlay, components)).values():
        assert server.create(pod, dry_run=True) == ""


def test_the_server_refuses_a_misspelt_field_and_a_pod_that_runs_as_root(server):
    deployment = copy.deepcopy(the(render("cpu"), "Deployment"))
    deployment["spec"]["replica"] = 2
    assert "unknown field" in server.create(deployment, dry_run=True)
    pod = pods(render("cpu"))["worker"]
    pod["spec"]["securityContext"]["runAsUser"] = 0
    assert "violates PodSecurity" in server.create(pod, dry_run=True)


def test_the_server_refuses_a_misspelt_field_of_the_ray_cluster(server_with_kuberay):
    cluster = copy.deepcopy(the(render("cpu"), "RayCluster"))
    cluster["spec"]["authOptions"]["secret"] = "tandem-secrets"
    assert "unknown field" in server_with_kuberay.create(cluster, dry_run=True)
