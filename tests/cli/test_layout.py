import json

import pytest
from click.testing import CliRunner

from rankmesh.cli.layout import layout
from rankmesh.geometry import Layout
from rankmesh.geometry.picture import layout_svg


def run(*args, **env):
    env = {"FORCE_COLOR": None, "NO_COLOR": None, "TTY_COMPATIBLE": None, **env}
    return CliRunner().invoke(layout, args, env=env, catch_exceptions=False)


def rows(result):
    assert result.exit_code == 0, result.output
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def test_table():
    result = run("pp=2", "dp=2", "tp=4")
    table = rows(result)
    assert table[0] == "rank pp dp tp node device"
    assert "14 1 1 2 1 6" in table
    assert table[-3:] == ["pp 2 8 crosses nodes", "dp 2 8 within a node", "tp 4 4 within a node"]
    assert result.stderr == ""


def test_colour_only_on_a_terminal():
    assert "\x1b[" not in run("dp=2").stdout
    assert "\x1b[36m" in run("dp=2", FORCE_COLOR="1", TERM="xterm").stdout


def test_narrow_terminal_loses_nothing():
    assert rows(run("pp=2", "dp_shard=12", COLUMNS="12")) == rows(run("pp=2", "dp_shard=12"))


def test_preset_orders_the_axes():
    assert rows(run("tp=2", "pp=2", "--preset", "megatron"))[0] == "rank pp dp cp tp node device"


@pytest.mark.parametrize(
    ("args", "advice"),
    [
        ("tp=2 dp=8", "make it the last axis."),
        ("dp=4 tp=3", "divides 8"),
        ("tp=8 --devices-per-node 4", "divides 4"),
    ],
)
def test_warns_if_tp_crosses_nodes(args, advice):
    result = run(*args.split())
    assert result.exit_code == 0
    assert "Warning: tp crosses nodes" in result.stderr and advice in result.stderr


def test_json_stays_valid_beside_a_warning():
    result = run("tp=2", "rank=2", "--devices-per-node", "2", "--json")
    document = json.loads(result.stdout)
    assert document.pop("ranks")[2] == {
        "rank": 2,
        "coords": {"tp": 1, "rank": 0},
        "node": 1,
        "device": 0,
    }
    assert document.pop("warnings")[0] in result.stderr
    assert document == {
        "size": 4,
        "axes": {"tp": 2, "rank": 2},
        "devices_per_node": 2,
        "num_nodes": 2,
        "crosses_nodes": ["tp"],
        "groups": {"tp": [[0, 2], [1, 3]], "rank": [[0, 1], [2, 3]]},
    }


def test_svg(tmp_path):
    path = tmp_path / "layout.svg"
    assert rows(run("dp=2", "tp=4", "--devices-per-node", "4", "--svg", str(path)))
    assert path.read_text() == layout_svg(Layout(dp=2, tp=4), 4)


def test_svg_that_cannot_be_written(tmp_path):
    result = run("dp=2", "--svg", str(tmp_path / "missing" / "layout.svg"))
    assert result.exit_code == 1
    assert "layout.svg" in result.stderr and "No such file" in result.stderr


@pytest.mark.parametrize("axis", ["[bold]x", "[/oops]", ":smile:", "self"])
def test_names_stay_text(axis):
    table = rows(run(f"{axis}=2"))
    assert table[0] == f"rank {axis} node device"
    assert table[-1].startswith(axis)


def test_control_characters_do_not_reach_the_terminal():
    assert "\x1b" not in run("\x1b[2J=2").stdout


def test_huge_layout_is_cut_short():
    table = rows(run("dp=1000000000", "tp=8"))
    assert len(table) < 1300
    assert "... and 7,999,998,976 more ranks; --json lists them all" in table


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("", "AXIS=SIZE"),
        ("tp", "as in tp=4, got 'tp'"),
        ("=2", "got '=2'"),
        ("tp=two", "got 'tp=two'"),
        ("tp=0", "at least 1"),
        ("tp=-1", "at least 1"),
        ("tp=2 tp=4", "axis 'tp' is given twice"),
        ("tp=2 --preset nope", "megatron"),
        ("ep=2 --preset vllm", "preset 'vllm' has no axis 'ep'"),
        ("tp=2 --devices-per-node 0", "--devices-per-node"),
    ],
)
def test_bad_input(args, message):
    result = run(*args.split())
    assert result.exit_code == 2
    assert message in result.stderr


def test_help_has_an_example():
    assert "rankmesh layout pp=2 dp=2 tp=4" in run("--help").stdout
