"""The half of `Datatype` that makes new types."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from rankmesh.deferred import np
from rankmesh.MPI import constants as c
from rankmesh.MPI.attributes import Attributed
from rankmesh.MPI.datatypes.state import NAMED, TypeState
from rankmesh.MPI.datatypes.typemap import Typemap, require_count
from rankmesh.MPI.exceptions import MPIException

Ints = Sequence[int]

_TYPECLASSES = {
    c.TYPECLASS_LOGICAL: "LOGICAL",
    c.TYPECLASS_INTEGER: "INTEGER",
    c.TYPECLASS_REAL: "REAL",
    c.TYPECLASS_COMPLEX: "COMPLEX",
}


def _numbers(**arguments: int) -> dict[str, Any]:
    return {name: operator.index(value) for name, value in arguments.items()}


def _lists(**arguments: Ints) -> dict[str, Any]:
    """The arguments as tuples of integers, which must be equally long."""
    lists = {name: tuple(map(operator.index, values)) for name, values in arguments.items()}
    lengths = {name: len(values) for name, values in lists.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"these arguments must have one length, but have {lengths}")
    return lists


@functools.cache
def _fortran_type(typeclass: str, **wanted: int) -> TypeState:
    """The smallest type with `p` decimal digits and a decimal exponent range of `r`."""
    for size in (1, 2, 4, 8) if typeclass == "INTEGER" else (4, 8):
        if typeclass == "INTEGER":
            offered = {"r": len(str(np.iinfo(f"i{size}").max)) - 1}
        else:
            limits = np.finfo(f"f{size}")
            offered = {"p": limits.precision, "r": int(-np.log10(limits.tiny))}
        if all(wanted[name] <= offered[name] for name in wanted):
            match = NAMED[f"{typeclass}{size * 2 if typeclass == 'COMPLEX' else size}"]
            return TypeState(match.typemap, f"F90_{typeclass}", wanted, committed=True)
    raise MPIException(c.ERR_ARG, f"no Fortran {typeclass} has {wanted}")


class Constructors(Attributed):
    __slots__ = ()

    if TYPE_CHECKING:

        def _live(self) -> TypeState: ...
        @classmethod
        def _of(cls, state: TypeState | None) -> Self: ...
        @classmethod
        def _checked(cls, argument: object) -> Any: ...

    @property
    def _typemap(self) -> Typemap:
        return self._live().typemap

    def _derive(self, combiner: str, typemap: Typemap, arguments: dict[str, Any]) -> Self:
        return self._of(TypeState(typemap, combiner, arguments, (self._live(),)))

    def Dup(self) -> Self:
        duplicate = self._derive("DUP", self._typemap, {})
        duplicate._live().committed = self._live().committed
        self._copy_attributes_to(duplicate)
        return duplicate

    def Create_contiguous(self, count: int) -> Self:
        given = _numbers(count=count)
        return self._derive("CONTIGUOUS", self._typemap.contiguous(**given), given)

    def Create_vector(self, count: int, blocklength: int, stride: int) -> Self:
        given = _numbers(count=count, blocklength=blocklength, stride=stride)
        in_bytes = given | {"stride": given["stride"] * self._typemap.extent}
        return self._derive("VECTOR", self._typemap.vector(**in_bytes), given)

    def Create_hvector(self, count: int, blocklength: int, stride: int) -> Self:
        given = _numbers(count=count, blocklength=blocklength, stride=stride)
        return self._derive("HVECTOR", self._typemap.vector(**given), given)

    def Create_indexed(self, blocklengths: Ints, displacements: Ints) -> Self:
        given = _lists(blocklengths=blocklengths, displacements=displacements)
        return self._indexed("INDEXED", given, self._typemap.extent)

    def Create_hindexed(self, blocklengths: Ints, displacements: Ints) -> Self:
        given = _lists(blocklengths=blocklengths, displacements=displacements)
        return self._indexed("HINDEXED", given, 1)

    def Create_indexed_block(self, blocklength: int, displacements: Ints) -> Self:
        given = _numbers(blocklength=blocklength) | _lists(displacements=displacements)
        return self._indexed("INDEXED_BLOCK", given, self._typemap.extent)

    def Create_hindexed_block(self, blocklength: int, displacements: Ints) -> Self:
        given = _numbers(blocklength=blocklength) | _lists(displacements=displacements)
        return self._indexed("HINDEXED_BLOCK", given, 1)

    def _indexed(self, combiner: str, given: dict[str, Any], unit: int) -> Self:
        lengths, offsets = given.values()
        if isinstance(lengths, int):
            require_count(lengths)
            lengths = [lengths] * len(offsets)
        return self._derive(combiner, self._typemap.indexed(lengths, offsets, unit), given)

    @classmethod
    def Create_struct(
        cls, blocklengths: Ints, displacements: Ints, datatypes: Sequence[Constructors]
    ) -> Self:
        given = _lists(blocklengths=blocklengths, displacements=displacements)
        sources = tuple(cls._checked(datatype)._live() for datatype in datatypes)
        if len(sources) != len(given["blocklengths"]):
            raise ValueError(f"{len(blocklengths)} blocks were given {len(sources)} datatypes")
        fields = [
            source.typemap.contiguous(length).shifted(offset)
            for source, length, offset in zip(sources, *given.values(), strict=True)
            if length
        ]
        # MPICH takes a struct of one type for an indexed type, which has no padding.
        kinds = {(s.typemap.signature, s.typemap.lb, s.typemap.extent) for s in set(sources)}
        typemap = Typemap.joined(fields, padded=len(kinds) > 1)
        return cls._of(TypeState(typemap, "STRUCT", given, sources))

    def Create_subarray(
        self, sizes: Ints, subsizes: Ints, starts: Ints, order: int = c.ORDER_C
    ) -> Self:
        given = _lists(sizes=sizes, subsizes=subsizes, starts=starts) | _numbers(order=order)
        return self._derive("SUBARRAY", self._typemap.subarray(**given), given)

    def Create_darray(
        self,
        size: int,
        rank: int,
        gsizes: Ints,
        distribs: Ints,
        dargs: Ints,
        psizes: Ints,
        order: int = c.ORDER_C,
    ) -> Self:
        given = _numbers(size=size, rank=rank, order=order)
        given |= _lists(gsizes=gsizes, distribs=distribs, dargs=dargs, psizes=psizes)
        return self._derive("DARRAY", self._typemap.darray(**given), given)

    def Create_resized(self, lb: int, extent: int) -> Self:
        given = _numbers(lb=lb, extent=extent)
        return self._derive("RESIZED", self._typemap.resized(**given), given)

    Create_dup = Dup
    Resized = Create_resized

    @classmethod
    def Create_f90_integer(cls, r: int) -> Self:
        return cls._of(_fortran_type("INTEGER", **_numbers(r=r)))

    @classmethod
    def Create_f90_real(cls, p: int, r: int) -> Self:
        return cls._of(_fortran_type("REAL", **_numbers(p=p, r=r)))

    @classmethod
    def Create_f90_complex(cls, p: int, r: int) -> Self:
        return cls._of(_fortran_type("COMPLEX", **_numbers(p=p, r=r)))

    @classmethod
    def Match_size(cls, typeclass: int, size: int) -> Self:
        match = NAMED.get(f"{_TYPECLASSES.get(typeclass)}{size}")
        if match is None:
            raise MPIException(c.ERR_ARG, f"no type of class {typeclass} has {size} bytes")
        return cls._of(match)

    @classmethod
    def Get_value_index(cls, value: Constructors, index: Constructors) -> Self:
        """The predefined pair of these types, or the null handle if there is none."""
        first, second = (cls._checked(datatype)._live() for datatype in (value, index))
        pairs = (NAMED.get(f"{name}_INT") for name, state in NAMED.items() if state is first)
        return cls._of(next(pairs, None) if second is NAMED["INT"] else None)
