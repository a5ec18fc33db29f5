"""Replaces itself with the installed package, whose pools then notice a lost process."""

from importlib import import_module

from .. import _installed

_installed.replace(__name__)
import_module("rankmesh.MPI.pools").watch_pools(import_module(f"{__name__}._core"))
