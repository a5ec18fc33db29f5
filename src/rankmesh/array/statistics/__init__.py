"""Scans, quantiles, histograms and reductions that skip NaN."""

from rankmesh.array.statistics import segments  # noqa: F401  # It has only a ufunc method.
from rankmesh.array.statistics.averages import average, trapezoid
from rankmesh.array.statistics.histograms import (
    bincount,
    histogram,
    histogram2d,
    histogram_bin_edges,
    histogramdd,
)
from rankmesh.array.statistics.polynomials import polyfit, vander
from rankmesh.array.statistics.quantiles import (
    median,
    nanmedian,
    nanpercentile,
    nanquantile,
    percentile,
    quantile,
)
from rankmesh.array.statistics.scans import (
    cumprod,
    cumsum,
    cumulative_prod,
    cumulative_sum,
    nancumprod,
    nancumsum,
)
from rankmesh.array.statistics.skipping_nan import (
    nanargmax,
    nanargmin,
    nanmax,
    nanmean,
    nanmin,
    nanprod,
    nanstd,
    nansum,
    nanvar,
)

__all__ = [
    "average",
    "bincount",
    "cumprod",
    "cumsum",
    "cumulative_prod",
    "cumulative_sum",
    "histogram",
    "histogram2d",
    "histogram_bin_edges",
    "histogramdd",
    "median",
    "nanargmax",
    "nanargmin",
    "nancumprod",
    "nancumsum",
    "nanmax",
    "nanmean",
    "nanmedian",
    "nanmin",
    "nanpercentile",
    "nanprod",
    "nanquantile",
    "nanstd",
    "nansum",
    "nanvar",
    "percentile",
    "polyfit",
    "quantile",
    "trapezoid",
    "vander",
]
