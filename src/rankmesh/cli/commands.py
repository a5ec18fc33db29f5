"""The group of all subcommands."""

from importlib import import_module

import click

_COMMANDS = ["run", "status", "layout", "bench", "info"]


class _Commands(click.Group):
    """Imports only the command that is run, which keeps a job's start short."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"{__package__}.{cmd_name}"), cmd_name)
        return command


@click.group(cls=_Commands, epilog="Example: rankmesh run -n 4 train.py")
@click.version_option(package_name="rankmesh")
def commands() -> None:
    """Run and inspect programs made of many cooperating processes."""
