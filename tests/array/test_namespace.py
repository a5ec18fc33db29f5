"""The array API standard's names, and its makers, elementwise functions and reductions."""

import inspect
import warnings

import numpy as np
import pytest
from array_cases import MESHES, assert_equal, draw_array, draw_shape, numbered, pick

import rankmesh.array as ra
from rankmesh.array.standard import ufuncs

xp = pytest.importorskip("array_api_strict")
pytestmark = pytest.mark.by_default_on("shm")

NOT_OF_THE_STANDARD = {
    *("Device", "ArrayAPIStrictFlags", "__version__", "__array__", "__buffer__", "__hash__"),
    *(f"{verb}_array_api_strict_flags" for verb in ("set", "get", "reset")),
}
DTYPES = list(xp.__array_namespace_info__().dtypes())
UFUNCS = [name for name in vars(ufuncs) if name in xp.__all__]
REDUCTIONS = "sum prod min max mean var std all any argmin argmax count_nonzero"


def assert_takes_the_same(ours, theirs, name):
    """Each way to call theirs is a way to call ours."""
    signature, wanted = inspect.signature(ours), inspect.signature(theirs).parameters.values()
    for is_required_only in (False, True):
        given = [p for p in wanted if p.default is p.empty or not is_required_only]
        for by_position in (False, True):
            named = [
                p.name
                for p in given
                if p.kind is p.KEYWORD_ONLY
                or (p.kind is p.POSITIONAL_OR_KEYWORD and not by_position)
            ]
            placed = [p.name for p in given if p.name not in named]
            bound = signature.bind(*placed, **{each: each for each in named})
            assert all(bound.arguments[each] == each for each in named), name
    for p in wanted:
        if type(p.default) in (bool, int, float, str) and p.name in signature.parameters:
            assert signature.parameters[p.name].default == p.default, (name, p.name)


def test_every_name_and_signature_of_the_standard():
    array = type(xp.ones(1))
    members = [n for n in vars(array) if n[0] != "_" or n.endswith("__")]
    info = xp.__array_namespace_info__()
    for ours, theirs, names in [
        (ra, xp, xp.__all__),
        (ra.linalg, xp.linalg, [*xp.linalg.__all__, "eig", "eigvals"]),
        (ra.fft, xp.fft, xp.fft.__all__),
        (
            ra.ShardedArray,
            array,
            [n for n in members if callable(getattr(array, n)) or n[0] != "_"],
        ),
        (ra.__array_namespace_info__(), info, [n for n in dir(info) if n[0] != "_"]),
    ]:
        for name in set(names) - NOT_OF_THE_STANDARD - {"__new__", "__init__"}:
            assert name in getattr(ours, "__all__", dir(ours)), name
            if inspect.isroutine(getattr(theirs, name)):
                assert_takes_the_same(getattr(ours, name), getattr(theirs, name), name)
    assert ra.__array_api_version__ == xp.__array_api_version__


def test_the_table_of_functions_is_current():
    from array_function_table import HEADING, PAGE, tables

    written = HEADING + PAGE.read_text().partition(HEADING)[2]
    assert written == tables(), "run tests/array_function_table.py"


def placings(comm):
    return [comm, comm.mesh(**MESHES[4])] if comm.size == 4 else [comm]


def as_numpy(result):
    return np.from_dlpack(result) if hasattr(result, "__dlpack__") else result


def compare_with_strict(name, pairs, rounding=False, **keywords):
    """Gives whether the standard allows those dtypes."""
    theirs = [xp.asarray(x.copy()) if isinstance(x, np.ndarray) else x for _, x in pairs]
    try:
        expected = getattr(xp, name)(*theirs, **keywords)
    except (TypeError, ValueError):
        return False
    found = getattr(ra, name)(*(a for a, _ in pairs), **keywords)
    assert isinstance(found, ra.ShardedArray), name
    assert_equal(found, as_numpy(expected), f"{name}{pairs} {keywords}", rounding)
    return True


@pytest.mark.ranks(1, 3, 4)
def test_elementwise_functions(comm, thinning):
    rng = np.random.default_rng(comm.size)
    for name in [*UFUNCS, "real", "imag", "round", "clip"] * (1 if thinning > 1 else 4):
        count, done = {"clip": 3}.get(name, getattr(getattr(np, name), "nin", 1)), False
        while not done:
            over, shape = pick(rng, placings(comm)), draw_shape(rng, rng.integers(3))
            dtype = pick(rng, [*DTYPES, "bool", "bool", "float64"])
            with warnings.catch_warnings(action="ignore"):
                try:
                    getattr(xp, name)(*[xp.ones(1, dtype=getattr(xp, dtype))] * count)
                except TypeError:
                    continue
                pairs = [draw_array(rng, over, shape[at:], dtype) for at in range(count)]
                if count == 2 and dtype != "bool" and rng.random() < 0.3:
                    pairs[rng.integers(2)] = (3, 3)
                done = compare_with_strict(name, pairs, rounding=True)


@pytest.mark.ranks(1, 3, 4)
def test_reductions_give_arrays(comm, thinning):
    rng, compared = np.random.default_rng(comm.size), 0
    for name in REDUCTIONS.split() * (12 // thinning + 1):
        shape = draw_shape(rng, rng.integers(4))
        dtype = pick(rng, ["int16", "uint8"] if name == "prod" else ["float64", "float32", "int8"])
        pair = draw_array(rng, pick(rng, placings(comm)), shape, dtype)
        keywords = {"axis": pick(rng, [None, *range(len(shape))]), "keepdims": rng.random() < 0.3}
        keywords |= {"correction": 1.5} if name in ("var", "std") else {}
        with warnings.catch_warnings(action="ignore"):
            compared += compare_with_strict(name, [pair], rounding=True, **keywords)
    assert compared > 12


@pytest.mark.ranks(1, 3, 4)
def test_makers_and_views(comm, thinning):
    for seed in range(24 // thinning):
        rng = np.random.default_rng([comm.size, seed])
        over, shape = pick(rng, placings(comm)), draw_shape(rng, rng.integers(2, 4))
        a, x = pair = draw_array(rng, over, shape, pick(rng, DTYPES))
        k, axes = int(rng.integers(-6, 7)), tuple(rng.permutation(x.ndim).tolist())
        for name, keywords in {
            **{each: {"k": k} for each in ("tril", "triu")},
            **{each: {} for each in ("zeros_like", "ones_like", "matrix_transpose", "asarray")},
            "full_like": {"fill_value": x.dtype.type(7).item()},
            "permute_dims": {"axes": axes},
            "roll": {"shift": k, "axis": pick(rng, [None, axes[0]])},
            "flip": {"axis": axes[1:]},
            "reshape": {"shape": pick(rng, [shape[::-1], (1, *shape, 1), (x.size,)])},
        }.items():
            assert compare_with_strict(name, [pair], **keywords), name
        assert compare_with_strict("where", [(a != 1, x != 1), pair, (a[..., :1], x[..., :1])])
        assert compare_with_strict("diff", [pair], axis=axes[0], n=2) or x.dtype == bool
        assert_equal(ra.empty_like(a, dtype=ra.bool) | True, np.ones(shape, bool))
        assert_equal(ra.astype(a != 1, ra.int8), (x != 1).astype(np.int8))
        assert_equal(ra.take(a, ra.asarray([], int, device=over), axis=1), x[:, :0])
        assert_equal(ra.repeat(a, 2, axis=axes[0]), np.repeat(x, 2, axes[0]))
        assert_equal(ra.tile(a, (2, 1)), np.tile(x, (2, 1)))
        assert_equal(ra.squeeze(a[:, None], 1), x)
        assert_equal(ra.moveaxis(a, 0, -1), np.moveaxis(x, 0, -1))
        assert_equal(
            ra.eye(*shape[:2], k=k, device=a.device, split=seed % 2), np.eye(*shape[:2], k)
        )
        lines, indexing = [draw_array(rng, over, (n,)) for n in shape], pick(rng, ["xy", "ij"])
        ours, theirs = zip(*lines, strict=True)
        ours = (np, ra)[seed % 2].meshgrid(*ours, indexing=indexing)
        theirs = np.meshgrid(*theirs, indexing=indexing)
        for grid, expected in zip(ours, theirs, strict=True):
            assert_equal(grid, expected)
        assert_equal(a, x)


@pytest.mark.ranks(3)
def test_copies_and_views(comm):
    x = numbered((4, 1, 3))
    a = ra.asarray(x, device=comm)
    assert a.split == 0
    assert not np.shares_memory(a.local, x)
    assert ra.asarray(a) is ra.astype(a, ra.float64, copy=False) is a.to_device(a.device) is a
    ra.array(a)[...] = ra.asarray(a, copy=True)[...] = ra.reshape(a, x.shape, copy=True)[...] = -1
    assert_equal(a, x)
    ra.reshape(a, (1, 4, 3), copy=False)[0, 3] = x[3] = 5
    assert_equal(a, x)
    assert_equal(ra.asarray([a[0, 0, 1], 2.5], device=comm), np.array([x[0, 0, 1], 2.5]))
    assert_equal(ra.asarray([a, a], device=comm), np.array([x, x]))
    assert_equal(ra.from_dlpack(xp.asarray(x), device=comm), x)
    assert_equal(ra.logspace(0, 3, 7, over=comm), np.logspace(0, 3, 7))
    assert_equal(ra.identity(4, int, over=comm, ghost=1), np.identity(4, int))
    for attempt in (
        lambda: ra.asarray(x, copy=False),
        lambda: ra.asarray(a, dtype=ra.int8, copy=False),
        lambda: ra.reshape(a, (12,), copy=False),
    ):
        with pytest.raises(ValueError, match="copy is False"):
            attempt()


@pytest.mark.ranks(4)
def test_a_device_stands_for_the_ranks(comm):
    mesh = comm.mesh(y=2, x=2)
    tiled, row = ra.ones((4, 4), over=mesh, split={"x": 1}), ra.ones(4, over=mesh["x"])
    assert tiled.__array_namespace__(api_version="2023.12") is ra
    assert tiled.device == ra.__array_namespace_info__().default_device() != row.device
    assert len({tiled.device, ra.Device(comm), row.device}) == 2
    assert_equal(tiled + ra.arange(4, device=tiled.device), np.ones((4, 4)) + np.arange(4))
    assert ra.zeros_like(tiled, device=row.device).over is row.over
    if mesh.coords["y"]:  # The other row takes no part.
        total = ra.asarray(2.0) * row + ra.linspace(0, 3, 4, device=row.device) + ra.sqrt(4.0)
        assert_equal(total, np.arange(4.0) + 4)
    with pytest.raises(ValueError, match="must have the same ranks"):
        tiled.to_device(row.device)
    with pytest.raises(ValueError, match="device must be"):
        ra.zeros(3, device="cuda")
    with pytest.raises(TypeError, match="not both"):
        ra.zeros(3, device=row.device, over=comm)
    with pytest.raises(ValueError, match="api_version"):
        tiled.__array_namespace__(api_version="1999.12")


def test_functions_on_dtypes():
    info, strict = ra.__array_namespace_info__(), xp.__array_namespace_info__()
    assert info.capabilities() == strict.capabilities()
    assert info.default_dtypes().keys() == strict.default_dtypes().keys()
    for kind in ("bool", "integral", "numeric", ("real floating", "unsigned integer")):
        names = strict.dtypes(kind=kind).keys()
        assert info.dtypes(kind=kind).keys() == names
        assert {name for name in DTYPES if ra.isdtype(getattr(ra, name), kind)} == names
    assert ra.result_type(ra.int8, ra.uint8, 1) == ra.int16
    assert (ra.can_cast(ra.int8, ra.int16), ra.can_cast(ra.int16, ra.int8)) == (True, False)
    assert (ra.finfo(ra.complex64).bits, ra.iinfo(ra.uint8).max) == (32, 255)
    for name in ("eps", "max", "min", "smallest_normal"):
        assert repr(getattr(ra.finfo(ra.float32), name)) == repr(
            getattr(xp.finfo(xp.float32), name)
        )
    assert ra.broadcast_shapes((2, 1), (3,)) == (2, 3)


@pytest.mark.ranks(3)
def test_a_single_element_is_a_number(comm):
    x = numbered((4, 5)) / 7
    a = ra.shard(x, over=comm)
    for show in (str, "{}".format, "{:8.3f}".format, round, lambda e: round(e, 2), np.asarray):
        assert show(a[2, 3]) == show(x[2, 3])
    assert (a.item(7), a.item(-1), a.item(3, 1)) == (x.item(7), x.item(-1), x.item(3, 1))
    assert np.array_equal(np.linspace(a[0, 0], a[3, 4], 3), np.linspace(x[0, 0], x[3, 4], 3))
    total, place, sums = ra.sum(a > 1), ra.argmax(a[:, 0]), (a > 1).sum(axis=0)
    assert_equal(a[place, : place + 1], x[x[:, 0].argmax(), : x[:, 0].argmax() + 1])
    if comm.rank == 1:  # Every rank has these, so none needs the others.
        count, plain = (x > 1).sum(), np.ones(2)
        plain *= total
        assert (f"{total:03d}", len(range(total)), plain[0]) == (f"{count:03d}", count, count)
        assert np.from_dlpack(sums).tolist() == sums.tolist() == (x > 1).sum(axis=0).tolist()
        assert np.poly(sums).tolist() == np.poly((x > 1).sum(axis=0)).tolist()
    for attempt in (lambda: f"{a:.1f}", lambda: round(a), lambda: range(a[0, 0])):
        with pytest.raises(TypeError, match="0-d"):
            attempt()


@pytest.mark.ranks(1, 2)
def test_dlpack_gathers_only_a_small_array_and_only_when_asked(comm):
    a = ra.arange(5, over=comm)
    with pytest.raises(BufferError, match="gather"):
        np.from_dlpack(a)
    if np.lib.NumpyVersion(np.__version__) >= "2.1.0":
        assert np.from_dlpack(a, device="cpu").tolist() == list(range(5))
        for array, copy in ((a, False), (ra.empty(2**23 + 1, over=comm), None)):
            with pytest.raises(BufferError, match="gather"):
                np.from_dlpack(array, device="cpu", copy=copy)
