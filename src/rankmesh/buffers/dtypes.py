"""How a dtype travels: as a code if the kernels know it, and otherwise as a text as well."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias

from rankmesh import _native
from rankmesh._native import Dtype
from rankmesh.deferred import np

if TYPE_CHECKING:
    from numpy.typing import NDArray

Array: TypeAlias = "NDArray[Any]"
DType: TypeAlias = "np.dtype[Any]"


def dtype_named(name: str) -> DType:
    """Like `np.dtype(name)`, and knows bfloat16 and the float8 types."""
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes  # noqa: F401  Importing it registers the names.

        return np.dtype(name)


def _to_plain_data(dtype: DType) -> Any:
    if dtype.subdtype:
        return [_to_plain_data(dtype.subdtype[0]), dtype.subdtype[1]]
    if dtype.names is None or dtype.fields is None:
        name = dtype.name if dtype.type.__module__ == "ml_dtypes" else dtype.str
        if dtype_named(name) != dtype:
            raise TypeError(f"a receiver cannot rebuild dtype {dtype}; send a view as bytes")
        return name
    return {
        "names": dtype.names,
        "formats": [_to_plain_data(dtype.fields[name][0]) for name in dtype.names],
        "offsets": [dtype.fields[name][1] for name in dtype.names],
        "itemsize": dtype.itemsize,
    }


def _from_plain_data(data: Any) -> DType:
    if isinstance(data, str):
        return dtype_named(data)
    spec: Any
    if isinstance(data, list):
        spec = (_from_plain_data(data[0]), tuple(data[1]))
    else:
        spec = data | {"formats": [_from_plain_data(each) for each in data["formats"]]}
    made: DType = np.dtype(spec)
    return made


@lru_cache(maxsize=256)
def encode_dtype(dtype: DType) -> tuple[Dtype, bytes]:
    code = _native.plain_dtype(dtype)
    if code is not Dtype.opaque:
        return code, b""
    text = json.dumps(_to_plain_data(dtype), separators=(",", ":")).encode()
    if len(text) > _native.MAX_DTYPE_TEXT:
        raise ValueError(
            f"the dtype's fields take {len(text)} bytes to describe, and the limit is "
            f"{_native.MAX_DTYPE_TEXT}; send a view of it as bytes"
        )
    return code, text


@lru_cache(maxsize=256)
def decode_dtype(code: Dtype, text: bytes) -> DType:
    if code is Dtype.opaque:
        return _from_plain_data(json.loads(text))
    return dtype_named("uint8" if code is Dtype.pickle else code.name)
