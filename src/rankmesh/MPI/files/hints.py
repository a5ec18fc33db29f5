"""The hints that MPI reserves and that have an effect here. Others are only kept."""

from __future__ import annotations

from typing import NamedTuple

from rankmesh.MPI import constants as c
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.info import Info

_BUFFER_SIZE = 1 << 20  # It fits in a core's cache.


class Hints(NamedTuple):
    entries: dict[str, str]
    buffer_size: int = _BUFFER_SIZE
    aggregates: bool | None = None  # None leaves it to each call.
    permissions: int = 0o666

    def updated(self, info: Info) -> Hints:
        entries = self.entries | dict(Info._checked(info)._object or {})
        wanted = entries.get("collective_buffering", "")
        return Hints(
            entries,
            _number(entries, "cb_buffer_size", 10, range(1, 2**62)),
            {"true": True, "false": False}.get(wanted.strip().lower()),
            _number(entries, "file_perm", 8, range(0o10000)) if "file_perm" in entries else 0o666,
        )


def _number(entries: dict[str, str], key: str, base: int, allowed: range) -> int:
    try:
        if (number := int(entries[key], base)) in allowed:
            return number
    except ValueError:
        pass
    raise MPIException(c.ERR_INFO_VALUE, f"the hint {key} cannot be {entries[key]!r}")


DEFAULTS = Hints({"cb_buffer_size": str(_BUFFER_SIZE)})
