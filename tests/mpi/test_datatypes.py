"""Datatypes, buffer specifications and operations, against NumPy and against mpi4py on MPICH.

Run as a script, this file prints what the installed mpi4py makes of the same seeded cases.
"""

import array
import ctypes
import gc
import json
import mmap
import pickle
import random
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

if __name__ == "__main__":
    from mpi4py import MPI
else:
    import jobs

    from rankmesh import MPI
    from rankmesh.MPI import dtlib
    from rankmesh.MPI.buffers import specs

SEEDS = range(400)
MARGIN = 1 << 15
BASICS = ["BYTE", "SHORT", "INT", "DOUBLE", "C_DOUBLE_COMPLEX", "SHORT_INT", "DOUBLE_INT"]
OPS = ["MAX", "MIN", "SUM", "PROD", "LAND", "LOR", "LXOR", "BAND", "BOR", "BXOR"]
CODES = "?bhilqBHILQfdgFDG"
PAIRS = {"SHORT_INT": "h", "TWOINT": "i", "LONG_INT": "l", "FLOAT_INT": "f", "DOUBLE_INT": "d"}


def random_type(rng, depth):
    if depth == 0:
        return getattr(MPI, rng.choice(BASICS))
    old = random_type(rng, depth - 1)
    n, length, order = rng.randint(1, 3), rng.randint(1, 3), rng.choice([MPI.ORDER_C, MPI.ORDER_F])

    def some(low, high):
        return [rng.randint(low, high) for _ in range(n)]

    def subarray():
        sizes = some(2, 4)[:2]
        subsizes = [rng.randint(1, size) for size in sizes]
        starts = [rng.randint(0, size - sub) for size, sub in zip(sizes, subsizes, strict=True)]
        return old.Create_subarray(sizes, subsizes, starts, order)

    def darray():
        axes = [
            rng.choice(
                [(MPI.DISTRIBUTE_BLOCK, MPI.DISTRIBUTE_DFLT_DARG), (MPI.DISTRIBUTE_CYCLIC, 2)]
            )
            for _ in range(2)
        ]
        gsizes = [rng.randint(3, 7), rng.randint(3, 5)]
        return old.Create_darray(
            4, rng.randrange(4), gsizes, *zip(*axes, strict=True), [2, 2], order
        )

    def struct():
        others = [random_type(rng, rng.randrange(depth)) for _ in range(n - 1)]
        return MPI.Datatype.Create_struct([1, *some(0, 2)[1:]], some(-40, 90), [old, *others])

    return rng.choice(
        [
            old.Dup,
            lambda: old.Create_contiguous(n),
            lambda: old.Create_vector(n, length, rng.randint(-4, 5)),
            lambda: old.Create_hvector(n, length, rng.randint(-50, 70)),
            lambda: old.Create_indexed([length, *some(0, 3)[1:]], some(-3, 8)),
            lambda: old.Create_hindexed([length, *some(0, 3)[1:]], some(-30, 90)),
            lambda: old.Create_indexed_block(length, some(-3, 8)),
            lambda: old.Create_hindexed_block(length, some(-30, 90)),
            lambda: old.Create_resized(rng.randint(-8, 8), rng.randint(1, 40)),
            subarray,
            darray,
            struct,
        ]
    )()


def case(seed):
    """A committed type, a count, and memory with room on both sides of its middle."""
    rng = random.Random(seed)
    while True:
        datatype, count = random_type(rng, rng.randint(1, 3)), rng.randint(1, 3)
        reach = abs(datatype.true_lb) + datatype.true_extent + count * datatype.extent
        if reach < MARGIN and datatype.size < 2000:
            break
    centred = datatype.Create_hindexed([count], [MARGIN]).Create_resized(0, 2 * MARGIN).Commit()
    memory = np.random.default_rng(seed).integers(0, 256, 2 * MARGIN, np.uint8)
    return datatype.Commit(), centred, memory


def describe_type(seed):
    datatype, centred, memory = case(seed)
    packed = np.empty(centred.size, np.uint8)
    centred.Pack(memory, packed, 0, MPI.COMM_SELF)
    # Not the true extent: MPICH's is too wide for a distributed array with a short last block.
    return [datatype.size, *datatype.Get_extent(), packed.tobytes().hex()]


def describe_reductions():
    results = {}
    for name in OPS:
        for code in CODES:
            left, right = np.array([[0, 3, 5, 0, 100], [0, 0, 6, 2, 100]]).astype(code)
            try:
                getattr(MPI, name).Reduce_local(left, right)
                results[f"{name} {code}"] = str(right.tolist())
            except MPI.Exception as error:
                results[f"{name} {code}"] = error.Get_error_class()
    for name in ("MINLOC", "MAXLOC"):
        for pair, code in PAIRS.items():
            dtype, datatype = np.dtype(f"{code},i", align=True), getattr(MPI, pair)
            left = np.array([(1, 5), (2, 5), (3, 5), (3, 1)], dtype)
            right = np.array([(2, 4), (1, 4), (3, 4), (3, 4)], dtype)
            getattr(MPI, name).Reduce_local([left, datatype], [right, datatype])
            results[f"{name} {pair}"] = str(right.tolist())
    return results


def describe_external():
    results = {}
    for code in "bhilqBHILQfdFD":
        datatype = MPI.Datatype.fromcode(code).Create_vector(2, 2, 3).Commit()
        packed = bytearray(datatype.Pack_external_size("external32", 1))
        datatype.Pack_external("external32", np.arange(-2, 3).astype(code), packed, 0)
        results[code] = packed.hex()
    return results


if __name__ == "__main__":
    types = [describe_type(seed) for seed in SEEDS]
    print(json.dumps([types, describe_reductions(), describe_external()]))
    sys.exit()


@pytest.fixture(scope="module")
def mpich(tmp_path_factory):
    result = jobs.on_loopback(tmp_path_factory.mktemp("mpich"), "mpi4py", sys.executable, __file__)
    return dict(zip(["types", "reductions", "external"], json.loads(result.lines[0]), strict=True))


@pytest.mark.xdist_group("mpich-datatypes")
class TestAgainstMPICH:
    def test_nested_types_have_the_same_bounds_and_packed_bytes(self, mpich):
        for seed in SEEDS:
            assert describe_type(seed) == mpich["types"][seed], seed

    def test_predefined_operations_take_the_same_types_and_give_the_same_results(self, mpich):
        assert describe_reductions() == mpich["reductions"]

    def test_external32_has_the_same_bytes(self, mpich):
        assert describe_external() == mpich["external"]


def test_true_bounds_are_tight_and_a_short_write_fills_only_the_first_bytes():
    positions = np.arange(2 * MARGIN)
    for seed in SEEDS[:150]:
        _, centred, memory = case(seed)
        low, high = (
            specs.region([digits.astype(np.uint8), centred], writable=False).packed()
            for digits in (positions, positions >> 8)
        )
        where = low + 256 * high.astype(int)
        assert not len(where) or (centred.true_lb, centred.true_ub) == (min(where), max(where) + 1)
        where = where[: random.Random(seed).randint(0, len(where))]
        expected = memory.copy()
        expected[where] = data = ~memory[where]
        specs.region([memory, centred], writable=True).write(data)
        assert np.array_equal(memory, expected), seed


def test_pickled_and_decoded_types_are_equivalent():
    for seed in SEEDS[:100]:
        _, centred, memory = case(seed)
        copy = pickle.loads(pickle.dumps(centred))
        first, second = (specs.region([memory, t], writable=False) for t in (centred, copy))
        assert copy != centred and np.array_equal(first.packed(), second.packed())


def test_contents_come_in_the_standards_order():
    vector = MPI.INT.Create_hvector(2, 3, 40)
    assert vector.Get_contents() == ([2, 3], [40], [], [MPI.INT])
    subarray = MPI.INT.Create_subarray([4, 5], [2, 3], [1, 0])
    assert subarray.Get_contents()[0] == [2, 4, 5, 2, 3, 1, 0, MPI.ORDER_C]
    assert subarray.Get_envelope() == (8, 0, 0, 1, MPI.COMBINER_SUBARRAY)


@pytest.mark.parametrize("order", "CF")
def test_a_subarray_is_a_view_of_the_same_elements(order):
    x = np.arange(120.0).reshape((4, 5, 6), order=order)
    block = MPI.DOUBLE.Create_subarray(
        x.shape, (2, 3, 4), (1, 2, 1), getattr(MPI, f"ORDER_{order}")
    )
    region = specs.region([x, block.Commit()], writable=True)
    block.Free()
    assert np.shares_memory(region.view, x) and region.dtype == x.dtype
    assert np.array_equal(region.view.ravel(), x[1:3, 2:5, 1:5].ravel(order))


def test_strided_types_take_no_memory_for_their_size():
    tracemalloc.start()
    huge = MPI.FLOAT.Create_subarray([10**4] * 3, [9000] * 3, [1] * 3).Create_vector(1000, 2, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert huge.size == 4 * 9000**3 * 2000 and peak < 100_000


def test_long_irregular_runs_are_gathered_and_scattered():
    x = np.arange(3000, dtype="i")
    runs = MPI.INT.Create_indexed([700, 300, 500], [2000, 0, 900]).Commit()
    region = specs.region([x, 1, runs], writable=True)
    covered = np.r_[2000:2700, 0:300, 900:1400]
    assert region.view is None and np.array_equal(region.read(), covered)
    region.write(np.full(1500, -1, "i"))
    assert np.array_equal(np.flatnonzero(x == -1), np.sort(covered))


def test_only_a_readable_region_is_a_view_that_overlaps_itself():
    spec = [np.arange(4, dtype="i"), 1, MPI.INT.Create_vector(3, 2, 1).Commit()]
    assert specs.region(spec, writable=False).view.tolist() == [[0, 1], [1, 2], [2, 3]]
    assert specs.region(spec, writable=True).view is None


def test_external32_long_doubles_are_ieee_quadruples():
    x, packed = np.array([1, -2.5, 0, np.longdouble(1) / 3], "g"), bytearray(64)
    MPI.LONG_DOUBLE.Pack_external("external32", x, packed, 0)
    assert packed[:32].hex() == "3fff".ljust(32, "0") + "c0004".ljust(32, "0")
    MPI.LONG_DOUBLE.Unpack_external("external32", packed, 0, back := np.empty_like(x))
    assert np.array_equal(back, x)


@pytest.mark.parametrize(
    "dtype", ["f8", "(2,3)i2", "i1,f8", np.dtype("i1,(3,)f4,c16", align=True), "S1,?"], ids=str
)
def test_dtypes_survive_the_trip_through_a_datatype(dtype):
    datatype = dtlib.from_numpy_dtype(dtype)
    assert datatype.extent == np.dtype(dtype).itemsize
    assert dtlib.to_numpy_dtype(datatype) == np.dtype(dtype)


class OnlyDLPack:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


class DeviceArray:
    def __init__(self, address, n):
        self.__cuda_array_interface__ = {"data": (address, False), "typestr": "<i4", "shape": (n,)}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (lambda x: x, range(6)),
        (lambda x: x.reshape(2, 3).T, range(6)),
        (lambda x: memoryview(x.reshape(2, 3).T), range(6)),
        (OnlyDLPack, range(6)),
        (lambda x: DeviceArray(x.ctypes.data, 6), range(6)),
        (lambda x: [MPI.buffer(x), "i"], range(6)),
        (lambda x: [x, 2], [0, 1]),
        (lambda x: [x, (None, 4)], [4, 5]),
        (lambda x: (x, (2, 1), MPI.INT), [1, 2]),
        (lambda x: [x, 2, 3, "i"], [3, 4]),
        (lambda x: [MPI.BOTTOM, 1, MPI.INT.Create_hindexed([2], [x.ctypes.data]).Commit()], [0, 1]),
    ],
)
def test_a_specification_selects_the_programs_own_memory(spec, expected):
    x = np.arange(6, dtype="i")
    region = specs.region(spec(x), writable=True)
    assert region.view.tolist() == list(expected) and region.dtype == x.dtype
    region.write(np.full(len(expected), -1, "i"))
    assert np.flatnonzero(x == -1).tolist() == list(expected)


@pytest.mark.parametrize(
    ("spec", "error", "text"),
    [
        ([np.zeros(3), 4], ValueError, "to byte 32, outside the buffer of 24"),
        ([np.zeros(3), (1, 4)], ValueError, "displacement 4 lies outside"),
        ([bytearray(5), MPI.INT], ValueError, "no whole number"),
        ([None, 1, MPI.INT], ValueError, "count must be 0"),
        (np.zeros(4)[::2], ValueError, "not contiguous"),
        (np.broadcast_to(np.zeros(1), 1), ValueError, "read-only"),
        (b"abc", BufferError, "read-only"),
        (np.zeros(1, ">i4" if np.little_endian else "<i4"), BufferError, "byte order"),
        (np.zeros(1, "i,d"), KeyError, "pass .buffer, datatype"),
        (np.zeros(1, object), TypeError, "lower-case"),
        ({}, TypeError, "got dict"),
        ([np.zeros(3), MPI.DOUBLE.Create_contiguous(3)], MPI.Exception, "Commit"),
        ([MPI.BOTTOM, 1, MPI.INT], MPI.Exception, "Get_address"),
    ],
)
def test_a_bad_specification_names_its_fault(spec, error, text):
    with pytest.raises(error, match=text):
        specs.region(spec, writable=True)


def test_memory_that_the_host_cannot_read_is_refused():
    with mmap.mmap(-1, mmap.PAGESIZE) as page:
        address = np.frombuffer(page, "i").ctypes.data
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), mmap.PAGESIZE, 0) == 0
        with pytest.raises(BufferError, match="device memory"):
            specs.region(DeviceArray(address, 4), writable=False)


def test_a_region_keeps_its_memory_alive():
    x = array.array("d", [1, 2])
    region, alive = specs.region(x, writable=False), weakref.ref(x)
    del x
    gc.collect()
    assert alive() is not None and region.read().tolist() == [1, 2]


def test_blocks_and_their_defaults():
    x = np.arange(8, dtype="i")

    def contents(regions):
        return [region.read().tolist() for region in regions]

    def vector(*spec):
        return contents(specs.vector([x, *spec], 3, writable=False))

    assert contents(specs.blocks([x, 3], 2, writable=False).split(2)) == [[0, 1, 2], [3, 4, 5]]
    assert vector("i") == [[0, 1, 2], [3, 4, 5], [6, 7]]
    assert vector([1, 0, 2]) == [[0], [], [1, 2]]
    assert vector((1, 3)) == [[0], [3], [6]]
    assert vector(np.array([1, 0, 2]), [7, 99, 0], MPI.INT) == [[7], [], [0, 1]]
    mixed = specs.mixed([x, [2, 1], [4, 0], [MPI.INT, MPI.BYTE]], 2, writable=False)
    assert contents(mixed) == [[1, 2], [0]]
    with pytest.raises(ValueError, match="3 equal blocks"):
        specs.blocks(x, 3, writable=False)


def test_operations_name_a_kernel_only_where_there_is_one():
    def how(op, code):
        found = op._for(specs.region(np.zeros(1, code), writable=False))
        return found if isinstance(found, str) else f"<{found.__name__}>"

    assert [how(MPI.SUM, "d"), how(MPI.BXOR, "i"), how(MPI.LAND, "?")] == ["sum", "xor", "and"]
    assert [how(MPI.SUM, "g"), how(MPI.LOR, "i")] == ["<SUM on LONG_DOUBLE>", "<LOR on INT>"]


def test_a_programs_operation_sees_its_datatypes_layout_and_folds_in_order():
    spaced = MPI.INT.Create_resized(0, 8).Commit()

    def append_digit(left, right, datatype):
        assert datatype == spaced
        np.frombuffer(right, "i")[::2] += 10 * np.frombuffer(left, "i")[::2]

    parts = [np.array([digit, digit + 3], "i").view(np.uint8) for digit in (1, 2, 3)]
    region = specs.region([np.zeros(4, "i"), spaced], writable=False)
    assert MPI.Op.Create(append_digit)._fold(region, parts).view("i").tolist() == [123, 456]
    assert parts[2].view("i").tolist() == [3, 6]
