"""Pickling the functions, results and errors that pass between `launch` and its ranks."""

import contextlib
import io
import linecache
import marshal
import os
import pickle
import sys
from importlib import import_module
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from rankmesh.diagnostics.wording import name_error

_DOORS_TO_BACKEND = ("torch", "torch.distributed")


def _load_code(data: bytes, source: Any) -> CodeType:
    code: CodeType = marshal.loads(data)
    if source:
        linecache.cache[code.co_filename] = source
    return code


def _import_with_backend(name: str) -> ModuleType:
    import_module("rankmesh.torch")
    return import_module(name)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        # A function that uses the backend names only torch, and relies on an earlier import.
        is_torch = isinstance(value, ModuleType) and value.__name__ in _DOORS_TO_BACKEND
        if is_torch and "rankmesh.torch" in sys.modules:
            return _import_with_backend, (vars(value)["__name__"],)
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
        # Code keeps its file name, which cloudpickle erases and every report of ours shows.
        # The lines of a notebook's cell are in no file.
        source = linecache.cache.get(value.co_filename, ())
        is_cell = len(source) > 1 and not os.path.exists(value.co_filename)
        return _load_code, (marshal.dumps(value), source if is_cell else None)


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def _copy_of(value: object) -> Any:
    """None if it does not survive pickling."""
    try:
        return pickle.loads(dumps(value))
    except Exception:
        return None


class _Remade:
    """Unpickles as the error without calling its constructor, and without unpicklable parts."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self._error
        state = {name: _copy_of(value) for name, value in vars(error).items()}
        state["args"] = _copy_of(error.args) or (str(error),)
        return type(error).__new__, (type(error),), state


def pickle_error(error: BaseException) -> bytes:
    """Empty if nothing will do. Plain pickling garbles most errors with their own `__init__`."""
    for form in (error, _Remade(error)):
        with contextlib.suppress(Exception):
            data = dumps(form)
            copy = pickle.loads(data)
            if form is not error or name_error(copy) == name_error(error):
                return data
    return b""
