"""Data representations: how large a datatype is in the file."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rankmesh.MPI import constants as c
from rankmesh.MPI.datatypes.datatype import Datatype
from rankmesh.MPI.datatypes.predefined import BYTE
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.info import text
from rankmesh.MPI.unsupported import refuse

EXTERNAL = "external32"
_AS_IN_MEMORY = ("native", "internal")
_registered: dict[str, Callable[[Datatype], int]] = {}


def Register_datarep(
    datarep: str,
    read_fn: Callable[..., None] | None,
    write_fn: Callable[..., None] | None,
    extent_fn: Callable[[Datatype], int],
) -> None:
    """As in MPICH, both conversion functions must be None: the data is stored as in memory."""
    name = text(datarep, "datarep")
    if name in (*_AS_IN_MEMORY, EXTERNAL, *_registered):
        raise MPIException(c.ERR_DUP_DATAREP, f"there is a representation {name!r} already")
    if not (0 < len(name) <= c.MAX_DATAREP_STRING and callable(extent_fn)):
        needs = f"a name of 1 to {c.MAX_DATAREP_STRING} characters and an extent function"
        raise MPIException(c.ERR_ARG, f"a representation needs {needs}")
    if read_fn is not None or write_fn is not None:
        refuse("Register_datarep", "conversion functions of the program's own")
    _registered[name] = extent_fn


def in_file(datatype: Datatype, datarep: str) -> Datatype:
    """A datatype with the size, the extent and the offsets that this one has in the file."""
    if datarep in _AS_IN_MEMORY:
        return datatype
    if datarep != EXTERNAL and datarep not in _registered:
        known = ", ".join(map(repr, (*_AS_IN_MEMORY, EXTERNAL, *_registered)))
        raise MPIException(c.ERR_UNSUPPORTED_DATAREP, f"{datarep!r} is none of {known}")
    if datatype._live().is_predefined:
        return _predefined_in_file(datatype, datarep)
    # Constructing it anew scales what counts in elements, and keeps what counts in bytes.
    base, combiner, arguments = datatype.decode()
    if combiner == "STRUCT":
        arguments["datatypes"] = [in_file(each, datarep) for each in arguments["datatypes"]]
    else:
        base = in_file(base, datarep)
    construct: Callable[..., Any] = getattr(base, f"Create_{combiner.lower()}")
    return Datatype(construct(**arguments))


def _predefined_in_file(datatype: Datatype, datarep: str) -> Datatype:
    if datarep == EXTERNAL:
        return BYTE.Create_contiguous(datatype.Pack_external_size(EXTERNAL, 1))
    if (extent := _registered[datarep](datatype)) != datatype.extent:
        raise MPIException(
            c.ERR_CONVERSION,
            f"{datarep!r} converts nothing, yet gives {datatype.name} an extent of {extent}",
        )
    return datatype
