import copy
import enum
import json
import math
import pickle
import random
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from rankmesh.geometry import PRESETS, Group, Layout, axis_names, fit_layout

MEGATRON = json.loads(Path(__file__).with_name("megatron_groups.json").read_text())["cases"]


def lists(groups):
    return [list(group) for group in groups]


def random_layout(rng):
    """A layout, and the array that holds each rank at its coordinates."""
    sizes = {axis: rng.randint(1, 4) for axis in "abcd"[: rng.randint(1, 4)]}
    layout = Layout(**sizes)
    return layout, np.arange(layout.size).reshape(list(sizes.values()))


def random_axes(rng, layout):
    return tuple(rng.sample(layout.axes, rng.randint(1, len(layout.axes))))


def random_cut(rng, count, prefix):
    sizes = {}
    for i in range(rng.randint(0, 2)):
        sizes[f"{prefix}{i}"] = rng.choice([d for d in range(1, count + 1) if count % d == 0])
        count //= sizes[f"{prefix}{i}"]
    return {**sizes, prefix: count}


def rows(array, numbers):
    """One row per group over the axes `numbers`, each in row-major order."""
    numbers = sorted(numbers)
    moved = np.moveaxis(array, numbers, range(-len(numbers), 0))
    return moved.reshape(-1, math.prod(array.shape[n] for n in numbers))


def assert_matches(layout, array, rng):
    assert tuple(layout.sizes.values()) == array.shape
    for point, rank in np.ndenumerate(array):
        coords = dict(zip(layout.axes, point, strict=True))
        assert layout.coords(rank) == coords
        assert layout.rank(**coords) == rank
    for number, axis in enumerate(layout.axes):
        steps = rng.randint(-5, 5)
        ahead = np.roll(array, -steps, number).ravel().tolist()
        assert [layout.neighbor(axis, rank, steps) for rank in array.flat] == ahead
        per_node = rng.randint(1, 12)
        crosses = np.ptp(rows(array, [number]) // per_node, axis=1).any()
        assert layout.crosses_nodes(axis, per_node) == crosses
    for axes in [random_axes(rng, layout) for _ in range(3)]:
        expected = sorted(np.sort(rows(array, map(layout.axes.index, axes))).tolist())
        assert lists(layout.groups(axes)) == expected
        for members in expected:
            assert layout.group(axes, rng.choice(members)) == Group(members)


@pytest.mark.parametrize("seed", range(30))
def test_layout_is_a_reshape(seed):
    rng = random.Random(seed)
    assert_matches(*random_layout(rng), rng)


@pytest.mark.parametrize("seed", range(80))
def test_refactor_is_a_transposition_and_a_reshape(seed):
    rng = random.Random(seed)
    layout, array = random_layout(rng)
    for prefix in "xyz":
        axes = random_axes(rng, layout)
        kept = {axis: size for axis, size in layout.sizes.items() if axis not in axes}
        table = rows(array, map(layout.axes.index, axes))
        cut = random_cut(rng, table.shape[1], prefix)
        result = layout.refactor(axes, **cut)

        array = table[:, np.argsort(table[0])].reshape([*kept.values(), *cut.values()])
        array = array.transpose([[*kept, *cut].index(axis) for axis in result.axes])
        assert_matches(result, array, rng)
        assert result.groups(tuple(cut)) == layout.groups(axes)
        assert all(result.groups(axis) == layout.groups(axis) for axis in kept)
        for twin in (eval(repr(result)), pickle.loads(pickle.dumps(result))):
            assert twin == result and hash(twin) == hash(result)
            assert twin.groups(prefix) == result.groups(prefix)
        layout = result


@pytest.mark.parametrize("case", MEGATRON, ids=lambda case: str(case["dense"]))
def test_megatron(case):
    dense = Layout.preset("megatron", **case["dense"])
    for axes, groups in case["dense_groups"].items():
        assert lists(dense.groups(tuple(axes.split(",")))) == groups
    experts = dense.refactor(("dp", "cp", "tp"), **case["expert"])
    for axis, groups in case["expert_groups"].items():
        assert lists(experts.groups(axis)) == groups
    assert experts == Layout.preset("megatron", pp=case["dense"]["pp"], **case["expert"])


@pytest.mark.parametrize(
    ("preset", "rank", "groups"),
    [
        ("tensorrt-llm", 3, {"cp": [2, 3], "tp": [1, 3], "pp": [3, 7]}),
        ("tensorrt-llm", 5, {"cp": [4, 5], "tp": [5, 7], "pp": [1, 5]}),
        ("numr", 0, {"tp": [0, 1], "pp": [0, 2], "dp": [0, 4]}),
    ],
)
def test_known_groups(preset, rank, groups):
    layout = Layout.preset(preset, **dict.fromkeys(groups, 2))
    assert {axis: list(layout.group(axis, rank)) for axis in groups} == groups


def test_preset_orders():
    assert {name: " ".join(Layout.preset(name).axes) for name in PRESETS} == {
        "megatron": "pp dp cp tp",
        "tensorrt-llm": "pp tp cp",
        "vllm": "dp pp tp",
        "numr": "dp pp tp",
        "deepspeed": "pp dp tp",
        "torchtitan": "pp dp_replicate dp_shard cp tp",
    }
    layout = Layout.preset("megatron", tp=4, pp=2)
    assert layout == Layout(pp=2, dp=1, cp=1, tp=4)
    assert layout.rank(pp=1, tp=2) == 6


def test_refactor_across_another_axis():
    experts = Layout(dp=2, pp=2, tp=2).refactor(("tp", "dp"), ep=-1)
    assert experts.sizes == {"pp": 2, "ep": 4}
    assert lists(experts.groups("ep")) == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert repr(experts) == "Layout(dp=2, pp=2, tp=2).refactor(('dp', 'tp'), ep=4)"
    assert experts != Layout(pp=2, ep=4)
    whole = experts.refactor(("pp", "ep"), world=8)
    assert [whole.coords(rank)["world"] for rank in range(8)] == list(range(8))


def test_refactor_that_moves_nothing_gives_a_plain_layout():
    assert Layout(dp=2, tp=4).refactor("tp", cp=2, tp=2) == Layout(dp=2, cp=2, tp=2)
    assert Layout(dp=2, pp=1, tp=2).refactor(("dp", "tp"), ep=4) == Layout(pp=1, ep=4)
    assert Layout(dp=4, pp=2, tp=1).refactor(("dp", "tp"), ep=4) == Layout(ep=4, pp=2)


def test_lookups_never_list_the_whole_layout():
    layout = Layout(dp=10**6, pp=10**6, tp=6).refactor(("dp", "tp"), edp=-1, ep=4)
    last = layout.size - 1
    assert layout.rank(**layout.coords(last)) == last
    assert list(layout.group("ep", last)) == [last - 3, last - 2, last - 1, last]
    assert layout.neighbor("ep", last) == last - 3


@pytest.mark.parametrize("axis", ["self", "name", "cls", "axes", "rank", "if", "a=1, b", "", "é"])
def test_any_axis_name(axis):
    layout = Layout(**{axis: 2, "tp": 3})
    assert layout.rank(**{axis: 1, "tp": 1}) == 4
    assert layout.refactor((axis, "tp"), **{axis: -1}) == fit_layout(6, {axis: -1})
    assert eval(repr(layout)) == layout


def test_layout_is_a_value():
    layout = Layout(dp=2, tp=3)
    tp = enum.StrEnum("Axis", ["tp"]).tp
    assert repr(Layout(**{np.str_("dp"): np.int8(2), tp: 3})) == "Layout(dp=2, tp=3)"
    assert len({layout, copy.deepcopy(layout), Layout(tp=3, dp=2), Layout(dp=3, tp=2)}) == 3
    layout.sizes["dp"] = 7
    assert layout.sizes == {"dp": 2, "tp": 3}
    with pytest.raises(AttributeError):
        layout.size = 7


def test_fit_layout_and_axis_names():
    layout = fit_layout(12, {"pp": 2, "dp": -1, "tp": 2})
    assert layout == Layout(pp=2, dp=3, tp=2)
    assert axis_names(layout, ("tp", "pp")) == ("pp", "tp")
    assert axis_names(layout, "dp") == ("dp",)


L = Layout(dp=2, tp=4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Layout(), ValueError, "at least one axis"),
        (lambda: Layout(dp=0), ValueError, "axis 'dp' must be at least 1, got 0"),
        (lambda: Layout(dp=-1), ValueError, "axis 'dp' must be at least 1, got -1"),
        (lambda: Layout(dp=2.0), TypeError, "axis 'dp' must be an integer, got 2.0"),
        (lambda: Layout(dp=True), TypeError, "axis 'dp' must be an integer, got True"),
        (lambda: L.coords(8), ValueError, "rank must be in [0, 8), got 8"),
        (lambda: L.group("dp", -1), ValueError, "rank must be in [0, 8), got -1"),
        (lambda: L.groups("ep"), ValueError, "'ep'; the layout's axes are ('dp', 'tp')"),
        (lambda: L.groups(("dp", "dp")), ValueError, "'dp' is repeated in axes"),
        (lambda: L.groups(()), ValueError, "axes must name at least one of ('dp', 'tp')"),
        (lambda: L.groups(0), TypeError, "axes must be a sequence of axis names, got 0"),
        (lambda: L.neighbor(("dp",), 0), TypeError, "axis must be one of the names"),
        (lambda: L.neighbor("dp", 0, 0.5), TypeError, "steps must be an integer, got 0.5"),
        (lambda: L.rank(dp=0), ValueError, "coordinate 'tp' is missing"),
        (lambda: L.rank(dp=0, tp=4), ValueError, "coordinate 'tp' must be in [0, 4), got 4"),
        (lambda: L.rank(dp=0, tp=0, ep=0), ValueError, "unknown axis 'ep'"),
        (lambda: L.crosses_nodes("tp", 0), ValueError, "devices_per_node must be at least 1"),
        (lambda: L.refactor("tp"), ValueError, "at least one axis size"),
        (lambda: L.refactor("tp", ep=3), ValueError, "to 3, but the axes ('tp',) span 4 ranks"),
        (lambda: L.refactor("tp", dp=4), ValueError, "already has an axis 'dp'"),
        (lambda: L.refactor("tp", a=-1, b=-1), ValueError, "one size may be -1, got a=-1, b=-1"),
        (lambda: L.refactor("tp", a=-2, b=-2), ValueError, "or -1 for what is left, got -2"),
        (lambda: Layout.preset("x"), ValueError, "unknown preset 'x'; the presets are 'megatron'"),
        (lambda: Layout.preset(None), TypeError, "must be one of 'megatron'"),
        (lambda: Layout.preset("vllm", name=2), ValueError, "no axis 'name'; its axes are ('dp'"),
        (lambda: Layout.preset("megatron", dp=2, ep=2), ValueError, "refactor()"),
        (lambda: fit_layout(8, {1: 8}), TypeError, "axis name must be a string, got 1"),
        (
            lambda: fit_layout(8, {"dp": 3, "tp": 2}),
            ValueError,
            "the sizes dp=3, tp=2 multiply to 6, but the layout must have 8 ranks",
        ),
        (
            lambda: fit_layout(8, {"dp": -1, "tp": 3}),
            ValueError,
            "dp=-1, tp=3 multiply to 3, but the layout must have 8 ranks",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error) as caught:
        call()
    assert message in str(caught.value)


_DEVICE_MESH = """
import json, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

found = []
for rank in range(24):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=24)
    mesh = init_device_mesh("cpu", (2, 3, 2, 2), mesh_dim_names=("pp", "dp", "cp", "tp"))
    groups = {a: dist.get_process_group_ranks(mesh.get_group(a)) for a in mesh.mesh_dim_names}
    for axes in [("dp", "cp"), ("pp", "tp")]:
        groups[",".join(axes)] = mesh[axes].mesh.flatten().tolist()
    found.append([mesh.get_coordinate(), groups])
    dist.destroy_process_group()
print(json.dumps(found))
"""


def test_matches_device_mesh():
    if find_spec("torch") is None:
        pytest.skip("needs torch")
    # In a process of its own, because torch's default group is global.
    output = subprocess.check_output([sys.executable, "-c", _DEVICE_MESH], text=True)
    layout = Layout(pp=2, dp=3, cp=2, tp=2)
    found = json.loads(output)
    assert len(found) == layout.size
    for rank, (coords, groups) in enumerate(found):
        assert list(layout.coords(rank).values()) == coords
        for axes, members in groups.items():
            assert list(layout.group(tuple(axes.split(",")), rank)) == members
