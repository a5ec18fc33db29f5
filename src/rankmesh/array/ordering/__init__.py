"""Sorting, selecting by rank, searching and sets."""

__all__: list[str] = []
