"""`rankmesh info`."""

import json
import os
import platform
import sys
from collections.abc import Iterator
from typing import Any

import click

import rankmesh
from rankmesh._native import kernel_names
from rankmesh.bootstrap.cores import usable_cores
from rankmesh.cli.survey.direct_reads import find_obstacle
from rankmesh.cli.survey.engines import find_engines
from rankmesh.cli.survey.launchers import identify_mpiexec, locate

_BASELINES = {"x86_64": "sse2", "aarch64": "neon"}


def _survey() -> dict[str, Any]:
    engines, obstacle, kernels = find_engines(), find_obstacle(), kernel_names()[0]
    if kernels == "baseline":
        kernels = _BASELINES.get(platform.machine(), kernels)
    mpiexecs = [identify_mpiexec(path, engines["mpi"].library) for path in locate("mpiexec")]
    return {
        "version": rankmesh.__version__,
        "python": {"version": platform.python_version(), "path": sys.executable},
        "engines": {
            name: {"available": engine.problem is None, **engine._asdict()}
            for name, engine in engines.items()
        },
        "launchers": {
            "mpiexec": [each._asdict() for each in mpiexecs],
            **{name: [{"path": path} for path in locate(name)] for name in ("srun", "torchrun")},
        },
        "vector_instructions": kernels,
        "usable_cores": usable_cores(os.sched_getaffinity(0)),
        "direct_reads": {"available": obstacle is None, "problem": obstacle},
    }


def _describe_engine(engine: dict[str, Any]) -> Iterator[str]:
    parts = [
        f"{engine[part]} {version}"
        for part in ("package", "library")
        if (version := engine[f"{part}_version"])
    ]
    if (devices := engine["cuda_devices"]) is not None:
        parts.append(f"{devices} CUDA device{'s' * (devices != 1)}")
    verdict = "yes" if engine["available"] else "no"
    yield f"{verdict} ({', '.join(parts)})" if parts else verdict
    if not engine["available"]:
        yield from (engine["problem"], engine["remedy"])


def _describe_mpiexec(mpiexec: dict[str, Any], library: str | None) -> Iterator[str]:
    kind = f"{mpiexec['kind']} {mpiexec['version']}" if mpiexec["kind"] else "of an unknown kind"
    yield f"{mpiexec['path']} ({kind})"
    if mpiexec["matches_mpi4py"]:
        yield f"of the same family as mpi4py's {library}"
    elif mpiexec["matches_mpi4py"] is False:
        yield f"not of the same family as mpi4py's {library}: use the mpiexec that came with that"


def _rows(facts: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    yield "rankmesh", [facts["version"]]
    yield "Python", ["{version} ({path})".format(**facts["python"])]
    yield "Vector instructions", [facts["vector_instructions"].upper()]
    yield "Usable cores", [str(facts["usable_cores"])]
    obstacle = facts["direct_reads"]["problem"]
    harmless = "no (some large transfers are copied twice, and take longer)"
    yield "Direct reads", [harmless, *obstacle.split("; ")] if obstacle else ["yes"]
    yield "Engines", [""]
    for name, engine in facts["engines"].items():
        yield f"  {name}", list(_describe_engine(engine))
    yield "Launchers", [""]
    library = facts["engines"]["mpi"]["library"]
    for name, found in facts["launchers"].items():
        if name == "mpiexec":
            lines = [line for each in found for line in _describe_mpiexec(each, library)]
        else:
            lines = [each["path"] for each in found]
        yield f"  {name}", lines or ["not found"]


@click.command(
    short_help="Show which engines and launchers are usable here.",
    epilog="Example: rankmesh info --json",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
def info(as_json: bool) -> None:
    """Show the engines, launchers and processor features that are usable here.

    For an engine that is not, it says why and what to install. MPI is not initialised.
    """
    facts = _survey()
    if as_json:
        click.echo(json.dumps(facts, indent=2))
        return
    # Plain text: paths and other libraries' errors must arrive unwrapped and uninterpreted.
    for label, lines in _rows(facts):
        for index, line in enumerate(lines):
            click.echo(f"{'' if index else label:21}{line}".rstrip())
