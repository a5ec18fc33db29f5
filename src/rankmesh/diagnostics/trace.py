"""Events for a Perfetto timeline, in the JSON trace format that it reads."""

import itertools
import json
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from rankmesh._native import find_site
from rankmesh.diagnostics.wording import name_error, name_site

EndSpan: TypeAlias = Callable[[BaseException | None], None]  # Takes the call's error, if any.


class Tracer:
    """Hands each event to `emit` as it happens, so that a killed rank's trace is complete."""

    def __init__(self, rank: int, emit: Callable[[bytes], None]) -> None:
        self._rank = rank
        self._emit = emit
        self._ids = itertools.count()

    def begin(self, call: str, communicator: str, blocking: bool) -> EndSpan:
        """Must be called while the user's line is on the stack."""
        common: dict[str, Any] = {"name": call.partition("(")[0], "pid": self._rank}
        common["tid"] = threading.get_native_id()
        # Requests overlap freely, which only the format's asynchronous spans may do.
        if not blocking:
            common |= {"cat": "request", "id2": {"local": hex(next(self._ids))}}

        def write(phase: str, details: dict[str, str]) -> None:
            event = {"ph": phase if blocking else phase.lower(), "ts": time.monotonic_ns() / 1000}
            self._emit(json.dumps(common | event | {"args": details}).encode())

        write("B", {"call": call, "communicator": communicator, "line": name_site(*find_site())})
        return lambda error: write("E", {"error": name_error(error)} if error else {})


def rank_events(rank: int, ending: tuple[float, str] | None) -> Iterator[bytes]:
    """What names and orders a rank's track, and marks how the rank ended."""
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "args": {"name": f"rank {rank}"}},
        {"ph": "M", "name": "process_sort_index", "args": {"sort_index": rank}},
    ]
    if ending:
        events.append({"ph": "i", "s": "p", "ts": ending[0] * 1e6, "name": ending[1]})
    return (json.dumps(event | {"pid": rank}).encode() for event in events)


def write_trace(path: str, events: Iterable[bytes]) -> None:
    with open(path, "wb") as file:
        file.write(b'{"traceEvents": [')
        for index, event in enumerate(events):
            file.write((b",\n" if index else b"\n") + event)
        file.write(b"\n]}\n")
