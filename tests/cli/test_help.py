"""Every command explains itself, with an example that it accepts."""

import re
import shlex

import click
import pytest
from click.testing import CliRunner

from rankmesh.cli.commands import commands

COMMANDS = commands.list_commands(click.Context(commands))


def help_of(*command):
    result = CliRunner().invoke(commands, [*command, "--help"], prog_name="rankmesh")
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help_has_an_example_that_parses(command):
    examples = re.findall(r"^ *(?:Example: )?rankmesh (.+)", help_of(*command), re.MULTILINE)
    assert examples and "Example" in help_of(*command)
    for name, *arguments in map(shlex.split, examples):
        assert command in ([], [name])
        commands.get_command(click.Context(commands), name).make_context(name, arguments)


def test_help_lists_every_command():
    listed = re.findall(r"^  (\w+)  ", help_of().partition("Commands:")[2], re.MULTILINE)
    assert listed == COMMANDS == ["run", "status", "layout", "bench", "info"]
