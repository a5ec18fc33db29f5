"""MPI's datatypes: which elements a message has, and where in memory they lie."""

from . import predefined
from .datatype import Datatype as Datatype
from .predefined import *  # noqa: F403

__all__ = ["Datatype", *predefined.__all__]
