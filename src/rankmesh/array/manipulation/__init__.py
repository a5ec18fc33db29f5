"""Joining, splitting and rearranging arrays, and applying a program's own functions."""

__all__: list[str] = []
