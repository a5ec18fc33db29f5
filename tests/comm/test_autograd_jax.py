"""rankmesh.autograd under JAX's transformations."""

import functools
import sys

import numpy as np
import pytest
from autograd_cases import cases, filled, own

import rankmesh as rm
from rankmesh import autograd as ag

jax = pytest.importorskip("jax")

pytestmark = [pytest.mark.needs("jax"), pytest.mark.timeout(600)]
on_shm = pytest.mark.only_on("shm", reason="compiling is slow, and the calls are any engine's")
jnp = jax.numpy


def enable_x64():
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64()


def loss_of(y, rank):
    return (filled(y.shape, 10 + rank) * y**3).sum()


def here(offset=0):
    return f"test_autograd_jax.py:{sys._getframe(1).f_lineno + offset}"


def assert_close(found, expected, tolerance=1e-12):
    for name in expected:
        np.testing.assert_allclose(
            found[name], expected[name], tolerance, tolerance, err_msg=name, strict=True
        )


def every_rule(comm, told=True):
    """This rank's inputs, its loss over all the cases, and the serial model's gradients."""
    every = cases(comm.size, told)
    xs = {name: [jnp.asarray(x) for x in case.inputs()] for name, case in every.items()}
    expected = jax.jit(
        jax.grad(
            lambda xs: sum(case.serial_loss(xs[name], loss_of) for name, case in every.items())
        )
    )(xs)
    xs, expected = ({k: own(every[k], each[k], comm) for k in every} for each in (xs, expected))

    def loss(xs):
        return sum(case.own_loss(xs[name], comm, loss_of) for name, case in every.items())

    return xs, loss, expected


@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(3)
def test_every_rule_under_jit(comm):
    with enable_x64():
        xs, loss, expected = every_rule(comm)
        assert_close(jax.jit(jax.grad(loss))(xs), expected)


@pytest.mark.exhaustive
@on_shm
@pytest.mark.ranks(3)
def test_outside_jit_uneven_pieces_need_no_counts(comm):
    with enable_x64():
        xs, loss, expected = every_rule(comm, told=False)
        assert_close(jax.grad(loss)(xs), expected)
        every = cases(comm.size, told=False)
        found = {name: case.call(xs[name], comm) for name, case in every.items()}
        assert all(isinstance(y, jax.Array) for y in found.values())
        assert_close(
            found, {k: case.results(case.inputs())[comm.rank] for k, case in every.items()}
        )


@pytest.mark.exhaustive
@on_shm
@pytest.mark.ranks(1, 2, 3, 4)
def test_check_grads(comm):
    from jax.test_util import check_grads

    every = cases(comm.size)
    functions, flats = zip(*(case.as_one_function(comm) for case in every.values()), strict=True)
    cuts = np.cumsum([len(flat) for flat in flats])[:-1]

    @jax.jit
    def function(x):
        pieces = jnp.split(jnp.sin(x), cuts)
        return jnp.concat([each(x) for each, x in zip(functions, pieces, strict=True)]) ** 2

    with enable_x64():
        serial = []
        for case in every.values():
            ys = case.results([np.sin(x) for x in case.inputs()])
            serial += [np.ravel(y) ** 2 for y in (ys[:1] if case.same_loss else ys)]
        x = jnp.asarray(np.concatenate(flats))
        np.testing.assert_allclose(function(x), np.concatenate(serial), atol=1e-13)
        check_grads(function, (x,), order=2, modes=("fwd", "rev"), eps=1e-5)


def scanned(loss, xs):
    """Each turn gives half of the loss."""
    batch = jax.tree.map(lambda x: jnp.stack([x, x]), xs)
    return jax.lax.scan(lambda total, xs: (total + loss(xs) / 2, None), 0.0, batch)[0]


def mapped(loss, xs):
    """The losses are cubic, and 1 + 8 = 9."""
    return jax.vmap(loss)(jax.tree.map(lambda x: jnp.stack([x, 2 * x]), xs)).sum() / 9


TRANSFORMED = {
    "checkpoint": lambda loss, xs: jax.checkpoint(loss)(xs),
    "inner jit": lambda loss, xs: jax.jit(loss)(xs),
    "scan": scanned,
    "scan of checkpoint": lambda loss, xs: scanned(jax.checkpoint(loss), xs),
    "vmap": mapped,
}


@pytest.mark.exhaustive
@on_shm
@pytest.mark.ranks(2)
def test_transformations(comm):
    with enable_x64():
        xs, loss, expected = every_rule(comm)
        for transformed in TRANSFORMED.values():
            assert_close(jax.jit(jax.grad(functools.partial(transformed, loss)))(xs), expected)
        batch = jax.tree.map(lambda x: jnp.stack([x, 2 * x]), xs)
        scaled = jax.tree.map(lambda x: np.stack([x, 4 * x]), expected)
        assert_close(jax.jit(jax.vmap(jax.grad(loss)))(batch), scaled)


@pytest.mark.exhaustive
@on_shm
@pytest.mark.parametrize("name", ["eager", *TRANSFORMED])
@pytest.mark.ranks(2)
def test_a_symbolic_zero_cotangent_still_takes_part(comm, name):
    def loss(x):
        y = ag.all_reduce(ag.replicate(x, comm), comm)
        return (y**3).sum() if comm.rank else 0.0

    whole = loss if name == "eager" else functools.partial(TRANSFORMED[name], loss)
    for gradient in (jax.grad(whole), jax.jit(jax.grad(whole))):
        np.testing.assert_allclose(gradient(jnp.ones(2)), [24, 24], rtol=1e-6)


@pytest.mark.exhaustive
@on_shm
@pytest.mark.ranks(2)
def test_dtypes_and_linear_transpose(comm):
    def loss(x):
        y = ag.reduce_scatter(ag.all_reduce(x, comm, "mean", replicated=True), comm, op="mean")
        return y.sum()

    for wrap in (jax.jit, lambda function: function):
        gradient = wrap(jax.grad(loss))(jnp.ones(2, jnp.bfloat16))
        assert gradient.dtype == jnp.bfloat16 and gradient.tolist() == [0.25, 0.25]
        mean = wrap(lambda x: ag.all_reduce(x, comm, "mean"))(jnp.array([comm.rank]))
        assert mean.dtype == jnp.float32 and mean.tolist() == [0.5]
    with pytest.raises(TypeError, match="XLA packs"):
        jax.jit(lambda x: ag.all_gather(x, comm))(jnp.ones(2, jnp.int4))
    back = jax.linear_transpose(lambda x: ag.shift(x, comm), jnp.ones(1))
    assert back(jnp.array([comm.rank + 1.0]))[0].tolist() == [2 - 2 * comm.rank]


@pytest.mark.exhaustive
@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])
@pytest.mark.ranks(2)
def test_errors_name_the_forward_line(comm, wrap):
    def loss(x):
        """Each rank stops the gradient in another turn of one loop."""
        xs = [x if turn == comm.rank else jax.lax.stop_gradient(x) for turn in range(2)]
        return sum(ag.replicate(each, comm) for each in xs).sum()

    line = here(-2)
    with pytest.raises(rm.MismatchError) as caught:
        wrap(jax.grad(loss))(jnp.ones(2))
    _, *rows = str(caught.value).splitlines()
    assert len(rows) == 2
    assert all("backward of ag.replicate #" in row and row.endswith(line) for row in rows)

    total, line = lambda x: ag.all_reduce(x, comm).sum(), here()
    with pytest.raises(rm.MismatchError, match=f"backward of ag.all_reduce #.*{line}"):
        wrap(jax.grad(total) if comm.rank else lambda x: total(x) + total(x))(jnp.ones(2))
    assert wrap(jax.grad(total))(jnp.ones(2)).tolist() == [2, 2]  # The ranks are still in step.

    with pytest.raises(rm.MismatchError, match=f"(?s){here(1)}.*unless counts gives"):
        jax.jit(lambda x: ag.all_gather(x, comm))(jnp.ones(comm.rank + 1))
