"""`tandem batch`, and its two files."""

import asyncio
import json
import subprocess

import pytest

from benchmarks.support.server import until
from tandem import Completion, Overloaded, TandemError, Unavailable
from tandem.cluster.cli.batch import command as cli_batch
from tandem.cluster.cli.batch.files import Line, Results, read_keys, read_lines
from tests.servers import user

# As the first release wrote it. Every later one must still know it for the answer to this request.
STORED = '{"format": 1, "key": "e0dea76bf2931e76e539e6892af938f5-1", "line": 1, "request_id": "", "result": {}}\n'


def write(path, *requests):
    path.write_text("".join((each if isinstance(each, str) else json.dumps(each)) + "\n" for each in requests))
    return path


def records(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def test_each_line_gets_a_result_or_an_error_and_a_second_run_does_only_what_is_new(run, client, tmp_path):
    first, second = {"prompt": "1, 2, 3,", "request_id": "a"}, {"messages": user("Hi"), "max_tokens": 2}
    requests = write(tmp_path / "in.jsonl", first, "", "{oops", second, {"prompt": "a", "top_p": 7}, first)
    flags, output = ("-t", 0, "--max-tokens", 3), tmp_path / "in.results.jsonl"
    done = run("batch", requests, *flags)
    by_line = {record["line"]: record for record in records(output)}
    assert done.returncode == 1 and "3 answered, 2 failed" in done.stderr and sorted(by_line) == [1, 3, 4, 5, 6]
    assert (by_line[1]["request_id"], by_line[6]["result"]["choices"][0]["text"]) == ("a", " 4,")
    assert by_line[4]["result"]["choices"][0]["text"] == client.chat("Hi", temperature=0, max_tokens=2).text
    assert "top_p" in by_line[5]["error"]["message"] and by_line[3]["error"]["code"] == "INVALID_ARGUMENT"

    write(requests, {"prompt": "a", "top_p": 0.7}, second, first, first)
    assert run("batch", requests, *flags).returncode == 0
    assert [record["line"] for record in records(output)[5:]] == [1]


def test_errors_are_run_again_only_when_asked(run, tmp_path):
    requests, output = write(tmp_path / "in.jsonl", {"prompt": ""}), tmp_path / "out"
    counts = []
    for flags in ([], [], ["--retry-errors"]):
        assert run("batch", requests, "-o", output, *flags).returncode == 1
        counts.append(len(records(output)))
    assert counts == [1, 1, 2]


def test_a_run_that_is_killed_goes_on_with_no_line_lost_or_doubled(run, shell_env, tmp_path):
    requests = write(tmp_path / "in.jsonl", *({"prompt": f"{i},", "min_tokens": 8, "max_tokens": 8} for i in range(24)))
    output = tmp_path / "out"
    with subprocess.Popen(["tandem", "batch", requests, "-o", output, "--concurrency", "1"], env=shell_env) as process:
        until(lambda: output.exists() and b"\n" in output.read_bytes())
        process.kill()
    assert len(records(output)) < 24
    assert run("batch", requests, "-o", output).returncode == 0
    assert sorted(record["line"] for record in records(output)) == list(range(1, 25))


def test_results_cut_at_any_byte_keep_every_whole_record(tmp_path):
    path, lines = tmp_path / "out", [Line(number, f"k{number}", {"request_id": "é\u2028"}) for number in range(2)]
    with Results(path) as results:
        for line in lines:
            results.add(line, {"result": {}})
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        with Results(path) as results:
            assert len(results.failed) == whole[: size + 1].count(b"\n")
            for line in lines[len(results.failed) :]:
                results.add(line, {"result": {}})
        assert path.read_bytes() == whole


@pytest.mark.parametrize(
    "text", ['{"prompt": "a"}', "notes", "[1]\n", STORED + "{\n" + STORED, STORED.replace("1", "2", 1)]
)
def test_a_file_that_is_not_ours_is_left_as_it_is(tmp_path, text):
    (tmp_path / "out").write_text(text)
    with pytest.raises(TandemError, match=r"line \d"):
        Results(tmp_path / "out")
    assert (tmp_path / "out").read_text() == text


def test_two_runs_cannot_write_one_file(tmp_path):
    with Results(tmp_path / "out"), pytest.raises(TandemError, match="another"):
        Results(tmp_path / "out")


@pytest.mark.parametrize(
    "data",
    [
        '{"prompt": "é", "seed": 1}'.encode(),
        '\ufeff\r\n  {"seed":1,"prompt":"é"} \r\n\r\n'.encode(),
        '{"prompt": "é", "seed": 1}\r\n'.encode("utf-16"),
        b'{"prompt": "\\u00e9", "seed": 1}\r',
    ],
)
def test_a_stored_result_is_found_however_its_request_is_saved(tmp_path, data):
    (tmp_path / "in").write_bytes(data)
    (tmp_path / "out").write_text(STORED)
    [line] = read_lines(tmp_path / "in", {})
    with Results(tmp_path / "out") as results:
        assert results.failed == {line.key: False}


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b'{"prompt": "\xe9"}', "not UTF-8"),
        (b'{"n": 1, "n": 2}', "'n' twice"),
        (b"[]", "object"),
        (b"[" * 10**5, "deep"),
    ],
    ids=range(4),
)
def test_a_line_that_cannot_be_read_spoils_no_other(tmp_path, data, said):
    (tmp_path / "in").write_bytes(data + '\n{"prompt": "a\u2028b"}\n'.encode())
    bad, good = read_lines(tmp_path / "in", {})
    assert said in bad.fault and (good.number, good.fields) == (2, {"prompt": "a\u2028b"})


@pytest.mark.parametrize(("text", "said"), [("\n", "no requests$"), (json.dumps([{"prompt": "a"}], indent=1), "array")])
def test_a_file_that_is_not_json_lines_is_refused_whole(tmp_path, text, said):
    with pytest.raises(TandemError, match=said):
        read_keys(write(tmp_path / "in", text), {})


def test_a_busy_or_absent_server_is_waited_for_and_never_blamed_on_a_line(monkeypatch):
    class Flaky:
        def __init__(self, *errors):
            self.errors = list(errors)

        async def send(self, request):
            if self.errors:
                raise self.errors.pop()
            return Completion()

    monkeypatch.setattr(cli_batch, "PAUSES", (0,))
    line = Line(1, "k", {"prompt": "a"})
    assert "result" in asyncio.run(cli_batch._outcome(Flaky(Overloaded("full"), Unavailable("away")), line))
    with pytest.raises(Unavailable, match="run this again"):
        asyncio.run(cli_batch._outcome(Flaky(Unavailable("away"), Unavailable("away")), line))
