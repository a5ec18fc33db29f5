"""Type signatures: the sequence of elements in a datatype, wherever they lie."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from rankmesh.deferred import np
from rankmesh.MPI.constants import UNDEFINED


class Kind(enum.Flag):
    """The classes of predefined types by which MPI says what each operation takes."""

    INTEGER = enum.auto()
    FLOATING = enum.auto()
    COMPLEX = enum.auto()
    LOGICAL = enum.auto()
    BYTE = enum.auto()
    PAIR = enum.auto()
    OPAQUE = enum.auto()


class Element(NamedTuple):
    """A predefined type."""

    name: str
    kind: Kind
    dtype: np.dtype[Any]
    """What operations compute in. For a pair, its two fields with no padding."""
    code: str | None
    external_size: int


class Signature(NamedTuple):
    """One element if `parts` is empty and `size` is not 0, and otherwise each part, repeated."""

    size: int
    elements: int
    dtype: np.dtype[Any]
    """The dtype that all elements travel as, or bytes if they differ."""
    element: Element | None
    """The predefined type that all of it is made from, if there is just one."""
    parts: tuple[tuple[Signature, int], ...] = ()

    def repeated(self, count: int) -> Signature:
        if count == 1:
            return self
        parts = ((self, count),) if count and self.size else ()
        return Signature(self.size * count, self.elements * count, self.dtype, self.element, parts)

    @staticmethod
    def joined(parts: Sequence[Signature]) -> Signature:
        parts = [part for part in parts if part.size]
        dtypes, elements = {part.dtype for part in parts}, {part.element for part in parts}
        return Signature(
            sum(part.size for part in parts),
            sum(part.elements for part in parts),
            dtypes.pop() if len(dtypes) == 1 else np.dtype(np.uint8),
            elements.pop() if len(elements) == 1 else None,
            tuple((part, 1) for part in parts),
        )

    def elements_in(self, nbytes: int) -> int:
        """How many elements the first `nbytes` of a message hold; UNDEFINED if they cut one."""
        elements = self._convert(nbytes, "size", "elements")
        return elements if self.bytes_in(elements) == nbytes else UNDEFINED

    def bytes_in(self, elements: int) -> int:
        """The size of the first `elements` of a message."""
        return self._convert(elements, "elements", "size")

    def _convert(self, amount: int, given: str, wanted: str) -> int:
        if not self.size:
            return 0
        items, rest = divmod(amount, getattr(self, given))
        total: int = items * getattr(self, wanted)
        for part, count in self.parts:
            taken = min(rest, count * getattr(part, given))
            total += part._convert(taken, given, wanted)
            rest -= taken
        return total
