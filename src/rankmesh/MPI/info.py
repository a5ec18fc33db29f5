"""Info objects: ordered hints from strings to strings."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

from rankmesh.MPI import constants as c
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.handles import Handle

__all__ = ["INFO_ENV", "INFO_NULL", "Info"]

Items: TypeAlias = "Info | Mapping[str, str] | Iterable[tuple[str, str]]"


class _Hints(dict[str, str]):
    """A dict that allows weak references."""


def text(value: object, what: str) -> str:
    """`value` as a str; mpi4py takes bytes wherever it takes text."""
    if not isinstance(value, str | bytes):
        raise TypeError(f"{what} must be a string, got {type(value).__name__}")
    return os.fsdecode(value)


def _key(key: str) -> str:
    key = text(key, "an info key")
    if not 0 < len(key) <= c.MAX_INFO_KEY:
        raise MPIException(c.ERR_INFO_KEY, f"a key has 1 to {c.MAX_INFO_KEY} characters: {key!r}")
    return key


def _environment(args: Sequence[str]) -> _Hints:
    hints = {"command": " ".join(args[:1]), "argv": " ".join(args[1:])}
    return _Hints({key: value for key, value in hints.items() if value})


class Info(Handle[_Hints]):
    """Also a mapping, in which the null handle is empty and cannot be changed."""

    __slots__ = ()
    _error_class = c.ERR_INFO

    @classmethod
    def Create(cls, items: Items | None = None) -> Self:
        info = cls._of(_Hints())
        if items is not None:
            info.update(items)
        return info

    @classmethod
    def Create_env(cls, args: Sequence[str] | None = None) -> Self:
        words = [args] if isinstance(args, str | bytes) else args or ()
        return cls._of(_environment([text(word, "an argument") for word in words]))

    def Free(self) -> None:
        self._require_created()
        self._object = None

    def Dup(self) -> Self:
        return self._of(_Hints(self._live()))

    def Get(self, key: str) -> str | None:
        return self._live().get(_key(key))

    def Set(self, key: str, value: str) -> None:
        value = text(value, "an info value")
        if len(value) > c.MAX_INFO_VAL:
            raise MPIException(c.ERR_INFO_VALUE, f"a value has at most {c.MAX_INFO_VAL} characters")
        self._live()[_key(key)] = value

    def Delete(self, key: str) -> None:
        if self._live().pop(_key(key), None) is None:
            raise MPIException(c.ERR_INFO_NOKEY, f"this Info has no key {key!r}")

    def Get_nkeys(self) -> int:
        return len(self._live())

    def Get_nthkey(self, n: int) -> str:
        if not 0 <= n < self.Get_nkeys():
            raise MPIException(c.ERR_ARG, f"there is no key number {n} among {len(self)}")
        return self.keys()[n]

    def _entries(self) -> dict[str, str]:
        return self._object or {}

    def __len__(self) -> int:
        return len(self._entries())

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, key: str) -> str:
        return self._entries()[text(key, "an info key")]

    def __setitem__(self, key: str, value: str) -> None:
        self.update([(key, value)])

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def get(self, key: str, default: str | None = None) -> str | None:
        return self._entries().get(text(key, "an info key"), default)

    def keys(self) -> list[str]:
        return list(self._entries())

    def values(self) -> list[str]:
        return list(self._entries().values())

    def items(self) -> list[tuple[str, str]]:
        return list(self._entries().items())

    def update(self, items: Items = (), **kwds: str) -> None:
        if not self:
            raise KeyError("INFO_NULL cannot hold keys")
        for key, value in dict(items, **kwds).items():
            self.Set(key, value)

    def pop(self, key: str, *default: str) -> str:
        return self._entries().pop(text(key, "an info key"), *default)

    def popitem(self) -> tuple[str, str]:
        return self._entries().popitem()

    def copy(self) -> Self:
        return self.Dup() if self else self._of(None)

    def clear(self) -> None:
        self._entries().clear()

    def _constructor_call(self) -> tuple[Any, tuple[Any, ...]]:
        return type(self).Create, (self.items(),)


INFO_NULL = Info._predefined("INFO_NULL", None)
INFO_ENV = Info._predefined("INFO_ENV", _environment(sys.argv))
