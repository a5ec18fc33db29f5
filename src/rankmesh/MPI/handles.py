"""Handles: small objects that refer to shared state, compare by it, and can be null."""

from __future__ import annotations

import itertools
import operator
import weakref
from typing import Any, ClassVar, Generic, Self, TypeVar

from rankmesh.MPI.constants import ERR_ARG
from rankmesh.MPI.exceptions import MPIException

State = TypeVar("State")

_constants: dict[str, Handle[Any]] = {}
_names: dict[int, str] = {}  # by the id of a constant handle
_state_names: dict[int, str] = {}  # by the id of a constant's state

_NULL_NUMBER = 0
_next_number = itertools.count(1)
_numbers: dict[int, int] = {}  # by the id of a state
_numbered: dict[int, tuple[type, weakref.ref[Any]]] = {}


def _constant(name: str) -> Handle[Any]:
    return _constants[name]


def _number_of(family: type, state: object) -> int:
    key = id(state)
    if key not in _numbers:
        number = next(_next_number)

        def forget(_: object) -> None:
            del _numbers[key], _numbered[number]

        _numbered[number] = family, weakref.ref(state, forget)
        _numbers[key] = number
    return _numbers[key]


class Handle(Generic[State]):
    """A reference to `_object`, which is None in a null handle and must allow weak references.

    Each direct subclass starts a *family*, whose handles compare with and construct from each
    other.
    """

    __slots__ = ("__weakref__", "_object")

    _object: State | None
    _error_class: ClassVar[int] = ERR_ARG
    _family: ClassVar[type[Handle[Any]]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if Handle in cls.__bases__:
            cls._family = cls

    def __new__(cls, other: Handle[State] | None = None, /, **named: Any) -> Self:
        other = named.get(cls._family.__name__.lower(), other)
        if other is None:
            return cls._of(None)
        state = cls._checked(other)._object
        if state is not None and not cls._accepts(state):
            raise TypeError(f"this {type(other).__name__} is not of the kind {cls.__name__}")
        return cls._of(state)

    @classmethod
    def _of(cls, state: State | None) -> Self:
        handle = object.__new__(cls)
        handle._object = state
        return handle

    @classmethod
    def _predefined(cls, name: str, state: State | None) -> Self:
        """A named constant, which pickles as itself and is never made null."""
        handle = _constants[name] = cls._of(state)
        _names[id(handle)] = name
        if state is not None:
            _state_names.setdefault(id(state), name)
        return handle

    @classmethod
    def _class_for(cls, state: State) -> type[Any]:
        """The class of the handle that `fromint` makes for `state`."""
        return cls

    @classmethod
    def _accepts(cls, state: State) -> bool:
        """Whether a handle of this class may refer to `state`."""
        return True

    @classmethod
    def _checked(cls, argument: object) -> Handle[State]:
        """`argument`, or a TypeError unless it is a handle of this family."""
        if not isinstance(argument, cls._family):
            raise TypeError(f"expected MPI.{cls._family.__name__}, got {type(argument).__name__}")
        return argument

    def _live(self) -> State:
        state = self._object
        if state is None:
            kind = self._family.__name__
            raise MPIException(self._error_class, f"this {kind} is null or has been freed")
        return state

    def _is_constant(self) -> bool:
        """Whether this very handle is a named constant."""
        return id(self) in _names

    def _is_predefined(self) -> bool:
        """Whether this handle is null or equals a named constant."""
        return self._object is None or id(self._object) in _state_names

    def _require_created(self) -> State:
        """The state, for a `Free` that MPI forbids on predefined objects."""
        state = self._live()
        if self._is_predefined():
            raise MPIException(self._error_class, f"{_state_names[id(state)]} cannot be freed")
        return state

    def _make_null(self) -> None:
        self._live()
        if not self._is_constant():
            self._object = None

    def free(self) -> None:
        """`Free`, but harmless on null and predefined handles."""
        if not self._is_predefined():
            getattr(self, "Free", self._make_null)()  # MPI has none for a Message.
        elif not self._is_constant():
            self._object = None

    def toint(self) -> int:
        """A number that stands for this object in this process, for as long as it lives."""
        return _NULL_NUMBER if self._object is None else _number_of(self._family, self._object)

    @classmethod
    def fromint(cls, arg: int, /) -> Self:
        if operator.index(arg) == _NULL_NUMBER:
            return cls._of(None)
        family, reference = _numbered.get(arg, (None, None))
        state = reference() if reference and family is cls._family else None
        if state is None:
            raise MPIException(cls._error_class, f"no {cls._family.__name__} has the number {arg}")
        handle: Self = cls._class_for(state)._of(state)
        return handle

    handle = property(toint)
    py2f = toint
    fromhandle = f2py = fromint

    def __bool__(self) -> bool:
        return self._object is not None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, self._family):
            return NotImplemented
        return self._object is other._object

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_constant():
            return _constant, (_names[id(self)],)
        extras = getattr(self, "__dict__", None) or None
        if self._object is None:
            return type(self), (), extras
        if self._is_predefined():
            return type(self), (_constant(_state_names[id(self._object)]),), extras
        return *self._constructor_call(), extras

    def _constructor_call(self) -> tuple[Any, tuple[Any, ...]]:
        """A function and its arguments that make a like object in another process."""
        raise ValueError(f"cannot serialize a {type(self).__name__} that is not predefined")

    def __repr__(self) -> str:
        name = "null" if self._object is None else _state_names.get(id(self._object))
        return f"<MPI.{type(self).__name__} {name or hex(id(self._object))}>"
