"""The installed `tandem` command, against a real server."""

import json
import os
import pty
import re
import select
import signal
import socket
import subprocess
import sys

import pytest

from benchmarks.support.server import until
from tandem import Choice, Logprob, Origin
from tandem.cluster.cli.terminal import Painter
from tests.servers import MODEL, user

HOSTILE = "a\x1b[2J\x1b]0;title\x07\r\x9b[bold red]b[/]"
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def say(text):
    return "--processor", "say=" + json.dumps({"text": text})


def test_help_lists_every_command_and_loads_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tandem.cluster.cli", "--help"], capture_output=True, text=True
    )
    for command in ("serve", "generate", "chat", "batch", "status", "processors", "bench", "apply", "stop"):
        assert re.search(rf"\W {command} ", done.stdout)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded and not loaded & {"torch", "ray", "transformers", "grpc", "fastapi", "numpy"}


def test_generate_prints_the_answer_alone_and_its_figures_aside(run, client):
    done = run("generate", "-t", 0, "--max-tokens", 8, "--system", "Be brief.", stdin="Name a fruit.")
    messages = [{"role": "system", "content": "Be brief."}, *user("Name a fruit.")]
    assert done.stdout == client.chat(messages, temperature=0, max_tokens=8).text.removesuffix("\n") + "\n"
    assert "tokens/s" in done.stderr


def test_generate_takes_a_schema_from_a_file_and_several_choices(run, tmp_path):
    (tmp_path / "s.json").write_text('{"const": "é"}', encoding="utf-8-sig")
    done = run("generate", "x", "--raw", "-n", 2, "-q", "--json-schema", f"@{tmp_path / 's.json'}")
    assert (done.stdout, done.stderr) == ('"é"\n--- choice 1\n"é"\n', "")


def test_what_a_model_writes_stays_text(run):
    shown, exact = run("generate", "x", *say(HOSTILE)).stdout, run("generate", "x", "--json", *say(HOSTILE)).stdout
    assert shown == r"a\x1b[2J\x1b]0;title\x07\x0d\x9b[bold red]b[/]" + "\n"
    assert json.loads(exact)["choices"][0]["text"] == HOSTILE and not CONTROL.search(exact)


def test_color_shows_where_a_prediction_was_right_and_wrong(run):
    prediction = ("--prediction", "one two three four six", "--draft-tokens", 8)
    shown = run("generate", "x", "--color", *prediction, *say("one two three four five\x1b")).stdout
    assert re.search(r"\x1b\[32m[^\x1b]*three four\x1b\[0m\x1b\[31m five\x1b\[0m", shown)
    assert re.sub(r"\x1b\[\d+m", "", shown) == "one two three four five\\x1b\n"


def test_colours_follow_text_that_lags_behind_its_tokens():
    def piece(text, *tokens):
        logprobs = [Logprob(0, 0.0, token) for token, _ in tokens]
        return Choice(text=text, logprobs=logprobs, origins=[origin for _, origin in tokens])

    paint = Painter()
    assert (
        paint(piece("a", (b" ab", Origin.BONUS), (b"<s>", Origin.BONUS), (b"\xc3", Origin.BONUS))) == "\x1b[34ma\x1b[0m"
    )
    assert paint(piece("bé", (b"\xa9", Origin.ACCEPTED))) == "\x1b[34mb\x1b[0m\x1b[32mé\x1b[0m"


def test_chat_remembers_the_conversation_until_it_is_cleared(run, client):
    def answer(messages):
        return client.chat(messages, temperature=0, max_tokens=6).text

    first = answer(user("I am Ada."))
    second = answer([*user("I am Ada."), {"role": "assistant", "content": first}, *user("Who am I?")])
    afresh = answer(user("Who am I?"))
    done = run("chat", "-t", 0, "--max-tokens", 6, stdin="I am Ada.\n\nWho am I?\n/clear\nWho am I?\n/exit\nunread\n")
    assert second != afresh and done.stdout == "".join(
        text.removesuffix("\n") + "\n" for text in (first, second, afresh)
    )


class Terminal:
    """A command whose three streams are a terminal."""

    def __init__(self, env, *arguments):
        self.keys, theirs = pty.openpty()
        self.process = subprocess.Popen(
            ["tandem", *map(str, arguments)],
            env=env | {"TERM": "xterm", "COLUMNS": "200"},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        )
        self._unread = b""

    def wait_for(self, text):
        def is_shown():
            while select.select([self.keys], [], [], 0)[0]:
                self._unread += os.read(self.keys, 4096)
            return text in self._unread

        until(is_shown, repr(text), seconds=60)
        self._unread = self._unread.partition(text)[2]


def test_ctrl_c_in_a_chat_stops_the_answer_and_not_the_chat(shell_env, smol_server):
    terminal = Terminal(shell_env, "chat", "--ignore-eos", *say("Well then"))
    terminal.wait_for(b"> ")
    os.write(terminal.keys, b"Hi\n")
    terminal.wait_for(b"Well")
    terminal.process.send_signal(signal.SIGINT)
    terminal.wait_for(b"> ")
    until(smol_server.is_idle, seconds=30)
    os.write(terminal.keys, b"/exit\n")
    assert terminal.process.wait(30) == 0


def test_batch_shows_a_bar_on_a_terminal_and_its_errors_stay_text(shell_env, tmp_path):
    (tmp_path / "in").write_text('{"prompt": "a", "max_tokens": 1}\n[red]x[/]\x1b[2J\n')
    terminal = Terminal(shell_env, "batch", tmp_path / "in")
    for text in (rb"[red]x[/]\x1b[2J", b"2/2", b"1 answered, 1 failed"):
        terminal.wait_for(text)
    assert terminal.process.wait(30) == 1


def test_status_is_a_table_or_json(run):
    [worker] = json.loads(run("status", "--json").stdout)["workers"]
    table = run("status").stdout
    assert MODEL in table and table.splitlines()[-1].split()[:2] == [worker["worker_id"], "ready"]


def test_processors_shows_descriptions_and_parameters(run):
    assert re.search(r"^say\n  Push for one text.*\n    text: string \(required\)", run("processors").stdout, re.M)
    assert '"required": [' in run("processors", "say").stdout


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["generate", "x", "--top-p", 2], "top_p"),
        (["generate", "x", "--logit-bias", "a"], "ID=BIAS"),
        (["generate", "x", "-p", "\x1b[2J"], "no processor"),
        (["generate", "x", "--grammar", "@no-such-file"], "cannot read"),
        (["generate"], "the prompt is empty"),
    ],
)
def test_a_fault_is_one_line(run, arguments, said):
    done = run(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert said in done.stderr and not CONTROL.search(done.stderr)


@pytest.mark.parametrize("command", ["generate x", "chat", "status", "batch {}"])
def test_a_server_that_is_not_there_gets_one_line_that_says_how_to_start_it(run, tmp_path, command):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a"}')
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        done = run(*command.format(tmp_path / "in.jsonl").split(), "--server", address)
    assert (done.returncode, done.stderr) == (
        1,
        f"Error: no server answers at {address}: start one with `tandem serve`\n",
    )
