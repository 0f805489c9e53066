"""A model in three stages: on one machine, and then on test hosts, through one deployment's life, in order."""

import json
import os

import numpy as np
import pytest

import tandem
from benchmarks.support.server import Server
from tandem.testing.tiny_model import tiny_tokenizer
from tests.deploy.caller import Caller
from tests.deploy.ray_hosts import HEAD, KEY, RayHosts
from tests.deploy.tools import wait_until
from tests.workers.models import zoo

pytestmark = pytest.mark.timeout(900)

PLUGINS = {"faulty": "benchmarks.support.plugins:Faulty"}
# Its hidden states are too large for Ray to send with a call, so they go from node to node through its object store.
REQUEST = {"prompt_token_ids": [2 + index * index % 300 for index in range(300)], "max_tokens": 60, "ignore_eos": True}
REQUEST |= {"temperature": 1, "seed": 4, "logprobs": 0}
SLOWLY = {"processors": [{"name": "faulty", "params_json": '{"seconds": 0.1}'}]}
JOIN = "import json, ray; ray.init('auto', namespace='tandem-default', logging_level='ERROR')\n"
LIVE_GROUPS = (
    "print(json.dumps([g['name'] for g in ray.util.placement_group_table().values() if g['state'] != 'REMOVED']))"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tokenizer = tiny_tokenizer()
    sizes = {"num_hidden_layers": 3, "hidden_size": 768, "vocab_size": len(tokenizer), "eos_token_id": 0}
    folder = zoo.write_model(tmp_path_factory.mktemp("model"), "llama", sizes)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def expected(model):
    options = dict(REQUEST)
    with tandem.LLM(model, draft="none") as llm:
        [choice] = llm.generate(options.pop("prompt_token_ids"), **options).choices
    return [(entry.token_id, np.float32(entry.logprob)) for entry in choice.logprobs]


@pytest.fixture(scope="module")
def hosts(model):
    settings = {"model": str(model), "draft": "self", "pipeline_parallel_size": 3, "plugins": PLUGINS}
    with RayHosts(settings | {"threads": 1, "heartbeat_timeout": 10}, [model]) as hosts:
        hosts.start_head()
        for name in "abc":
            hosts.add_host(name)
        hosts.wait_until_served()
        yield hosts


@pytest.fixture(scope="module")
def caller(hosts):
    return Caller(hosts.network, HEAD, KEY)


def scored(messages):
    choices = [choice for message in messages for choice in message.get("choices", [])]
    entries = [each for choice in choices for each in choice.get("logprobs", [])]
    return [(each.get("token_id", 0), np.float32(each.get("logprob", 0))) for each in entries]


def workers(caller):
    return next(caller.messages("GetStatus"))["workers"]


def groups(hosts):
    return json.loads(hosts.on_head("python", "-c", JOIN + LIVE_GROUPS))


def test_one_machine_runs_more_workers_and_stages_than_it_has_cores(model, expected):
    cores, options = sorted(os.sched_getaffinity(0))[:2], dict(REQUEST)
    prompt, prefix = options.pop("prompt_token_ids"), ("taskset", "--cpu-list", ",".join(map(str, cores)))
    flags = ("--model", model, "--draft", "ngram", "--workers", 2, "--pipeline-parallel-size", 2)
    with Server(*flags, prefix=prefix) as server, tandem.Client(server.grpc, timeout=300) as client:
        assert len({stage.pid for worker in server.ready_workers(2) for stage in worker.stages}) == 4
        assert f"2 worker(s) with 4 thread(s) in all share {len(cores)} core(s)" in server.log()
        for stream in [client.stream(prompt, **options, cache_salt=salt) for salt in "ab"]:
            [choice] = stream.result().choices
            assert [(entry.token_id, np.float32(entry.logprob)) for entry in choice.logprobs] == expected


def test_each_stage_has_a_host_and_the_answer_is_the_unsplit_models(caller, expected):
    [worker] = workers(caller)
    assert sorted(stage["host"] for stage in worker["stages"]) == ["a", "b", "c"]
    assert scored(caller.messages("Generate", **REQUEST, draft_tokens=3)) == expected


def test_a_stream_outlives_the_host_of_a_middle_stage_and_waits_for_another(hosts, caller, expected):
    [old] = workers(caller)
    stream = caller.messages("GenerateStream", **REQUEST, **SLOWLY)
    first = next(stream)
    hosts.vanish(lost := old["stages"][1]["host"])
    wait_until(lambda: f"its stage 1 on {lost}" in hosts.log("head"), "the loss of the worker", 120, hosts.logs)
    hosts.add_host("d")
    messages = [first, *stream]
    assert scored(messages) == expected and messages[-1]["usage"]["migrations"] == 1
    [new] = workers(caller)
    assert {stage["host"] for stage in new["stages"]} == set("abcd") - {lost}


def test_a_new_router_adopts_the_stages_and_frees_a_group_that_has_no_worker(hosts, caller, expected):
    [before], [group] = workers(caller), groups(hosts)
    orphan = f"ray.util.placement_group([{{'CPU': 1}}], name={group + '-orphan'!r}, lifetime='detached')\n"
    assert len(json.loads(hosts.on_head("python", "-c", JOIN + orphan + LIVE_GROUPS))) == 2
    hosts.on_head("sh", "-c", f"kill -9 {next(caller.messages('GetStatus'))['router_pid']}")
    assert scored(caller.messages("Generate", **REQUEST)) == expected
    assert [worker["stages"] for worker in workers(caller)] == [before["stages"]]
    assert groups(hosts) == [group]


def test_stop_leaves_no_stage_and_nothing_reserved(hosts):
    def stages():
        return [process for name in "abcd" for process in hosts.actors(name, "Worker", "StageActor")]

    assert len(stages()) == 3
    hosts.on_head("python", "-m", "tandem.cluster.cli", "stop", "--address", f"{HEAD}:6379")
    wait_until(lambda: not stages(), "the end of the stages", 60)
    assert groups(hosts) == []
