"""Turns a validator into a communicator's method.

The validator has the parameters that the user passes, and gives a `Plan`. Native code calls it
only the first time that it meets a signature, keeps the plan, and runs that on every call.

The names of the parameters say how native code treats them. `x` (or `obj`, `objects`, `xs`), `out`,
`counts`, `recv_counts`, `tag`, `async_op` and `pickler` are read on every call, so a plan must not
depend on them, apart from the kind, dtype and number of axes of `x`. The values of all others are
part of the signature.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from rankmesh import _native
from rankmesh._native import Family
from rankmesh.buffers.compiler import bind_for_compiler
from rankmesh.core.plans import Plan

_native.set_python_getter(bind_for_compiler)

P = ParamSpec("P")
_declarations: dict[object, tuple[Any, Family, tuple[str, ...], int, Any, Any]] = {}


def planned(family: Family, **constants: object) -> Callable[[Callable[P, Plan]], Callable[P, Any]]:
    """`constants` stand for arguments that the method does not have.

    A collective needs `kind` and `purpose`, which name it to its peers if its arguments are bad.
    """

    def decorate(validator: Any) -> Any:
        code = validator.__code__
        names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
        positional = names[: code.co_argcount - 1]
        defaults = dict(zip(positional[::-1], (validator.__defaults__ or ())[::-1], strict=False))
        defaults |= validator.__kwdefaults__ or {}
        validator.__annotations__["return"] = Any  # As its callers see it.
        declaration = validator, family, names, len(positional), defaults, constants
        method = functools.update_wrapper(_native.make_method(*declaration, False), validator)
        _declarations[method] = declaration
        return method

    return decorate


def attempt(method: Callable[..., Any]) -> Callable[..., Any]:
    """The same call, but for bad arguments it gives NotImplemented, and its peers hear nothing."""
    made: Callable[..., Any] = _native.make_method(*_declarations[method], True)
    return made
