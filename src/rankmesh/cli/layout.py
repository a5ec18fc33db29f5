"""`rankmesh layout`: where each rank of a layout lands."""

import json
from pathlib import Path

import click

from rankmesh.geometry import PRESETS, Layout
from rankmesh.geometry.placement import Placement

# Past this, a table is no longer read, and takes rich seconds to lay out.
_MAX_ROWS = 1024
_COLOURS = ("cyan", "yellow", "green", "magenta", "blue", "red")
_TENSOR_AXES = ("tp", "etp")


def _parse_sizes(_ctx: click.Context, _param: object, words: tuple[str, ...]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for word in words:
        axis, _, size = word.rpartition("=")
        if not axis or not size.isdecimal() or int(size) < 1:
            raise click.BadParameter(
                f"expected a name and a size of at least 1, as in tp=4, got {word!r}"
            )
        if axis in sizes:
            raise click.BadParameter(f"axis {axis!r} is given twice")
        sizes[axis] = int(size)
    return sizes


@click.command()
@click.argument("sizes", nargs=-1, required=True, metavar="AXIS=SIZE...", callback=_parse_sizes)
@click.option(
    "--preset",
    type=click.Choice(PRESETS),
    help="Order the axes as this framework does. An axis left out has size 1.",
)
@click.option(
    "--devices-per-node",
    type=click.IntRange(min=1),
    default=8,
    show_default=True,
    metavar="N",
    help="How many ranks a node holds.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every group, not a table.")
@click.option(
    "--svg",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write a picture of the nodes and groups to FILE.",
)
def layout(
    sizes: dict[str, int],
    preset: str | None,
    devices_per_node: int,
    as_json: bool,
    svg: Path | None,
) -> None:
    """Show each rank's coordinates, node and device.

    Axes are given outermost first, so the last has consecutive ranks. No job is started.

    \b
    Examples:
      rankmesh layout pp=2 dp=2 tp=4
      rankmesh layout tp=8 pp=4 dp=16 --preset megatron --svg layout.svg
    """
    try:
        plan = Layout.preset(preset, **sizes) if preset else Layout(**sizes)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    placement = Placement(plan.size, devices_per_node)
    crossing = [axis for axis in plan.axes if plan.crosses_nodes(axis, devices_per_node)]
    warnings = [_warning(plan, axis, placement) for axis in crossing if axis in _TENSOR_AXES]

    if svg is not None:
        _write_picture(plan, devices_per_node, svg)
    if as_json:
        click.echo(json.dumps(_document(plan, placement, crossing, warnings)))
    else:
        _print_tables(plan, placement, crossing)
    for warning in warnings:
        click.secho(f"Warning: {warning}", fg="yellow", err=True)


def _warning(plan: Layout, axis: str, placement: Placement) -> str:
    per_node = placement.devices_per_node
    advice = (
        "make it the last axis"
        if per_node % plan.sizes[axis] == 0
        else f"make it the last axis, with a size that divides {per_node}"
    )
    return (
        f"{axis} crosses nodes, so tensor parallelism would use the network in every layer. "
        f"To keep it within a node, {advice}."
    )


def _write_picture(plan: Layout, devices_per_node: int, path: Path) -> None:
    from rankmesh.geometry.picture import layout_svg

    try:
        path.write_text(layout_svg(plan, devices_per_node), encoding="utf-8")
    except OSError as error:
        raise click.FileError(str(path), error.strerror) from None


def _document(
    plan: Layout, placement: Placement, crossing: list[str], warnings: list[str]
) -> dict[str, object]:
    return {
        "size": plan.size,
        "axes": plan.sizes,
        "devices_per_node": placement.devices_per_node,
        "num_nodes": placement.num_nodes,
        "crosses_nodes": crossing,
        "warnings": warnings,
        "ranks": [
            {
                "rank": rank,
                "coords": plan.coords(rank),
                "node": placement.node(rank),
                "device": placement.device(rank),
            }
            for rank in range(plan.size)
        ],
        "groups": {axis: [group.ranks for group in plan.groups(axis)] for axis in plan.axes},
    }


def _print_tables(plan: Layout, placement: Placement, crossing: list[str]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    # Text objects are never read as markup or emoji codes; repr disarms terminal escapes.
    names = {axis: Text(axis if axis.isprintable() else repr(axis)) for axis in plan.axes}

    ranks = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for header in (Text("rank"), *names.values(), Text("node"), Text("device")):
        ranks.add_column(header, justify="right")
    for rank in range(min(plan.size, _MAX_ROWS)):
        coords = plan.coords(rank).values()
        ranks.add_row(
            Text(str(rank), "bold"),
            *(Text(str(coord), _COLOURS[coord % len(_COLOURS)]) for coord in coords),
            str(placement.node(rank)),
            str(placement.device(rank)),
            end_section=placement.local_rank(rank) == placement.devices_per_node - 1,
        )

    axes = Table(box=box.SIMPLE_HEAD, show_edge=False)
    axes.add_column("axis")
    axes.add_column("size", justify="right")
    axes.add_column("groups", justify="right")
    axes.add_column("traffic")
    for axis, size in plan.sizes.items():
        traffic = Text("within a node", "green") if size > 1 else Text("none", "dim")
        if axis in crossing:
            traffic = Text("crosses nodes", "bold red" if axis in _TENSOR_AXES else "yellow")
        axes.add_row(names[axis], str(size), str(plan.size // size), traffic)

    # Wider than any table, because rich would cut digits off to fit a narrow terminal.
    console = Console(highlight=False, width=10_000)
    console.print(ranks)
    if plan.size > _MAX_ROWS:
        console.print(f" ... and {plan.size - _MAX_ROWS:,} more ranks; --json lists them all")
    console.print()
    console.print(axes)
