import pytest
from typer.main import get_command

from tandem.cluster.cli import app
from tandem.workers.errors import TandemError

COMMANDS = get_command(app).commands


def parse(command, *arguments):
    return COMMANDS[command].make_context(command, list(arguments)).params


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_that_takes_one_value_refuses_two(command):
    options = [each for each in COMMANDS[command].params if each.param_type_name == "option"]
    singles = [each for each in options if not each.multiple and not each.is_flag]
    assert singles
    for option in singles:
        with pytest.raises(TandemError, match=f"^{max(option.opts, key=len)} takes one value") as caught:
            parse(command, option.opts[0], "111", option.opts[-1], "222")
        assert ("111" in str(caught.value)) == (option.name != "api_key")


def test_one_value_twice_and_a_repeatable_flag_are_taken():
    assert parse("serve", "--model", "a", "--model=a")["model"] == "a"
    given = parse("generate", "--stop", "--system", "--stop", "b", "--system", "c", "-q", "-q", "--", "--system=d")
    assert (list(given["stop"]), given["system"]) == (["--system", "b"], "c")


def test_a_token_with_two_biases_is_refused():
    with pytest.raises(TandemError, match="token 5 was given two biases"):
        get_command(app).main(["generate", "x", "--logit-bias", "5=1", "--logit-bias", "5=2"], standalone_mode=False)
