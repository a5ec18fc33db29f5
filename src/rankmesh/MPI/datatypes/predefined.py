"""The predefined datatypes, and the type codes that name them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from rankmesh.buffers.dtypes import dtype_named
from rankmesh.deferred import np
from rankmesh.MPI.datatypes.datatype import Datatype
from rankmesh.MPI.datatypes.layout import Layout
from rankmesh.MPI.datatypes.signature import Element, Kind, Signature
from rankmesh.MPI.datatypes.state import BY_CODE, NAMED, NamedState
from rankmesh.MPI.datatypes.typemap import Typemap

_KINDS = {"b": Kind.LOGICAL, "f": Kind.FLOATING, "c": Kind.COMPLEX}
_OLDER_NAMES = {"LONG_LONG": "LONG_LONG_INT", "C_FLOAT_COMPLEX": "C_COMPLEX", "INT_INT": "2INT"}


def _named(name: str, make_typemap: Callable[[], Typemap]) -> Datatype:
    NAMED[name] = NamedState(f"MPI_{_OLDER_NAMES.get(name, name)}", make_typemap)
    return Datatype._predefined(name, NAMED[name])


def _basic(
    name: str, code: str | None, kind: Kind | None = None, dtype: str = "", external_size: int = 0
) -> Datatype:
    def make_typemap() -> Typemap:
        # By kind and size, because "l" and "q" are one dtype to a peer and two to NumPy.
        own = dtype_named(dtype or np.dtype(code).str)
        size, own_kind = own.itemsize, kind or _KINDS.get(own.kind, Kind.INTEGER)
        element = Element(name, own_kind, own, code, external_size or size)
        signature = Signature(size, 1, np.dtype(np.uint8) if code == "c" else own, element)
        return Typemap(signature, Layout(0, size), 0, size, own.alignment)

    return _named(name, make_typemap)


def _pair(name: str, value: Datatype) -> Datatype:
    """A C struct of a value and an int, for MINLOC and MAXLOC."""

    def make_typemap() -> Typemap:
        first, second = value._typemap, INT._typemap
        offset = max(first.extent, second.alignment)
        typemap = Typemap.joined([first, second.shifted(offset)], padded=True)
        fields = np.dtype([("value", first.signature.dtype), ("index", second.signature.dtype)])
        element = Element(name, Kind.PAIR, fields, None, 0)
        return typemap._replace(signature=typemap.signature._replace(element=element))

    return _named(name, make_typemap)


DATATYPE_NULL = Datatype._predefined("DATATYPE_NULL", None)

PACKED = _basic("PACKED", "B", Kind.OPAQUE)
BYTE = _basic("BYTE", "B", Kind.BYTE)
AINT = _basic("AINT", "p")
OFFSET = _basic("OFFSET", "p")
COUNT = _basic("COUNT", "p")
CHAR = _basic("CHAR", "c", dtype="i1")
WCHAR = _basic("WCHAR", "U", Kind.OPAQUE, dtype="u4", external_size=2)
SIGNED_CHAR = _basic("SIGNED_CHAR", "b")
SHORT = SIGNED_SHORT = _basic("SHORT", "h")
INT = SIGNED_INT = _basic("INT", "i")
LONG = SIGNED_LONG = _basic("LONG", "l", external_size=4)
LONG_LONG = SIGNED_LONG_LONG = _basic("LONG_LONG", "q")
UNSIGNED_CHAR = _basic("UNSIGNED_CHAR", "B")
UNSIGNED_SHORT = _basic("UNSIGNED_SHORT", "H")
UNSIGNED = UNSIGNED_INT = _basic("UNSIGNED", "I")
UNSIGNED_LONG = _basic("UNSIGNED_LONG", "L", external_size=4)
UNSIGNED_LONG_LONG = _basic("UNSIGNED_LONG_LONG", "Q")
FLOAT = FLOAT32_T = _basic("FLOAT", "f")
DOUBLE = FLOAT64_T = _basic("DOUBLE", "d")
LONG_DOUBLE = _basic("LONG_DOUBLE", "g")
C_BOOL = BOOL = _basic("C_BOOL", "b1")
INT8_T = SINT8_T = _basic("INT8_T", "i1")
INT16_T = SINT16_T = _basic("INT16_T", "i2")
INT32_T = SINT32_T = _basic("INT32_T", "i4")
INT64_T = SINT64_T = _basic("INT64_T", "i8")
UINT8_T = _basic("UINT8_T", "u1")
UINT16_T = _basic("UINT16_T", "u2")
UINT32_T = _basic("UINT32_T", "u4")
UINT64_T = _basic("UINT64_T", "u8")
FLOAT16_T = _basic("FLOAT16_T", "e")
BFLOAT16_T = _basic("BFLOAT16_T", None, Kind.FLOATING, dtype="bfloat16")
C_FLOAT_COMPLEX = C_COMPLEX = _basic("C_FLOAT_COMPLEX", "F")
C_DOUBLE_COMPLEX = _basic("C_DOUBLE_COMPLEX", "D")
C_LONG_DOUBLE_COMPLEX = _basic("C_LONG_DOUBLE_COMPLEX", "G")
CXX_BOOL = _basic("CXX_BOOL", "?")
CXX_FLOAT_COMPLEX = _basic("CXX_FLOAT_COMPLEX", "F")
CXX_DOUBLE_COMPLEX = _basic("CXX_DOUBLE_COMPLEX", "D")
CXX_LONG_DOUBLE_COMPLEX = _basic("CXX_LONG_DOUBLE_COMPLEX", "G")

CHARACTER = _basic("CHARACTER", "c", dtype="i1")
LOGICAL = F_BOOL = _basic("LOGICAL", "i", Kind.LOGICAL)
INTEGER = F_INT = _basic("INTEGER", "i")
REAL = F_FLOAT = _basic("REAL", "f")
DOUBLE_PRECISION = F_DOUBLE = _basic("DOUBLE_PRECISION", "d")
COMPLEX = F_COMPLEX = F_FLOAT_COMPLEX = _basic("COMPLEX", "F")
DOUBLE_COMPLEX = F_DOUBLE_COMPLEX = _basic("DOUBLE_COMPLEX", "D")
LOGICAL1 = _basic("LOGICAL1", "i1", Kind.LOGICAL)
LOGICAL2 = _basic("LOGICAL2", "i2", Kind.LOGICAL)
LOGICAL4 = _basic("LOGICAL4", "i4", Kind.LOGICAL)
LOGICAL8 = _basic("LOGICAL8", "i8", Kind.LOGICAL)
INTEGER1 = _basic("INTEGER1", "i1")
INTEGER2 = _basic("INTEGER2", "i2")
INTEGER4 = _basic("INTEGER4", "i4")
INTEGER8 = _basic("INTEGER8", "i8")
REAL2 = _basic("REAL2", "f2")
REAL4 = _basic("REAL4", "f4")
REAL8 = _basic("REAL8", "f8")
REAL16 = _basic("REAL16", "g")
COMPLEX8 = _basic("COMPLEX8", "c8")
COMPLEX16 = _basic("COMPLEX16", "c16")
COMPLEX32 = _basic("COMPLEX32", "G")
# NumPy has no such dtypes. MPI's types that a platform lacks are null.
LOGICAL16 = INTEGER16 = COMPLEX4 = DATATYPE_NULL

SHORT_INT = _pair("SHORT_INT", SHORT)
INT_INT = TWOINT = _pair("INT_INT", INT)
LONG_INT = _pair("LONG_INT", LONG)
FLOAT_INT = _pair("FLOAT_INT", FLOAT)
DOUBLE_INT = _pair("DOUBLE_INT", DOUBLE)
LONG_DOUBLE_INT = _pair("LONG_DOUBLE_INT", LONG_DOUBLE)

# A long double has 16 bytes on both x86-64 and aarch64.
_typedict_c = {
    "?": C_BOOL,
    **{"b": SIGNED_CHAR, "h": SHORT, "i": INT, "l": LONG, "q": LONG_LONG},
    **{"f": FLOAT, "d": DOUBLE, "g": LONG_DOUBLE},
    **{"F": C_COMPLEX, "D": C_DOUBLE_COMPLEX, "G": C_LONG_DOUBLE_COMPLEX},
    **{"B": UNSIGNED_CHAR, "H": UNSIGNED_SHORT, "I": UNSIGNED},
    **{"L": UNSIGNED_LONG, "Q": UNSIGNED_LONG_LONG},
    **{"i1": INT8_T, "i2": INT16_T, "i4": INT32_T, "i8": INT64_T},
    **{"u1": UINT8_T, "u2": UINT16_T, "u4": UINT32_T, "u8": UINT64_T},
    **{"b1": C_BOOL, "f2": FLOAT16_T, "f4": FLOAT, "f8": DOUBLE, "f16": LONG_DOUBLE},
    **{"c8": C_COMPLEX, "c16": C_DOUBLE_COMPLEX, "c32": C_LONG_DOUBLE_COMPLEX},
}
_typedict_f = {
    **{"i": INTEGER, "d": DOUBLE_PRECISION},
    **{"l": LOGICAL, "r": REAL, "s": REAL, "c": COMPLEX, "z": DOUBLE_COMPLEX},
    **{"i1": INTEGER1, "i2": INTEGER2, "i4": INTEGER4, "i8": INTEGER8},
    **{"c8": COMPLEX8, "c16": COMPLEX16, "c32": COMPLEX32},
    **{"r4": REAL4, "r8": REAL8, "r16": REAL16},
}
_typedict = {
    **_typedict_c,
    **{f"Z{code.lower()}": _typedict_c[code] for code in "FDG"},
    **{"e": FLOAT16_T, "p": AINT, "n": COUNT},
    **dict.fromkeys(["N", "P"], UNSIGNED_LONG),
    **dict.fromkeys(["c", "a", "S", "S1", "s", "1s"], CHAR),
    **dict.fromkeys(["U", "U1", "w", "1w"], WCHAR),
    **dict.fromkeys(["u", "1u"], UINT16_T),
    **dict.fromkeys(["M", "M8", "m", "m8"], INT64_T),
}
BY_CODE.update({code: datatype._live() for code, datatype in _typedict.items()})
BY_CODE["bfloat16"] = BFLOAT16_T._live()


def _typecode(datatype: Datatype) -> str | None:
    return datatype._code()


def _typealign(datatype: Datatype) -> int | None:
    return datatype._typemap.alignment if datatype and datatype._live().element else None


if not TYPE_CHECKING:  # A type checker would take a computed list for an empty one.
    __all__ = [name for name, value in list(globals().items()) if isinstance(value, Datatype)]
    __all__ += ["_typealign", "_typecode", "_typedict", "_typedict_c", "_typedict_f"]
