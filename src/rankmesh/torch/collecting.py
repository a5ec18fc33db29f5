"""`torch.futures.collect_all` and `wait_all`, for lists that hold futures of ours.

Torch's own ends early only for an error set in C++, which loses its type. It would keep one of our
errors back until every other future is complete, and its wait would hide a deadlock.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch

from rankmesh.core.request import await_first
from rankmesh.torch.compiling import never_traced
from rankmesh.torch.future import Future, wait_in_cpp

_LOOK_SECONDS = 0.01
_collect_in_cpp = torch._C._collect_all
_is_complete = torch._C.Future.done  # Unlike our own `done`, it never waits.


def install() -> None:
    torch._C._collect_all = _collect_all


@never_traced
def _collect_all(futures: Sequence[Any]) -> Any:
    ours = [each for each in futures if isinstance(each, Future)]
    return _Collection(list(futures), ours[0]._stand_in) if ours else _collect_in_cpp(futures)


@never_traced
class _Collection(Future):
    """Complete once all of its members are, or one has failed."""

    def __init__(self, members: list[Any], stand_in: Any) -> None:
        super().__init__(stand_in)
        self._members = members
        self._pending = dict(enumerate(members))
        backlogs = (getattr(each, "_backlog", None) for each in members)
        self._backlog = next(filter(None, backlogs), None)
        self._has_ended = threading.Event()
        for index, member in enumerate(members):
            member.add_done_callback(functools.partial(self._notice, index))

    def _notice(self, index: int, _: object = None) -> None:
        """That this member is complete. Several threads may do so."""
        try:
            wait_in_cpp(self._members[index])
        except BaseException as error:
            self._end(None, error)
        else:
            self._pending.pop(index, None)
            if not self._pending:
                self._end(self._members, None)

    def _end(self, value: Any, failure: BaseException | None) -> None:
        super()._end(value, failure)
        self._has_ended.set()

    def _drive(self) -> None:
        while not self._claim.locked():
            needed = []
            for index, member in list(self._pending.items()):
                if getattr(member, "_backlog", None) and not self._claim.locked():
                    member._drive()
                if _is_complete(member):  # Its callbacks may not have run yet.
                    self._notice(index)
                else:
                    needed.append(member._needs() if isinstance(member, Future) else None)
            if self._claim.locked():
                return
            if needed and None not in needed:
                await_first([each for each in needed if each is not None])
            else:  # Some member is up to another thread. Helpers see to the rest.
                self._has_ended.wait(_LOOK_SECONDS)
