"""The `rankmesh` command."""

import sys

from rankmesh.cli import plain_run


def main(prog_name: str | None = None) -> None:
    if order := plain_run.read(sys.argv[1:]):
        sys.exit(order.run())
    from rankmesh.cli.commands import commands

    commands(prog_name=prog_name)
