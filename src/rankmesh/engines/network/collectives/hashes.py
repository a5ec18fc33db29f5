"""Finding out in one small reduction that all ranks make the very same call, as they mostly do."""

import hashlib
from functools import lru_cache

import numpy as np

from rankmesh import _native
from rankmesh._native import Outcome
from rankmesh.buffers.dtypes import Array


@lru_cache(maxsize=1024)
def hash_of(record: bytes) -> Array:
    """A digest and its complement, so that one `max` gives the greatest and the least digest.

    That maximum is therefore a rank's own hash only if all ranks have the same record.
    """
    digest = np.frombuffer(hashlib.blake2b(record, digest_size=16).digest(), np.int64)
    return np.concatenate([digest, ~digest])


@lru_cache(maxsize=1024)
def is_sound(record: bytes, size: int) -> bool:
    """Whether the collective works if every rank has this record."""
    return _native.compare_records([record] * size, 0)[0] is Outcome.success
