"""Without compression, against NumPy."""

import collections
import contextlib
import functools
import threading
import time
import types

import numpy as np
import pytest
from comparing import assert_same

from rankmesh.gradients import GradientSync, RandomK, TopK

SPECS = {
    "weight": ((40, 33), "f4"),
    "double": ((7, 3), "f8"),
    "bias": ((33,), "f4"),
    "half": ((50,), "f2"),
    "empty": ((0, 4), "f4"),
    "large": ((30_000,), "f4"),
    7: ((), "f4"),
    ("a", 1): ((5,), "c8"),
    "counts": ((6,), "i4"),
}


def gradients_of(rank, step):
    rng = np.random.default_rng([rank, step])
    return {
        name: np.asarray(rng.normal(0, 100, shape)).astype(dtype)
        for name, (shape, dtype) in SPECS.items()
    }


def fold(parts, op):
    dtype = parts[0].dtype
    if op == "mean" and dtype.kind == "i":
        dtype = np.dtype("f8")
    wide = "f4" if dtype == "f2" else dtype
    total = functools.reduce(np.maximum if op == "max" else np.add, [p.astype(wide) for p in parts])
    return np.asarray(total / len(parts) if op == "mean" else total).astype(dtype)


def assert_folded(results, size, step, op="mean"):
    everyone = [gradients_of(rank, step) for rank in range(size)]
    assert results.keys() == SPECS.keys()
    for name, result in results.items():
        assert_same(result, fold([each[name] for each in everyone], op), name)


@pytest.mark.ranks(2, 3, 4)
def test_every_bucket_size_and_order_gives_the_fold_in_rank_order(comm):
    shuffler = np.random.default_rng(comm.rank)
    for op in ("mean", "sum", "max"):
        for bucket_bytes in (1, 200, 6000, 25 * 2**20):
            sync, kept = GradientSync(comm, op=op, bucket_bytes=bucket_bytes), []
            for step in range(3):
                items = list(gradients_of(comm.rank, step).items())
                shuffler.shuffle(items)
                for name, grad in items:
                    sync.add(name, grad)
                    grad[...] = 0  # It is the caller's again.
                kept.append(sync.wait())
                assert list(kept[-1]) == [name for name, _ in items]
            for step, results in enumerate(kept):  # Later steps have left these alone.
                assert_folded(results, comm.size, step, op)
            assert sync.bytes_sent == 3 * sum(grad.nbytes for _, grad in items)


def test_one_rank(comm):
    assert_folded(GradientSync(comm).reduce(gradients_of(0, 0)), 1, 0)


@pytest.mark.ranks(2)
def test_one_rank_may_reduce_while_another_adds(comm):
    sync = GradientSync(comm, bucket_bytes=6000)
    for step in range(3):
        grads = gradients_of(comm.rank, step)
        for name, grad in grads.items() if comm.rank else ():
            sync.add(name, grad)
        assert_folded(sync.wait() if comm.rank else sync.reduce(grads), comm.size, step)


@pytest.mark.ranks(2)
def test_trees_keep_their_containers(comm):
    Pair = collections.namedtuple("Pair", "w b")

    def tree(x):
        return {
            "layers": [Pair(np.full(2, x), None), (np.float32(x), [], {})],
            "ordered": collections.OrderedDict(z=x, a=np.array(x)),
            "default": collections.defaultdict(list, k=np.full(1, x)),
            "frozen": types.MappingProxyType({3: np.full(1, x)}),
            "none": None,
        }

    sync = GradientSync(comm)
    for _ in range(2):
        assert repr(sync.reduce(tree(float(comm.rank)))) == repr(tree(0.5))
    assert_same(GradientSync(comm).reduce(np.full(2, comm.rank)), np.full(2, 0.5))
    assert GradientSync(comm, op="sum").reduce([True, None]) == [2, None]


@pytest.mark.ranks(2)
def test_an_empty_first_step_fixes_nothing(comm):
    sync = GradientSync(comm)
    assert (sync.wait(), sync.reduce(None), sync.reduce([])) == ({}, None, [])
    assert sync.reduce([float(comm.rank)]) == [0.5]


@pytest.mark.ranks(2)
def test_elements_match_by_index_and_inputs_stay(comm):
    base = np.arange(24.0).reshape(4, 6)
    views = [base.T, base[::-1, ::2], np.broadcast_to(base[0], (3, 6)), base.astype(">f8")]
    for compression in (None, "float16", TopK(1)):  # None of them loses any of these numbers.
        sync = GradientSync(comm, compression=compression)
        grads = views if comm.rank else [np.array(view, order="C") for view in views]
        for _ in range(2):
            for result, view in zip(sync.reduce(grads), views, strict=True):
                assert_same(result, np.array(view, order="C"))
    assert_same(base, np.arange(24.0).reshape(4, 6))


@pytest.mark.ranks(2)
@pytest.mark.needs("torch", "jax")
def test_torch_and_jax_get_their_own_kind(comm):
    import jax.numpy as jnp
    import torch

    def tree(x):
        return [
            torch.full((3, 2), x, requires_grad=True).T,
            torch.full((4,), x, dtype=torch.bfloat16),
            torch.tensor(x),
            torch.empty(0, 2),
            jnp.asarray(np.full((2, 2), x, "f4")),
            jnp.asarray(np.full(3, x, jnp.bfloat16)),
            np.full(3, x, jnp.bfloat16),
        ]

    for compression in (None, "float16", "int8", TopK(1), RandomK(1)):
        sync = GradientSync(comm, compression=compression)
        kept = [sync.reduce(tree(x * comm.rank)) for x in (254.0, 508.0)]
        for results, x in zip(kept, (127.0, 254.0), strict=True):
            for result, wanted in zip(results, tree(x), strict=True):
                assert type(result) is type(wanted)
                assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
                assert result.tolist() == wanted.tolist()
            assert not results[0].requires_grad


@pytest.mark.ranks(2)
def test_full_buckets_start_in_order_before_wait(comm):
    sync, grad = GradientSync(comm, bucket_bytes=800), np.ones(50)
    sync.reduce(dict.fromkeys("abcdef", grad))
    before = sync.bytes_sent
    for name, started in zip("cdabfe", (0, 0, 0, 2, 2, 3), strict=True):
        sync.add(name, grad)
        assert sync.bytes_sent - before == 800 * started
    assert_same(sync.wait()["e"], grad)


@pytest.mark.ranks(2)
def test_a_bucket_is_reduced_while_no_rank_is_in_a_call(comm):
    sync, grad = GradientSync(comm, bucket_bytes=1), np.full(100_000, comm.rank, "f4")
    sync.reduce({"early": grad, "late": grad})
    sync.add("early", grad)
    [under_way] = sync._schedule._started
    deadline = time.monotonic() + 60
    while not repr(under_way.request).endswith("done>"):  # Unlike done(), it advances nothing.
        assert time.monotonic() < deadline
        time.sleep(0.001)
    sync.add("late", grad)
    assert_same(sync.wait()["early"], np.full(100_000, 0.5, "f4"))


@pytest.mark.ranks(3)
def test_objects_and_the_programs_own_calls_do_not_cross(comm):
    syncs = {op: GradientSync(comm, op=op, bucket_bytes=200) for op in ("mean", "sum")}
    for step in range(3):
        results = {}

        def wait(op, results=results):
            results[op] = syncs[op].wait()

        for op in sorted(syncs, reverse=comm.rank == 1):
            for name, grad in gradients_of(comm.rank, step).items():
                syncs[op].add(name, grad)
            assert comm.all_reduce(1) == comm.size
        threads = [threading.Thread(target=wait, args=[op]) for op in syncs]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        for op in syncs:
            assert_folded(results[op], comm.size, step, op)


def fill_pool(comm):
    """Its pages are never touched, so this takes no memory."""
    taken = []
    for power in range(40, -1, -1):
        with contextlib.suppress(MemoryError):
            taken.append(comm.empty(2**power, "u1"))
    return taken


@pytest.mark.ranks(2)
def test_buckets_take_the_pool_and_do_without_it(comm):
    spare = comm.empty(130_000, "u1")
    taken = fill_pool(comm)
    if comm.rank == 0:
        del spare
    first, second = GradientSync(comm), GradientSync(comm)
    for step in range(2):
        for sync in (first, second):
            assert_folded(sync.reduce(gradients_of(comm.rank, step)), comm.size, step)
    with pytest.raises(MemoryError):
        comm.empty(120_000, "u1")
    del first, sync
    if comm.rank == 0:
        comm.empty(120_000, "u1")
    del taken


@pytest.mark.ranks(2)
def test_ranks_may_change_between_reduce_and_add_in_any_step(comm):
    sync = GradientSync(comm, op="sum")
    for step, adders in enumerate([(), (), (0,), (), (0, 1), (1,), ()]):
        grads = gradients_of(comm.rank, step)
        if comm.rank in adders:
            for name, grad in grads.items():
                sync.add(name, grad)
        reduced = sync.wait() if comm.rank in adders else sync.reduce(grads)
        for name, grad in gradients_of(1 - comm.rank, step).items():
            assert_same(reduced[name], np.asarray(grads[name] + grad))
    assert sync.bytes_sent == 7 * sum(np.asarray(grad).nbytes for grad in grads.values())
    with pytest.raises(ValueError, match="must have the gradients of the first"):
        sync.reduce({"other": np.ones(2)})
    assert sync.state_dict()["steps"] == 7


@pytest.mark.ranks(2)
@pytest.mark.needs("jax")
@pytest.mark.by_default_on("shm")
def test_reduce_under_jit(comm):
    import jax

    sync, lossy = GradientSync(comm), GradientSync(comm, compression="int8")
    step = jax.jit(sync.reduce)
    for scale in (1, 2):
        x = jax.numpy.arange(3.0) * scale * comm.rank
        for (w, b), nothing in (step([(x, x[2]), None]), sync.reduce([(x, x[2]), None])):
            assert (w.tolist(), b, nothing) == ([0, scale / 2, scale], scale, None)
    for refused in (lambda x: lossy.reduce({"w": x}), lambda x: sync.add("w", x)):
        with pytest.raises(TypeError, match="'w' is traced by JAX"):
            jax.jit(refused)(x)


@pytest.mark.ranks(2)
@pytest.mark.needs("jax")
@pytest.mark.by_default_on("shm")
def test_an_array_that_is_also_a_pytree_is_one_gradient(comm):
    import jax

    class Labelled(np.ndarray):
        pass

    jax.tree_util.register_pytree_node(
        Labelled, lambda x: ([np.asarray(x)], f"of rank {comm.rank}"), lambda _, parts: parts[0]
    )
    sync = GradientSync(comm)
    for _ in range(2):
        mean = sync.reduce({"w": np.full(2, 2.0 * comm.rank).view(Labelled)})
        assert_same(mean["w"], np.ones(2))
