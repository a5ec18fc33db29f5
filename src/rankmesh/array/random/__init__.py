"""Random sharded arrays, whose values do not depend on the ranks or the cut."""

__all__: list[str] = []
