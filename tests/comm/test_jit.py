"""Plain calls on arrays that JAX is tracing. NumPy's arrays in eager calls are the oracle."""

import contextlib
import gc
import sys
import time
import weakref

import numpy as np
import pytest
from jit_cases import assert_trees_equal, filled

import rankmesh as rm

pytestmark = [pytest.mark.needs("jax"), pytest.mark.by_default_on("shm")]
exhaustive = pytest.mark.exhaustive


def every_call(comm, x):
    """`x` has two axes. Those of length 5 and 7 are cut unevenly."""
    after, before, last = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size, comm.size - 1
    comm.barrier()
    return [
        comm.all_reduce(x),
        comm.all_reduce(x[0, 0], "max")[None],
        comm.reduce(x, "min", last),
        comm.scan(x),
        comm.scan(x, exclusive=True),
        comm.reduce_scatter(x, axis=-1),
        comm.broadcast(x, last),
        comm.all_gather(x, axis=1),
        comm.all_gather(x[0, 0]),
        comm.gather(x, last),
        comm.scatter(x, last, axis=-1),
        comm.all_to_all(x),
        comm.all_to_all(x, split_axis=1, concat_axis=0),
        comm.sendrecv(x, dest=after, source=before),
        comm.sendrecv(x, dest=after or None, source=before if comm.rank else None, tag=3),
    ]


def every_result(rank, xs):
    size, total = len(xs), sum(xs)
    is_last = rank == size - 1

    def piece(x, axis):
        return np.array_split(x, size, axis)[rank]

    return [
        total,
        np.max(xs, 0)[0, :1],
        np.min(xs, 0) if is_last else None,
        sum(xs[: rank + 1]),
        sum(xs[:rank]) if rank else None,
        piece(total, 1),
        xs[-1],
        np.concatenate(xs, 1),
        np.array([x[0, 0] for x in xs]),
        np.concatenate(xs) if is_last else None,
        piece(xs[-1], 1),
        np.concatenate([piece(x, 0) for x in xs]),
        np.concatenate([piece(x, 1) for x in xs]),
        xs[rank - 1],
        xs[rank - 1] if rank else None,
    ]


@pytest.mark.parametrize("length", [7, pytest.param(40_001, marks=exhaustive)])
@pytest.mark.ranks(2, 3)
def test_every_call(comm, length):
    import jax

    function = jax.jit(lambda x: every_call(comm, x))
    for turn in range(4):
        time.sleep(0.03 * (turn == 2 and comm.rank == 1))  # The others then wait in Python.
        xs = [filled(rank + turn, 5, length) for rank in range(comm.size)]
        assert_trees_equal(function(xs[comm.rank]), every_result(comm.rank, xs))


@exhaustive
@pytest.mark.ranks(1, 3)
def test_a_rank_under_jit_meets_ranks_that_use_numpy(comm):
    import jax

    xs = [filled(rank, 5, 7) for rank in range(comm.size)]
    call = (jax.jit if comm.rank == 0 else lambda f: f)(lambda x: every_call(comm, x))
    for _ in range(2):
        assert_trees_equal(call(xs[comm.rank]), every_result(comm.rank, xs))


@exhaustive
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.ranks(2)
def test_vmap(comm, is_compiled):
    import jax

    batches = [[filled(rank + 2 * at, 5, 7) for rank in range(2)] for at in range(3)]
    function = jax.vmap(lambda x: every_call(comm, x), in_axes=1 + comm.rank)
    x = np.stack([xs[comm.rank] for xs in batches], 1 + comm.rank)
    expected = jax.tree.map(
        lambda *a: np.stack(a), *(every_result(comm.rank, xs) for xs in batches)
    )
    assert_trees_equal((jax.jit(function) if is_compiled else function)(x), expected)


@pytest.mark.ranks(2)
def test_counts(comm):
    import jax

    rank, counts = comm.rank, [[1, 3], [0, 2]]
    xs = [filled(each, sum(counts[each]), 2) for each in range(2)]
    due = [counts[0][rank], counts[1][rank]]

    def function(x):
        joined, lengths = comm.all_gather(x, recv_counts=[4, 2], return_counts=True)
        assert lengths == [4, 2]
        return [
            joined,
            comm.reduce_scatter(joined, counts=[6, 0]),
            comm.scatter(joined, counts=[1, 5]),
            comm.all_to_all(x, counts=counts[rank], recv_counts=due),
        ]

    joined = np.concatenate(xs)
    pieces = [np.split(x, each[:1])[rank] for x, each in zip(xs, counts, strict=True)]
    expected = [joined, np.split(2 * joined, [6])[rank], np.split(joined, [1])[rank]]
    assert_trees_equal(jax.jit(function)(xs[rank]), [*expected, np.concatenate(pieces)])
    with pytest.raises(rm.MismatchError, match="recv_counts"):
        jax.jit(comm.all_gather)(xs[rank])


@exhaustive
@pytest.mark.ranks(2)
def test_a_rank_that_only_receives_gives_the_shape(comm):
    import jax

    x = filled(0, 4, 3)

    def function(x):
        if comm.rank == 0:
            comm.send(x, 1, tag=5)
            return [x, comm.broadcast(x), comm.scatter(x, axis=-1)]
        whole, piece = (jax.ShapeDtypeStruct((4, n), x.dtype) for n in (3, 1))
        return [comm.recv(out=whole), comm.broadcast(out=x), comm.scatter(axis=-1, out=piece)]

    expected = [x, x, np.array_split(x, 2, 1)[comm.rank]]
    assert_trees_equal(jax.jit(function)(filled(comm.rank, 4, 3)), expected)


@exhaustive
@pytest.mark.ranks(2)
def test_dtypes_and_operations(comm):
    import jax
    import jax.numpy as jnp

    dtypes = [jnp.bfloat16, np.float16, np.int8, np.uint32, np.complex64]
    xs = [filled(comm.rank, 3, dtype=dtype) for dtype in dtypes]

    def function(xs):
        return [
            *map(comm.all_reduce, xs),
            comm.all_reduce(xs[2] > 7, "or"),
            comm.all_reduce(xs[2], "mean"),
            comm.all_reduce(xs[1], lambda a, b: a - b),
            comm.all_gather(xs[1].astype(jnp.float8_e5m2)),
            comm.all_gather(xs[1][:0]),
        ]

    both = np.stack([filled(0, 3), filled(1, 3)])
    expected = [
        *(both.sum(0).astype(dtype) for dtype in dtypes),
        both[1] > 7,
        both.mean(0),
        np.full(3, -7, np.float16),
        both.ravel().astype(jnp.float8_e5m2),
        np.zeros(0, np.float16),
    ]
    assert_trees_equal(jax.jit(function)(xs), expected)


@exhaustive
@pytest.mark.ranks(2)
def test_out_may_give_a_shape_outside_jit(comm):
    import jax

    peer = 1 - comm.rank
    x, expected = jax.numpy.asarray(filled(comm.rank, 2 + comm.rank)), filled(peer, 2 + peer)
    out = jax.ShapeDtypeStruct(expected.shape, x.dtype)
    assert_trees_equal(comm.sendrecv(x, dest=peer, source=peer, out=out), expected)
    assert_trees_equal(comm.sendrecv(x, dest=peer, source=peer), expected)
    comm.send(x, peer)
    assert_trees_equal(comm.recv(peer, out=out), expected)


@exhaustive
@pytest.mark.ranks(4)
def test_mesh_axes(comm):
    import jax

    mesh = comm.mesh(a=2, b=2)
    function = jax.jit(lambda x: mesh["a"].all_gather(mesh["b"].all_reduce(x)))
    assert function(np.array([comm.rank], np.int32)).tolist() == [1, 5]


@pytest.mark.ranks(2)
def test_a_mismatch_has_its_own_class_and_the_traced_lines(comm):
    import jax

    line = sys._getframe().f_lineno + 1
    function = jax.jit(lambda x: comm.all_reduce((x @ x)[0]))
    for size in (2, 200):  # JAX runs the first on this thread, and the second on another.
        with pytest.raises(rm.MismatchError) as caught:
            function(np.eye(size + comm.rank, dtype=np.float32))
        assert f"test_jit.py:{line}" in str(caught.value)
        assert f"float32[{size + 1}]" in str(caught.value)
    assert function(np.eye(2, dtype=np.float32)).tolist() == [2, 0]
    jax.effects_barrier()


@pytest.mark.ranks(2)
def test_a_caught_error_does_not_keep_the_failed_steps_arrays(comm):
    import jax

    if jax.__version_info__ < (0, 8):
        pytest.skip("JAX 0.7 itself keeps the frames of any error that passes through jit")

    def step(size):
        x = np.eye(size + comm.rank, dtype=np.float32)
        state = np.ones(1)
        held.append(weakref.ref(state))
        jax.jit(lambda x: comm.all_reduce((x @ x)[0]))(x)

    held = []
    gc.disable()
    try:
        for size in (2, 200):
            with contextlib.suppress(rm.MismatchError):
                step(size)
                pytest.fail("it must raise")
        assert [each() for each in held] == [None, None]
    finally:
        gc.enable()


@exhaustive
@pytest.mark.ranks(2)
def test_bad_arguments_raise_when_traced(comm):
    import jax

    x = filled(0, 4)
    for call, error, text in [
        (lambda x: comm.all_reduce(x, async_op=True), TypeError, "cannot give a Request"),
        (lambda x: comm.isend(x, 0), TypeError, "cannot give a Request"),
        (lambda x: comm.recv(out=x, return_status=True), TypeError, "cannot give a Status"),
        (lambda x: comm.all_reduce(x, out=x), TypeError, "out cannot be written"),
        (lambda x: comm.broadcast(x, x[0].astype(int)), TypeError, "root must be known"),
        (lambda x: comm.broadcast(x, 2), ValueError, "root must be a rank"),
        (lambda x: comm.reduce_scatter(x, counts=[1, 1]), ValueError, "must add up to 4"),
        (lambda x: comm.all_gather(x.astype("int4")), TypeError, "XLA packs"),
        (lambda x: comm.all_gather(jax.random.key(0)), TypeError, "key_data"),
        (lambda x: comm.send(x, 0, tag=-1), ValueError, "tag must be"),
    ]:
        with pytest.raises(error, match=text):
            jax.jit(call)(x)
    with pytest.raises(rm.MismatchError if comm.rank else ValueError, match="axis must be"):
        jax.jit(lambda x: comm.all_gather(x, axis=1 - comm.rank))(x)
    assert comm.all_reduce(1) == 2


@exhaustive
@pytest.mark.ranks(2)
def test_a_freed_communicator(comm):
    import jax

    with comm.dup() as own:
        function = jax.jit(own.all_reduce)
        assert [function(1.0).item() for _ in range(2)] == [2, 2]
    with pytest.raises(ValueError, match="has been freed"):
        function(1.0)


@exhaustive
@pytest.mark.ranks(2)
def test_threads_with_communicators_of_their_own(comm):
    from concurrent.futures import ThreadPoolExecutor

    import jax

    def count(own):
        loop = jax.jit(lambda x: jax.lax.fori_loop(0, 300, lambda _, x: own.broadcast(x) + 1, x))
        return [loop(own.all_reduce(turn)).item() for turn in range(5)]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(count, [comm.dup(), comm.dup()])) == [[300, 302, 304, 306, 308]] * 2


@pytest.mark.ranks(2)
@pytest.mark.by_default_on("shm", "shm+mpi")
@pytest.mark.parametrize("length", [2, 30_000])
def test_recv_counts_of_eager_gathers_are_checked(comm, length):
    x = filled(0, length)
    assert len(comm.all_gather(x, recv_counts=[length] * 2)) == 2 * length
    for out in (None, np.empty(2 * length, x.dtype)):
        for gather in (comm.all_gather, comm.gather):
            with pytest.raises(rm.MismatchError, match="recv_counts"):
                gather(x, recv_counts=[length + 1, length - 1], out=out)


@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(2)
def test_float64_is_no_packed_dtype(comm):
    import jax

    with jax.enable_x64(True) if hasattr(jax, "enable_x64") else jax.experimental.enable_x64():
        total = jax.jit(comm.all_reduce)(np.array([2.0**-40 + comm.rank]))
    assert total.dtype == np.float64 and total.tolist() == [1 + 2.0**-39]


@pytest.mark.by_default_on("shm", "shm+mpi")
@pytest.mark.parametrize("length", [3, pytest.param(300_001, marks=exhaustive)])
@pytest.mark.ranks(3)
def test_an_all_reduce_in_place_spares_what_is_still_needed(comm, length):
    import jax

    def function(x):
        doubled = 2 * x
        again = jax.lax.fori_loop(0, 2, lambda _, y: comm.all_reduce(y), x)
        return comm.all_reduce(x), comm.all_reduce(doubled) - doubled, again

    own, total = filled(comm.rank, length), sum(filled(rank, length) for rank in range(3))
    x = jax.numpy.array(own)
    assert_trees_equal((*jax.jit(function)(x), x), (total, 2 * (total - own), 3 * total, own))
