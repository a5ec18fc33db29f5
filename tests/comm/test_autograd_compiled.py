"""rankmesh.autograd under torch.compile."""

import sys
import warnings

import pytest
from autograd_cases import cases, filled, own

import rankmesh as rm
from rankmesh import autograd as ag

torch = pytest.importorskip("torch")

pytestmark = [
    pytest.mark.needs("torch"),
    pytest.mark.exhaustive,
    pytest.mark.only_on("shm", reason="compiling is slow, and the calls are those of eager mode"),
    pytest.mark.timeout(600),
]


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def leaf(array):
    return torch.tensor(array, requires_grad=True)


def loss_of(y, rank):
    return ((rank + 2) * y**3).sum()


def here(offset=0):
    return f"test_autograd_compiled.py:{sys._getframe(1).f_lineno + offset}"


def serial_gradient(case, comm):
    xs = [leaf(x) for x in case.inputs()]
    return own(
        case, torch.autograd.grad(case.serial_loss(xs, loss_of), xs, materialize_grads=True), comm
    )


@pytest.mark.parametrize(
    ("backend", "options"),
    [("aot_eager", {}), ("aot_eager", {"dynamic": True}), ("inductor", {})],
    ids=["aot_eager", "dynamic", "inductor"],
)
@pytest.mark.ranks(3)
def test_every_rule_in_one_graph(comm, backend, options):
    every = cases(comm.size)

    def losses(xs):
        pairs = zip(every.values(), xs, strict=True)
        return [case.own_loss(x, comm, loss_of) for case, x in pairs]

    xs = [leaf(own(case, case.inputs(), comm)) for case in every.values()]
    values = compiled(losses, backend, **options)(xs)
    sum(values).backward()
    torch.testing.assert_close(values, losses(xs))
    for (name, case), x in zip(every.items(), xs, strict=True):
        torch.testing.assert_close(x.grad, serial_gradient(case, comm), msg=name)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.ranks(2)
def test_no_call_is_dropped_merged_or_moved(comm, backend):
    """Rank 0 is compiled and rank 1 is not, so any change would be a mismatch."""

    def function(x, w):
        ag.all_reduce(x[:1].detach(), comm)  # Unused.
        early = ag.all_gather(w, comm)  # Used last.
        first, second = ag.all_reduce(x, comm), ag.all_reduce(x, comm)
        third, fourth = ag.replicate(w, comm), ag.replicate(w, comm)
        return (first.sin() * second).sum() + (third * fourth.cos()).sum() + early.exp().sum()

    x, w = leaf(filled((3,), comm.rank)), leaf(filled((2, 2), 5))
    expected = torch.autograd.grad(function(x, w), (x, w))
    mixed = function if comm.rank else compiled(function, backend)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(mixed(x, w), (x, w)), expected)
    with torch.no_grad():
        torch.testing.assert_close(mixed(x, w), function(x, w))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.ranks(3)
def test_counts_that_depend_on_the_data(comm, backend):
    def function(x, counts):
        rows, arrived = ag.all_to_all(x, comm, counts=counts, return_counts=True)
        back = ag.all_to_all(rows.sin() * (comm.rank + 1), comm, counts=arrived, recv_counts=counts)
        return (back * x).sum()

    fast = compiled(function, backend)
    for turn, counts in enumerate([[1, 2, 3], [0, 6, 0], [4, 0, 2]]):
        x, counts = leaf(filled((6, 2), comm.rank)), torch.tensor(counts).roll(comm.rank // 2)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            loss = fast(x, counts)
        eager = function(x, counts)
        torch.testing.assert_close(loss, eager)
        torch.testing.assert_close(*(torch.autograd.grad(each, x) for each in (loss, eager)))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.ranks(2)
def test_activation_checkpointing(comm, reentrant):
    from torch.utils.checkpoint import checkpoint

    def block(x):
        return ag.reduce_scatter(ag.all_gather(x.sin(), comm).cos() * (comm.rank + 1), comm).exp()

    x = leaf(filled((3, 2), comm.rank))
    compiled(lambda x: checkpoint(block, x, use_reentrant=reentrant).sum())(x).backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(block(x).sum(), x)[0])


@pytest.mark.ranks(4)
def test_one_function_serves_several_communicators(comm):
    mesh = comm.mesh(dp=2, tp=2)
    total = compiled(lambda x, along: ag.all_reduce(x, along))
    for along in (mesh["dp"], mesh["tp"], comm, mesh["dp"]):
        assert total(torch.tensor([comm.rank]), along).item() == sum(along.group)


@pytest.mark.ranks(2)
def test_errors_name_the_line_in_the_compiled_function(comm):
    def function(x):
        y = ag.all_gather(x, comm)
        return y.sum()

    line, fast = here(-3), compiled(function)
    loss = fast(leaf([1.0, 2.0]))
    with pytest.raises(rm.MismatchError, match=f"backward of ag.all_gather #.*{line}"):
        loss.backward() if comm.rank else comm.barrier()
    with pytest.raises(rm.MismatchError, match=f"(?s){line}.*unless counts gives"):
        fast(leaf([1.0] * (2 + comm.rank)))


@pytest.mark.ranks(2)
def test_a_compiled_function_may_run_the_backward_of_an_eager_call(comm):
    torch.compiler.reset()
    x = leaf([1.0, 2.0])
    y = ag.all_reduce(x, comm)
    torch.compile(lambda y: (y * y).sum().backward(), backend="aot_eager")(y)
    assert x.grad.tolist() == [8, 16]


@pytest.mark.ranks(2)
def test_a_call_that_cannot_go_into_the_graph_runs_as_it_is(comm):
    class Root:
        @torch.compiler.disable
        def __index__(self):
            return 1

    torch.compiler.reset()
    x = leaf([1.0 + comm.rank])
    # Not as errors: at any graph break, the compiler gives a warning that it then hides.
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        y = torch.compile(lambda x: ag.broadcast(x, comm, Root()), backend="aot_eager")(x)
    assert [str(each.message) for each in caught if each.category is UserWarning] == []
    y.backward()
    assert (y.item(), x.grad.item()) == (2, 2 * comm.rank)
