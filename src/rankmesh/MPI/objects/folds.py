"""Reductions of objects.

The ranks first gather an *offer* from each, which holds its term if that is short. Long terms go
to one rank, the *folder*, which takes them one at a time, so that no rank holds more than a few.
The folder also serves wherever ranks that each folded might differ, as with a program's function.
"""

from __future__ import annotations

import itertools
import pickle as standard
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from rankmesh._native import Kind, find_site
from rankmesh.comm.communicator import Communicator
from rankmesh.core.request import Request
from rankmesh.deferred import np
from rankmesh.diagnostics.calls import Purpose
from rankmesh.diagnostics.wording import name_site
from rankmesh.engines.contract import Subcontext
from rankmesh.errors import MismatchError
from rankmesh.MPI.objects.pickling import pickle
from rankmesh.MPI.ops import Op

_LONGEST_OFFERED = 32 * 1024
_NUMBERS = frozenset({bool, int, float, complex})
# Far above the tags of the subcontext's collectives, which count them. Each call has two of its
# own, for a term and a result, so that it never takes what an interrupted call has left.
_tags = itertools.count(1 << 48, 2)

# The op's name, if it is predefined; whether the term is of numbers alone; the rank's tag; and a
# number, a pickle, or None for a long term.
Offer = tuple[str | None, bool, int, Any]


def _is_numeric(obj: object) -> bool:
    if type(obj) is tuple or type(obj) is list:
        return _NUMBERS.issuperset(map(type, obj))
    if type(obj).__module__ != "numpy":
        return False
    return isinstance(obj, np.ndarray | np.generic) and not obj.dtype.hasobject


def _offered(term: Any) -> Any:
    return pickle.loads(term) if type(term) is bytes else term


def _require_one_op(names: Sequence[str | None]) -> None:
    if names.count(names[0]) < len(names):
        ops = ", ".join(sorted(name.lower() if name else "another" for name in set(names)))
        raise MismatchError(f"ranks reduce with different ops ({ops}) at {name_site(*find_site())}")


def offer_number(obj: object, op: object) -> Offer | None:
    """The commonest case needs no `Fold`: a number, and a predefined operation."""
    if type(obj) in _NUMBERS and type(op) is Op and (state := op._object) and not state.function:
        return state.name, True, next(_tags), obj
    return None


def fold_numbers(offers: Sequence[Offer], op: Any, count: int | None = None) -> Any:
    """Of the first so many. None unless all have offered a number for that operation."""
    state, total = op._object, None
    for name, _, _, term in offers:
        if name != state.name or type(term) not in _NUMBERS:
            return None
    for _, _, _, term in offers[:count]:
        total = term if total is None else state.on_objects(total, term)
    return total


class Fold:
    """One rank's part in one call. Ranks are those of `comm`."""

    _long: bytes | None = None  # The pickle of this rank's term, if the offer lacks it.
    _error: Exception | None = None  # What the folder has met.

    def __init__(self, comm: Communicator, kind: Kind, obj: Any, op: Any) -> None:
        """`kind` is the collective that gathers the offers."""
        state = (op._object or op._live()) if isinstance(op, Op) else None
        name = None if state is None or state.function else state.name
        self._comm, self._obj, self._op = comm, obj, state.on_objects if state else op
        self._is_awaited = name is None
        if type(obj) in _NUMBERS:
            self.offer: Offer = name, True, next(_tags), obj
            return
        try:
            data = bytes(pickle.dumps(obj))
        except Exception:
            with comm._refusing(kind, Purpose.OBJECTS):
                raise
        if len(data) > _LONGEST_OFFERED:
            self._long, self.offer = data, (name, False, next(_tags), None)
        else:
            self.offer = name, _is_numeric(obj), next(_tags), data
        self._is_awaited |= not self.offer[1]

    def give_up(self, error: BaseException) -> None:
        """Tells the ranks that wait for this one, if any may."""
        if self._is_awaited and not isinstance(error, MismatchError):
            self._comm._engine.revoke(error)

    def give(self, root: int | None) -> None:
        if self._long:
            self._send_term(root).wait()
        self._is_awaited = False

    def at_root(self, offers: Sequence[Offer], givers: range) -> Any:
        names, _, _, terms = zip(*offers, strict=True)
        self._is_awaited, self._long = None in terms, None
        if not self._is_awaited:
            _require_one_op(names)
            return reduce(self._op, map(_offered, terms))
        try:
            _require_one_op(names)
        except MismatchError as error:
            self._error = error
        total: list[Any] = []
        for rank, offer in zip(givers, offers, strict=True):
            self._add(total, rank, offer)
        self._finish()
        return total[0]

    def for_all(self, offers: Sequence[Offer], givers: range, takers: range) -> Any:
        """Across an intercommunicator, each side's last rank folds the other side's terms."""
        name = self.offer[0]
        for offer in offers:
            if not (name and offer[1] and offer[0] == name):
                break
        else:
            folded = _offered(offers[givers[0]][3])
            for rank in givers[1:]:
                folded = self._op(folded, _offered(offers[rank][3]))
            return folded
        self._is_awaited = True
        _require_one_op([offer[0] for offer in offers])
        sending = self._send_term(givers[-1])
        if self._comm.rank == takers[-1]:
            total: list[Any] = []
            for rank in givers:
                self._add(total, rank, offers[rank])
            result = self._pickled(total)
            del total
            self._serve(result, {rank: offers[rank] for rank in takers[:-1]})
        else:
            result = self._await_result(takers[-1])
        sending.wait()
        self._finish()
        return pickle.loads(result)

    def prefix(self, offers: Sequence[Offer], beyond: int) -> Any:
        """The fold of the ranks below this one's number plus `beyond`."""
        names, _, _, terms = zip(*offers, strict=True)
        self._is_awaited = None in terms
        _require_one_op(names)
        count, last = self._comm.rank + beyond, len(offers) - 1
        if not self._is_awaited:
            return reduce(self._op, map(_offered, terms[:count])) if count else None
        sending = self._send_term(last)  # In `exscan`, the result comes before the term is taken.
        if self._comm.rank < last:
            result = self._await_result(last) if count else None
            sending.wait()
            self._finish()
            return pickle.loads(result) if count else None
        total: list[Any] = []
        for rank in range(count):
            self._add(total, rank, offers[rank])
            if (taker := rank + 1 - beyond) < last:
                self._serve(self._pickled(total), {taker: offers[taker]})
        self._finish()
        return total[0] if count else None

    def _finish(self) -> None:
        self._is_awaited = False
        if self._error:
            raise self._error

    def _send(
        self, data: bytes, dest: int | None, tag: int, subcontext: Subcontext
    ) -> Request[None]:
        x = np.frombuffer(data, np.uint8)
        request: Request[None] = self._comm._isend_in(subcontext, x, dest, tag)
        return request

    def _receive(self, source: int, tag: int) -> Any:
        return self._comm._recv_in(Subcontext.LOOSE_COLLECTIVE, source, tag).data

    def _send_term(self, folder: int | None) -> Request[None]:
        data, self._long = self._long, None
        is_due = data and folder != self._comm.rank
        subcontext = (
            Subcontext.SYNCHRONOUS_COLLECTIVE
        )  # Else an idle folder would take in all terms at once.
        return self._send(data or b"", folder if is_due else None, self.offer[2], subcontext)

    def _add(self, total: list[Any], rank: int, offer: Offer) -> None:
        """`total` is empty, or holds the fold so far. After an error, terms are only taken in."""
        _, _, tag, term = offer
        data = self._receive(rank, tag) if term is None and rank != self._comm.rank else None
        if self._error:
            return
        try:
            if term is not None:
                term = _offered(term)
            else:  # The folder pickles its own again, so as not to hold a copy until its turn.
                term, data = pickle.loads(data or pickle.dumps(self._obj)), None
            total.append(self._op(total.pop(), term) if total else term)
        except Exception as error:
            self._error = error

    def _pickled(self, total: list[Any]) -> bytes:
        """Empty after an error."""
        try:
            return b"" if self._error else pickle.dumps(total[0])
        except Exception as error:
            self._error = error
            return b""

    def _serve(self, result: bytes, takers: Mapping[int, Offer]) -> None:
        """An empty result is followed by the error."""
        messages = [result] if result else [result, standard.dumps(self._error)]
        sending = [
            self._send(data, rank, offer[2] + 1, Subcontext.LOOSE_COLLECTIVE)
            for rank, offer in takers.items()
            for data in messages
        ]
        for request in sending:
            request.wait()

    def _await_result(self, folder: int) -> Any:
        result = self._receive(folder, self.offer[2] + 1)
        if not len(result):
            self._error = standard.loads(self._receive(folder, self.offer[2] + 1))
        return result
