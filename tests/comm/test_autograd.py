"""rankmesh.autograd on NumPy's arrays and PyTorch's tensors, without the compiler."""

import sys
import warnings

import numpy as np
import pytest
from autograd_cases import cases, filled, own

import rankmesh as rm
from rankmesh import autograd as ag

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.needs("torch")


def leaf(array, dtype=torch.float64):
    return torch.tensor(array, dtype=dtype, requires_grad=True)


def loss_of(y, rank):
    return (torch.tensor(filled(y.shape, 10 + rank)).to(y.dtype) * y**3).sum()


def serial_gradient(case, comm):
    xs = [leaf(x) for x in case.inputs()]
    return own(
        case, torch.autograd.grad(case.serial_loss(xs, loss_of), xs, materialize_grads=True), comm
    )


def assert_close(found, expected, rtol=1e-12, atol=1e-12, msg=None):
    """PyTorch's own takes seconds to import what it needs."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), msg
    assert torch.allclose(found, expected, rtol, atol), (msg, found, expected)


def here(offset=0):
    return f"test_autograd.py:{sys._getframe(1).f_lineno + offset}"


@pytest.mark.ranks(1, 2, 3, 4)
def test_numpy_arrays_get_the_forward(comm):
    for name, case in cases(comm.size, told=False).items():
        y = case.call(np.asarray(own(case, case.inputs(), comm)), comm)
        assert type(y) is np.ndarray, name
        expected = case.results(case.inputs())[comm.rank]
        np.testing.assert_allclose(y, expected, atol=1e-14, err_msg=name, strict=True)
    assert ag.all_reduce(1.5, comm) == 1.5 * comm.size
    assert ag.all_gather(comm.rank, comm).tolist() == list(range(comm.size))


@pytest.mark.parametrize("told", [False, True])
@pytest.mark.ranks(1, 2, 3, 4)
def test_results_and_gradients_are_the_serial_models(comm, told):
    for name, case in cases(comm.size, told).items():
        x = leaf(own(case, case.inputs(), comm))
        with warnings.catch_warnings(action="error"):
            y = case.call(x, comm)
            loss_of(y, 0 if case.same_loss else comm.rank).backward()
        expected = torch.tensor(case.results(case.inputs())[comm.rank])
        assert_close(y, expected, msg=name)
        assert_close(x.grad, serial_gradient(case, comm), msg=name)
        assert torch.equal(x, torch.tensor(own(case, case.inputs(), comm)))


def check_derivatives(comm, **options):
    for name, case in cases(comm.size, told=False).items():
        function, flat = case.as_one_function(comm)
        torch.manual_seed(0)  # The ranks must draw the same directions.
        assert torch.autograd.gradcheck(function, leaf(flat), check_forward_ad=True, **options), (
            name
        )
        assert torch.autograd.gradgradcheck(
            lambda x, linear=function: linear(x.sin()) ** 2,
            leaf(flat),
            check_fwd_over_rev=True,
            **options,
        ), name


@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(2)
def test_gradcheck_along_one_direction(comm):
    check_derivatives(comm, fast_mode=True)


@pytest.mark.exhaustive
@pytest.mark.only_on("shm", reason="thousands of calls, whose rules are those of every engine")
@pytest.mark.timeout(900)
@pytest.mark.parametrize("fast_mode", [True, False], ids=["projected", "whole"])
@pytest.mark.ranks(1, 2, 3, 4)
def test_gradcheck(comm, fast_mode):
    check_derivatives(comm, fast_mode=fast_mode)


@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(3)
def test_bfloat16_complex_and_strides(comm):
    for name, case in cases(comm.size).items():
        array, expected = own(case, case.inputs(), comm), serial_gradient(case, comm)
        x = leaf(array, torch.bfloat16)
        case.own_loss(x, comm, loss_of).backward()
        assert_close(x.grad, expected.bfloat16(), rtol=0.05, atol=0.1, msg=name)

        wide = leaf(np.stack([array, array], -1))
        case.own_loss(wide[..., 1], comm, loss_of).backward()
        assert_close(wide.grad[..., 1], expected, msg=name)

        def norm(y, rank):
            return loss_of((y.conj() * (1 + 2j)).real, rank)

        xs = [leaf(each * (2 - 1j), torch.complex128) for each in case.inputs()]
        expected = own(
            case, torch.autograd.grad(case.serial_loss(xs, norm), xs, materialize_grads=True), comm
        )
        x = own(case, xs, comm)
        [gradient] = torch.autograd.grad(case.own_loss(x, comm, norm), x)
        assert_close(gradient, expected, msg=name)


@pytest.mark.exhaustive  # Checkpointing imports the compiler.
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.ranks(2, 3)
def test_activation_checkpointing(comm, reentrant):
    from torch.utils.checkpoint import checkpoint

    for name, case in cases(comm.size, told=False).items():
        x = leaf(own(case, case.inputs(), comm))
        checkpoint(case.own_loss, x, comm, loss_of, use_reentrant=reentrant).backward()
        assert_close(x.grad, serial_gradient(case, comm), msg=name)


@pytest.mark.exhaustive
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.ranks(2)
def test_a_recomputed_call_never_matches_a_first_one(comm, reentrant):
    from torch.utils.checkpoint import checkpoint

    block, line = lambda x: ag.all_reduce(x, comm).sin(), here()
    y = checkpoint(block, leaf([1.0]), use_reentrant=reentrant)
    with pytest.raises(rm.MismatchError, match=f"ag.all_reduce within a backward pass .*{line}"):
        y.backward() if comm.rank else block(leaf([1.0]))


@pytest.mark.exhaustive  # torch.func imports it too.
@pytest.mark.ranks(1, 3)
def test_torch_func(comm):
    for name, case in cases(comm.size, told=False).items():
        x = torch.tensor(own(case, case.inputs(), comm))
        gradient = torch.func.grad(lambda x, case=case: case.own_loss(x, comm, loss_of))
        expected = serial_gradient(case, comm)
        assert_close(gradient(x), expected, msg=name)
        batch = torch.func.vmap(gradient)(torch.stack([x, 2 * x]))
        assert_close(batch, torch.stack([expected, 4 * expected]), msg=name)
        y, tangent = torch.func.jvp(lambda x, case=case: case.call(x, comm), (x,), (3 * x,))
        assert_close(tangent, 3 * y, msg=name)


@pytest.mark.ranks(4)
def test_mesh_axes(comm):
    mesh = comm.mesh(dp=2, tp=2)
    dp, tp = mesh["dp"], mesh["tp"]
    x, w1, w2 = leaf(filled((5, 4), 0)), leaf(filled((4, 3), 1)), leaf(filled((3, 4), 2))
    serial = ((x + (x @ w1).tanh() @ w2) ** 2).sum()

    rows = ag.split(x, dp)
    first, second = ag.split(ag.replicate(w1, dp), tp, 1), ag.split(ag.replicate(w2, dp), tp)
    y = rows + ag.all_reduce((ag.replicate(rows, tp) @ first).tanh() @ second, tp, replicated=True)
    loss = ag.all_reduce((y**2).sum(), dp, replicated=True)

    assert_close(loss, serial)
    gradients = (torch.autograd.grad(each, (x, w1, w2)) for each in (loss, serial))
    for found, expected in zip(*gradients, strict=True):
        assert_close(found, expected)


@pytest.mark.ranks(3)
def test_counts_come_back_and_no_grad_records_nothing(comm):
    x = leaf(filled((comm.rank, 2), comm.rank))
    with torch.no_grad(), warnings.catch_warnings(action="error"):
        y, counts = ag.all_gather(x, comm, return_counts=True)
    assert counts == [0, 1, 2] and not y.requires_grad
    with torch.inference_mode():
        assert torch.equal(ag.all_gather(x, comm), y)
    sent = torch.tensor([comm.rank, 0, 0])
    y, counts = ag.all_to_all(x, comm, counts=sent, return_counts=True)
    assert counts == ([0, 1, 2] if comm.rank == 0 else [0, 0, 0]) and y.requires_grad


@pytest.mark.ranks(2)
def test_a_shift_leaves_the_programs_messages_alone(comm):
    pending = comm.irecv()
    assert ag.shift(np.array([comm.rank + 1]), comm).tolist() == [comm.rank]
    comm.send(np.array([7]), 1 - comm.rank)
    assert pending.wait().tolist() == [7]


@pytest.mark.parametrize("why", ["skips", "requires no gradient"])
@pytest.mark.ranks(2, 3)
def test_a_skipped_backward_names_the_forward_line(comm, why):
    x = torch.ones(3, requires_grad=why == "skips" or comm.rank > 0)
    y, line = ag.all_reduce(x, comm), here()
    with pytest.raises(rm.MismatchError) as caught:
        y.sum().backward() if comm.rank else comm.all_reduce(torch.ones(3))
    _, skipping, others = str(caught.value).splitlines()
    assert "all_reduce(float32[3], op=sum)" in skipping and skipping.endswith(here(-2))
    assert "backward of ag.all_reduce #" in others and others.endswith(line)
    ag.replicate(x := leaf([1.0]), comm).backward()  # The ranks are still in step.
    assert x.grad.item() == comm.size


@pytest.mark.parametrize("function", [ag.all_reduce, ag.replicate, ag.split, ag.shift])
@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(2)
def test_the_backwards_of_two_like_calls_never_match(comm, function):
    """Each rank's input requires a gradient in another turn of one loop."""
    ys = [function(torch.ones(4, requires_grad=turn == comm.rank), comm) for turn in range(2)]
    with pytest.raises(rm.MismatchError) as caught:
        ys[comm.rank].sum().backward()
    _, *rows = str(caught.value).splitlines()
    assert len(rows) == 2
    assert all(f"backward of ag.{function.__name__} #" in row for row in rows)
    assert all(row.endswith(here(-6)) for row in rows)


@pytest.mark.by_default_on("shm")
def test_a_rank_that_waits_elsewhere_is_a_deadlock_at_the_forward_line(launch):
    def job(comm):
        y, line = ag.all_gather(torch.ones(2, requires_grad=True), comm), here()
        with pytest.raises(rm.DeadlockError) as caught:
            y.sum().backward() if comm.rank else comm.recv(1)
        return line, str(caught.value)

    for line, text in launch(job, 2):
        assert any(
            "backward of ag.all_gather #1" in row and line in row for row in text.split("\n")
        )


@pytest.mark.ranks(2)
def test_calls_that_differ_are_errors(comm):
    x = leaf(filled((2, 2), comm.rank))
    with pytest.raises(rm.MismatchError, match=r"(?s)ag.shift\(float64.*steps=1\).*steps=1, per"):
        ag.shift(x, comm, periodic=comm.rank == 1)
    with pytest.raises(rm.MismatchError, match="broadcast"):
        ag.broadcast(x[: comm.rank + 1], comm)
    with pytest.raises(rm.MismatchError, match=r"\[1, 3\]"):
        ag.all_gather(x, comm, counts=[1, 3])


REFUSED = [
    (lambda x, comm: ag.all_reduce(x, comm, "max"), ValueError, "'sum' or 'mean'"),
    (lambda x, comm: ag.all_reduce(x, comm, replicated="yes"), TypeError, "True or False"),
    (lambda x, comm: ag.all_reduce({"x": x}, comm), TypeError, "one array"),
    (lambda x, comm: ag.all_gather(x, comm, 2), ValueError, "axis must be from -2 to 1"),
    (lambda x, comm: ag.reduce_scatter(x, comm, counts=[2]), ValueError, "one per rank"),
    (lambda x, comm: ag.reduce_scatter(x, comm, counts=[2, 2]), ValueError, "add up to"),
    (lambda x, comm: ag.all_to_all(x, comm, counts=[3, -1]), ValueError, "0 or more"),
    (lambda x, comm: ag.broadcast(x, comm, 2), ValueError, "root must be a rank"),
    (lambda x, comm: ag.broadcast(None, comm), TypeError, "one array on every rank"),
    (lambda x, comm: ag.shift(x, comm, 0.5), TypeError, "steps must be an integer"),
]


@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(2)
def test_the_peers_hear_of_bad_arguments(comm):
    x = leaf(filled((2, 2), comm.rank))
    for call, kind, text in REFUSED:
        with pytest.raises(kind if comm.rank else rm.MismatchError, match=text):
            call(x, comm) if comm.rank else ag.all_reduce(x, comm)
    for counts, text in [([1, 2], "add up to 3"), ([3, -1], "0 or more")]:
        with pytest.raises(ValueError, match=text):
            ag.split(x, comm, counts=counts)
    with pytest.raises(TypeError, match="comes after x"):
        ag.all_reduce(comm, x)
    ag.all_reduce(x, comm).sum().backward()
    assert x.grad.tolist() == [[2, 2], [2, 2]]


def test_the_warning_of_a_cut_gradient_points_here(comm):
    with pytest.warns(UserWarning, match=r"use rankmesh\.autograd"):
        comm.all_reduce(leaf([1.0, 2.0]))


@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(2)
def test_a_repeated_call_follows_what_has_changed(comm):
    """Plans are kept by their arguments, which say nothing of a peer's length or a tensor's."""
    for theirs in (1, 3, 3, 0):
        x = leaf(np.ones(theirs if comm.rank else 2))
        y, counts = ag.all_gather(x, comm, return_counts=True)
        assert counts == [2, theirs]
        counts.clear()
        (y * torch.arange(len(y))).sum().backward()
        assert x.grad.tolist() == [2 * (2 * comm.rank + at) for at in range(len(x))]
    counts, x = torch.tensor([1, 3]), leaf(np.ones(4))
    for _ in range(2):
        assert len(ag.reduce_scatter(x, comm, counts=counts)) == counts[comm.rank]
        counts += torch.tensor([2, -2])
    with comm.split(comm.rank) as alone:
        assert [len(ag.split(x, each)) for each in (comm, alone)] == [2, 4]


@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(2)
def test_a_bad_argument_is_refused_after_a_good_one_that_equals_it(comm):
    x = leaf([1.0, 2.0])
    for function, name, good, bad in [
        (ag.broadcast, "root", 1, 1.0),
        (ag.broadcast, "root", 1, True),
        (ag.all_to_all, "counts", (1, 1), (1.0, 1.0)),
    ]:
        function(x, comm, **{name: good})
        with pytest.raises(TypeError, match=name):
            function(x, comm, **{name: bad})


@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(2)
def test_a_broadcast_of_a_transposed_tensor_is_contiguous(comm):
    y = ag.broadcast(leaf(filled((2, 3), comm.rank)).T, comm, 1)
    assert y.view(-1).tolist() == filled((2, 3), 1).T.ravel().tolist()


@pytest.mark.exhaustive
@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(2)
def test_a_tensor_that_has_outlived_torch_func_keeps_its_gradient(comm):
    x, escaped = leaf([1.0, 2.0]), []
    torch.func.grad(lambda x: escaped.append(x) or x.sum())(x)
    ag.all_reduce(escaped[0], comm).sum().backward()
    assert x.grad.tolist() == [2, 2]


@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(2)
def test_a_shift_checks_the_length_of_an_array_that_goes_nowhere(comm):
    for last in (3, -1):
        with pytest.raises(
            ValueError if comm.rank else rm.MismatchError,
            match=rf"counts\[1\] is {last}, and x has length 2",
        ):
            ag.shift(leaf([1.0, 2.0]), comm, counts=[2, last])
    for kind in (int, np.float32):
        y = ag.shift(kind(comm.rank + 1), comm)
        assert type(y) is kind and y == comm.rank


@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(2)
def test_the_default_device_moves_nothing(comm):
    x, gradient = leaf([1.0, 2.0]), torch.ones(1, dtype=torch.float64)
    with torch.device("meta"):
        y = ag.all_reduce(ag.split(x, comm), comm, "mean", replicated=True)
        y.backward(gradient)
    assert y.tolist() == [1.5] and x.grad.tolist() == [0.5, 0.5]
