"""Replaces itself with the installed module."""

from .. import _installed

_installed.replace(__name__)
