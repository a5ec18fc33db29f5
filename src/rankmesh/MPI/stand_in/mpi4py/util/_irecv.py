"""Gives the installed pkl5 the `irecv` that it lacks, and that the adapter's own classes have.

An object of pkl5 is several messages, whose sizes the first tells. So the request takes its message
only once it is tested or waited for.
"""

from typing import Any

from rankmesh import MPI


def add_irecv(pkl5: Any) -> None:
    class Receive(pkl5.Request):  # type: ignore[misc]
        probed: tuple[Any, int, int] | None  # Until a message has matched.
        request: Any

        def match(self, block: bool) -> Any:
            """The request of its message, or None if none has come."""
            if self.probed:
                comm, source, tag = self.probed
                if not (message := (comm.mprobe if block else comm.improbe)(source, tag)):
                    return None
                self.probed, self.request = None, message.irecv()
            return self.request

        def __bool__(self) -> bool:
            return bool(self.probed or self.request)

        def cancel(self) -> None:
            self.probed = None

        def get_status(self, status: Any = None) -> bool:
            return (request := self.match(False)) is not None and request.get_status(status)

        def test(self, status: Any = None) -> Any:
            return (False, None) if self.match(False) is None else self.request.test(status)

        def wait(self, status: Any = None) -> Any:
            return self.match(True).wait(status)

    def irecv(
        comm: Any, buf: Any = None, source: int = MPI.ANY_SOURCE, tag: int = MPI.ANY_TAG
    ) -> Any:
        made = Receive()
        made.probed, made.request = (comm, source, tag), pkl5.Request()
        return made

    def on_matched(complete: Any, block: bool) -> Any:
        def method(_: type, requests: Any, statuses: Any = None) -> Any:
            matched = [each.match(block) if type(each) is Receive else each for each in requests]
            if any(each is None for each in matched):
                return False, None
            return complete(matched, statuses)

        return classmethod(method)

    pkl5.Comm.irecv = irecv
    pkl5.Request.waitall = on_matched(pkl5.Request.waitall, True)
    pkl5.Request.testall = on_matched(pkl5.Request.testall, False)
