"""Spares the commonest calls their Python frame, which would be a third of a small one's time."""

import functools
from types import FunctionType
from typing import Any, TypeVar, cast

from rankmesh import _native

F = TypeVar("F")


def with_door(method: F) -> F:
    """For a method that starts by trying the shortcut of its name; see native/python/doors.hpp."""
    assert isinstance(method, FunctionType)
    names = method.__code__.co_varnames[: method.__code__.co_argcount]
    defaults = dict(zip(reversed(names), reversed(method.__defaults__ or ()), strict=False))
    door: Any = _native.make_door(method, defaults | (method.__kwdefaults__ or {}))
    return cast(F, functools.update_wrapper(door, method))
