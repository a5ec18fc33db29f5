"""The collectives on picklable objects."""

from collections.abc import Iterable, Sequence
from typing import Any

from rankmesh._native import Kind
from rankmesh.comm.exchange import exchange_objects
from rankmesh.core.arguments import listed
from rankmesh.diagnostics.calls import Purpose
from rankmesh.MPI.completion.under_way import catch_up
from rankmesh.MPI.context import Context, HasContext
from rankmesh.MPI.objects.folds import Fold, fold_numbers, offer_number
from rankmesh.MPI.objects.pickling import pickle
from rankmesh.MPI.ops import SUM

# Looking a member up in an enum is slow.
_BROADCAST, _GATHER, _ALL_GATHER = Kind.broadcast, Kind.gather, Kind.all_gather
_SCATTER, _ALL_TO_ALL = Kind.scatter, Kind.all_to_all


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


def _across(
    context: Context,
    purpose: Purpose,
    dests: Sequence[int],
    objects: Sequence[Any],
    sources: Sequence[int],
    pickler: object = pickle,
) -> list[Any]:
    """What each of the sources sends. All ranks find out if their lists do not go together."""
    sent, due = ([(peer, 0, at) for at, peer in enumerate(each)] for each in (dests, sources))
    received: list[Any] = [None] * len(due)
    exchange_objects(context.whole, purpose, objects, sent, received, due, pickler)
    catch_up()
    return received


def _from_root(
    context: Context, purpose: Purpose, objects: Any, is_root: bool, served: list[int]
) -> Any:
    dests = context.peers if is_root else ()
    sent = _one_each(context, objects, dests) if dests else ()
    received = _across(context, purpose, dests, sent, served)
    return received[0] if received else None


def _gather(
    context: Context,
    purpose: Purpose,
    obj: object,
    is_root: bool,
    served: list[int],
    pickler: object,
) -> Any:
    if not context.is_inter:
        return _run(context, _GATHER, obj, served[0], pickler)
    sources = context.peers if is_root else ()
    return _across(context, purpose, served, [obj] * len(served), sources, pickler) or None


class ObjectCollectives(HasContext):
    def bcast(self, obj: Any = None, root: int = 0) -> Any:
        context = self._object or self._live()
        if type(root) is int and 0 <= root < context.roots:
            return _run(context, _BROADCAST, obj, root)
        is_root, served = _role(context, Kind.broadcast, root)
        if context.is_inter:
            return _from_root(context, Purpose.bcast, [obj] * len(context.peers), is_root, served)
        return _run(context, _BROADCAST, obj, served[0])

    def scatter(self, sendobj: Iterable[Any] | None = None, root: int = 0) -> Any:
        context = self._object or self._live()
        if type(root) is not int or not 0 <= root < context.roots:
            is_root, served = _role(context, Kind.scatter, root)
            if context.is_inter:
                return _from_root(context, Purpose.scatter, sendobj, is_root, served)
            root = served[0]
        objects = _one_each(context, sendobj, context.peers) if root == context.core.rank else None
        return _run(context, _SCATTER, objects, root)

    def gather(self, sendobj: Any, root: int = 0) -> Any:
        context = self._object or self._live()
        if type(root) is int and 0 <= root < context.roots:
            return _run(context, _GATHER, sendobj, root)
        return _gather(context, Purpose.gather, sendobj, *_role(context, Kind.gather, root), pickle)

    def allgather(self, sendobj: Any) -> list[Any]:
        context = self._object or self._live()
        everyone: list[Any] = _run(context, _ALL_GATHER, sendobj)
        return everyone[context.peers.start : context.peers.stop] if context.is_inter else everyone

    def alltoall(self, sendobj: Iterable[Any] | None) -> Any:
        context = self._object or self._live()
        objects = _one_each(context, sendobj, context.peers)
        if context.is_inter:
            return _across(context, Purpose.alltoall, context.peers, objects, context.peers)
        return _run(context, _ALL_TO_ALL, objects)

    def reduce(self, sendobj: Any, op: Any = SUM, root: int = 0) -> Any:
        context, offers = self._object or self._live(), None
        if type(root) is int and 0 <= root < context.roots and (offer := offer_number(sendobj, op)):
            offers = context.whole._objects(_GATHER, offer, root)
            catch_up()
            if not offers:
                return None
            if (total := fold_numbers(offers, op)) is not None:
                return total
        is_root, served = _role(context, Kind.gather, root)
        fold = Fold(context.whole, Kind.gather, sendobj if served else None, op)
        try:
            offers = offers or _gather(context, Purpose.reduce, fold.offer, is_root, served, None)
            if offers:
                return fold.at_root(offers, context.peers)
            return fold.give(served[0] if served else None)
        except BaseException as error:
            fold.give_up(error)
            raise

    def allreduce(self, sendobj: Any, op: Any = SUM) -> Any:
        context, offers = self._object or self._live(), None
        if context.roots and (offer := offer_number(sendobj, op)):
            offers = context.whole._objects(_ALL_GATHER, offer)
            catch_up()
            if (total := fold_numbers(offers, op)) is not None:
                return total
        fold = Fold(context.whole, Kind.all_gather, sendobj, op)
        try:
            if offers:
                fold.offer = offers[context.whole.rank]
            offers = offers or _run(context, _ALL_GATHER, fold.offer, 0, None)
            return fold.for_all(offers, context.peers, context.local)
        except BaseException as error:
            fold.give_up(error)
            raise


class ObjectScans(ObjectCollectives):
    def _prefix(self, sendobj: Any, op: Any, beyond: int) -> Any:
        context, offers = self._object or self._live(), None
        if offer := offer_number(sendobj, op):
            offers = _run(context, _ALL_GATHER, offer, 0, None)
            count = context.core.rank + beyond
            if (total := fold_numbers(offers, op, count or 1)) is not None:
                return total if count else None
        fold = Fold(context.whole, Kind.all_gather, sendobj, op)
        try:
            if offers:
                fold.offer = offers[context.whole.rank]
            return fold.prefix(offers or _run(context, _ALL_GATHER, fold.offer, 0, None), beyond)
        except BaseException as error:
            fold.give_up(error)
            raise

    def scan(self, sendobj: Any, op: Any = SUM) -> Any:
        return self._prefix(sendobj, op, 1)

    def exscan(self, sendobj: Any, op: Any = SUM) -> Any:
        return self._prefix(sendobj, op, 0)


def along_topology(context: Context, purpose: Purpose, objects: Iterable[Any] | None) -> list[Any]:
    assert context.topology
    (_, sources, destinations, _), (due, sent) = context.topology, context.ports
    each, received = _one_each(context, objects, destinations), [None] * len(sources)
    exchange_objects(context.whole, purpose, each, sent, received, due, pickle)
    catch_up()
    return received
