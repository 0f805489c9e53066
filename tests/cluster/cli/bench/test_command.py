"""`tandem bench`, against a real server. Its counts are checked, never its times."""

import json

import pytest


def test_bench_reports_each_task_as_json_and_as_a_plot(run, tmp_path):
    prompts, plot = tmp_path / "prompts.jsonl", tmp_path / "plot.png"
    prompts.write_text('{"prompt": "Count.", "task": "$\\\\x$ [/]"}\n{"prompt": "Sing."}\n')
    lengths = ("--min-tokens", 5, "--max-tokens", 5)
    done = run("bench", prompts, "--streams", 2, "--count", 3, *lengths, "--json", "--plot", plot)
    report = json.loads(done.stdout)
    counts = {task: (own["requests"], own["output_tokens"]) for task, own in report["tasks"].items()}
    assert counts == {"$\\x$ [/]": (2, 10), "default": (1, 5)}
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_bench_takes_turns_with_transformers_and_prints_a_table(run):
    done = run("bench", "--count", 1, "--max-tokens", 6, "--transformers")
    assert [words for words in ("chat", "all tasks", "as fast as transformers") if words not in done.stdout] == []


@pytest.mark.parametrize(
    ("flags", "words"), [(("--plot", "/no/such/folder/a.png"), "--plot"), (("--transformers", "--seed", 0), "seed")]
)
def test_bench_refuses_at_once_what_would_spoil_the_run(run, flags, words):
    done = run("bench", *flags)
    assert (done.returncode, done.stderr.count("\n"), words in done.stderr) == (1, 1, True)
