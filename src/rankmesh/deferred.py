"""NumPy, imported when a program first needs it, since that takes longer than the rest of a start.

A module that an empty job loads takes `np` from here, and uses it only inside functions.
"""

from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["np"]

if TYPE_CHECKING:
    import numpy as np
else:
    np = ModuleType("numpy")

    def _fetch(name):
        """Runs once for each name, which then costs as little as it does on NumPy itself."""
        import numpy

        value = vars(np)[name] = getattr(numpy, name)
        return value

    np.__getattr__ = _fetch
