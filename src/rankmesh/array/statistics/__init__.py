"""Scans, quantiles, histograms and reductions that skip NaN."""

__all__: list[str] = []
