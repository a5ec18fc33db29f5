"""MPI's datatypes: which elements a message has, and where in memory they lie."""

from typing import TYPE_CHECKING

from . import predefined
from .datatype import Datatype as Datatype
from .predefined import *  # noqa: F403

if not TYPE_CHECKING:  # A type checker would take a computed list for an empty one.
    __all__ = ["Datatype", *predefined.__all__]
