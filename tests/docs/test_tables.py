"""The manual's tables, held to the declarations of settings, request fields, flags and limits."""

import re
from pathlib import Path

from pydantic import TypeAdapter
from typer.main import get_command

from tandem.cluster.cli import app
from tandem.cluster.settings import Settings
from tandem.workers import limits
from tandem.workers.request import INPUTS, Request

DOCS = Path(__file__).parents[2] / "docs"
COMMANDS = get_command(app).commands
DESCRIBED_IN_WORDS = {"engine", "memory_share"}  # the manual says what their defaults come to


def rows(page, heading):
    """The rows of the page's tables whose first column has that heading, without backticks."""
    tables = re.findall(rf"(?m)^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", (DOCS / f"{page}.md").read_text())
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in "".join(tables).replace("`", "").splitlines()]


def flags(command):
    return {each.name: each.opts for each in COMMANDS[command].params if each.param_type_name == "option"}


def test_every_setting_is_listed_with_its_default():
    stated = {name: default.removesuffix(" s") for name, default, _ in rows("configuration", "setting")}
    assert stated.keys() == Settings.model_fields.keys()
    for name, field in Settings.model_fields.items():
        if field.default not in (None, {}) and name not in DESCRIBED_IN_WORDS:
            assert TypeAdapter(type(field.default)).validate_python(stated[name]) == field.default, name


def test_every_field_of_a_request_is_listed_with_its_flag():
    stated = {name: flag for name, flag, _ in rows("configuration", "field")}
    assert stated == {name: ", ".join(flags("generate").get(name, ())) for name in Request.model_fields}
    assert {name for name, flag in stated.items() if not flag} == {
        "request_id",
        *INPUTS,
        "continue_final_message",
        "add_generation_prompt",
    }


def test_every_limit_is_listed_with_its_value():
    stated = {name: float(value.replace(",", "")) for _, value, name in rows("configuration", "what")}
    assert stated == {name: value for name, value in vars(limits).items() if name.startswith("MAX_")}


def test_every_command_and_every_flag_of_the_connection_is_listed():
    assert {command for command, _ in rows("command-line", "Command")} == {f"tandem {name}" for name in COMMANDS}
    stated = {flag for row in rows("command-line", "Flag") for flag in re.findall(r"--[\w-]+", row[0])}
    assert stated == {names[0] for names in flags("status").values()} - {"--json"}
