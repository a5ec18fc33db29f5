"""How the ranks of a collective call on a file compare their calls, and share their errors."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from rankmesh import errors
from rankmesh._native import Kind, find_site
from rankmesh.comm.communicator import Communicator
from rankmesh.core.request import Request
from rankmesh.diagnostics.calls import Purpose, table_of_calls
from rankmesh.diagnostics.wording import name_error, name_site
from rankmesh.MPI import constants as c
from rankmesh.MPI.completion.under_way import catch_up
from rankmesh.MPI.exceptions import MPIException


class NotSameError(MPIException, errors.MismatchError):
    """The ranks have made different calls on a file."""


class _Report(NamedTuple):
    name: str
    step: int  # 0 in a non-blocking call.
    arguments: str
    site: tuple[bytes, int]
    failure: tuple[int, str] | None
    offer: Any


class Collective:
    """One call. Each `with` block on it is a *step*, at whose end the ranks meet.

    If they are in different calls, or the block has raised on any of them, it raises on all.

    Attributes:
        arguments: Those that must be the same on all ranks, in words.
        offer: Plain data that a block leaves for the other ranks.
        offers: Every rank's, after the block.
    """

    arguments = ""
    offer: Any = None
    offers: Sequence[Any] = ()

    def __init__(self, core: Communicator, name: str, earlier: Exception | None = None) -> None:
        """`earlier` is an error of an earlier call, with which the first step fails."""
        self.core, self._name, self._earlier = core, name, earlier
        self._step, self._site = 0, find_site()

    def __enter__(self) -> None:
        self.offer = None

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None and not isinstance(error, Exception):
            self.core._break(error)  # After an interrupt, this rank does not wait for the others.
            return
        self._step += 1
        reports = self._meet(self._report(error if self._earlier is None else self._earlier))
        catch_up()
        if self._earlier is not None:
            raise self._earlier
        if (verdict := _judge(self.core, reports, error)) is not None:
            raise verdict from None
        self.offers = [report[-1] for report in reports]

    def _report(self, error: BaseException | None) -> tuple[Any, ...]:
        """A `_Report` as a plain tuple, which needs no pickling."""
        failure = None if error is None else _describe(error)
        return self._name, self._step, self.arguments, self._site, failure, self.offer

    def _meet(self, report: tuple[Any, ...]) -> Sequence[tuple[Any, ...]]:
        return [report] if self.core.size == 1 else self.core.all_gather_object(report)


class Opening(Collective):
    """It runs on the program's communicator, where it must not match the program's `allgather`."""

    def _meet(self, report: tuple[Any, ...]) -> Sequence[tuple[Any, ...]]:
        reports: Any = self.core._objects(Kind.all_gather, report, purpose=Purpose.Open)
        return list(reports)


class Unchecked:
    """The non-blocking collective calls whose reports are still on their way."""

    def __init__(self, core: Communicator) -> None:
        self._core = core
        self._requests: deque[Request[Any]] = deque()
        self._error: Exception | None = None

    def add(self, name: str, error: Exception | None) -> None:
        """Waits for no rank."""
        if self._core.size > 1:
            report = Collective(self._core, name)._report(error)
            self._requests.append(self._core.all_gather_object(report, async_op=True))
            while self._requests and self._requests[0].done() and not self._met_blocking_call():
                self._check_oldest()
        catch_up()

    def take_error(self) -> Exception | None:
        """Waits for them all, and gives the first error among them.

        It raises that error if one of them has met another rank's blocking call. That rank has
        raised and left, so the blocking call that this rank is about to make would meet nobody.
        """
        has_met = False
        while self._requests and not has_met:
            has_met = self._met_blocking_call()
            self._check_oldest()
        error, self._error = self._error, None
        if has_met and error is not None:
            catch_up()
            raise error
        return error

    def _met_blocking_call(self) -> bool:
        """Of the oldest."""
        return any(_Report(*each).step for each in self._requests[0].wait())

    def _check_oldest(self) -> None:
        verdict = _judge(self._core, self._requests[0].wait(), None)
        self._requests.popleft()
        if self._error is None and isinstance(verdict, Exception):
            self._error = verdict


def _describe(error: BaseException) -> tuple[int, str]:
    if isinstance(error, MPIException):
        return int(error.error_class), error.detail
    is_argument = isinstance(error, TypeError | ValueError | KeyError | BufferError)
    return c.ERR_ARG if is_argument else c.ERR_OTHER, name_error(error)


def _judge(
    core: Communicator, gathered: Sequence[tuple[Any, ...]], own: BaseException | None
) -> BaseException | None:
    """The error for this rank, if any."""
    call = gathered[0][:3]
    if all(each[:3] == call and each[4] is None for each in gathered):
        return None
    reports = [_Report(*each) for each in gathered]
    failures = {rank: each.failure for rank, each in enumerate(reports) if each.failure}
    if not failures or len({(each.name, each.step) for each in reports}) > 1:
        calls = {rank: f"{each.name}({each.arguments})" for rank, each in enumerate(reports)}
        listing = _table(core, reports, calls)
        return NotSameError(c.ERR_NOT_SAME, f"ranks disagree on a call of {core.name!r}\n{listing}")
    if own is not None and not isinstance(own, MPIException):
        return own
    error_class, _ = failures.get(core.rank) or failures[min(failures)]
    listing = _table(core, reports, {rank: detail for rank, (_, detail) in failures.items()})
    return MPIException(error_class, f"{reports[0].name} failed on {core.name!r}\n{listing}")


def _table(core: Communicator, reports: Sequence[_Report], texts: dict[int, str]) -> str:
    rows = {rank: (text, name_site(*reports[rank].site)) for rank, text in texts.items()}
    return table_of_calls(rows, list(core.group))
