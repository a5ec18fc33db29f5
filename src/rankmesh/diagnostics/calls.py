"""The one description of a collective call, and how reports put it into words."""

import os
import threading
from collections.abc import Mapping, Sequence
from enum import IntEnum, unique
from itertools import pairwise
from typing import NamedTuple

from rankmesh import _native
from rankmesh._native import Dtype, Kind, Op, Outcome
from rankmesh.buffers.buffer import ArraySpec, Buffer
from rankmesh.buffers.dtypes import dtype_named
from rankmesh.buffers.ops import CustomOp
from rankmesh.diagnostics.derivatives import Serial, describe_derivative, describe_shift
from rankmesh.diagnostics.wording import name_ranks, name_site, table
from rankmesh.errors import MismatchError

ROOTED = (Kind.broadcast, Kind.gather, Kind.scatter, Kind.reduce)
JOINED = (Kind.all_gather, Kind.gather, Kind.all_to_all)
CUT = (Kind.scatter, Kind.all_to_all, Kind.reduce_scatter)
REDUCTIONS = (Kind.all_reduce, Kind.reduce, Kind.scan, Kind.exclusive_scan, Kind.reduce_scatter)

_native.skip_frames_under(os.fsencode(os.path.dirname(os.path.dirname(__file__)) + os.sep))
_native.describe_interpreter(
    os.fsencode(os.path.dirname(threading.__file__) + os.sep), threading.main_thread().ident or 0
)


@unique
class Purpose(IntEnum):
    """The public call that a collective serves, so that two different ones never match."""

    ARRAYS = 0
    OBJECTS = 1
    split = 2
    cartesian = 3
    sub = 4
    graph = 5
    dist_graph = 6
    neighbor_all_gather = 7
    neighbor_all_to_all = 8
    intercomm = 9
    merge = 10
    spawn = 11
    to_mpi4py = 12
    window = 13
    fence = 14
    free = 15
    all_reduce_of_a_tree = 20
    reduce_of_a_tree = 21
    tree_request = 22
    tree_report = 23
    Open = 32  # Of the adapter's files.
    collective = 33  # Of the adapter, refused before it was known which.
    derivative = 40  # Of rankmesh.autograd, as is the next.
    shift = 41
    # The adapter's calls that are lists of messages.
    Bcast = 64
    Gather = 65
    Gatherv = 66
    Scatter = 67
    Scatterv = 68
    Allgather = 69
    Allgatherv = 70
    Alltoall = 71
    Alltoallv = 72
    Alltoallw = 73
    Reduce = 74
    Allreduce = 75
    Reduce_scatter = 76
    Neighbor_allgather = 77
    Neighbor_allgatherv = 78
    Neighbor_alltoall = 79
    Neighbor_alltoallv = 80
    Neighbor_alltoallw = 81
    bcast = 82
    scatter = 83
    gather = 84
    alltoall = 85
    reduce = 86
    neighbor_allgather = 87
    neighbor_alltoall = 88


class Call(NamedTuple):
    """Native code reads these fields by position; `Call` in record.hpp explains them."""

    kind: Kind
    purpose: Purpose = Purpose.ARRAYS
    x: Buffer | None = None
    out: Buffer | None = None
    op: Op = Op.none
    root: int = 0
    axis: int = 0
    join_axis: int = 0
    bounds: Sequence[int] = ()
    expected: Sequence[int] = ()
    wants_counts: bool = False
    refused: bool = False
    note: bytes = b""
    op_name: int = 0
    function: CustomOp | None = None


class Record(NamedTuple):
    """A call as the other ranks see it."""

    kind: Kind
    purpose: int
    op: Op
    root: int
    axis: int
    join_axis: int
    refused: bool
    spec: tuple[Dtype, bytes, int, tuple[int, ...]]
    out_length: int | None
    bounds: list[int]
    expected: list[int]


class CallReport(NamedTuple):
    """What one rank called, and where."""

    record: bytes
    file: bytes
    line: int
    note: bytes


Load = tuple[Dtype, int]  # What one end of an edge has, in bytes.
Discord = tuple[int, int, Load, Load]  # The sender, the receiver, what is sent and what is due.


def describe_call(record: bytes, size: int, note: bytes = b"") -> str:
    """'all_reduce(float32[4, 768], op=sum)'."""
    kind, purpose, op, root, axis, join_axis, refused, spec, out_length, bounds, expected = Record(
        *_native.read_record(record, size)
    )
    if purpose == Purpose.derivative and not refused:
        return describe_derivative(Serial(*spec[3][1:]))
    if purpose == Purpose.shift:
        name, arguments = "ag.shift", [str(ArraySpec(*spec)), describe_shift(root, size)]
        arguments += [f"expecting length {sum(expected)}"] * bool(expected)
    elif purpose > Purpose.OBJECTS:
        name = Purpose(purpose).name
        arguments = [f"op={note.decode(errors='replace')}"] if op is Op.custom and note else []
    elif purpose == Purpose.OBJECTS:
        name, arguments = f"{kind.name}_object", [f"root={root}"] * (kind in ROOTED)
    else:
        name = kind.name.removeprefix("exclusive_")
        op_name = note.decode(errors="replace") if op is Op.custom else op.name.rstrip("_")
        counts = [high - low for low, high in pairwise(bounds)]
        shown = {
            str(ArraySpec(*spec)): kind is not Kind.barrier,
            f"op={op_name or 'a function'}": op is not Op.none,
            "exclusive=True": kind is Kind.exclusive_scan,
            f"root={root}": kind in ROOTED,
            f"axis={axis or join_axis}": kind is not Kind.all_to_all and (axis or join_axis),
            f"split_axis={axis}, concat_axis={join_axis}": kind is Kind.all_to_all
            and (axis or join_axis),
            f"counts={counts}": counts,
            f"recv_counts={expected}": expected,
            f"out of length {out_length}": out_length is not None,
        }
        arguments = [text for text, wanted in shown.items() if wanted]
    if refused:
        return f"{name}, refused with {note.decode(errors='replace')}"
    return f"{name}({', '.join(arguments)})"


def describe_message_call(name: str, peer: int, tag: int, spec: ArraySpec | None) -> str:
    """'send(float32[4], dest=1, tag=0)'."""
    arguments = [f"{'source' if spec is None else 'dest'}={'ANY' if peer < 0 else peer}"]
    if spec is not None and spec.code is Dtype.pickle:
        name += "_object"
    elif spec is not None:
        arguments.insert(0, str(spec))
    if tag >= 0:
        arguments.append(f"tag={tag}")
    return f"{name}({', '.join(arguments)})"


def name_members(ranks: Sequence[int], members: Sequence[int]) -> str:
    """Ranks of a communicator, with their ranks in the world where those differ."""
    in_world = [members[rank] for rank in ranks]
    if in_world == list(ranks):
        return name_ranks(ranks)
    return f"{name_ranks(ranks)} (world {name_ranks(in_world)})"


def table_of_calls(calls: Mapping[int, tuple[str, str]], members: Sequence[int]) -> str:
    """A line for each distinct call and site among those of the ranks."""
    groups: dict[tuple[str, str], list[int]] = {}
    for rank, call in calls.items():
        groups.setdefault(call, []).append(rank)
    return table([(name_members(ranks, members), *call) for call, ranks in groups.items()])


def headline(sequence: int, label: str, who: str = "ranks") -> str:
    return f"{who} disagree on collective {sequence + 1} of {label!r}"


def disagreement(
    reports: Sequence[CallReport], sequence: int, label: str, members: Sequence[int], rank: int
) -> Exception:
    """The error for `rank` when the calls of one collective do not go together."""
    records = [each.record for each in reports]
    size = len(records)
    outcome, culprit, _, _ = _native.compare_records(records, rank)
    calls = table_of_calls(
        {
            each: (describe_call(record, size, note), name_site(file, line))
            for each, (record, file, line, note) in enumerate(reports)
        },
        members,
    )
    title = headline(sequence, label)
    decoded = [Record(*_native.read_record(record, size)) for record in records]
    if outcome is Outcome.size_mismatch:
        record = decoded[culprit]
        result = _native.compare_records(records, culprit)[2]
        assert result is not None
        problem = (
            f"has length {record.out_length} along axis {record.join_axis}, "
            f"and must hold {ArraySpec(*result)}"
        )
        if rank == culprit:
            return ValueError(f"out {problem}\n{calls}")
        title += f": the out of {name_members([culprit], members)} {problem}"
    error = MismatchError(f"{title}\n{calls}")
    error._follows_refusal = outcome is Outcome.size_mismatch or any(
        each.refused for each in decoded
    )
    return error


def neighbors_disagree(
    edges: Sequence[tuple[int, int, int, object, object]],
    sites: Sequence[str],
    sequence: int,
    label: str,
) -> MismatchError:
    """An edge is its sender, its receiver, the receiver's port, and the arrays at its two ends."""
    rows = []
    for sender, receiver, port, sent, out in edges:
        rows.append((f"rank {sender}", f"sends {sent}", sites[sender]))
        rows.append((f"rank {receiver}", f"has out[{port}] of {out}", sites[receiver]))
    return MismatchError(f"{headline(sequence, label, 'neighbours')}\n{table(rows)}")


def edges_disagree(
    purpose: Purpose,
    discords: Sequence[Discord],
    sites: Sequence[str],
    sequence: int,
    label: str,
    members: Sequence[int],
) -> MismatchError:
    rows = []
    for sender, receiver, sent, due in discords:
        for rank, deed in (
            (sender, f"sends {_name_load(*sent)} to rank {receiver}"),
            (receiver, f"expects {_name_load(*due)} from rank {sender}"),
        ):
            rows.append((name_members([rank], members), f"{purpose.name} {deed}", sites[rank]))
    return MismatchError(f"{headline(sequence, label)}\n{table(rows)}")


def _name_load(code: Dtype, nbytes: int) -> str:
    if code is Dtype.pickle:
        return "an object"
    if code in (Dtype.none, Dtype.opaque):
        return f"{nbytes} bytes of another type" if nbytes else "nothing"
    return f"{code.name}[{nbytes // dtype_named(code.name).itemsize}]".replace("boolean", "bool")
