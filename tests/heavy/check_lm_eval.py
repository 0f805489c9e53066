"""lm-eval, unmodified, against a server and against its own transformers backend in float32."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import lm_eval
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager

from benchmarks.support.server import ROOT, Server, until
from tests.servers import MODEL

WINDOW = 256  # tokens of a document that are scored together. The API's backend takes two off its max_length
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Egypt": "Cairo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Iceland": "Reykjavík",
    "Australia": "Canberra",
    "Burkina Faso": "Ouagadougou",
    "Moldova": "Chișinău",
    "Bhutan": "Thimphu",
    "Canada": "Ottawa",
    "Mongolia": "Ulaanbaatar",
}
PREAMBLE = "These are questions on geography. Each asks for a country's capital, and is answered with its name.\n\n" * 2


def questions():
    cities = list(CAPITALS.values())
    for place, country in enumerate(CAPITALS):
        choices = sorted(cities[(place + step) % len(cities)] for step in range(4))
        yield {"country": country, "choices": choices, "label": choices.index(cities[place])}


def documents():
    licence = (ROOT / "LICENSE").read_text()
    yield from ({"text": " ".join(licence[start : start + 2500].split())} for start in (0, 4000))
    yield {"text": "Crème brûlée, 寿司 and 🦊."}
    yield {"text": "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello! How can I help you today?"}


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    choice = {
        "output_type": "multiple_choice",
        "description": PREAMBLE,
        "doc_to_text": "Question: What is the capital of {{country}}?\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    rolling = {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
    }
    for name, rows, task in (("capitals", questions(), choice), ("texts", documents(), rolling)):
        (data := folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
        task |= {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps(task))

    def evaluate(model):
        """The metrics, each choice's logprob and whether it is the greedy one, and each document's logprob."""
        tasks = TaskManager(include_path=str(folder), include_defaults=False)
        found = lm_eval.simple_evaluate(model, tasks=["capitals", "texts"], task_manager=tasks, bootstrap_iters=0)
        rows = (row for task in found["results"].values() for row in task.items())
        metrics = {name.removesuffix(",none"): value for name, value in rows if isinstance(value, float)}
        choices, texts = (
            [each for sample in found["samples"][task] for each in sample["filtered_resps"]]
            for task in ("capitals", "texts")
        )
        return metrics, choices, texts

    return evaluate


def serve(*flags):
    return Server("--model", MODEL, "--max-context", 1024, "--kv-cache-tokens", 8192, "--draft", "ngram", *flags)


def api(server, **settings):
    url = f"{server.http}/v1/completions"
    return LocalCompletionsAPI(base_url=url, model=MODEL, max_length=WINDOW + 2, max_retries=1, **settings)


@pytest.fixture(scope="module")
def alone(evaluate):
    with serve() as server:
        return evaluate(api(server))


def test_the_scores_are_those_of_the_transformers_backend(evaluate, alone):
    metrics, choices, texts = alone
    their_metrics, their_choices, their_texts = evaluate(HFLM(MODEL, dtype="float32", device="cpu", max_length=WINDOW))
    (ours, greedy), (theirs, their_greedy) = zip(*choices, strict=True), zip(*their_choices, strict=True)
    print(f"\nTandem: {metrics}\ntransformers: {their_metrics}")
    print(f"{len(ours)} choices within {max(abs(a - b) for a, b in zip(ours, theirs, strict=True)):.1e}")
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert greedy == their_greedy and len(set(greedy)) == 2
    assert texts == pytest.approx(their_texts, rel=1e-5)
    assert metrics == pytest.approx(their_metrics, rel=1e-4) and len(metrics) == 4


@pytest.mark.parametrize("settings", [{"num_concurrent": 16}, {"batch_size": 16}], ids=str)
def test_sixteen_at_once_on_a_fresh_server_give_the_same_bits(evaluate, alone, settings):
    with serve("--step-tokens", 37, "--threads", 1) as server:
        assert evaluate(api(server, **settings)) == alone


def test_a_worker_that_is_killed_changes_no_bit(evaluate, alone):
    with serve("--workers", 2, "--threads", 1, "--step-tokens", 16) as server, ThreadPoolExecutor(1) as pool:

        def kill():
            until(lambda: server.metric("tandem_requests_total", code="OK") >= 4)
            busy = until(lambda: [worker for worker in server.status().workers if worker.running_requests > 2])
            os.kill(busy[0].pid, signal.SIGKILL)

        killed = pool.submit(kill)
        assert evaluate(api(server, num_concurrent=16)) == alone
        killed.result()
        print(f"\n{(moved := server.metric('tandem_migrations_total', cause='worker_lost')):.0f} requests moved")
        assert moved > 0
