"""Posted receives or unexpected messages, of which a search finds the oldest that matches.

A search walks a list. If it passes over more than a few items, it moves them to an index, so no
later search walks them again. `native/messages/match_queue.hpp` does the same for shared memory.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable
from typing import Generic, Protocol, TypeVar

from rankmesh.engines.contract import WILDCARD

Address = tuple[int, int, int]  # Subcontext, peer and tag. A receive's last two may be wildcards.
_MOST_PASSED = 8


class Addressed(Protocol):
    address: Address


T = TypeVar("T", bound=Addressed)


def addresses_covering(message: Address) -> Iterable[Address]:
    """Those of the receives that would match it."""
    subcontext, peer, tag = message
    return (
        message,
        (subcontext, WILDCARD, tag),
        (subcontext, peer, WILDCARD),
        (subcontext, WILDCARD, WILDCARD),
    )


def covers(receive: Address, message: Address) -> bool:
    return receive == message or receive in addresses_covering(message)


class MatchQueue(Generic[T]):
    def __init__(self, *, of_receives: bool) -> None:
        self._of_receives = of_receives
        # A plain dict takes ever longer to find its first key as keys are removed from the front.
        self._listed: OrderedDict[T, None] = OrderedDict()
        self._indexed: dict[T, int] = {}  # With their order. They are older than those listed.
        self._index: dict[Address, OrderedDict[T, None]] = {}  # By the address of a receive.
        self._order = itertools.count()

    def items(self) -> list[T]:
        return [*self._indexed, *self._listed]

    def __bool__(self) -> bool:
        return bool(self._listed or self._indexed)

    def append(self, item: T) -> None:
        self._listed[item] = None

    def discard(self, item: T) -> None:
        if item in self._listed:
            del self._listed[item]
        elif self._indexed.pop(item, None) is not None:
            for key in self._keys(item):
                del self._index[key][item]
                if not self._index[key]:
                    del self._index[key]

    def find(self, address: Address) -> T | None:
        if self._indexed:
            keys = addresses_covering(address) if self._of_receives else [address]
            if firsts := [next(iter(self._index[key])) for key in keys if key in self._index]:
                return min(firsts, key=self._indexed.__getitem__)
        found, passed = None, 0
        for item in self._listed:
            own = item.address
            if covers(own, address) if self._of_receives else covers(address, own):
                found = item
                break
            passed += 1
        if passed > _MOST_PASSED:
            self._index_oldest(passed)
        return found

    def _keys(self, item: T) -> Iterable[Address]:
        return [item.address] if self._of_receives else addresses_covering(item.address)

    def _index_oldest(self, count: int) -> None:
        for _ in range(count):
            item = self._listed.popitem(last=False)[0]
            self._indexed[item] = next(self._order)
            for key in self._keys(item):
                self._index.setdefault(key, OrderedDict())[item] = None
