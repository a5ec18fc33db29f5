"""Fourier transforms of sharded arrays."""

__all__: list[str] = []
