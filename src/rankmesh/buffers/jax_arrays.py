"""A result as a JAX array. It is imported only once there is one."""

from functools import lru_cache
from typing import Any

import jax
import numpy as np

from rankmesh.buffers.dtypes import Array

try:
    # What `jax.device_put` ends in, at a tenth of its cost. JAX does not promise to keep it.
    from jaxlib.xla_client import batched_device_put
except ImportError:
    batched_device_put = None

_shaped_array = lru_cache(maxsize=256)(jax.core.ShapedArray)
_on_device = lru_cache(maxsize=None)(jax.sharding.SingleDeviceSharding)


def jax_array_of(result: Array, like: Any) -> Any:
    """On `like`'s device, if that has just one."""
    # JAX would silently narrow 64-bit data. Only a mean, as in JAX itself, may lose bits.
    dtype = jax.dtypes.canonicalize_dtype(result.dtype)
    if dtype != result.dtype:
        if like is None or like.dtype.kind not in "biu" or result.dtype != np.float64:
            return result
        result = result.astype(dtype)
    devices = [] if like is None else list(like.devices())
    is_committed = len(devices) == 1
    if not batched_device_put or (not is_committed and jax.config.jax_default_device):
        return jax.device_put(result, devices[0] if is_committed else None)
    devices = devices if is_committed else _default_devices()
    shaped, sharding = _shaped_array(result.shape, dtype), _on_device(devices[0])
    return batched_device_put(shaped, sharding, [result], devices, is_committed)


@lru_cache
def _default_devices() -> list[Any]:
    return list(jax.local_devices()[:1])
