"""The real `ray up`, with the files of deploy/ray/ for hosts of your own, against two test hosts. It takes minutes.

    python -m tests.deploy.ray_up WORK_FOLDER

It needs root, rsync, an ssh client, libwrap0 and what tests/deploy/install-tools installs. Each host has network and
PID namespaces of its own, with no route out, and runs Debian's sshd; so has the machine that runs `ray up`, because
`ray stop` ends processes by name. The hosts' homes stay in the work folder, so a second run installs little.
"""

import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import yaml

from tandem.testing.tiny_model import write_tiny_model
from tests.deploy.caller import BOOST, Caller, Refused, token_ids
from tests.deploy.hosts import PROJECT, Box, Host, Network, boxed, make_root, require_namespaces
from tests.deploy.image import copy_checkout
from tests.deploy.tools import CHECKOUT, run, tool, wait_until
from tests.deploy.wheels import fetch_wheels

FILE, SPLIT, TWO_MODELS = (f"deploy/ray/{name}.yaml" for name in ("local", "split", "two-models"))
CLUSTER = yaml.safe_load((CHECKOUT / FILE).read_text())
USER, UID = CLUSTER["auth"]["ssh_user"], 1000
HEAD, (WORKER,) = CLUSTER["provider"]["head_ip"], CLUSTER["provider"]["worker_ips"]
SHORT = {"prompt": "the red fox", "max_tokens": 16, "ignore_eos": True, "seed": 7, "processors": [BOOST]}
LONG = SHORT | {"max_tokens": 3000, "processors": [BOOST | {"params_json": '{"token_id": 100, "factor": 2}'}]}
SETTINGS = {"model": "/model", "draft": "ngram", "threads": os.cpu_count(), "kv_cache_tokens": 16384}
STARTED = time.monotonic()


def say(text):
    print(f"{time.monotonic() - STARTED:5.0f} s  {text}", flush=True)


class Server:
    """A host with an ordinary user, Python, sshd and nothing of Tandem's."""

    def __init__(self, network, name, address, work):
        self.host, self.work = Host(network, name, address), work
        users = [f"{USER}:*:{UID}:{UID}::/home/{USER}:/bin/bash", "sshd:*:101:101::/run/sshd:/usr/sbin/nologin"]
        self.root = make_root(work / name, users)
        self.home = self.root / "home" / USER
        for folder in (self.home / ".ssh", self.root / "run/sshd"):
            folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(work / "key.pub", self.home / ".ssh/authorized_keys")
        (self.home / ".bashrc").touch()
        for path in (self.home, self.home / ".bashrc"):
            os.chown(path, UID, UID)
        (self.root / "etc/hosts").write_text(f"127.0.0.1 localhost\n{address} {name}\n")
        (self.root / "etc/profile").write_text(f"export PATH={sys.base_prefix}/bin:/usr/bin\n")
        (self.root / "etc/pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheels\nno-compile = false\n")
        (self.root / "etc/sshd_config").write_text("HostKey /etc/host_key\nPasswordAuthentication no\n")
        shutil.copy(work / "host_key", self.root / "etc")
        self.boot()

    def boot(self):
        shutil.rmtree(self.root / "tmp")
        (self.root / "tmp").mkdir()
        (self.root / "tmp").chmod(0o1777)
        read = {"/wheels": self.work / "wheels", "/model": self.work / "model", "/sshd": self.work / "sshd"}
        sshd = [tool("tini"), "--", "/sshd/usr/sbin/sshd", "-D", "-e", "-f", "/etc/sshd_config"]
        self.box = Box(boxed(self.root, sshd, host=self.host, read=read), self.work / f"{self.host.name}.log")
        self.host.network.callback(self.box.kill)
        self.host.plug(True)

    def vanish(self):
        """As a power cut does: no connection is closed."""
        self.host.plug(False)
        self.box.kill()

    def running(self, words=""):
        """The user's processes with `words` in their command line."""
        found = []
        for process in self.box.processes():
            try:
                if process.uids().real == UID and words in " ".join(process.cmdline()):
                    found.append(process)
            except psutil.NoSuchProcess:
                continue
        return found

    def wait_until_idle(self):
        def commands():
            return [process.cmdline() for process in self.running()]

        wait_until(lambda: not self.running(), f"the end of the {self.host.name}'s last process", 30, commands)


class Laptop:
    """Where the operator has a checkout, and types."""

    def __init__(self, network, work):
        self.host, self.work = Host(network, "laptop", "192.0.2.2"), work
        shutil.rmtree(work / "laptop", ignore_errors=True)
        self.root = make_root(work / "laptop")
        copy_checkout(CLUSTER["file_mounts"].values(), self.root / "checkout")
        key = self.root / CLUSTER["auth"]["ssh_private_key"].replace("~", "root")
        key.parent.mkdir()
        shutil.copy(work / "key", key)

    def edit_settings(self, file=FILE, **changes):
        """Returns the name of the settings' file."""
        name = yaml.safe_load((CHECKOUT / file).read_text())["file_mounts"]["~/tandem/settings.yaml"]
        settings = yaml.safe_load((CHECKOUT / name).read_text()) | changes
        (self.root / "checkout" / name).write_text(yaml.safe_dump(settings, sort_keys=False))
        return name

    def ray(self, *words):
        """The exit status and the output."""
        env = {"PATH": f"{sys.prefix}/bin:/usr/bin", "RAY_USAGE_STATS_ENABLED": "0"}
        log = self.work / f"ray-{words[0]}.log"
        log.unlink(missing_ok=True)
        box = Box(boxed(self.root, ["ray", *words], host=self.host, env=env, read=PROJECT, cwd="/checkout"), log)
        self.host.network.callback(box.kill)
        return box.process.wait(1500), log.read_text(errors="replace")

    def must(self, *words):
        status, output = self.ray(*words)
        assert status == 0, output[-4000:]
        return output


def prepare(work):
    work.mkdir(parents=True, exist_ok=True)
    fetch_wheels(work / "wheels")
    write_tiny_model(work / "model", max_context=4096)
    (work / "model/model.safetensors").chmod(0o644)
    for key in ("key", "host_key"):
        if not (work / key).exists():
            run(tool("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", work / key)
    if not (work / "sshd").exists():  # unpacked and not installed, which would start a server on this machine
        run("apt-get", "download", "openssh-server", cwd=work)
        run("dpkg", "--extract", *work.glob("openssh-server_*.deb"), work / "sshd")


def workers_on_both_hosts(caller):
    try:
        workers = caller.ready_workers()
    except Refused:
        return None
    return workers if sorted(workers.values()) == ["head", "worker"] else None


def stream_from_the_worker_host(caller, workers):
    """The first message of a long answer from there, and the rest. A stream on the head sends the next one there."""
    on_the_head = []
    for attempt in range(4):
        request = LONG | {"prompt": f"{attempt} red foxes"}
        stream = caller.messages("GenerateStream", **request)
        first = next(stream)
        if workers[first["worker_id"]] == "worker":
            return request, first, stream, on_the_head
        on_the_head.append(stream)
    raise AssertionError("no stream went to the worker host")


def lose_the_worker_host(caller, worker):
    workers = wait_until(lambda: workers_on_both_hosts(caller), "a worker's start on each host", 900)
    request, first, stream, others = stream_from_the_worker_host(caller, workers)
    worker.vanish()
    say(f"a request that names the plugin is being answered from {WORKER}; that host is now cut off and killed")
    messages = [first, *stream]
    for other in others:
        list(other)
    before = token_ids(message for message in messages if message.get("worker_id") == first["worker_id"])
    assert workers[messages[-1]["worker_id"]] == "head" and messages[-1]["usage"]["migrations"] == 1
    assert token_ids(messages) == caller.generate(**request)
    say(f"the stream moved after {len(before)} of {len(token_ids(messages))} tokens, and equals the undisturbed answer")
    worker.boot()
    wait_until(lambda: workers_on_both_hosts(caller), "the worker host's return", 600)
    say("the host was started again, and has a worker again")


def kill_and_recover(caller, head, words):
    (process,) = head.running(words)
    (gateway,) = head.running("tandem serve")
    process.kill()
    wait_until(lambda: not gateway.is_running(), "the gateway's exit", 180)
    return wait_until(lambda: workers_on_both_hosts(caller), f"the recovery from the death of {words}", 600)


def come_up(laptop, head):
    """A caller with the cluster's key."""
    laptop.edit_settings(modle="/model")
    status, output = laptop.ray("up", "--yes", FILE)
    assert status != 0 and "modle" in output and "gateway cannot start" in output, output[-4000:]
    head.wait_until_idle()
    say("ray up with a misspelt setting failed, named it, and left nothing running")

    laptop.edit_settings(**SETTINGS)
    laptop.must("up", "--yes", FILE)
    laptop.must("rsync-down", FILE, "~/tandem/api-key", "/tmp/key")
    caller = Caller(head.host.network, HEAD, (laptop.root / "tmp/key").read_text().strip())
    assert caller.generate(**SHORT) != caller.generate(**SHORT | {"processors": []})
    say("ray up returned, Tandem answered, and the plugin changed the answer")

    with pytest.raises(Refused, match="UNAUTHENTICATED"):
        Caller(head.host.network, HEAD, "wrong").generate(**SHORT)
    laptop.must("exec", FILE, "ray health-check")
    assert laptop.ray("exec", FILE, "RAY_AUTH_TOKEN=wrong ray health-check")[0] != 0
    say("the gateway refuses a wrong key, and Ray a wrong token")
    return caller


def serve_split(laptop, caller, answer):
    laptop.edit_settings(SPLIT, **SETTINGS)
    laptop.must("up", "--yes", SPLIT)
    [worker] = next(caller.messages("GetStatus"))["workers"]
    assert sorted(stage["host"] for stage in worker["stages"]) == ["head", "worker"]
    assert caller.generate(**SHORT) == answer
    say("split.yaml put a stage on each host, and the answer is the unsplit model's")


def serve_two_models(laptop, caller, answer):
    shared = {"threads": os.cpu_count() // 2, "draft": "ngram", "kv_cache_tokens": 16384}
    models = {"chat": {"model": "/model", "workers": 2}, "small": {"model": "/model"}}
    laptop.edit_settings(TWO_MODELS, **shared, models=models)
    laptop.must("up", "--yes", TWO_MODELS)
    wait_until(lambda: len(caller.ready_workers()) == 3, "the workers of both models", 900)
    assert [caller.generate(**SHORT, model=name) for name in models] == [answer, answer]
    models["small"]["max_context"] = 1000
    settings = laptop.edit_settings(TWO_MODELS, **shared, models=models)
    laptop.must("rsync-up", TWO_MODELS, settings, "~/tandem/settings.yaml")
    assert "small: replaced" in laptop.must("exec", TWO_MODELS, "tandem apply ~/tandem/settings.yaml")
    assert next(caller.messages("GetStatus", model="small"))["max_context"] == 1000
    assert caller.generate(**SHORT, model="small") == answer
    say("two-models.yaml served both, and the documented commands replaced one of them")


def main(work):
    require_namespaces()
    prepare(work)
    with Network() as network:
        head, worker = Server(network, "head", HEAD, work), Server(network, "worker", WORKER, work)
        laptop = Laptop(network, work)
        caller = come_up(laptop, head)
        lose_the_worker_host(caller, worker)

        workers, answer = caller.ready_workers(), caller.generate(**SHORT)
        assert kill_and_recover(caller, head, "tandem serve") == workers and caller.generate(**SHORT) == answer
        say("the gateway was killed; a new one answers from the same workers")
        kill_and_recover(caller, head, "gcs/gcs_server")
        assert caller.generate(**SHORT) == answer
        say("Ray's head was killed; the cluster came back by itself on both hosts")

        laptop.edit_settings(**SETTINGS, max_context=4000)
        laptop.must("up", "--yes", FILE)
        wait_until(lambda: workers_on_both_hosts(caller), "a worker's start on each host", 900)
        assert next(caller.messages("GetStatus"))["max_context"] == 4000
        say("a second ray up changed a setting, and both hosts have a worker again")

        serve_split(laptop, caller, answer)
        serve_two_models(laptop, caller, answer)

        stream = caller.messages("GenerateStream", **LONG)
        first = next(stream)
        with ThreadPoolExecutor() as pool:
            rest = pool.submit(list, stream)
            laptop.must("down", "--yes", TWO_MODELS)
            assert len(token_ids([first, *rest.result()])) == LONG["max_tokens"]
        say("ray down returned, and a stream that began just before it is complete")
        for server in (head, worker):
            server.wait_until_idle()
            say(f"no process is left on the {server.host.name}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
