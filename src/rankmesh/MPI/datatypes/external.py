"""external32, MPI's portable representation: big-endian elements of fixed sizes, unpadded."""

from __future__ import annotations

from rankmesh.deferred import np
from rankmesh.MPI.constants import ERR_UNSUPPORTED_DATAREP
from rankmesh.MPI.datatypes.layout import Array
from rankmesh.MPI.datatypes.signature import Element, Kind, Signature
from rankmesh.MPI.exceptions import MPIException


def external_size(datarep: str, signature: Signature) -> int:
    if datarep not in ("external32", b"external32"):
        raise MPIException(ERR_UNSUPPORTED_DATAREP, f"only 'external32' is known, not {datarep!r}")
    return _size(signature)


def _size(signature: Signature) -> int:
    if signature.element and not signature.parts:
        return signature.elements * signature.element.external_size
    return sum(_size(part) * count for part, count in signature.parts)


def convert(signature: Signature, data: Array, *, outward: bool) -> Array:
    """Whole items as packed bytes, from the native representation to external32 or back."""
    if not len(data):
        return data
    if signature.element and not signature.parts:
        return _convert_elements(signature.element, data, outward).view(np.uint8)
    rows = data.reshape(-1, signature.size if outward else _size(signature))
    columns, start = [], 0
    for part, count in signature.parts:
        end = start + count * (part.size if outward else _size(part))
        converted = convert(part, rows[:, start:end].ravel(), outward=outward)
        columns.append(converted.reshape(len(rows), -1))
        start = end
    return np.hstack(columns).ravel()


def _convert_elements(element: Element, data: Array, outward: bool) -> Array:
    width, external_width = element.dtype.itemsize, element.external_size
    if element.kind is Kind.COMPLEX:
        width = external_width = width // 2
    if width == 16:
        # x87's long double has the sign and exponent of IEEE's 128-bit format, which external32
        # uses, but 64 bits of mantissa with the leading one spelled out.
        if np.finfo(np.longdouble).nmant == 63:
            return _x87_to_quad(data) if outward else _quad_to_x87(data)
        return data.reshape(-1, 16)[:, :: -1 if np.little_endian else 1].flatten()
    letter = "i" if element.dtype.kind == "i" else "u"
    native, external = f"={letter}{width}", f">{letter}{external_width}"
    return data.view(native).astype(external) if outward else data.view(external).astype(native)


def _x87_to_quad(data: Array) -> Array:
    mantissa, exponent = data.view(np.uint64).reshape(-1, 2).T
    halves = exponent << 48 | mantissa << 1 >> 16, mantissa << 49
    return np.stack(halves, axis=1).astype(">u8").ravel()


def _quad_to_x87(data: Array) -> Array:
    high, low = data.view(">u8").astype(np.uint64).reshape(-1, 2).T
    leading_one = (high << 1 >> 49 != 0).astype(np.uint64) << 63
    return np.stack([leading_one | high << 16 >> 1 | low >> 49, high >> 48], axis=1).ravel()
