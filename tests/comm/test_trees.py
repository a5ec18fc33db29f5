"""all_reduce, reduce and broadcast of nested dicts and pytrees, against NumPy leaf by leaf."""

import collections
import dataclasses
import functools
import random

import numpy as np
import pytest

import rankmesh as rm
from rankmesh.gradients import GradientSync

Pair = collections.namedtuple("Pair", "first second")
OPS = {"sum": np.add, "max": np.maximum}


def make(seed, rank, lengths=(0, 1, 5, 300, 3000, 40_000)):
    """The same tree on every rank, but for its values and the order of its keys."""
    choose, shuffle = random.Random(seed), random.Random(f"{seed} {rank}").sample

    def leaf():
        sort, n = choose.randrange(8), choose.choice(lengths)
        array = ((np.arange(2 * n) + 7 * rank) % 50).astype(choose.choice("bilefdD"))
        numbers = [1.5 + rank, 3 - rank, np.float32(rank), None]
        return [*numbers, array, array[::2], array.reshape(2, n).T, np.array(rank)][sort]

    def node(depth):
        sort = choose.choice([dict, collections.OrderedDict, list, Pair, None, None, None])
        sort = dict if depth == 0 else None if depth == 3 else sort
        if sort is None:
            return leaf()
        if sort in (list, Pair):
            return Pair(leaf(), leaf()) if sort is Pair else [node(depth + 1) for _ in range(2)]
        keys = choose.sample(
            ["a", "loss", "é", "a longer name", 0, 7, (1, "b")], choose.randrange(7)
        )
        items = [(key, node(depth + 1)) for key in keys]
        return sort(shuffle(items, len(items)))

    return node(0)


def combine(function, own, *trees):
    if isinstance(own, dict):
        return type(own)((k, combine(function, x, *(t[k] for t in trees))) for k, x in own.items())
    if isinstance(own, list | tuple):
        children = [combine(function, *each) for each in zip(own, *trees, strict=True)]
        return Pair(*children) if isinstance(own, Pair) else children
    if own is None:
        return None
    result = functools.reduce(function, trees)
    return np.asarray(result) if isinstance(own, np.ndarray) else type(own)(result)


def assert_same(got, expected, is_ordered=True):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert list(got) == list(expected) if is_ordered else got.keys() == expected.keys()
        got, expected = [got[key] for key in expected], list(expected.values())
    if isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair, is_ordered)
    else:
        np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.ranks(1, 2, 3)
def test_random_trees(comm):
    for seed in range(24):
        lengths = [(0, 1, 5), (1, 5, 300), (0, 5, 300, 3000, 40_000)][seed % 3]
        trees = [make(seed, rank, lengths) for rank in range(comm.size)]
        own, root, op = trees[comm.rank], seed % comm.size, list(OPS)[seed % 2]
        expected = combine(OPS[op], own, *trees)
        assert_same(comm.all_reduce(own, op), expected)
        assert_same(comm.reduce(own, op, root), expected if comm.rank == root else None)
        assert_same(comm.broadcast(own if comm.rank == root else None, root), trees[root])
        assert_same(comm.broadcast(own, root), trees[root], is_ordered=False)
        if seed % 4 == 0:
            requests = [
                comm.all_reduce(own, op, async_op=True),
                comm.reduce(own, op, async_op=True),
            ]
            comm.barrier()
            assert_same(rm.wait_all(requests), [expected, None if comm.rank else expected])
            assert_same(comm.broadcast(own, async_op=True).wait(), trees[0], is_ordered=False)
        assert_same(own, make(seed, comm.rank, lengths))


@pytest.mark.ranks(3)
def test_leaves_get_what_a_call_of_their_own_gives(comm):
    noise = np.random.default_rng(comm.rank).standard_normal
    tree = {"flag": comm.rank > 0, "count": comm.rank, "swapped": noise(3).astype(">f8")}
    tree |= {"half": noise(9).astype("e"), "long": noise(9000), "bytes": bytearray([comm.rank])}
    for op in ("sum", "mean", np.hypot):
        if op is np.hypot:
            tree = {key: tree[key] for key in ("half", "long")}
        got, expected = (
            comm.all_reduce(tree, op),
            {k: comm.all_reduce(x, op) for k, x in tree.items()},
        )
        if comm.engine == "shm":
            assert_same(got, expected)
        for key, x in expected.items():
            assert type(got[key]) is type(x) and np.allclose(got[key], x, rtol=0.01)
    assert comm.all_reduce([1, 2]).tolist() == [3, 6] and comm.all_reduce({}) == {}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("async_op", [False, True])
def test_out_is_a_tree_of_arrays(comm, async_op):
    def run(call, *arguments, **options):
        result = call(*arguments, async_op=async_op, **options)
        return result.wait() if async_op else result

    x = {"w": np.full(3, 1.0 + comm.rank), "more": {"b": np.full(2, comm.rank)}}
    assert run(comm.all_reduce, x, out=x) is x
    assert_same(x, {"w": np.full(3, 3.0), "more": {"b": np.full(2, 1)}})
    x["w"] += comm.rank
    assert run(comm.broadcast, x if comm.rank else None, 1, out=x) is x and x["w"][0] == 4
    with pytest.raises(ValueError, match=r"out\['w'\] is float64\[4\], and must be float64\[3\]"):
        run(comm.all_reduce, x, out=x | {"w": np.zeros(4)})
    with pytest.raises(TypeError, match="out must be one too"):
        run(comm.all_reduce, x, out=np.zeros(3))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("length", [2, 50_000])
def test_trees_that_differ_are_named_and_leave_the_ranks_in_step(comm, async_op, length):
    def differing(change, op="sum"):
        tree = {"loss": 1.0, "more": {"w": np.ones(length)}}
        with pytest.raises(rm.MismatchError) as caught:
            result = comm.all_reduce(
                *((change(tree), op) if comm.rank == 1 else (tree,)), async_op=async_op
            )
            result.wait()
        assert comm.all_reduce({"n": 1}) == {"n": 3} and "test_trees.py" in str(caught.value)
        return str(caught.value)

    text = differing(lambda tree: {"lass": 1.0, "more": tree["more"]})
    assert "x['loss']" in text and "x['lass']" in text and "missing" in text and "'w'" not in text
    text = differing(lambda tree: tree | {"more": {"w": np.ones(length + 1)}})
    assert "x['more']['w']" in text and f"float64[{length + 1}]" in text
    assert "int64[]" in differing(lambda tree: tree | {"loss": 1})
    assert "op=max" in differing(lambda tree: tree, "max")


@pytest.mark.ranks(2)
def test_a_bad_leaf_is_named_to_all(comm):
    loop = {}
    loop["again"] = loop
    for call in (comm.all_reduce, functools.partial(comm.broadcast, root=1)):
        for bad, text in [({"a": {"name": "text"}}, r"x\['a'\]\['name'\]"), (loop, "holds itself")]:
            with pytest.raises(
                (TypeError, ValueError) if comm.rank else rm.MismatchError, match=text
            ):
                call(bad if comm.rank else {"a": 1})
    with pytest.raises(TypeError, match=r"x\['f'\] has dtype float64"):
        comm.all_reduce({"f": 0.5}, "xor")
    with pytest.raises(rm.MismatchError, match="tree"):
        comm.all_reduce({"a": 1} if comm.rank else 1)
    assert comm.broadcast({"a": 1} if comm.rank == 0 else np.zeros(3)) == {"a": 1}


@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(2)
def test_tensors_and_registered_pytrees(comm):
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")

    @functools.partial(
        jax.tree_util.register_dataclass, data_fields=["w", "b"], meta_fields=["name"]
    )
    @dataclasses.dataclass
    class Layer:
        w: object
        b: object
        name: str

    def layer(value):
        tensors = {"short": torch.full((2,), value).bfloat16(), "long": torch.full((5000,), value)}
        return Layer(jax.numpy.full((2, 3), value), tensors, "dense")

    def assert_layer(got, value):
        assert type(got) is Layer and got.name == "dense" and isinstance(got.w, jax.Array)
        assert np.array_equal(got.w, np.full((2, 3), value, "f"))
        for key, x in layer(value).b.items():
            assert got.b[key].dtype == x.dtype and torch.equal(got.b[key], x)

    own = layer(1.0 + comm.rank)
    assert_layer(comm.all_reduce(own), 3.0)
    assert_layer(comm.all_reduce({"layers": [own]}, "max")["layers"][0], 2.0)
    assert_layer(comm.broadcast(own, 1), 2.0)
    sync = GradientSync(comm)
    for _ in range(3):
        assert_layer(sync.reduce(own), 1.5)


@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(2)
def test_a_tree_under_jit(comm):
    jax = pytest.importorskip("jax")

    @jax.jit
    def step(w):
        items = [("w", w), ("twice", [2 * w[0], None]), ("count", comm.rank + 1), ("flag", True)]
        tree = dict(items[:: 1 if comm.rank else -1])
        return comm.all_reduce(tree), comm.broadcast(tree, 1), comm.reduce(tree, root=1)

    w = np.arange(6.0, dtype="f").reshape(2, 3)
    total, copy, reduced = jax.tree.map(np.ndarray.tolist, jax.device_get(step(w + comm.rank)))
    assert total == {"w": (2 * w + 1).tolist(), "twice": [[2, 6, 10], None], "count": 3, "flag": 2}
    assert copy == {"w": (w + 1).tolist(), "twice": [[2, 4, 6], None], "count": 2, "flag": True}
    assert reduced == (total if comm.rank else None)
    with pytest.raises(Exception, match="ranks disagree"):
        jax.block_until_ready(jax.jit(lambda x: comm.all_reduce({comm.rank: x}))(w))


@pytest.mark.ranks(2)
def test_requests_pair_up_after_a_refused_one(comm):
    with pytest.raises((TypeError, rm.MismatchError)):
        comm.all_reduce({"a": "text" if comm.rank else 1.0}, async_op=True).wait()
    requests = [comm.all_reduce({"a": value}, async_op=True) for value in (1.0, 100.0)]
    assert rm.wait_all(requests) == [{"a": 2.0}, {"a": 200.0}]
    with comm.dup() as other:
        request = other.all_reduce({"a": 1}, async_op=True)
    assert request.wait() == {"a": 2}


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(2)
def test_unusual_dicts_and_keys(comm):
    own = Attributes(loss=1.0 + comm.rank)
    assert comm.all_reduce(own).loss == 3.0
    assert comm.broadcast(own, 1).loss == comm.broadcast(own if comm.rank else None, 1).loss == 2.0
    half, both = (0.5, frozenset([0, 8])) if comm.rank else (np.float64(0.5), frozenset([8, 0]))
    assert comm.all_reduce({half: 1, both: 2}) == {half: 2, both: 4}
    alike = type("Alike", (), {"__repr__": lambda _: "key"})
    for async_op in (False, True):
        with pytest.raises(ValueError, match="told apart"):
            comm.all_reduce({alike(): 1, alike(): 10}, async_op=async_op)


@pytest.mark.ranks(2, max_message_bytes=8192)
def test_leaves_are_packed_within_the_limit_on_a_message(comm):
    for count in (9, 30):
        total = comm.all_reduce({key: np.full(100, key + comm.rank) for key in range(count)})
        assert [set(leaf) for leaf in total.values()] == [{2 * key + 1} for key in range(count)]


class Metrics:
    def __init__(self, **items):
        self.items = items


@dataclasses.dataclass
class State:
    w: float
    step: int


def register_pytrees(jax):
    jax.tree_util.register_dataclass(State, data_fields=["w"], meta_fields=["step"])
    jax.tree_util.register_pytree_node(
        Metrics,
        lambda x: (tuple(x.items.values()), tuple(x.items)),
        lambda keys, values: Metrics(**dict(zip(keys, values, strict=True))),
    )


@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(2)
def test_what_a_pytree_holds_beside_its_leaves(comm):
    jax = pytest.importorskip("jax")
    from jax.experimental import sparse

    register_pytrees(jax)
    same = Metrics(loss=1.0, n=100.0)
    turned = Metrics(n=100.0, loss=1.0) if comm.rank else same
    assert comm.all_reduce(same).items == {"loss": 2.0, "n": 200.0}
    assert GradientSync(comm).reduce(same).items == same.items
    for call in (comm.all_reduce, GradientSync(comm).reduce):
        with pytest.raises(rm.MismatchError, match="names"):
            call(turned)
    assert comm.broadcast(turned).items == same.items
    state = comm.broadcast(State(1.0 + comm.rank, 500 * comm.rank), 1)
    assert (state.w, state.step) == (2.0, 500)
    with pytest.raises(TypeError, match="BCOO"):
        comm.all_reduce({"a": sparse.BCOO.fromdense(np.eye(4, dtype="f")[comm.rank])})

    def differing_dtypes(x):
        first, second = (x, x.astype("int32"))[:: 1 if comm.rank else -1]
        return comm.all_reduce({"c": first, "d": 100 * second})

    with pytest.raises(Exception, match="ranks disagree"):
        jax.block_until_ready(jax.jit(differing_dtypes)(np.float32(1)))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("turned", [None, 0, 1])
def test_like_leaves_pair_up_by_key_in_any_order(comm, turned):
    """Leaves of one shape would match each other with no error."""
    specs = [(3, "d"), (200, "f"), (200, "i"), (40_000, "f")] * 12
    keys = range(len(specs))[:: -1 if comm.rank == turned else 1]

    def tree(scale):
        return {key: np.full(specs[key][0], scale * key, specs[key][1]) for key in keys}

    assert_same(comm.all_reduce(tree(comm.rank + 1), "max"), tree(comm.size))
    assert_same(comm.broadcast(tree(comm.rank + 1), 1), tree(2))


@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(2)
def test_each_broadcast_brings_its_own_containers(comm):
    """The root keeps their pickle, and all of these have a leaf at the same path."""
    inner = [[2], (2,), {0: 2}, {False: 2}, {np.int8(0): 2}, collections.OrderedDict({0: 2})]
    trees = [{"a": each} for each in (*inner, [2, None], [2, []], [2, ()], [2, {}])]
    for tree in (*trees, {"a": 1, "b": 2}, {"b": 2, "a": 1}, *trees):
        assert repr(comm.broadcast(None if comm.rank else tree)) == repr(tree)


@pytest.mark.ranks(2)
def test_a_broadcast_gives_leaves_of_their_own_of_any_dtype(comm):
    def tree():
        leaves = [np.array(["abc"]), 1.5, np.int8(3), np.arange(3, dtype=">i2"), True, 2j]
        leaves += [np.arange(5001, dtype="b"), np.longdouble(2), np.arange(4000.0).reshape(2, -1).T]
        return dict(enumerate(leaves))

    own = tree()
    first, second = comm.broadcast(own), comm.broadcast(own)
    for leaf in first.values():
        if isinstance(leaf, np.ndarray):
            assert leaf.flags.aligned
            leaf[...] = 0
    assert_same(second, tree())
    assert_same(own, tree())
