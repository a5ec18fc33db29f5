"""Masks and integer arrays as indices."""

__all__: list[str] = []
