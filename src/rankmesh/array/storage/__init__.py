"""Checkpoints, and datasets of other libraries."""

__all__: list[str] = []
