"""Gives a method a native entry, which runs a handler from native/mpi with no Python frame.

The handler takes the arguments that are plainly right, and runs them on the core's plans. For any
others the function runs, which has the rules and words the errors.

Python runs signal handlers right after it has called native code, and the result is then lost. A
method whose result must not be lost is therefore a function that says `return entry[self, a, b]`.
That subscript makes the same call, and no handler runs between its end and the caller's next line.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from rankmesh import _native

F = TypeVar("F", bound=Callable[..., Any])
QUERY = -1  # The variant of a call that involves no other rank.


class Described:
    """The state of a handle, of which native code keeps a description."""

    __slots__ = ("_description",)

    def describe(self) -> object:
        """Asked for until it is not None. The handlers decline a state that has none."""
        raise NotImplementedError


def parameters_of(function: Any) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Its parameters after the first, and their defaults."""
    code = function.__code__
    names = code.co_varnames[1 : code.co_argcount]
    return names, dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))


def entry(function: Callable[..., Any], handler: str, variant: int = 0, like: object = None) -> Any:
    """It has the parameters of `like`, if that is given. `variant` is for the handler to read."""
    method = _native.make_mpi_method(function, handler, variant, *parameters_of(like or function))
    functools.update_wrapper(method, function)
    method.__wrapped__ = like or function
    return method


def handled(handler: str, variant: int = 0) -> Callable[[F], F]:
    return lambda function: entry(function, handler, variant)
