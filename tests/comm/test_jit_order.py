"""When and how often the calls in a function that JAX traces are made."""

import contextlib
import functools
import warnings
from unittest import mock

import numpy as np
import pytest
from jit_cases import assert_trees_equal, filled

import rankmesh as rm

pytestmark = [pytest.mark.needs("jax"), pytest.mark.by_default_on("shm")]
exhaustive = pytest.mark.exhaustive


@pytest.mark.ranks(2)
def test_control_flow_keeps_the_order_and_unused_calls(comm):
    import jax
    from jax import lax

    def function(x):
        comm.all_gather(x)
        x = lax.scan(lambda x, _: (comm.all_reduce(x), comm.barrier()), x, length=3)[0]
        x = lax.while_loop(lambda x: comm.all_reduce(x[0], "max") < 20, comm.all_reduce, x)
        x = lax.cond(x[0] > 0, comm.broadcast, comm.scan, x)
        comm.send(x, 1)
        return x

    x = np.ones(2, np.float32)
    if comm.rank == 0:
        assert jax.jit(function)(x).tolist() == [32, 32]
        return
    comm.all_gather(x)
    for _ in range(3):
        x = comm.all_reduce(x)
        comm.barrier()
    while comm.all_reduce(x[0], "max") < 20:
        x = comm.all_reduce(x)
    comm.broadcast(x)
    assert comm.recv(0).tolist() == [32, 32]


@pytest.mark.ranks(2)
def test_an_eager_call_does_not_overtake_a_compiled_one(comm):
    import jax

    @jax.jit
    def function(x):
        return comm.all_gather(jax.lax.fori_loop(0, 20, lambda _, y: y @ x, x)[0, :1] * 0 + 1)

    x = jax.numpy.eye(300 if comm.rank else 2)
    for _ in range(3):
        first = function(x @ x)
        assert comm.all_gather(np.full(1, 2, np.float32)).tolist() == [2, 2]
        assert first.tolist() == [1, 1]


@exhaustive
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.ranks(2)
def test_gradients_stop_and_calls_are_made_as_often_as_written(comm, is_compiled):
    import jax

    x = filled(0, 3)

    def loss(w):
        def step(total, _):
            return total + (comm.all_reduce(w) * w).sum(), None

        once = jax.checkpoint(lambda w: (comm.all_reduce(w) * w * w).sum())
        return once(w) + jax.lax.scan(step, 0.0, length=3)[0]

    if comm.rank == 0:
        gradient = jax.jit(jax.grad(loss)) if is_compiled else jax.grad(loss)
        assert_trees_equal(gradient(x), 4 * x * x + 6 * x)
    else:
        for _ in range(4):
            comm.all_reduce(x)
    comm.barrier()


@pytest.mark.parametrize(
    "shape", ["plain", *(pytest.param(s, marks=exhaustive) for s in ("outer", "inner", "nested"))]
)
@pytest.mark.ranks(2)
def test_grad_leaves_calls_in_their_loop(comm, shape):
    """JAX would move a receive ahead of the loop, since it depends on nothing."""
    import jax

    def loss(w):
        def step(total, _):
            receive = lambda: comm.recv(1, out=jax.ShapeDtypeStruct((), w.dtype))  # noqa: E731
            factor = jax.jit(receive)() if shape == "nested" else receive()
            return total + factor * jax.numpy.square(w) * w, None

        return jax.lax.scan(jax.checkpoint(step) if shape == "inner" else step, 0.0, length=3)[0]

    if comm.rank == 0:
        gradient = jax.grad(jax.checkpoint(loss) if shape == "outer" else loss)
        assert jax.jit(gradient)(np.float32(2)) == 12 * (1 + 10 + 100)
    else:
        for factor in (1, 10, 100):
            comm.send(np.float32(factor), 0)
    comm.barrier()


@exhaustive
@pytest.mark.ranks(2)
def test_a_receive_with_no_shape_warns_that_it_runs_once(comm):
    import jax

    if comm.rank == 0:
        comm.broadcast(jax.numpy.ones(2))
        return
    with pytest.warns(RuntimeWarning, match="keep its result as a constant"):
        assert jax.jit(lambda x: x + comm.broadcast())(1.0).tolist() == [2, 2]


@pytest.mark.ranks(2)
def test_a_function_compiled_ahead_of_time(comm):
    import jax

    x = jax.numpy.ones(2)
    function = jax.jit(comm.all_reduce).lower(x).compile()
    assert [function(x + turn).tolist() for turn in range(3)] == [[2, 2], [4, 4], [6, 6]]


@exhaustive
@pytest.mark.ranks(2)
def test_numbers_are_reduced_once_while_tracing(comm):
    import jax

    function = jax.jit(lambda x: x[: comm.all_reduce(comm.rank + 1)])
    assert [function(filled(0, 5)).shape for _ in range(2 + comm.rank)][-1] == (3,)
    comm.barrier()


@pytest.mark.ranks(2)
def test_later_runs_skip_pythons_dispatch_and_keep_their_meaning(comm):
    import jax
    from jax._src.interpreters.pxla import InputsHandler

    @functools.partial(jax.jit, donate_argnums=0)
    def step(x, unused, key, count):
        comm.barrier()
        return comm.all_reduce(x), jax.random.split(key)[0], count + 1

    state = jax.numpy.ones(2), jax.random.key(0), 0
    for turn in range(7):
        if turn == 5:
            with pytest.raises(rm.MismatchError, match=r"test_jit_order\.py"):
                step(state[0] + 0, 0.5, *state[1:]) if comm.rank else comm.all_gather(0)
        given, expected = state[0], jax.random.split(state[1])[0]
        slow_path = mock.patch.object(InputsHandler, "__call__", side_effect=AssertionError)
        with slow_path if turn > 2 else contextlib.nullcontext():
            state = step(given, 0.5, *state[1:])
        # NumPy's view of an array would keep it from being donated.
        assert given.is_deleted() and (state[0] + 0).tolist() == [2 ** (turn + 1)] * 2
        assert state[1] == expected and state[2] == turn + 1 and state[2].weak_type


@exhaustive
@pytest.mark.ranks(2)
def test_later_runs_with_other_arguments_and_other_effects(comm):
    import jax

    x, seen = jax.numpy.ones(2), []
    steps = [
        lambda x: x,
        lambda x: jax.pure_callback(np.copy, x, x),
        lambda x: jax.debug.callback(seen.append, x, ordered=True) or x,
    ]
    for step in steps:
        function = jax.jit(lambda x, step=step: comm.all_reduce(step(x)))
        for each in 3 * [x, np.ones(2, "f4"), jax.device_put(x, jax.devices()[0])]:
            y = function(each)
            assert y.tolist() == [2, 2] and y.committed == getattr(each, "committed", False)
    jax.effects_barrier()
    assert len(seen) == 9


@exhaustive
@pytest.mark.ranks(2)
def test_debug_nans_does_not_repeat_one_ranks_calls(comm):
    import jax

    function = jax.jit(lambda x: jax.numpy.log(comm.all_reduce(x) * (1 - 2 * comm.rank)))
    x = jax.numpy.ones(2)
    for _ in range(3):
        failing = pytest.raises(FloatingPointError, match="nan")
        with jax.debug_nans(), failing if comm.rank else contextlib.nullcontext():
            function(x)
        assert comm.all_reduce(3 * x).tolist() == [6, 6]


@pytest.mark.ranks(2)
def test_a_call_on_a_concrete_array_runs_as_the_function_is_traced(comm):
    import jax

    uneven = jax.numpy.ones(1 + comm.rank)

    def function(x):
        return x * comm.all_gather(uneven).sum()

    with warnings.catch_warnings(action="error"):
        assert jax.grad(function)(1.0) == 3
    compiled = jax.jit(function)
    with pytest.warns(RuntimeWarning, match=r"runs once.*jax\.numpy\.copy"):
        assert compiled(1.0) == 3
    assert [compiled(2.0) for _ in range(comm.rank)] == [6] * comm.rank

    one = uneven[:1]
    every_time = jax.jit(lambda: comm.all_reduce(jax.numpy.copy(one)))
    for _ in range(2):
        assert (every_time() if comm.rank else comm.all_reduce(one)).tolist() == [2]


@exhaustive
@pytest.mark.ranks(2)
def test_a_concrete_out_gives_a_traced_call_its_shape(comm):
    import jax

    like = jax.numpy.full(2, 1.0 + comm.rank)
    other = 1 - comm.rank
    swap = jax.jit(lambda: comm.sendrecv(like, dest=other, source=other, out=like))
    for turn in range(2):
        if comm.rank:
            assert swap().tolist() == [turn, turn]
        else:
            assert comm.sendrecv(like * turn, dest=1, source=1).tolist() == [2, 2]
