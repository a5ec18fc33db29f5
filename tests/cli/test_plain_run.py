"""The reader of the usual `rankmesh run` gives what click would, or leaves the line to click."""

import pytest
from click.testing import CliRunner

from rankmesh.cli import plain_run
from rankmesh.cli.commands import commands
from rankmesh.cli.order import Order


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.py").touch()


@pytest.mark.parametrize(
    "line",
    [
        "run -n 1 a.py",
        "run -n 256 --label --mpi4py --no-bind a.py",
        "run --mpi4py -n 3 -n 2 a.py",
        "run -n 2 a.py -n 3 --label --help -- -m x",
        "run -n 2 a.py -- x",
        "run -n 2 -m package.module",
        "run --label -n 2 -m module -n 3 -- --help",
    ],
)
def test_reads_as_click_does(line, monkeypatch):
    orders = []
    monkeypatch.setattr(Order, "run", lambda order: orders.append(order))
    assert CliRunner().invoke(commands, line.split()).exit_code == 0
    assert [plain_run.read(line.split())] == orders


@pytest.mark.parametrize(
    "line",
    [
        *("", "--version", "status", "run", "run a.py", "run -n", "run -n 2", "run -n 2 -m"),
        *("run -n 0 a.py", "run -n 257 a.py", "run -n two a.py", "run -n 2 missing.py"),
        *("run -n 2 --help a.py", "run -n 2 --timeout 5 a.py", "run -n2 a.py", "run -n 2 -- a.py"),
        *("run -m -n 2 module", "run -n 2 -m --label module", "run -m module -n 2"),
    ],
)
def test_leaves_the_rest_to_click(line):
    assert plain_run.read(line.split()) is None


def test_leaves_a_bad_variable_to_click(monkeypatch):
    monkeypatch.setenv("RANKMESH_TIMEOUT", "soon")
    assert plain_run.read(["run", "-n", "2", "a.py"]) is None
