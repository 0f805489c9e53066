"""A model in two stages on two test hosts, beside the unsplit model on a third: answers, memory and speed.

    python -m benchmarks.pipeline [--model ID_OR_PATH] [--set KEY=VALUE ...] [--rounds N] [--tokens N] [--kill]

Each host has one thread, and network and PID namespaces of its own. That needs root, and two idle cores.
"""

import argparse
import ctypes
import os
import re
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

import tandem
from benchmarks.support.server import until
from tandem.cluster.cli.bench.prompts import OWN
from tandem.workers.checkpoint.hub import locate
from tandem.workers.config import DEFAULT_DRAFT, DEFAULT_MODEL
from tests.deploy.ray_hosts import HEAD, KEY, RayHosts

PROMPTS = [text for _, text in OWN]
PROMPTS += ["Describe a walk along a harbour in winter.", "What are the differences between a virus and a bacterium?"]
MODELS = ("whole", "split")
SPECULATION = {"no draft": {"draft_tokens": 0}, "drafting": {}}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--draft", default=DEFAULT_DRAFT)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="settings, such as quantize=int8")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=32, help="of each answer")
    parser.add_argument("--kill", action="store_true", help="then kill a stage's host in the middle of a stream")
    given = parser.parse_args()
    with both_models(given.model, given.draft, dict(each.split("=") for each in given.set)) as (client, hosts):
        compare_speed(client, given.rounds, given.tokens)
        compare_memory(client, hosts)
        if given.kill:
            kill_a_host(client, hosts, given.tokens)


@contextmanager
def both_models(model, draft, more):
    model, draft = (str(locate(name).path.absolute()) for name in (model, draft))
    models = {"whole": {"model": model}, "split": {"model": model, "pipeline_parallel_size": 2}}
    settings = {"draft": draft, "threads": 1, "max_context": 2048, "kv_cache_tokens": 4096, "models": models}
    with RayHosts(settings | more, [model, draft, HF_HUB_CACHE]) as hosts:
        hosts.start_head()
        for name in "abc":
            hosts.add_host(name)
        hosts.wait_until_served()
        enter(hosts.network)
        with tandem.Client(f"{HEAD}:50051", api_key=KEY, timeout=900) as client:
            until(lambda: sum(worker.ready for worker in client.status().workers) == len(MODELS), "both models", 900)
            yield client, hosts


def enter(network):
    """Move this thread, and so all that it starts, onto the hosts' network."""
    with open(f"/proc/{network.pid}/ns/net") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(os.strerror(ctypes.get_errno()))


def ask(client, model, prompt, tokens, **options):
    messages = [{"role": "user", "content": prompt}]
    return client.stream(messages, model=model, max_tokens=tokens, ignore_eos=True, logprobs=1, **options)


def scored(stream):
    return stream.result().choices[0].logprobs


def run(client, model, prompts, tokens, **options):
    """The answers; and tokens with their seconds, for all of the time and for that after the last first token."""

    def one(prompt):
        stream = ask(client, model, prompt, tokens, temperature=0, **options)
        return [(time.perf_counter(), len(piece.token_ids)) for piece in stream if piece.token_ids], scored(stream)

    began = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        pieces, answers = zip(*pool.map(one, prompts), strict=True)
    decoding, ended = max(each[0][0] for each in pieces), max(each[-1][0] for each in pieces)
    decoded = sum(count for each in pieces for moment, count in each if moment > decoding)
    return answers, {"with prefill": (tokens * len(prompts), ended - began), "decoding": (decoded, ended - decoding)}


def compare_speed(client, rounds, tokens):
    """The two models take turns, and each round has the other one first."""
    totals = defaultdict(lambda: {model: [] for model in MODELS})
    for number in range(rounds):
        for name, options in SPECULATION.items():
            for prompts in (PROMPTS, [PROMPTS[number % len(PROMPTS)]]):
                answers, salt = [], f"{number} {name} {len(prompts)}"
                for model in MODELS[:: -1 if number % 2 else 1]:
                    found, phases = run(client, model, prompts, tokens, cache_salt=salt, **options)
                    answers.append(found)
                    for phase, measured in phases.items():
                        totals[f"{len(prompts)} stream(s), {name}, {phase}"][model].append(measured)
                assert answers[0] == answers[1], "the split model's tokens or logprobs differ"
        print(f"after round {number + 1}, all tokens and logprobs are equal; tokens a second:")
        for row, by_model in totals.items():
            whole, split = (sum(n for n, _ in each) / sum(s for _, s in each) for each in by_model.values())
            print(f"  {row:36} unsplit {whole:6.2f}  split {split:6.2f}  {split / whole:.2f}x", flush=True)


def compare_memory(client, hosts):
    def resident(host):
        [process] = hosts.actors(host, "Worker", "StageActor")
        status = Path(f"/proc/{process.pid}/status").read_text()
        return [1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1]) for field in ("VmRSS", "VmHWM")]

    workers = {worker.model: worker for worker in client.status().workers}
    whole, whole_peak = resident(workers["whole"].host)
    print(f"unsplit: {whole / 1e9:.2f} GB resident, {whole_peak / 1e9:.2f} GB at its peak")
    for index, stage in enumerate(workers["split"].stages):
        now, peak = resident(stage.host)
        print(f"stage {index}: {now / 1e9:.2f} GB ({now / whole:.0%}), {peak / 1e9:.2f} GB ({peak / whole_peak:.0%})")


def kill_a_host(client, hosts, tokens):
    options = {"temperature": 0.8, "seed": 1}
    expected = scored(ask(client, "whole", PROMPTS[0], tokens, **options))
    [worker] = client.status("split").workers
    hosts.add_host("spare")
    stream = ask(client, "split", PROMPTS[0], tokens, **options)
    next(piece for piece in stream if piece.token_ids)
    hosts.vanish(worker.stages[0].host)
    killed = time.perf_counter()
    assert scored(stream) == expected, "the stream that lost a host differs"
    assert stream.result().usage.migrations == 1, "the stream did not move"
    print(f"the first stage's host was killed: the stream ended unchanged {time.perf_counter() - killed:.0f} s later")


if __name__ == "__main__":
    main()
