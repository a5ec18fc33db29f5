"""NumPy arrays whose blocks lie on many ranks: `import rankmesh.array as ra`."""

from rankmesh.array.files import load, save
from rankmesh.array.making import (
    arange,
    empty,
    from_local,
    fromfunction,
    full,
    linspace,
    ones,
    shard,
    zeros,
)
from rankmesh.array.plans import Plan, plan
from rankmesh.array.sharded import ShardedArray

__all__ = [
    "Plan",
    "ShardedArray",
    "arange",
    "empty",
    "from_local",
    "fromfunction",
    "full",
    "linspace",
    "load",
    "ones",
    "plan",
    "save",
    "shard",
    "zeros",
]
