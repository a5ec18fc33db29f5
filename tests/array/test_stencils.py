"""Shifted slices, the reuse of temporaries, and the boundaries of ghost cells."""

import operator
import tracemalloc
from functools import partial

import numpy as np
import pytest
from array_cases import MESHES, assert_equal, draw_array, draw_placing, draw_shape, numbered, pick

import rankmesh as rm
import rankmesh.array as ra
from rankmesh.array import operators, shifted
from rankmesh.array.boundaries import MODES

pytestmark = pytest.mark.by_default_on("shm", "shm+mpi")

STATEMENTS = [
    "u[s] = 0.25 * (u[p] + u[q] + u[r] + v[s])",
    "u[s] += u[p]",
    "u[s] = -(u[p] - 1) / (2 + abs(v[q])) - (v[r] * 2 > u[s]) * row",
    "u[s] = (u[p] - v[q] * 2) * v[r][..., :1]",
    "np.subtract(u[p], u[q], out=u[r], where=v[s] > 30)",
    "np.add(u[p], u[q][:1], out=u[q])",
    "u[s], v[s] = divmod(u[p], v[q] + 200)",
    "v[s] = (v[p] + 1) / 3 + v[q]",
]


@pytest.mark.ranks(1, 3, 4)
def test_shifted_slices(comm, thinning):
    with pytest.MonkeyPatch.context() as patch:  # So that small arrays go the way of large ones.
        patch.setattr(shifted, "_LEAST_ELEMENTS", 1)
        patch.setattr(operators, "LEAST_BYTES", 200)
        for seed in range(36 // thinning):
            rng = np.random.default_rng([comm.size, seed])
            over = comm.mesh(**MESHES[4]) if comm.size == 4 else comm
            shape = tuple(rng.integers(8, 30, rng.integers(1, 4)).tolist())
            theirs = {"u": numbered(shape), "v": numbered(shape, "int64", 5)}
            placing = draw_placing(rng, over, shape)
            ours = {name: ra.shard(x, **placing) for name, x in theirs.items()}
            for text in STATEMENTS:
                names = {"np": np, "row": np.arange(shape[-1] - 2)}
                for name in "spqr":
                    starts = rng.integers(3, size=len(shape)).tolist()
                    names[name] = tuple(
                        slice(k, k + n - 2) for k, n in zip(starts, shape, strict=True)
                    )
                exec(text, names | ours)
                exec(text, names | theirs)
                for name in "uv":
                    assert_equal(ours[name], theirs[name], f"seed {seed}: {text}")


@pytest.mark.ranks(2)
def test_a_stencil_takes_one_block_more(comm):
    u = ra.ones((2000, 1000), over=comm)
    tracemalloc.start()
    u[1:-1, 1:-1] = 0.5 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.2 * u.local.nbytes
    assert u.sum() == u.size + 1998 * 998


class Cached:
    def __init__(self, value):
        self.value = value

    def __mul__(self, other):
        return self.value


class Viewed(Cached):
    def __mul__(self, other):
        return self.value[...]


@pytest.mark.ranks(2)
def test_an_operand_that_can_be_seen_again_is_not_overwritten(comm):
    def make():
        return ra.ones(2**17, over=comm) * 2

    named, listed, bound, cached = make(), [make()], partial(operator.add, make()), Cached(make())
    objects, method = np.empty(1, object), make().__add__
    objects[0] = make()
    for _ in range(2):
        sums = [named + 1, 1 + listed[0], bound(1), method(1), (objects + 1)[0], cached * 1 + 1]
        sums += [Viewed(named) * 1 + 1, (kept := named * 1) + 1, (named if sums else named * 1) + 1]
        assert [(each.min(), each.max()) for each in sums] == [(3, 3)] * len(sums)
        assert kept.max() == 2


def padded_by_numpy(x, widths, sides, fill):
    for axis, (width, modes) in enumerate(zip(widths, sides, strict=True)):
        margin = [(width * (each == axis),) * 2 for each in range(x.ndim)]
        before, after = (
            np.pad(x, margin, mode, **({"constant_values": fill} if mode == "constant" else {}))
            for mode in modes
        )
        x = np.concatenate(
            [np.split(before, [width], axis)[0], np.split(after, [width], axis)[1]], axis
        )
    return x


@pytest.mark.ranks(1, 3, 4)
def test_boundaries_are_those_of_np_pad(comm, thinning):
    over = comm.mesh(**MESHES[4]) if comm.size == 4 else comm
    for seed in range(90 // thinning):
        rng = np.random.default_rng([comm.size, seed])
        shape = tuple(max(n, 1) for n in draw_shape(rng))
        widths = [int(pick(rng, [at == 0, 1, 2, 7])) for at in range(len(shape))]
        sides = [(pick(rng, MODES), pick(rng, MODES)) for _ in shape]
        boundary = pick(rng, [sides, sides, [before for before, _ in sides], sides[0][0]])
        if boundary is not sides:
            sides = [(str(mode),) * 2 for mode in np.broadcast_to(boundary, len(shape))]
        source, x = draw_array(rng, over, shape, "int64")
        a = source.with_ghosts(widths)
        for step in range(2):
            a += 1
            request = a.update_ghosts(boundary=boundary, fill=-step, async_op=(seed + step) % 2)
            assert request is None or request.wait() is None
            whole = padded_by_numpy(x + step + 1, widths, sides, -step)
            if a.bounds:
                box = [
                    slice(s.start, s.stop + 2 * w) for s, w in zip(a.bounds, widths, strict=True)
                ]
                np.testing.assert_array_equal(a.padded, whole[tuple(box)], f"seed {seed}")


@pytest.mark.ranks(2)
def test_bad_boundaries(comm):
    a = ra.ones((4, 4), over=comm, ghost=1)
    for keywords, error, text in [
        ({"boundary": "mirror"}, ValueError, "not 'mirror'"),
        ({"boundary": ["edge"] * 3}, ValueError, "axis"),
        ({"boundary": ["edge", ["edge"] * 3]}, ValueError, "side"),
        ({"boundary": "edge", "periodic": True}, TypeError, "not both"),
        ({"boundary": MODES[comm.rank]}, rm.MismatchError, "'edge'"),
    ]:
        with pytest.raises(error, match=text):
            a.update_ghosts(**keywords)
    with pytest.raises(ValueError, match="axis 1 has no elements"):
        ra.ones((4, 0), over=comm, ghost=1).update_ghosts(boundary="edge")
    line = ra.arange(1, 5, over=comm, ghost=1)
    line.update_ghosts(boundary=("reflect", "constant"), fill=9)
    assert line.padded.tolist() == [[2, 1, 2, 3], [2, 3, 4, 9]][comm.rank]
