"""Any array in, the same kind out."""

import array

import numpy as np
import pytest
from comparing import assert_same


@pytest.mark.ranks(2)
def test_python_numbers(comm):
    for x, op, expected in [
        (comm.rank + 1, "sum", 3),
        (comm.rank + 1, "mean", 1.5),
        (comm.rank + 0.25, "max", 1.25),
        (comm.rank * 1j, "sum", 1j),
        (True, "sum", 2),
        (comm.rank == 0, "and", False),
    ]:
        result = comm.all_reduce(x, op)
        assert (result, type(result)) == (expected, type(expected))
    result = comm.broadcast(2.5 if comm.rank == 0 else None)
    assert (result, type(result)) == (2.5, float)
    assert_same(comm.all_gather(comm.rank), np.array([0, 1]))


@pytest.mark.ranks(2)
def test_numpy_scalars_and_zero_dimensional_arrays(comm):
    scalar = comm.all_reduce(np.float32(comm.rank + 1))
    assert (scalar, type(scalar)) == (3, np.float32)
    assert_same(comm.all_reduce(np.array(comm.rank + 1)), np.array(3))


@pytest.mark.ranks(2)
def test_foreign_byte_order_is_reduced_by_value(comm):
    x = (np.arange(3) + comm.rank).astype(">i4")
    assert_same(comm.all_reduce(x), np.array([1, 3, 5], ">i4"))
    assert comm.all_reduce(x, out=x) is x
    assert x.tolist() == [1, 3, 5]


@pytest.mark.ranks(2)
def test_the_buffer_protocol(comm):
    mine = bytes([comm.rank + 1, 7])
    assert comm.all_gather(mine) == b"\x01\x07\x02\x07"
    assert type(comm.broadcast(bytearray(mine) if comm.rank == 0 else None)) is bytearray
    assert comm.all_reduce(array.array("d", [comm.rank, 2])) == array.array("d", [1, 4])
    assert comm.all_reduce(memoryview(mine)).tolist() == [3, 14]
    out = bytearray(2)
    assert comm.all_reduce(mine, out=out) is out
    assert out == b"\x03\x0e"
    assert_same(comm.all_reduce([comm.rank, 5]), np.array([1, 10]))


@pytest.mark.ranks(2)
def test_anything_with_dlpack(comm):
    class Foreign:
        def __init__(self, data):
            self.data = data

        def __dlpack__(self, **keywords):
            return self.data.__dlpack__(**keywords)

        def __dlpack_device__(self):
            return self.data.__dlpack_device__()

    x = Foreign(np.arange(3) + comm.rank)
    assert_same(comm.all_reduce(x), np.array([1, 3, 5]))
    assert comm.all_reduce(x, out=x) is x
    assert x.data.tolist() == [1, 3, 5]


@pytest.mark.ranks(2)
@pytest.mark.needs("torch")
def test_torch(comm):
    import torch

    def of(rank, dtype):
        return (torch.arange(6).reshape(2, 3) + 6 * rank).to(dtype).T

    for dtype in (torch.bool, torch.int16, torch.bfloat16, torch.float32, torch.complex64):
        x, total = of(comm.rank, dtype), of(0, dtype) + of(1, dtype)
        result = comm.all_reduce(x)
        assert result.dtype == dtype
        assert torch.equal(result, total)
        assert torch.equal(comm.broadcast(x if comm.rank else None, root=1), of(1, dtype))
        assert comm.all_reduce(x, out=x) is x
        assert torch.equal(x, total)
    tiny = torch.float8_e4m3fn
    gathered = comm.all_gather(of(comm.rank, tiny), axis=1)
    assert gathered.dtype == tiny
    assert torch.equal(gathered.float(), torch.cat([of(0, tiny).float(), of(1, tiny).float()], 1))
    assert comm.all_reduce(torch.tensor(comm.rank + 1.0), torch.maximum).item() == 2
    assert comm.all_gather(torch.empty(0, 2)).shape == (0, 2)


@pytest.mark.ranks(2)
@pytest.mark.needs("torch")
def test_torch_autograd_and_lazy_bits(comm):
    import torch

    weight = torch.ones(2, requires_grad=True)
    assert not comm.all_reduce(weight * 2).requires_grad
    z = torch.tensor([1 + 2j])
    assert comm.all_reduce(z.conj()).item() == 2 - 4j
    assert comm.all_reduce(z.conj().imag).item() == -4
    x = torch.ones(4)
    comm.all_reduce(x, out=x)
    x.untyped_storage().resize_(
        0
    )  # As FSDP does; it raises once a tensor has been through numpy().
    with pytest.raises(TypeError, match="plain dense tensor"):
        comm.all_reduce(torch.eye(2).to_sparse())
    with pytest.raises(ValueError, match="overlaps itself"):
        comm.all_reduce(torch.ones(3), out=torch.ones(1).expand(3))


@pytest.mark.ranks(2)
@pytest.mark.needs("jax")
@pytest.mark.by_default_on("shm")
def test_jax(comm):
    import jax
    import jax.numpy as jnp

    for dtype in (jnp.bfloat16, jnp.float32, jnp.int32):
        result = comm.all_reduce(jnp.arange(3, dtype=dtype) + comm.rank)
        assert isinstance(result, jax.Array)
        assert (result.dtype, result.tolist()) == (dtype, [1, 3, 5])
    assert isinstance(comm.broadcast(jnp.ones(2) if comm.rank == 0 else None), jax.Array)
    with pytest.raises(TypeError, match="immutable"):
        comm.all_reduce(jnp.ones(2), out=jnp.ones(2))


@pytest.mark.ranks(2)
@pytest.mark.needs("torch")
def test_ranks_may_use_different_kinds(comm):
    import torch

    x = torch.arange(3.0) if comm.rank else np.arange(3, dtype=np.float32)
    for result in (comm.all_reduce(x, "max"), comm.broadcast(x), comm.broadcast(x, root=1)):
        assert type(result) is type(x)
        assert result.tolist() == [0, 1, 2]
    assert type(comm.all_gather(x)) is type(x)
    comm.send(x, 1 - comm.rank)
    assert type(comm.recv()) is (np.ndarray if comm.rank else torch.Tensor)


@pytest.mark.ranks(2)
@pytest.mark.needs("jax")
@pytest.mark.by_default_on("shm")
def test_jax_never_narrows_what_arrives(comm):
    import jax.numpy as jnp

    wide = np.array([2**40 + 5])
    assert_same(comm.broadcast(jnp.zeros(1) if comm.rank else wide), wide)
    assert comm.all_reduce(jnp.array([comm.rank]), "mean").tolist() == [0.5]


@pytest.mark.ranks(2)
@pytest.mark.needs("torch")
def test_autograd_notices_a_result_written_over_what_it_saved(comm):
    import torch

    y = torch.zeros(1, requires_grad=True).exp()
    loss = y.sum()
    comm.all_reduce(y, out=y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.ranks(2)
def test_what_is_sent_as_bytes_does_not_decide_what_arrives(comm):
    other, square = 1 - comm.rank, np.arange(4, dtype=np.uint8).reshape(2, 2)
    result = comm.sendrecv(square if comm.rank else b"ab", dest=other, source=other)
    assert result.tolist() == ([*b"ab"] if comm.rank else square.tolist())


@pytest.mark.ranks(2)
def test_structured_arrays(comm):
    table = np.rec.array([(comm.rank, 10 + comm.rank, True)], formats="i4,f8,?", names="id,x,mask")
    assert comm.all_gather(table)["x"].tolist() == [10, 11]
    with pytest.raises(ValueError, match="some fields"):
        comm.broadcast(table[["x", "mask"]], out=table[["x", "mask"]])
    comm.broadcast(table["x"], out=table["x"])
    assert table.tolist() == [(comm.rank, 10, True)]
