"""What an access can start at."""

import enum
from typing import Final

LARGEST_OFFSET = 2**63 - 1


class Pointer(enum.Enum):
    """Stands in for an explicit offset."""

    INDIVIDUAL = enum.auto()
    SHARED = enum.auto()


INDIVIDUAL: Final = Pointer.INDIVIDUAL
SHARED: Final = Pointer.SHARED
