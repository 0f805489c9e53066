import pytest

from tandem.cluster.router.placement import place
from tandem.cluster.settings import Settings
from tandem.workers.errors import StartupError

HEAD, GPU_NODE = {"CPU": 0}, {"CPU": 16, "GPU": 4}


@pytest.mark.parametrize(
    ("settings", "nodes", "wanted"),
    [
        ({}, [{"CPU": 8}], {"min_workers": 1, "threads": 8, "gpus": 0, "device": "cpu", "memory_share": 1}),
        ({"workers": 2, "max_workers": 4}, [{"CPU": 8}], {"min_workers": 2, "threads": 2, "memory_share": 0.25}),
        ({"workers": 3, "memory_share": 0.1}, [{"CPU": 2}], {"threads": 1, "cpus": 0, "memory_share": 0.1}),
        ({}, [GPU_NODE], {"min_workers": 4, "max_workers": 4, "gpus": 1, "threads": 4, "memory_share": 1}),
        ({"worker_gpus": 0.5}, [GPU_NODE], {"min_workers": 8, "gpus": 0.5, "memory_share": 0.5}),
        ({"device": "auto"}, [GPU_NODE], {"device": "cuda"}),
        ({"max_workers": 3}, [GPU_NODE], {"min_workers": 1, "max_workers": 3}),
        ({"device": "cpu"}, [GPU_NODE], {"min_workers": 1, "gpus": 0, "threads": 16}),
        ({"address": "auto"}, [HEAD, GPU_NODE], {"min_workers": 1, "gpus": 1, "cpus": 1}),
        ({"address": "auto", "device": "cuda", "max_workers": 9}, [HEAD], {"gpus": 1, "max_workers": 9}),
        ({"address": "auto", "workers": 3}, [HEAD, {"CPU": 8}, {"CPU": 8}], {"cpus": 4, "memory_share": None}),
        ({"address": "auto"}, [HEAD, {"CPU": 8}, {"CPU": 8}], {"cpus": 8, "threads": 8}),
        ({"address": "auto"}, [HEAD], {"cpus": 1, "device": "cpu"}),
        ({"pipeline_parallel_size": 2}, [{"CPU": 8}], {"stages": 2, "threads": 4, "memory_share": 0.5}),
        ({"pipeline_parallel_size": 4}, [{"CPU": 2}], {"threads": 1, "cpus": 0, "memory_share": 0.25}),
        ({"pipeline_parallel_size": 2}, [GPU_NODE], {"min_workers": 2, "gpus": 1, "memory_share": 1}),
        ({"address": "auto", "pipeline_parallel_size": 2}, [HEAD, {"CPU": 8}, {"CPU": 8}], {"cpus": 8}),
    ],
)
def test_a_worker_gets_a_gpu_where_there_are_gpus_and_else_a_share_of_the_cores(settings, nodes, wanted):
    placement = place(Settings(**settings), nodes)
    assert {name: getattr(placement, name) for name in wanted} == wanted


@pytest.mark.parametrize(
    ("settings", "node"),
    [({"workers": 5}, GPU_NODE), ({"pipeline_parallel_size": 5}, GPU_NODE), ({"device": "cuda"}, {"CPU": 8})],
)
def test_a_private_ray_refuses_workers_that_would_wait_for_a_gpu_for_ever(settings, node):
    with pytest.raises(StartupError, match="do not fit this machine's"):
        place(Settings(**settings), [node])


def test_unset_threads_share_the_cores_that_other_models_leave():
    others = [Settings(threads=3, workers=2), Settings()]
    assert place(Settings(), [{"CPU": 10}], others).threads == 2
    assert place(Settings(), [{"CPU": 4}], others).threads == 1
