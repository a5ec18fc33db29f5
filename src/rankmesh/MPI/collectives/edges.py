"""The collectives that are planned as lists of sends and receives: the v and w forms, those along a
topology, and all moves across an intercommunicator. Each is one of three patterns, and a parser.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from rankmesh.comm.exchange import exchange
from rankmesh.diagnostics.calls import Purpose
from rankmesh.MPI import constants as c
from rankmesh.MPI.buffers.addresses import IN_PLACE
from rankmesh.MPI.buffers.regions import Region
from rankmesh.MPI.buffers.specs import blocks, region
from rankmesh.MPI.completion.activity import Activity
from rankmesh.MPI.completion.variants import StartCollective
from rankmesh.MPI.context import Context
from rankmesh.MPI.exceptions import MPIException

Parser: TypeAlias = Callable[..., list[Region]]  # Gives a region for each of n peers.
Edges: TypeAlias = Iterable[tuple[int, Region]]


def is_in_place(context: Context, buf: object) -> bool:
    if buf is IN_PLACE and context.is_inter:
        raise MPIException(c.ERR_BUFFER, "an intercommunicator's collectives do not take IN_PLACE")
    return not context.is_inter and (buf is None or buf is IN_PLACE)


def equal(spec: Any, n: int, *, writable: bool) -> list[Region]:
    return blocks(spec, n, writable=writable).split(n) if n else []


def repeated(spec: Any, n: int, *, writable: bool) -> list[Region]:
    return [region(spec, writable=writable)] * n


def _along(
    context: Context, purpose: Purpose, sends: Edges, receives: Edges, copy: bool = False
) -> StartCollective:
    outgoing, incoming = ([e for e in edges if e[0] != c.PROC_NULL] for edges in (sends, receives))

    def start(activity: Activity, later: bool) -> Any:
        arrays = [(peer, each.read().copy() if copy else each.read()) for peer, each in outgoing]
        targets = [(peer, activity.target(each)) for peer, each in incoming]
        return exchange(context.whole, purpose, arrays, targets, later)

    return start


def _paired(
    peers: Sequence[int], parse: Parser, spec: Any, writable: bool
) -> list[tuple[int, Region]]:
    return list(zip(peers, parse(spec, len(peers), writable=writable), strict=True))


def rooted(
    context: Context,
    purpose: Purpose,
    parse: Parser,
    own: Any,
    of_root: Any,
    root: int,
    gathers: bool,
) -> StartCollective:
    """`of_root` is the root's buffer with a piece for each peer, and `own` a peer's piece."""
    is_root, served = context.role(root)
    pieces = _paired(context.peers, parse, of_root, gathers) if is_root else []
    if is_root and served and is_in_place(context, own):
        del pieces[root], served[0]
    mine = _paired(served, repeated, own, not gathers) if served else []
    return _along(context, purpose, *((mine, pieces) if gathers else (pieces, mine)))


def everyone(
    context: Context,
    purpose: Purpose,
    parse_send: Parser,
    sendbuf: Any,
    parse: Parser,
    recvbuf: Any,
) -> StartCollective:
    receives = _paired(context.peers, parse, recvbuf, True)
    if not is_in_place(context, sendbuf):
        return _along(
            context, purpose, _paired(context.peers, parse_send, sendbuf, False), receives
        )
    _, own = receives.pop(context.core.rank)
    if parse_send is repeated:
        return _along(context, purpose, [(peer, own) for peer, _ in receives], receives)
    return _along(context, purpose, receives, receives, copy=True)


def neighbors(
    context: Context,
    purpose: Purpose,
    parse_send: Parser,
    sendbuf: Any,
    parse: Parser,
    recvbuf: Any,
) -> StartCollective:
    assert context.topology
    _, sources, destinations, _ = context.topology
    blocks = _paired(sources, parse, recvbuf, True)
    receives = [blocks[port] for port in context.topology.receiving_order]
    return _along(context, purpose, _paired(destinations, parse_send, sendbuf, False), receives)
