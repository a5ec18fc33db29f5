"""`rankmesh status`."""

import json

import click

from rankmesh.diagnostics.wording import name_ranks, printable
from rankmesh.launcher.inspection import RankStatus, inspect_jobs


def _show(pid: int, ranks: list[RankStatus]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(title=f"The job of process {pid}", title_justify="left", box=None)
    for heading in ("rank", "pid", "doing", "for", "line", "waits for"):
        table.add_column(heading, overflow="fold")
    for each in ranks:
        doing = each.doing + (f" on {each.communicator!r}" if each.communicator else "")
        seconds = "" if each.seconds is None else f"{each.seconds:.1f} s"
        awaited = name_ranks(each.waits_for) if each.waits_for else ""
        cells = (each.rank, each.pid or "", doing, seconds, each.line, awaited)
        table.add_row(*(Text(printable(str(cell)).replace("\n", "\\n")) for cell in cells))
    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print(table)


@click.command(
    short_help="Show what each rank of a running job is doing.",
    epilog="Example: rankmesh status 4242",
)
@click.argument("pid", type=click.IntRange(min=1), required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
def status(pid: int | None, as_json: bool) -> None:
    """Show what each rank of a running job is doing, and whom it waits for.

    PID is the launcher or any rank. Without it, all of your jobs on this host are shown.
    """
    try:
        jobs = inspect_jobs(pid)
    except FileNotFoundError:
        raise click.ClickException(f"there is no process {pid}") from None
    except (OSError, RuntimeError) as error:
        raise click.ClickException(f"cannot inspect process {pid}: {error}") from None
    if not jobs:
        raise click.ClickException(
            f"process {pid} is not part of a rankmesh job" if pid else "no rankmesh job is running"
        )
    if as_json:
        listed = [{"pid": pid, "ranks": [each._asdict() for each in ranks]} for pid, ranks in jobs]
        click.echo(json.dumps(listed, indent=2))
    else:
        for job in jobs:
            _show(*job)
