import json
import os
import re
import subprocess
import sys

import click
import jobs
import pytest
from click.testing import CliRunner

from rankmesh.cli.bench import bench
from rankmesh.cli.benchmark import loop
from rankmesh.cli.benchmark.cases import OPERATIONS, Case, format_size, parse_size
from rankmesh.cli.benchmark.rounds import Job, measure


@pytest.mark.parametrize(
    ("text", "nbytes", "shown"),
    [
        ("8B", 8, "8 B"),
        ("4100", 4100, "4100 B"),
        ("4KiB", 4096, "4 KiB"),
        (" 64 kib", 65536, "64 KiB"),
        ("1.5M", 3 * 2**19, "1536 KiB"),
        ("2GiB", 2**31, "2 GiB"),
    ],
)
def test_sizes(text, nbytes, shown):
    assert parse_size(text) == nbytes
    assert format_size(nbytes) == shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-n 0", "0 is not in the range 2<=x<=256"),
        ("--rounds 0", "0 is not in the range"),
        ("--ops barrier,allreduce", "'allreduce' is not one of barrier, all_reduce"),
        ("--sizes 8B,", "'' is not a size"),
        ("--sizes -8B", "'-8B' is not a size"),
        ("--sizes 1MB", "'1MB' is not a size; use a number with B, KiB, MiB or GiB"),
        ("--plot times.txt", "'times.txt' must end in one of .png, .svg, .pdf"),
        ("--plot /no/such/times.png", "cannot write in /no/such"),
        ("--sizes 0", "'0' is not a positive multiple of 4 B"),
        ("--sizes 6B", "'6B' is not a positive multiple of 4 B"),
        ("--sizes 99999GiB", "99999 GiB on 2 ranks needs"),
    ],
)
def test_bad_input_is_named(arguments, message):
    result = CliRunner().invoke(bench, arguments.split())
    assert result.exit_code == 2
    assert message in result.output


def test_help_has_an_example():
    assert "rankmesh bench -n 4" in CliRunner().invoke(bench, ["--help"]).output


@pytest.mark.parametrize("op", ["all_reduce", "reduce_scatter", "all_to_all"])
@pytest.mark.parametrize(
    ("call", "right"),
    [("out[:] = x", True), ("out[1:] = x[1:]", False), ("out[:] = x[::-1]", False)],
)
def test_the_loop_checks_results(monkeypatch, op, call, right):
    monkeypatch.setattr(loop, "CASE_SECONDS", 0)
    calls = {"barrier": "pass", "all_gather": "out[:] = x", op: call}
    assert loop.Timer(loop.Library(None, 0, 1, calls)).measure(op, 65536)[1] is right


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("print('result: [1.0, false]')", "toy gave a wrong result in all_reduce 4 KiB"),
        (
            "raise SystemExit('no luck')",
            "toy stopped in all_reduce 4 KiB, with exit code 1\nno luck",
        ),
    ],
)
def test_a_failed_job_gives_no_times(code, message):
    with pytest.raises(click.ClickException, match=message):
        measure([Job("toy", [sys.executable, "-c", code], 1)], [Case("all_reduce", 4096)], 1)


def run_bench(arguments):
    command = [sys.executable, "-m", "rankmesh", "bench", "--no-mpi", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_operation_as_json():
    report = json.loads(run_bench("-n 3 --sizes 8B,64KiB --rounds 1 --json"))
    assert report["ranks"] == 3
    assert [(row["op"], row["bytes"]) for row in report["results"]] == [
        ("barrier", 0),
        *((op, nbytes) for op in OPERATIONS[1:] for nbytes in (8, 65536)),
    ]
    assert all(row["median_us"] > 0 for row in report["results"])
    assert report["host"]["cpus"] == len(os.sched_getaffinity(0)) and report["mpi"] is None


@pytest.mark.exhaustive
def test_the_report_names_the_algorithms_and_the_tree(monkeypatch):
    monkeypatch.setenv("RANKMESH_CORES", "1")
    monkeypatch.setenv("RANKMESH_ALGORITHM", "two_shot")
    output = run_bench("-n 3 --ops all_reduce,ping_pong --sizes 8B --rounds 1")
    assert "through a tree of depth 1" in output
    assert re.search(r"all_reduce .* two_shot\n(.*\n)?ping_pong .* staged", output)


def bench_on_loopback(directory, **variables):
    arguments = ["bench", "--ops=barrier,broadcast", "--sizes=8B", "--rounds=1"]
    result = jobs.on_loopback(directory, "mpi4py", *jobs.RANKMESH, *arguments, env=variables)
    assert result.code == 0, result
    return result


def test_an_installed_mpi_is_compared(tmp_path):
    output = bench_on_loopback(tmp_path).out
    assert re.search(r"MPICH [\d.]+ +Speedup", output)
    ours, theirs, speedup = re.search(r"barrier +(\S+) .* (\S+) +(\S+)x", output).groups()
    assert float(speedup) == pytest.approx(float(theirs) / float(ours), rel=0.1, abs=0.01)


@pytest.mark.exhaustive
def test_an_mpi_that_fails_is_left_out(tmp_path):
    result = bench_on_loopback(tmp_path, MPIR_CVAR_BCAST_INTRA_ALGORITHM="none such")
    assert re.match("Leaving out MPI: MPICH .* stopped in barrier", result.err)
    assert "broadcast" in result.out and "Speedup" not in result.out


def test_table():
    last = run_bench("--ops all_reduce --sizes 4KiB --rounds 2").splitlines()[-1]
    assert last.split()[:3] == ["all_reduce", "4", "KiB"]


@pytest.mark.exhaustive
def test_the_plot_has_a_panel_for_each_operation(tmp_path):
    pytest.importorskip("matplotlib")
    arguments = [
        "--no-mpi",
        "--ops",
        "barrier,broadcast,all_reduce",
        "--sizes",
        "8B,4KiB",
        "--rounds",
        "1",
        "--plot",
    ]
    result = CliRunner().invoke(bench, [*arguments, str(tmp_path / "times.svg")])
    assert result.exit_code == 0, result.output
    picture = (tmp_path / "times.svg").read_text()
    assert all(f"<!-- {text} -->" in picture for text in ("broadcast", "all_reduce", "4 KiB"))
