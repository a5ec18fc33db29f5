"""Pickling the functions, results and errors that pass between `launch` and its ranks."""

import contextlib
import io
import linecache
import marshal
import os
import pickle
from types import CodeType
from typing import Any

import cloudpickle

from rankmesh.diagnostics.wording import name_error


def _load_code(data: bytes, source: Any) -> CodeType:
    code: CodeType = marshal.loads(data)
    if source:
        linecache.cache[code.co_filename] = source
    return code


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        """Keeps code's file name, which cloudpickle erases and every report of ours shows."""
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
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
