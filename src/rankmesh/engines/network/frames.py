"""What ranks tell each other beside their payloads. A frame is a pickled tuple of plain values."""

from typing import Final, NamedTuple

import numpy as np

from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics.failures import Breakage

# Each starts with its kind and its sender. What follows is the arguments of its handler.
MESSAGE: Final = 0  # A small message whole, or the offer of a large one under a message id.
ACCEPTED: Final = 1  # The receiver is pulling, which the sender has asked to be told.
DECLINED: Final = 2  # The receiver has left.
WITHDRAWN: Final = 3  # The sender has given up, or answers DECLINED.
SEALED: Final = 4  # The sender did not give up, so what was pulled is what it meant.
CREDIT: Final = 5  # The receiver no longer holds that many bytes of small messages.
LEFT: Final = 6  # The sender has let go of a communicator, after so many collectives.
BROKEN: Final = 7
GOODBYE: Final = 8  # The sender has finished or failed.
NOTED: Final = 9  # Answers GOODBYE, which shows that the transport still works.
ABORT: Final = 10
MATCHED: Final = 11  # A receive has taken a synchronous message.

SHORT_BYTES = 2**15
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
