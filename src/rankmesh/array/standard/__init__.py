"""The array API standard's makers, dtypes, inspection, elementwise functions and reductions."""

__all__: list[str] = []
