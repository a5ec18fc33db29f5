"""The distributions of vectors, which lie along the result's last axis."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from rankmesh.array.agreement import refusing, sharing_errors
from rankmesh.array.making import Placing
from rankmesh.array.operands import as_plain
from rankmesh.array.random.drawing import Law
from rankmesh.array.random.streams import Streams
from rankmesh.array.random.univariate import Size
from rankmesh.array.ranks import Ranks
from rankmesh.array.sharded import ShardedArray
from rankmesh.buffers.dtypes import Array

MOST_CONSTANTS = 8192**2  # The largest matrix that `linalg` works on alone.


class Multivariate(Streams):
    def dirichlet(self, alpha: Any, size: Size = None, **placing: Unpack[Placing]) -> Any:
        """Vectors that add up to 1."""
        placing, [alpha] = self._constants("dirichlet", placing, [alpha])
        law = Law(lambda stream, size: stream.dirichlet(alpha, size), [], [alpha], alpha.shape)
        return self._draw("dirichlet", law, size, placing)

    def multinomial(self, n: Any, pvals: Any, size: Size = None, **placing: Unpack[Placing]) -> Any:
        """How often each outcome comes up in `n` trials, by the last axis of `pvals`."""
        if np.ndim(pvals) < 2:
            placing, [pvals] = self._constants("multinomial", placing, [pvals], [n])
            law = Law(lambda s, n, size: s.multinomial(n, pvals, size), [n], [pvals], pvals.shape)
            return self._draw("multinomial", law, size, placing)
        law = Law(np.random.Generator.multinomial, [n, pvals], [], np.shape(pvals)[-1:], True)
        return self._draw("multinomial", law, size, placing)

    def multivariate_hypergeometric(
        self,
        colors: Any,
        nsample: int,
        size: Size = None,
        method: str = "marginals",
        **placing: Unpack[Placing],
    ) -> Any:
        """The items of each colour among `nsample` that are drawn without replacement."""
        name = "multivariate_hypergeometric"
        placing, [colors, count] = self._constants(name, placing, [colors, nsample])

        def sampler(stream: Any, size: int) -> Any:
            return stream.multivariate_hypergeometric(colors, count[()], size, method)

        return self._draw(
            name, Law(sampler, [], [colors, count, method], colors.shape), size, placing
        )

    def multivariate_normal(
        self,
        mean: Any,
        cov: Any,
        size: Size = None,
        check_valid: Any = "warn",
        tol: float = 1e-8,
        *,
        method: Any = "svd",
        **placing: Unpack[Placing],
    ) -> Any:
        """Normal vectors of that mean and covariance."""
        name = "multivariate_normal"
        placing, [mean, cov] = self._constants(name, placing, [mean, cov])
        comm = Ranks(placing["over"]).comm
        with sharing_errors(comm):
            # NumPy checks the arguments. It would also factor the matrix again for each batch.
            checker = self._call(name).stream(0)
            checker.multivariate_normal(mean, cov, 0, check_valid, tol, method=method)
            factor = _square_root(cov.astype(float), method) if comm.rank == 0 else None
        factor = comm.broadcast_object(factor)  # Other processors might round it otherwise.

        def sampler(stream: np.random.Generator, size: int) -> Any:
            return stream.standard_normal((size, len(mean))) @ factor.T + mean.astype(float)

        return self._draw(name, Law(sampler, [], [mean, cov, method], mean.shape), size, placing)

    def _constants(
        self, name: str, placing: Placing, values: Sequence[Any], others: Sequence[Any] = ()
    ) -> tuple[Placing, list[Array]]:
        """Where to draw, and the values as plain arrays."""
        placing = self._call(name).placed(placing, [*others, *values])
        comm = Ranks(placing["over"]).comm
        with refusing(comm, name):
            for each in values:
                if isinstance(each, ShardedArray) and each.size > MOST_CONSTANTS:
                    raise ValueError(
                        f"{name} has to bring {each!r} to every rank, and takes at most "
                        f"{MOST_CONSTANTS} elements; gather() it if they have the memory"
                    )
        whole = [as_plain(each) for each in values]
        with refusing(comm, name):
            return placing, [np.asarray(each) for each in whole]


def _square_root(cov: Array, method: str) -> Any:
    """Either is unique, unlike eigenvectors, which may change with BLAS's number of threads."""
    if method == "cholesky":
        return np.linalg.cholesky(cov)
    values, vectors = np.linalg.eigh(cov)
    return vectors * np.sqrt(abs(values)) @ vectors.T
