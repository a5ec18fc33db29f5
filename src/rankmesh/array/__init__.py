"""NumPy arrays whose blocks lie on many ranks: `import rankmesh.array as ra`."""

from rankmesh.array import (
    advanced_indexing,
    fft,
    linalg,
    manipulation,
    ordering,
    products,
    random,
    standard,
    statistics,
    storage,
)
from rankmesh.array.advanced_indexing import *  # noqa: F403
from rankmesh.array.device import Device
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
from rankmesh.array.manipulation import *  # noqa: F403
from rankmesh.array.ordering import *  # noqa: F403
from rankmesh.array.plans import Plan, plan
from rankmesh.array.products import *  # noqa: F403
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.standard import *  # noqa: F403
from rankmesh.array.statistics import *  # noqa: F403
from rankmesh.array.storage import *  # noqa: F403

__all__ = [
    "Device",
    "Plan",
    "ShardedArray",
    "arange",
    "empty",
    "fft",
    "from_local",
    "fromfunction",
    "full",
    "linalg",
    "linspace",
    "load",
    "ones",
    "plan",
    "random",
    "save",
    "shard",
    "zeros",
]
__all__ += advanced_indexing.__all__
__all__ += manipulation.__all__
__all__ += ordering.__all__
__all__ += products.__all__
__all__ += standard.__all__
__all__ += statistics.__all__
__all__ += storage.__all__
