"""The generator, and its seeds."""

from typing import Any

import numpy as np

from rankmesh.array.agreement import agree
from rankmesh.array.random.multivariate import Multivariate
from rankmesh.array.random.permutations import Permutations
from rankmesh.array.ranks import Over, Ranks
from rankmesh.array.sharded import ShardedArray


class Generator(Permutations, Multivariate):
    """NumPy's `Generator` for sharded arrays, which `default_rng` makes.

    Its draws are collective. Each also takes `over`, `split`, `sizes` and `ghost`, as `zeros` does.
    """

    __module__ = "rankmesh.array.random"

    def bytes(self, length: int, *, over: Over = None) -> bytes:
        """Random bytes, the same on every rank."""
        return self.integers(256, size=length, dtype=np.uint8, over=over).gather().tobytes()  # type: ignore[no-any-return]


def default_rng(seed: Any = None, *, over: Over = None) -> Generator:
    """A generator whose draws lie on `over` unless they say. Without a seed, it is collective."""
    if isinstance(seed, Generator):
        return seed
    if seed is None:
        comm = Ranks(over).comm
        agree(comm, "default_rng(None)")
        seed = comm.broadcast_object(np.random.SeedSequence().entropy)
    elif isinstance(seed, np.random.Generator | np.random.BitGenerator):
        seed = np.random.default_rng(seed).integers(2**32, size=4)
    elif isinstance(seed, np.random.RandomState):
        seed = seed.randint(2**32, size=4)
    elif isinstance(seed, ShardedArray):
        seed = seed.gather().tolist()
    is_ready = isinstance(seed, np.random.SeedSequence)
    return Generator(seed if is_ready else np.random.SeedSequence(seed), over)
