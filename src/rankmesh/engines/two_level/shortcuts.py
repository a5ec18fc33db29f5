"""Messages within the host take the native shortcuts, even on a communicator that spans hosts."""

from collections.abc import Mapping
from typing import Any

from rankmesh.engines.contract import NoShortcuts


class HostShortcuts(NoShortcuts):
    def __init__(self, native: Any, inner_rank: Mapping[int, int]) -> None:
        self._native = native
        self._inner_rank = inner_rank

    def send(self, owner: Any, x: Any, dest: Any, *rest: Any) -> Any:
        if type(dest) is not int or dest not in self._inner_rank:
            return NotImplemented
        return self._native.send(owner, x, self._inner_rank[dest], *rest)

    def recv(self, owner: Any, source: Any, *rest: Any) -> Any:
        if type(source) is not int or source not in self._inner_rank:
            return NotImplemented
        return self._native.recv(owner, self._inner_rank[source], *rest)
