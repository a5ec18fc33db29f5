"""What a Datatype handle refers to, and the record of how it was constructed."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from rankmesh._native import MpiDatatype, plain_dtype
from rankmesh.deferred import np
from rankmesh.MPI.datatypes.signature import Element
from rankmesh.MPI.datatypes.typemap import Typemap
from rankmesh.MPI.entries import Described

# For each combiner, the arguments that `Get_contents` reports as integers and as addresses.
# "#name" is the length of that argument.
_CONTENTS = {
    "DUP": ("", ""),
    "CONTIGUOUS": ("count", ""),
    "VECTOR": ("count blocklength stride", ""),
    "HVECTOR": ("count blocklength", "stride"),
    "INDEXED": ("#displacements blocklengths displacements", ""),
    "HINDEXED": ("#displacements blocklengths", "displacements"),
    "INDEXED_BLOCK": ("#displacements blocklength displacements", ""),
    "HINDEXED_BLOCK": ("#displacements blocklength", "displacements"),
    "STRUCT": ("#displacements blocklengths", "displacements"),
    "SUBARRAY": ("#sizes sizes subsizes starts order", ""),
    "DARRAY": ("size rank #gsizes gsizes distribs dargs psizes order", ""),
    "RESIZED": ("", "lb extent"),
    "F90_INTEGER": ("r", ""),
    "F90_REAL": ("p r", ""),
    "F90_COMPLEX": ("p r", ""),
}


# What an operation's meaning depends on, by the number that native code has for it.
_KINDS: list[tuple[Element | None, np.dtype[Any], bool]] = []


class TypeState(Described):
    def __init__(
        self,
        typemap: Typemap,
        combiner: str,
        arguments: Mapping[str, int | tuple[int, ...]],
        sources: tuple[TypeState, ...] = (),
        committed: bool = False,
    ) -> None:
        self.typemap, self.combiner, self.committed = typemap, combiner, committed
        self.arguments = arguments  # The constructor's, by name, apart from datatypes.
        self.sources = sources  # The datatypes that it was constructed from.
        self.name = ""
        self.attributes: dict[Any, Any] = {}

    @cached_property
    def plain_dtype(self) -> np.dtype[Any] | None:
        """That of a named type of one element, which needs no type map. Otherwise None."""
        signature = self.typemap.signature
        return signature.dtype if self.combiner == "NAMED" and signature.elements == 1 else None

    @property
    def is_predefined(self) -> bool:
        return self.combiner == "NAMED" or self.combiner.startswith("F90")

    @property
    def element(self) -> Element | None:
        """The predefined type that this is, or is a duplicate of."""
        if self.combiner == "DUP":
            return self.sources[0].element
        return self.typemap.signature.element if self.is_predefined else None

    def describe(self) -> MpiDatatype | None:
        signature, layout, _, extent, _ = self.typemap
        bounds, runs = layout.bounds(), layout.runs
        sizes = signature.size, extent, layout.offset, *bounds
        if not self.committed or max(map(abs, sizes)) >= MpiDatatype.LARGEST:
            return None
        element = signature.element
        if (kind := (element, signature.dtype, self.element is None)) not in _KINDS:
            _KINDS.append(kind)
        value = element.dtype if element else signature.dtype
        return MpiDatatype(
            weakref.ref(self),
            np.empty(0, signature.dtype),
            plain_dtype(value["value"] if value.names else value),
            _KINDS.index(kind),
            signature.size,
            extent,
            bounds,
            layout.offset,
            layout.cell_size,
            layout.dims,
            list(zip(runs.starts.tolist(), runs.lengths.tolist(), strict=True)) if runs else [],
        )

    def twin(self) -> TypeState:
        """An equivalent type that can be freed without touching this one's attributes."""
        if self.is_predefined:
            return self
        return TypeState(self.typemap, self.combiner, self.arguments, self.sources, self.committed)

    def numbers(self) -> tuple[list[int], list[int]]:
        """The constructor's integers and addresses, in the standard's order."""
        integers, addresses = _CONTENTS.get(self.combiner, ("", ""))
        return self._flattened(integers), self._flattened(addresses)

    def _flattened(self, names: str) -> list[int]:
        numbers: list[int] = []
        for name in names.split():
            value = self.arguments[name.lstrip("#")]
            if isinstance(value, int):
                numbers.append(value)
            else:
                numbers += [len(value)] if name[0] == "#" else value
        return numbers


class NamedState(TypeState):
    """A type with a constant of its own. Its type map needs NumPy, so it is made on first use."""

    def __init__(self, name: str, make_typemap: Callable[[], Typemap]) -> None:
        self._make_typemap = make_typemap
        self.combiner, self.committed, self.name = "NAMED", True, name
        self.arguments, self.sources, self.attributes = {}, (), {}

    @cached_property
    def typemap(self) -> Typemap:  # type: ignore[override]
        return self._make_typemap()


NAMED: dict[str, TypeState] = {}
"""The predefined types by the names of their constants."""
BY_CODE: dict[str, TypeState] = {}
"""The predefined types by the type codes of `array`, `struct` and NumPy."""
