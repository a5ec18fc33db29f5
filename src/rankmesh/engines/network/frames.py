"""What ranks tell each other in control frames, each a pickled tuple of plain values."""

from typing import Final, NamedTuple

import numpy as np

from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics.failures import Breakage

# Each has its kind, and the arguments of its handler.
LEFT: Final = 0  # The sender has let go of a communicator, after so many collectives.
BROKEN: Final = 1
GOODBYE: Final = 2  # The sender has finished or failed.
NOTED: Final = 3  # Answers GOODBYE, which shows that the transport still works.
ABORT: Final = 4
ASK_WAIT_STATE: Final = 5  # These three are deadlocks.py's.
WAIT_STATE: Final = 6
DEADLOCK: Final = 7
ASK_STATUS: Final = 8  # These two are status.py's.
STATUS: Final = 9
REVOKED: Final = 10  # Like BROKEN, and also for all that derives from the communicator.
VOTE: Final = 11  # These two are recovery.py's.
ESTIMATE: Final = 12

MOST_TEXT = 2000


class Departure(NamedTuple):
    cause: str  # Completes "rank 3 ...".
    is_orderly: bool
    issued: int = 0  # How many of the communicator's collectives the rank took part in.


def abridged(note: Breakage) -> Breakage:
    """So that it fits in a frame."""
    note = note.copy()
    note["text"] = note["text"][:MOST_TEXT]
    if "cause" in note:
        note["cause"] = note["cause"][:MOST_TEXT]
    if "late" in note:
        note["late"] = note["late"][:MOST_TEXT]
    return note


def bytes_of(array: Array) -> Array:
    """Its items in C order, as a view if it is contiguous."""
    if not array.nbytes:
        return np.empty(0, np.uint8)
    if not array.flags.c_contiguous:
        array = array.copy()
    return array.reshape(-1).view(np.uint8)
