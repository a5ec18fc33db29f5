"""Linear algebra on sharded arrays."""

__all__: list[str] = []
