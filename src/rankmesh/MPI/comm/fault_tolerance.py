"""The calls of user-level fault mitigation, on the communicator's own."""

import operator
from typing import Any

from rankmesh.comm import recovery
from rankmesh.comm.communicator import Communicator
from rankmesh.MPI.context import Context, HasContext
from rankmesh.MPI.groups import Group
from rankmesh.MPI.unsupported import refusing

_INT_RANGE = 2**32


class FaultTolerance(HasContext):
    def Revoke(self) -> None:
        self._live().core.revoke()

    def Is_revoked(self) -> bool:
        return self._live().core._engine.is_revoked

    def Agree(self, flag: int) -> int:
        """The bitwise and of the survivors' flags, each a C int. It raises for no lost rank."""
        half = _INT_RANGE // 2
        if not -half <= (number := operator.index(flag)) < half:
            raise OverflowError(f"flag must fit in 32 bits, and is {number}")
        return (recovery.agree(self._live().core, number % _INT_RANGE) + half) % _INT_RANGE - half

    def Shrink(self: Any) -> Any:
        """Unlike the communicator's own `shrink`, it revokes nothing."""
        context: Context = self._live()
        regrouped = recovery.regroup(context.core, "shrink", revokes=False)
        shrunk = self._derived(Communicator._from(regrouped))
        shrunk._live().errhandler = context.errhandler
        return shrunk

    def Get_failed(self) -> Group:
        context = self._live()
        context.lost |= dict.fromkeys(context.whole._engine.lost_members())
        return Group._from_ids(context.whole.group.include(list(context.lost)))

    def Ack_failed(self, num_to_ack: int | None = None) -> int:
        context, failed = self._live(), self.Get_failed().size
        wanted = failed if num_to_ack is None else min(operator.index(num_to_ack), failed)
        context.acknowledged = max(context.acknowledged, wanted)
        return context.acknowledged

    Iagree = refusing("Comm.Iagree", "this call without blocking; use Agree")
    Ishrink = refusing("Comm.Ishrink", "this call without blocking; use Shrink")
