"""The collectives on picklable objects."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from rankmesh._native import Kind, find_site
from rankmesh.core.arguments import listed
from rankmesh.diagnostics.calls import Purpose
from rankmesh.diagnostics.wording import name_site
from rankmesh.MPI import constants as c
from rankmesh.MPI.completion.under_way import catch_up
from rankmesh.MPI.context import Context, HasContext
from rankmesh.MPI.objects.folds import Fold
from rankmesh.MPI.objects.pickling import pickle
from rankmesh.MPI.ops import SUM


def _run(
    context: Context, kind: Kind, content: object, root: int = 0, pickler: object = pickle
) -> Any:
    result = context.whole._objects(kind, content, root, pickler=pickler)
    catch_up()
    return result


def _role(context: Context, kind: Kind, root: int) -> tuple[bool, list[int]]:
    try:
        return context.role(root)
    except Exception:
        with context.whole._refusing(kind, Purpose.OBJECTS):
            raise


def _one_each(context: Context, objects: Iterable[Any] | None, peers: Sequence[int]) -> list[Any]:
    if type(objects) is list and len(objects) == len(peers):
        return objects
    with context.whole._refusing(Kind.all_to_all, Purpose.OBJECTS):
        return (
            [None] * len(peers) if objects is None else listed(list(objects), "sendobj", len(peers))
        )


def exchange_objects(
    context: Context,
    name: str,
    dests: Sequence[int],
    objects: Sequence[Any],
    sources: Sequence[int],
    pickler: object = pickle,
) -> list[Any]:
    """What each of the sources sends. All ranks find out if their lists do not go together."""
    whole, parcels = context.whole, defaultdict(list)
    for dest, each in zip(dests, objects, strict=True):
        parcels[dest].append(each)
    label = name, name_site(*find_site()), list(dests), list(sources)
    labelled = [(label, parcels[to]) for to in range(whole.size)]
    arrived = _run(context, Kind.all_to_all, labelled, 0, pickler)
    names, sites, said, heard = zip(*(each[0] for each in arrived), strict=True)
    sent = sorted((rank, to) for rank, each in enumerate(said) for to in each if to >= 0)
    due = sorted((by, rank) for rank, each in enumerate(heard) for by in each if by >= 0)
    if len(set(names)) > 1 or sent != due:
        calls = {r: f"{names[r]}(to {said[r]}, from {heard[r]})" for r in range(whole.size)}
        raise whole._discord("ranks", calls, sites)
    return [None if source == c.PROC_NULL else arrived[source][1].pop(0) for source in sources]


def _from_root(context: Context, name: str, objects: Any, is_root: bool, served: list[int]) -> Any:
    dests = context.peers if is_root else ()
    received = exchange_objects(
        context, name, dests, _one_each(context, objects, dests) if dests else (), served
    )
    return received[0] if received else None


def _gather(
    context: Context, name: str, obj: object, is_root: bool, served: list[int], pickler: object
) -> Any:
    if not context.is_inter:
        return _run(context, Kind.gather, obj, served[0], pickler)
    sources = context.peers if is_root else ()
    return exchange_objects(context, name, served, [obj] * len(served), sources, pickler) or None


class ObjectCollectives(HasContext):
    def bcast(self, obj: Any = None, root: int = 0) -> Any:
        context = self._object or self._live()
        if type(root) is int and 0 <= root < context.roots:
            return _run(context, Kind.broadcast, obj, root)
        is_root, served = _role(context, Kind.broadcast, root)
        if context.is_inter:
            return _from_root(context, "bcast", [obj] * len(context.peers), is_root, served)
        return _run(context, Kind.broadcast, obj, served[0])

    def scatter(self, sendobj: Iterable[Any] | None = None, root: int = 0) -> Any:
        context = self._object or self._live()
        if type(root) is not int or not 0 <= root < context.roots:
            is_root, served = _role(context, Kind.scatter, root)
            if context.is_inter:
                return _from_root(context, "scatter", sendobj, is_root, served)
            root = served[0]
        objects = _one_each(context, sendobj, context.peers) if root == context.core.rank else None
        return _run(context, Kind.scatter, objects, root)

    def gather(self, sendobj: Any, root: int = 0) -> Any:
        context = self._object or self._live()
        if type(root) is int and 0 <= root < context.roots:
            return _run(context, Kind.gather, sendobj, root)
        return _gather(context, "gather", sendobj, *_role(context, Kind.gather, root), pickle)

    def allgather(self, sendobj: Any) -> list[Any]:
        context = self._object or self._live()
        everyone: list[Any] = _run(context, Kind.all_gather, sendobj)
        return everyone[context.peers.start : context.peers.stop] if context.is_inter else everyone

    def alltoall(self, sendobj: Iterable[Any] | None) -> Any:
        context = self._object or self._live()
        objects = _one_each(context, sendobj, context.peers)
        if context.is_inter:
            return exchange_objects(context, "alltoall", context.peers, objects, context.peers)
        return _run(context, Kind.all_to_all, objects)

    def reduce(self, sendobj: Any, op: Any = SUM, root: int = 0) -> Any:
        context = self._live()
        is_root, served = _role(context, Kind.gather, root)
        fold = Fold(context.whole, Kind.gather, sendobj if served else None, op)
        try:
            if offers := _gather(context, "reduce", fold.offer, is_root, served, None):
                return fold.at_root(offers, context.peers)
            return fold.give(served[0] if served else None)
        except BaseException as error:
            fold.give_up(error)
            raise

    def allreduce(self, sendobj: Any, op: Any = SUM) -> Any:
        context = self._object or self._live()
        fold = Fold(context.whole, Kind.all_gather, sendobj, op)
        try:
            offers = _run(context, Kind.all_gather, fold.offer, 0, None)
            return fold.for_all(offers, context.peers, context.local)
        except BaseException as error:
            fold.give_up(error)
            raise


class ObjectScans(ObjectCollectives):
    def _prefix(self, sendobj: Any, op: Any, beyond: int) -> Any:
        context = self._live()
        fold = Fold(context.whole, Kind.all_gather, sendobj, op)
        try:
            return fold.prefix(_run(context, Kind.all_gather, fold.offer, 0, None), beyond)
        except BaseException as error:
            fold.give_up(error)
            raise

    def scan(self, sendobj: Any, op: Any = SUM) -> Any:
        return self._prefix(sendobj, op, 1)

    def exscan(self, sendobj: Any, op: Any = SUM) -> Any:
        return self._prefix(sendobj, op, 0)


def along_topology(context: Context, name: str, objects: Iterable[Any] | None) -> list[Any]:
    assert context.topology
    (_, sources, destinations, _), ports = context.topology, context.topology.receiving_order
    sent = _one_each(context, objects, destinations)
    received = exchange_objects(
        context, name, destinations, sent, [sources[port] for port in ports]
    )
    return [received[port] for port in ports]
