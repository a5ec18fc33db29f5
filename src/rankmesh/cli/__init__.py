"""The `rankmesh` command."""

import gc
import sys

from rankmesh.importing import load


def main(prog_name: str | None = None) -> None:
    if order := load("rankmesh.cli.plain_run").read(sys.argv[1:]):
        code = order.run()
        gc.freeze()  # Nothing is left to finalize, so the exit need not look for garbage.
        sys.exit(code)
    from rankmesh.cli.commands import commands

    commands(prog_name=prog_name)
