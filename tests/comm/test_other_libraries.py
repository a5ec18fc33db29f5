"""Calls amid what other libraries do: autograd, compilers, their operations and their arrays."""

import contextlib
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rankmesh as rm

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.needs("torch")


@contextlib.contextmanager
def recorded_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


class Subclass(torch.Tensor):
    pass


def test_a_cut_gradient_warns_once_at_each_line(comm):
    weight, ring = torch.ones(4, requires_grad=True), comm.cartesian([1], True)
    calls = [
        (lambda y: comm.all_reduce(y), "none will flow back"),
        (lambda y: comm.all_gather(y.as_subclass(Subclass)), "none will flow back"),
        (lambda y: comm.isend(y, 0).wait(), "none will flow back"),
        (lambda y: comm.recv(0, out=y), "will be wrong"),
        (lambda y: comm.all_to_all(y.detach(), out=y), "will be wrong"),
        (lambda y: comm.all_to_all(y, out=y), "requires a gradient"),
        (lambda y: ring.neighbor_all_gather(y), "none will flow back"),
    ]
    comm.send(torch.ones(4), 0)
    for call, text in calls:
        with recorded_warnings() as caught:
            call(weight * 2), call(weight * 2)
        [warning] = caught
        assert text in str(warning.message)
        assert (warning.filename, warning.lineno) == (__file__, call.__code__.co_firstlineno)


def test_no_warning_where_no_gradient_is_lost(comm):
    class Sum(torch.autograd.Function):
        forward = staticmethod(lambda _, x: comm.all_reduce(x))
        backward = staticmethod(lambda _, gradient: comm.all_reduce(gradient))

    weight = torch.ones(4, requires_grad=True)
    with recorded_warnings() as caught:
        comm.all_reduce(weight.sum())
        comm.all_reduce(weight.detach())
        with torch.no_grad():
            comm.broadcast(weight, out=weight)
        Sum.apply(weight * 2).sum().backward()
    assert not caught and weight.grad.tolist() == [2] * 4


@pytest.mark.filterwarnings("ignore")
def test_tensors_with_no_plain_memory_are_never_read_as_if_they_had(comm):
    from torch.fx.experimental.proxy_tensor import make_fx

    comm.all_reduce(torch.ones(2))
    with pytest.raises(rm.UnsupportedError, match=r"torch\.jit\.trace"):
        torch.jit.trace(lambda x: comm.all_reduce(x) + x, torch.ones(2))
    with pytest.raises(rm.UnsupportedError, match="make_fx"):
        make_fx(lambda x: comm.all_reduce(x) + x)(torch.ones(2))
    for transform in (torch.func.functionalize, torch.func.vmap):
        with pytest.raises(TypeError, match=r"torch\.func"):
            transform(lambda x: comm.all_reduce(x))(torch.ones(2, 2))
    assert comm.all_reduce(torch._efficientzerotensor(3)).tolist() == [0, 0, 0]
    whole = torch.ones(4096)
    views = whole, whole[2000:]
    whole.untyped_storage().resize_(0)
    for view in views:
        with pytest.raises(ValueError, match="memory is freed"):
            comm.all_reduce(view)


@pytest.mark.only_on("shm", reason="the compiler takes seconds to import on each rank")
@pytest.mark.ranks(2)
def test_calls_inside_a_compiled_function(comm):
    other, ring, mesh = 1 - comm.rank, comm.cartesian([2], True), comm.mesh(tp=2)

    def forward(x):
        y = mesh["tp"].all_reduce(x * 2) + comm.all_reduce(1.5)
        y = y + comm.scan(y, "max", async_op=True).wait() + comm.all_reduce(y, torch.add)
        y = y + rm.wait_all([comm.irecv(other), comm.isend(y * x, other)])[0]
        y = y + sum(comm.all_gather_object(comm.rank)) + ring.neighbor_all_gather(y)[0]
        comm.barrier()
        return comm.all_gather(y + torch.from_numpy(comm.all_reduce([1, 2, 3])))

    compiled = torch.compile(forward, backend="eager")
    for turn in range(3):
        x = torch.arange(3.0) + comm.rank + 10 * turn
        assert torch.equal(compiled(x), forward(x))


@pytest.mark.ranks(2)
def test_torchs_operations_mean_ours(comm):
    ops = torch.distributed.ReduceOp
    xs = [np.array([6, 3, 1]), np.array([5, 4, 1])]
    ufuncs = {"SUM": np.add, "PRODUCT": np.multiply, "MIN": np.minimum, "MAX": np.maximum}
    ufuncs |= {"BAND": np.bitwise_and, "BOR": np.bitwise_or, "BXOR": np.bitwise_xor}
    for name, ufunc in ufuncs.items():
        for op in (getattr(ops, name), ops(getattr(ops, name))):
            assert np.array_equal(comm.all_reduce(xs[comm.rank], op), ufunc(*xs))
    assert comm.all_reduce(1.0 + comm.rank, ops.AVG) == 1.5
    with pytest.raises(ValueError, match="not 'PREMUL_SUM'"):
        comm.all_reduce(xs[0], ops.PREMUL_SUM)
    assert comm.all_reduce(1, np.add) == 2


@pytest.mark.only_on("mpi", reason="it needs mpi4py's own operations")
@pytest.mark.ranks(2)
def test_mpi4pys_operations_mean_ours(comm):
    from mpi4py import MPI

    xs = [np.array([6, 3, 1]), np.array([5, 4, 1])]
    for op, ufunc in [(MPI.SUM, np.add), (MPI.MAX, np.maximum), (MPI.MIN, np.minimum)]:
        assert np.array_equal(comm.all_reduce(xs[comm.rank], op), ufunc(*xs))


class Exporter:
    """Another library's array."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **keywords):
        return self.tensor.__dlpack__(**keywords)


class OldExporter(Exporter):
    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__()


@pytest.mark.parametrize("kind", [Exporter, OldExporter])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "complex64", "float8_e5m2"])
def test_any_dlpack_producer_as_x_and_as_out(comm, kind, dtype):
    if "float8" in dtype and torch.__version__ < "2.10":
        pytest.skip("torch 2.9 exports no float8")
    x = torch.arange(6).reshape(2, 3).to(getattr(torch, dtype))
    frame = torch.zeros(3, 4, dtype=x.dtype)
    comm.broadcast(kind(x), out=kind(frame[:, 1:3].T))
    assert frame[:, 1:3].T.tolist() == x.tolist()
    assert frame[:, ::3].tolist() == [[0, 0]] * 3
    assert comm.broadcast(kind(x)).dtype.name == dtype
    assert comm.all_gather(kind(x[:0])).shape == (0, 3)


@pytest.mark.skipif(np.__version__.startswith("2.0."), reason="it exports no read-only array")
def test_a_read_only_dlpack_producer_is_refused_as_out(comm):
    frozen = np.ones(2)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        comm.broadcast(np.ones(2), out=Exporter(frozen))


@pytest.mark.ranks(2)
def test_a_report_has_the_programs_line_beside_a_librarys(comm):
    library = {}
    source = "def total(comm, x):\n    return comm.all_reduce(x)"
    exec(compile(source, "/usr/lib/site-packages/trainer/ops.py", "exec"), library)
    x, line = np.ones(1 + comm.rank), sys._getframe().f_lineno + 2
    with pytest.raises(rm.MismatchError, match=rf"libraries.py:{line} via trainer/ops.py:2"):
        library["total"](comm, x)
    with ThreadPoolExecutor(1) as pool:
        # The main thread's own line is wherever it is when the pool's thread makes the call.
        error = pool.submit(comm.all_reduce, x).exception()
    assert str(error).count(" via concurrent/futures/thread.py:") == 2
    assert str(error).count("test_other_libraries.py:") == 2
