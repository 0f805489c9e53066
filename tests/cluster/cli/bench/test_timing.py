import json

import pytest

from tandem.cluster.cli.bench.prompts import load_prompts
from tandem.cluster.cli.bench.timing import Timing, by_task, summarize
from tandem.workers.errors import TandemError


def test_figures_follow_from_when_the_pieces_came():
    first = Timing("a", 0.0, [(1.0, 1), (2.0, 3), (4.0, 2)], prompt_tokens=10, drafted=6, accepted=3)
    second = Timing("b", 3.0, [(6.0, 1), (9.0, 1)], prompt_tokens=5, drafted=2)
    late = Timing("a", 20.0, [(22.0, 1)])
    summary = summarize([first, second, late])
    assert (summary.requests, summary.prompt_tokens, summary.output_tokens) == (3, 15, 9)
    assert (summary.first_token_median, summary.inter_token_median, summary.time_per_token) == (2.0, 2.0, 1.0)
    assert (summary.throughput, summary.acceptance) == (9 / 11, 3 / 8)
    assert {task: own.decode_rate for task, own in by_task([first, second, late]).items()} == {"a": 5 / 3, "b": 1 / 3}


def test_answers_of_one_token_have_no_decode_rate():
    summary = summarize([Timing("a", 0.0, [(0.5, 1)])])
    assert (summary.decode_rate, summary.inter_token_p99, summary.acceptance, summary.throughput) == (
        None,
        None,
        None,
        2,
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    lines = [json.dumps({"id": 1, "task": "qa", "prompt": "é?"}, ensure_ascii=False), "", '{"prompt": "b"}']
    (tmp_path / "prompts").write_text("\r\n".join(lines), encoding)
    assert [(p.task, p.input) for p in load_prompts(tmp_path / "prompts", raw=True)] == [("qa", "é?"), ("default", "b")]


@pytest.mark.parametrize(
    ("text", "words"), [("", "holds no prompt"), ('{"prompt": "a"}\nb', "line 2 .*JSON"), ("{}", 'line 1 .*"prompt"')]
)
def test_a_faulty_prompt_file_is_refused_with_its_line(tmp_path, text, words):
    (tmp_path / "prompts").write_text(text)
    with pytest.raises(TandemError, match=words):
        load_prompts(tmp_path / "prompts")
