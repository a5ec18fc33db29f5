"""What a Datatype handle refers to, and the record of how it was constructed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .signature import Element
from .typemap import Typemap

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


@dataclass(eq=False)
class TypeState:
    typemap: Typemap
    combiner: str = "NAMED"
    arguments: Mapping[str, int | tuple[int, ...]] = field(default_factory=dict)
    """The constructor's arguments by name, apart from datatypes."""
    sources: tuple[TypeState, ...] = ()
    """The datatypes that it was constructed from."""
    committed: bool = False
    name: str = ""
    attributes: dict[Any, Any] = field(default_factory=dict)

    @property
    def is_predefined(self) -> bool:
        return self.combiner == "NAMED" or self.combiner.startswith("F90")

    @property
    def element(self) -> Element | None:
        """The predefined type that this is, or is a duplicate of."""
        if self.combiner == "DUP":
            return self.sources[0].element
        return self.typemap.signature.element if self.is_predefined else None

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


NAMED: dict[str, TypeState] = {}
"""The predefined types by the names of their constants."""
BY_CODE: dict[str, TypeState] = {}
"""The predefined types by the type codes of `array`, `struct` and NumPy."""
