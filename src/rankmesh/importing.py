"""Importing without the garbage collector, whose passes would add a tenth to a rank's start."""

import gc
import sys
from importlib import import_module
from types import ModuleType


def load(name: str) -> ModuleType:
    """Like `import_module`. What a module makes lives on, so a collection would find nothing."""
    if name in sys.modules or not gc.isenabled():
        return import_module(name)
    gc.disable()
    try:
        return import_module(name)
    finally:
        if not gc.get_freeze_count():  # What the program has frozen stays so.
            gc.freeze()
            gc.unfreeze()  # All is now in the oldest generation, which is seldom scanned.
        gc.enable()
