"""Attributes that programs cache on communicators, datatypes and windows, with their callbacks."""

from __future__ import annotations

import itertools
import operator
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from rankmesh.MPI import constants as c
from rankmesh.MPI.exceptions import MPIException

Callback = Callable[[Any, int, Any], Any]


class _Key:
    """What a keyval stands for. Attributes refer to it, so its callbacks outlive `Free_keyval`."""

    def __init__(
        self,
        keyval: int,
        family: type,
        copy: Callback | bool | None,
        delete: Callback | None,
        integers_only: bool,
    ) -> None:
        self.keyval, self.family, self.integers_only = keyval, family, integers_only
        self.copy, self.delete = copy, delete

    def call(self, callback: Callback, handle: object, value: object) -> Any:
        try:
            return callback(handle, self.keyval, value)
        except MPIException:
            raise
        except Exception as error:
            traceback.print_exc()  # as mpi4py does, where the error has to pass through C
            raise MPIException(c.ERR_OTHER, f"an attribute's callback raised {error!r}") from error


_keys: dict[int, _Key] = {}
_next_keyval = itertools.count(1)


class Attributed:
    """A mixin for handles whose state has a dict `attributes`."""

    __slots__ = ()
    _predefined_keys = frozenset(
        (c.TAG_UB, c.IO, c.WTIME_IS_GLOBAL, c.UNIVERSE_SIZE, c.APPNUM, c.LASTUSEDCODE)
    )

    if TYPE_CHECKING:
        _family: ClassVar[Any]

        def _live(self) -> Any: ...

    @classmethod
    def Create_keyval(
        cls,
        copy_fn: Callback | bool | None = None,
        delete_fn: Callback | None = None,
        nopython: bool = False,
    ) -> int:
        keyval = next(_next_keyval)
        _keys[keyval] = _Key(keyval, cls._family, copy_fn, delete_fn, nopython)
        return keyval

    @classmethod
    def Free_keyval(cls, keyval: int) -> int:
        del _keys[cls._key(keyval).keyval]
        return c.KEYVAL_INVALID

    def Get_attr(self, keyval: int) -> Any:
        attributes = self._live().attributes
        if keyval in self._predefined_keys:
            return self._predefined_attribute(keyval)
        return attributes.get(self._key(keyval))

    def Set_attr(self, keyval: int, attrval: Any) -> None:
        attributes, key = self._live().attributes, self._key(keyval)
        if key.integers_only:
            attrval = operator.index(attrval)
        self._delete_attribute(key)
        attributes[key] = attrval

    def Delete_attr(self, keyval: int) -> None:
        self._delete_attribute(self._key(keyval))

    @classmethod
    def _key(cls, keyval: int) -> _Key:
        key = _keys.get(operator.index(keyval))
        if key is None or key.family is not cls._family:
            kind = cls._family.__name__
            raise MPIException(c.ERR_KEYVAL, f"{keyval} is no live key from {kind}.Create_keyval")
        return key

    def _predefined_attribute(self, keyval: int) -> Any:
        raise MPIException(c.ERR_KEYVAL, "a datatype has no predefined attributes")

    def _delete_attribute(self, key: _Key) -> None:
        attributes = self._live().attributes
        if key in attributes:
            try:
                if key.delete:
                    key.call(key.delete, self, attributes[key])
            finally:
                attributes.pop(key, None)

    def _delete_attributes(self) -> None:
        """Delete all attributes, the newest first."""
        for key in reversed(list(self._live().attributes)):
            self._delete_attribute(key)

    def _copy_attributes_to(self, other: Attributed) -> None:
        copies = other._live().attributes
        for key, value in list(self._live().attributes.items()):
            if key.copy:
                copy = value if key.copy is True else key.call(key.copy, self, value)
                if copy is not NotImplemented:
                    copies[key] = copy
