"""Random calls of products and of `linalg`, with limits so low that small arrays count as large."""

from unittest import mock

import numpy as np
import pytest
from array_cases import MESHES, draw_array, pick

import rankmesh as rm
import rankmesh.array as ra
from rankmesh.array.linalg import reflections
from rankmesh.array.products import contraction, stacks


class Case:
    def __init__(self, comm, seed):
        self.comm, self.rng = comm, np.random.default_rng([comm.size, seed])
        self.over = comm.mesh(**MESHES[comm.size]) if comm.size in MESHES and seed % 3 else comm
        self.inputs = []

    def pick(self, *options):
        return pick(self.rng, options)

    def lengths(self, count, options=(1, 2, 3, 5, 8)):
        return tuple(self.pick(0, *options * 6) for _ in range(count))

    def broadcasting(self, shape):
        """A shape that broadcasts to that one."""
        return tuple(self.pick(n, n, 1) for n in shape)[self.pick(0, 0, 1, 2) :]

    def normal(self, shape, dtype="float64"):
        real, imag = self.rng.normal(size=(2, *shape))
        kind = np.dtype(dtype).kind
        values = (
            real + 1j * imag if kind == "c" else real if kind == "f" else np.rint(abs(real) * 3)
        )
        return np.asarray(values).astype(dtype)

    def place(self, x):
        """The same values, in any distribution and with any strides."""
        a, _ = draw_array(self.rng, self.over, x.shape, x.dtype.name)
        a[...] = x
        a = a.with_ghosts(1) if x.ndim and self.rng.random() < 0.1 else a
        self.inputs.append((a, x.copy()))
        return a

    def operands(self, *arrays):
        """At least one of them is sharded."""
        sharded = self.rng.integers(len(arrays))
        chosen = [i == sharded or self.rng.random() < 0.7 for i in range(len(arrays))]
        return [
            self.place(x) if is_sharded else x for x, is_sharded in zip(arrays, chosen, strict=True)
        ]

    def check(self, actual, expected, slack=1, scale=None):
        """Types, values up to rounding, and that all ranks and replicas have the same bits."""
        if isinstance(expected, tuple):
            assert getattr(actual, "_fields", None) == getattr(expected, "_fields", None)
            for pair in zip(actual, expected, strict=True):
                self.check(*pair, slack, scale)
            return
        assert type(actual) is (ra.ShardedArray if type(expected) is np.ndarray else type(expected))
        whole = actual.gather() if isinstance(actual, ra.ShardedArray) else np.asarray(actual)
        expected = np.asarray(expected)
        assert (whole.shape, whole.dtype) == (expected.shape, expected.dtype)
        assert len(set(self.comm.all_gather_object(whole.tobytes()))) == 1
        if whole.dtype.kind not in "fc":
            assert np.array_equal(whole, expected)
            return
        scale = scale or np.abs(expected[np.isfinite(expected)]).max(initial=1)
        tolerance = slack * 30 * float(np.finfo(whole.dtype).eps) * float(scale)
        assert np.isclose(whole, expected, 0, tolerance, equal_nan=True).all(), (whole, expected)

    def compare(self, name, arrays, *args, slack=1, **keywords):
        """NumPy's function of that name on sharded arrays, against itself on plain ones."""
        function = eval(f"np.{name}")
        operands = self.operands(*arrays)
        try:
            expected = function(*arrays, *args, **keywords)
        except (ValueError, TypeError) as error:
            with pytest.raises(type(error)):
                function(*operands, *args, **keywords)
        else:
            self.check(function(*operands, *args, **keywords), expected, slack)

    def compare_standard(self, name, arrays, *args, slack=1, **keywords):
        """The standard's form, which gives no scalars."""
        expected = eval(f"np.{name}")(*arrays, *args, **keywords)
        actual = eval(f"ra.{name}")(*self.operands(*arrays), *args, **keywords)
        is_tuple = isinstance(expected, tuple)
        as_arrays = expected._make(map(np.asarray, expected)) if is_tuple else np.asarray(expected)
        self.check(actual, as_arrays, slack)


def run_cases(comm, trials, count):
    for seed in range(count * len(trials)):
        case, trial = Case(comm, seed), trials[seed // count]
        with (
            mock.patch.object(stacks, "SMALL_BYTES", case.pick(0, 0, 200, 2**20)),
            mock.patch.object(contraction, "PANEL_BYTES", case.pick(8, 200, 2**25)),
            mock.patch.object(reflections, "CHUNK_BYTES", 0),
        ):
            try:
                trial(case)
            except BaseException as error:
                error.add_note(f"{trial.__name__}, seed {seed}: {[a for a, _ in case.inputs]}")
                raise
        for a, x in case.inputs:
            assert np.array_equal(a.gather(), x, equal_nan=True)


def check_refusals(comm, names, refusals):
    """Each call is wrong where `odd` is 1: first on all ranks, and then on one."""
    names = {"np": np, "ra": ra, **names}
    for call, (error, text) in refusals.items():
        with pytest.raises(error, match=text):
            eval(call, names | {"odd": 1})
        with pytest.raises(error if comm.rank == 1 else rm.MismatchError, match=text):
            eval(call, names | {"odd": int(comm.rank == 1)})
