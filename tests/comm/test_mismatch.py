"""Ranks that disagree, and ranks whose own arguments are bad."""

import inspect
import re

import numpy as np
import pytest
from plain_engine import PATHS, on_path

import rankmesh as rm

both_paths = pytest.mark.parametrize("path", PATHS)
F = np.ones((2, 3), np.float32)

# What most ranks call, what the last rank calls, and how the report shows the latter.
DISAGREEMENTS = {
    "length": ("all_reduce(F[0], out=out[0])", "all_reduce(F[0, :2])", "float32[2]"),
    "dtype": ("all_reduce(F, out=out)", "all_reduce(F.view('i4'))", "int32[2, 3]"),
    "shape": ("all_reduce(F, out=out)", "all_reduce(F.reshape(3, 2))", "float32[3, 2]"),
    "op": ("all_reduce(F, out=out)", "all_reduce(F, 'max')", "op=max"),
    "function": ("all_reduce(F, np.fmin)", "all_reduce(F, np.fmax)", "op=fmax"),
    "function or name": ("all_reduce(F, out=out)", "all_reduce(F, np.add)", "op=add"),
    "root": ("broadcast(F, out=out)", "broadcast(F, root=1)", "root=1"),
    "no root": ("broadcast(None, root=2)", "broadcast(None)", "broadcast(None, root=0)"),
    "operation": ("all_reduce(F, out=out)", "broadcast(F)", "broadcast(None, root=0)"),
    "barrier": ("all_gather(F)", "barrier()", "barrier()"),
    "axis": ("all_gather(F)", "all_gather(F, axis=1)", "axis=1"),
    "other axes": ("all_gather(F)", "all_gather(F[:, :2])", "float32[2, 2]"),
    "counts": ("reduce_scatter(F)", "reduce_scatter(F, counts=[0, 1, 1])", "counts=[0, 1, 1]"),
    "exclusive": ("scan(F, out=out)", "scan(F, exclusive=True)", "exclusive=True"),
    "receiver's out": ("broadcast(F, out=out)", "broadcast(None, out=out[:1])", "float32[1, 3]"),
    "piece": ("scatter(F.T)", "scatter(None, out=out[:, :2])", "float32[2, 2]"),
    "recv_counts": ("all_to_all(F.T)", "all_to_all(F.T, recv_counts=[1, 2, 0])", "[1, 2, 0]"),
    "objects": ("broadcast(F.view('u1'))", "broadcast_object(1)", "broadcast_object(root=0)"),
    "split": ("all_gather_object(1)", "split(0)", "split()"),
    "units": ("all_gather(np.zeros(1, 'M8[s]'))", "all_gather(np.zeros(1, 'M8[ms]'))", "[ms]"),
}


@both_paths
@pytest.mark.parametrize("what", DISAGREEMENTS)
@pytest.mark.ranks(3)
def test_disagreement_raises_everywhere_and_harms_nothing(comm, path, what):
    comm = on_path(comm, path)
    usual, odd, shown = DISAGREEMENTS[what]
    out = np.zeros_like(F)
    with pytest.raises(rm.MismatchError) as caught:
        eval(
            f"comm.{odd if comm.rank == 2 else usual}", {"comm": comm, "out": out, "F": F, "np": np}
        )
    assert shown in re.search(r"^  rank 2 .*", str(caught.value), re.MULTILINE)[0]
    assert not out.any()
    assert comm.all_reduce(comm.rank) == 3


@both_paths
@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.ranks(4)
def test_report_groups_ranks_and_gives_their_lines(comm, path, async_op):
    comm = on_path(comm, path)
    comm.name = "tp"
    comm.barrier()
    x = np.zeros((400, 768), np.float16 if comm.rank == 3 else np.float32)
    line = inspect.currentframe().f_lineno + 2
    with pytest.raises(rm.MismatchError) as caught:
        comm.all_reduce(x, async_op=async_op).wait()
    site = f"tests/comm/test_mismatch.py:{line}"
    assert str(caught.value).splitlines() == [
        "ranks disagree on collective 2 of 'tp'",
        f"  ranks 0-2  all_reduce(float32[400, 768], op=sum)  {site}",
        f"  rank 3     all_reduce(float16[400, 768], op=sum)  {site}",
    ]


@pytest.mark.ranks(3)
def test_report_gives_world_ranks_where_they_differ(comm):
    if part := comm.subgroup([2, 1]):
        with pytest.raises(rm.MismatchError, match=r"rank 0 \(world rank 2\) +all_reduce"):
            part.all_reduce(np.zeros(comm.rank))


def read_only():
    return np.broadcast_to(F, F.shape)


def self_overlapping():
    return np.lib.stride_tricks.as_strided(np.zeros(4, np.float32), (2, 3), (4, 4))


REFUSALS = {
    "broadcast(F, root=3)": (ValueError, "root must be a rank from 0 to 2, not 3"),
    "reduce(F, root=-1)": (ValueError, "root must be a rank from 0 to 2, not -1"),
    "gather(F, root=1.0)": (TypeError, "root must be an integer, got 1.0"),
    "all_reduce(F, 'avg')": (ValueError, "op must be one of 'sum', .* not 'avg'"),
    "all_reduce(F, 'xor')": (TypeError, "'xor' takes bool and integers, and x has dtype float32"),
    "all_reduce(np.zeros(2, 'S1'))": (TypeError, "x has dtype .S1"),
    "all_reduce(F, out=read_only())": (ValueError, "read-only"),
    "all_reduce(F, out=self_overlapping())": (ValueError, "overlaps itself"),
    "all_reduce(F, out=F.T.copy())": (ValueError, r"float32\[3, 2\], and must be float32\[2, 3\]"),
    "all_reduce(F, out=np.ones((2, 3)))": (TypeError, r"float64\[2, 3\], and must be float32"),
    "all_reduce(F, out=[0])": (TypeError, "out must be an array"),
    "all_gather(np.array([{}]))": (TypeError, "dtype object.*_object"),
    "all_gather(np.zeros(1, 'i4,O'))": (TypeError, "_object"),
    "all_gather({'a': 1})": (TypeError, "not dict.*_object"),
    "all_gather(None)": (TypeError, "not NoneType"),
    "all_reduce(2**70)": (ValueError, "64 bits"),
    "all_reduce(np.ma.masked_less(F, 0))": (TypeError, "masked"),
    "all_reduce(np.broadcast_to(1.0, 2**40))": (ValueError, f"max_message_bytes allows {2**36}"),
    "all_gather(F, axis=2)": (ValueError, "axis must be from -2 to 1, not 2"),
    "reduce_scatter(np.array(1))": (ValueError, "0-d"),
    "all_to_all(F, counts=[1, 1])": (ValueError, "counts has 2 items, and needs one per rank: 3"),
    "all_to_all(F, counts=[1, 1, 1])": (ValueError, "add up to 3, and must add up to 2"),
    "all_to_all(F, counts=[3, -1, 0])": (ValueError, "0 or more"),
    "all_to_all_object([1])": (ValueError, "objects has 1 items"),
    "all_gather_object(x for x in [])": (TypeError, "pickle"),
    "split(0.5)": (TypeError, "color must be an integer"),
}


@both_paths
@pytest.mark.parametrize("call", REFUSALS)
@pytest.mark.ranks(3)
def test_a_bad_argument_raises_there_and_tells_the_others(comm, path, call):
    comm = on_path(comm, path)
    error, message = REFUSALS[call]
    names = {"comm": comm, "F": F, "np": np}
    names |= {"read_only": read_only, "self_overlapping": self_overlapping}
    if comm.rank == 1:
        with pytest.raises(error, match=message):
            eval(f"comm.{call}", names)
    else:
        with pytest.raises(rm.MismatchError, match=f"rank 1 .*refused with {error.__name__}"):
            comm.all_reduce(F)
    assert comm.all_reduce(comm.rank) == 3


@pytest.mark.ranks(2)
def test_a_refusal_does_not_wait_for_the_others(comm):
    if comm.rank == 0:
        with pytest.raises(ValueError, match="root"):
            comm.broadcast(F, root=9)
        comm.send(0, 1)
    else:
        comm.recv(0)
        with pytest.raises(rm.MismatchError):
            comm.broadcast(F)
    comm.barrier()


@both_paths
@pytest.mark.ranks(3)
def test_an_out_of_the_wrong_length_is_found_before_any_is_written(comm, path):
    comm = on_path(comm, path)
    out = np.zeros(5 if comm.rank == 1 else 6)
    error = ValueError if comm.rank == 1 else rm.MismatchError
    with pytest.raises(error, match=r"has length 5 along axis 0, and must hold float64\[6\]"):
        comm.all_gather(np.ones(comm.rank + 1), out=out)
    assert not out.any()
    assert comm.all_reduce(1) == 3


@pytest.mark.ranks(3)
def test_a_function_that_raises_does_not_leave_the_others_waiting(comm):
    def fails_on_rank_1(left, right):
        return left + right + 1 // (comm.rank - 1)

    with pytest.raises(ZeroDivisionError if comm.rank == 1 else rm.PeerError, match="by zero"):
        comm.all_reduce(np.ones(2), fails_on_rank_1)
    with pytest.raises(rm.PeerError, match="rank 1 left a collective with ZeroDivisionError"):
        comm.barrier()


@pytest.mark.ranks(2)
def test_different_lambdas_disagree(comm):
    with pytest.raises(rm.MismatchError):
        comm.all_reduce(3, (lambda a, b: a + b) if comm.rank else (lambda a, b: a * b))


@pytest.mark.by_default_on("shm")
@pytest.mark.ranks(2, max_message_bytes=1000)
def test_the_limit_applies_to_out_as_well(comm):
    with pytest.raises(ValueError, match=r"out is .* max_message_bytes allows 1000"):
        comm.all_gather(np.ones(100), out=np.ones(200))


@pytest.mark.measures_memory
@pytest.mark.by_default_on("shm")
@pytest.mark.parametrize("needs", ["a result", "a copy of x"])
def test_a_rank_that_runs_out_of_memory_still_takes_its_turn(launch, needs):
    def main(comm):
        import resource
        from pathlib import Path

        x = np.ones(2**24)
        comm.barrier()
        comm.barrier(async_op=True).wait()
        if comm.rank == 0:
            mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (mapped + 100 * 2**20, -1))
        with pytest.raises(rm.MismatchError if comm.rank else MemoryError):
            comm.all_reduce(x, out=None if needs == "a result" else x[::-1])
        return comm.all_reduce(comm.rank + 1)

    assert launch(main, 2) == [3, 3]
