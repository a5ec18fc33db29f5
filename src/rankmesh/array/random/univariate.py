"""The distributions of single numbers. Parameters may be numbers, or plain or sharded arrays."""

from typing import Any, TypeAlias, Unpack

import numpy as np
from numpy.typing import DTypeLike

from rankmesh.array.making import Placing, ShapeLike
from rankmesh.array.random.streams import Streams

Size: TypeAlias = ShapeLike | None


class Univariate(Streams):
    def random(
        self,
        size: Size = None,
        dtype: DTypeLike = np.float64,
        out: Any = None,
        **placing: Unpack[Placing],
    ) -> Any:
        """Uniform values from 0 up to 1."""
        return self._numpys("random", [], size, placing, out, dtype=dtype)

    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Size = None,
        dtype: DTypeLike = np.int64,
        endpoint: bool = False,
        **placing: Unpack[Placing],
    ) -> Any:
        """Uniform integers from `low` up to `high`, or from 0 up to `low`."""
        return self._numpys("integers", [low, high], size, placing, dtype=dtype, endpoint=endpoint)

    def standard_normal(
        self,
        size: Size = None,
        dtype: DTypeLike = np.float64,
        out: Any = None,
        **placing: Unpack[Placing],
    ) -> Any:
        """The normal distribution of mean 0 and variance 1."""
        return self._numpys("standard_normal", [], size, placing, out, dtype=dtype)

    def standard_exponential(
        self,
        size: Size = None,
        dtype: DTypeLike = np.float64,
        method: str = "zig",
        out: Any = None,
        **placing: Unpack[Placing],
    ) -> Any:
        """The exponential distribution of mean 1."""
        return self._numpys(
            "standard_exponential", [], size, placing, out, dtype=dtype, method=method
        )

    def standard_gamma(
        self,
        shape: Any,
        size: Size = None,
        dtype: DTypeLike = np.float64,
        out: Any = None,
        **placing: Unpack[Placing],
    ) -> Any:
        """The gamma distribution of scale 1."""
        return self._numpys("standard_gamma", [shape], size, placing, out, dtype=dtype)

    def beta(self, a: Any, b: Any, size: Size = None, **placing: Unpack[Placing]) -> Any:
        """The beta distribution."""
        return self._numpys("beta", [a, b], size, placing)

    def binomial(self, n: Any, p: Any, size: Size = None, **placing: Unpack[Placing]) -> Any:
        """The successes in `n` trials of probability `p`."""
        return self._numpys("binomial", [n, p], size, placing)

    def chisquare(self, df: Any, size: Size = None, **placing: Unpack[Placing]) -> Any:
        """The chi-square distribution."""
        return self._numpys("chisquare", [df], size, placing)

    def exponential(self, scale: Any = 1.0, size: Size = None, **placing: Unpack[Placing]) -> Any:
        """The exponential distribution of mean `scale`."""
        return self._numpys("exponential", [scale], size, placing)

    def f(self, dfnum: Any, dfden: Any, size: Size = None, **placing: Unpack[Placing]) -> Any:
        """The F distribution."""
        return self._numpys("f", [dfnum, dfden], size, placing)

    def gamma(
        self, shape: Any, scale: Any = 1.0, size: Size = None, **placing: Unpack[Placing]
    ) -> Any:
        """The gamma distribution."""
        return self._numpys("gamma", [shape, scale], size, placing)

    def geometric(self, p: Any, size: Size = None, **placing: Unpack[Placing]) -> Any:
        """The trials up to the first success."""
        return self._numpys("geometric", [p], size, placing)

    def gumbel(
        self, loc: Any = 0.0, scale: Any = 1.0, size: Size = None, **placing: Unpack[Placing]
    ) -> Any:
        """The Gumbel distribution."""
        return self._numpys("gumbel", [loc, scale], size, placing)

    def hypergeometric(
        self, ngood: Any, nbad: Any, nsample: Any, size: Size = None, **placing: Unpack[Placing]
    ) -> Any:
        """The good items among `nsample` that are drawn without replacement."""
        return self._numpys("hypergeometric", [ngood, nbad, nsample], size, placing)

    def laplace(
        self, loc: Any = 0.0, scale: Any = 1.0, size: Size = None, **placing: Unpack[Placing]
    ) -> Any:
        """The Laplace distribution."""
        return self._numpys("laplace", [loc, scale], size, placing)

    def logistic(
        self, loc: Any = 0.0, scale: Any = 1.0, size: Size = None, **placing: Unpack[Placing]
    ) -> Any:
        """The logistic distribution."""
        return self._numpys("logistic", [loc, scale], size, placing)

    def lognormal(
        self, mean: Any = 0.0, sigma: Any = 1.0, size: Size = None, **placing: Unpack[Placing]
    ) -> Any:
        """Values whose logarithms are normal."""
        return self._numpys("lognormal", [mean, sigma], size, placing)

    def logseries(self, p: Any, size: Size = None, **placing: Unpack[Placing]) -> Any:
        """The logarithmic series distribution."""
        return self._numpys("logseries", [p], size, placing)

    def negative_binomial(
        self, n: Any, p: Any, size: Size = None, **placing: Unpack[Placing]
    ) -> Any:
        """The failures before the `n`th success."""
        return self._numpys("negative_binomial", [n, p], size, placing)

    def noncentral_chisquare(
        self, df: Any, nonc: Any, size: Size = None, **placing: Unpack[Placing]
    ) -> Any:
        """The noncentral chi-square distribution."""
        return self._numpys("noncentral_chisquare", [df, nonc], size, placing)

    def noncentral_f(
        self, dfnum: Any, dfden: Any, nonc: Any, size: Size = None, **placing: Unpack[Placing]
    ) -> Any:
        """The noncentral F distribution."""
        return self._numpys("noncentral_f", [dfnum, dfden, nonc], size, placing)

    def normal(
        self, loc: Any = 0.0, scale: Any = 1.0, size: Size = None, **placing: Unpack[Placing]
    ) -> Any:
        """The normal distribution."""
        return self._numpys("normal", [loc, scale], size, placing)

    def pareto(self, a: Any, size: Size = None, **placing: Unpack[Placing]) -> Any:
        """The Pareto distribution of the second kind, which starts at 0."""
        return self._numpys("pareto", [a], size, placing)

    def poisson(self, lam: Any = 1.0, size: Size = None, **placing: Unpack[Placing]) -> Any:
        """The Poisson distribution."""
        return self._numpys("poisson", [lam], size, placing)

    def power(self, a: Any, size: Size = None, **placing: Unpack[Placing]) -> Any:
        """Values in [0, 1] with a density of `a * x**(a - 1)`."""
        return self._numpys("power", [a], size, placing)

    def rayleigh(self, scale: Any = 1.0, size: Size = None, **placing: Unpack[Placing]) -> Any:
        """The Rayleigh distribution."""
        return self._numpys("rayleigh", [scale], size, placing)

    def standard_cauchy(self, size: Size = None, **placing: Unpack[Placing]) -> Any:
        """The Cauchy distribution of mode 0 and scale 1."""
        return self._numpys("standard_cauchy", [], size, placing)

    def standard_t(self, df: Any, size: Size = None, **placing: Unpack[Placing]) -> Any:
        """Student's t distribution."""
        return self._numpys("standard_t", [df], size, placing)

    def triangular(
        self, left: Any, mode: Any, right: Any, size: Size = None, **placing: Unpack[Placing]
    ) -> Any:
        """The triangular distribution."""
        return self._numpys("triangular", [left, mode, right], size, placing)

    def uniform(
        self, low: Any = 0.0, high: Any = 1.0, size: Size = None, **placing: Unpack[Placing]
    ) -> Any:
        """Uniform values from `low` up to `high`."""
        return self._numpys("uniform", [low, high], size, placing)

    def vonmises(self, mu: Any, kappa: Any, size: Size = None, **placing: Unpack[Placing]) -> Any:
        """The von Mises distribution of angles."""
        return self._numpys("vonmises", [mu, kappa], size, placing)

    def wald(self, mean: Any, scale: Any, size: Size = None, **placing: Unpack[Placing]) -> Any:
        """The inverse Gaussian distribution."""
        return self._numpys("wald", [mean, scale], size, placing)

    def weibull(self, a: Any, size: Size = None, **placing: Unpack[Placing]) -> Any:
        """The Weibull distribution."""
        return self._numpys("weibull", [a], size, placing)

    def zipf(self, a: Any, size: Size = None, **placing: Unpack[Placing]) -> Any:
        """The zeta distribution."""
        return self._numpys("zipf", [a], size, placing)
