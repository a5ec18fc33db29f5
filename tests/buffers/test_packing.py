import struct

import numpy as np
import pytest
from oracle import MOVABLE, assert_same, draw_shape, fill, pick, strided

import rankmesh as rm


def test_the_bytes_are_the_elements_in_index_order():
    square = np.arange(4, dtype=np.int16).reshape(2, 2)
    assert rm.pack(square.T, 1.5, b"ab") == struct.pack("=4hd2s", 0, 2, 1, 3, 1.5, b"ab")
    assert (rm.pack(), rm.pack_size()) == (b"", 0)


@pytest.mark.parametrize("seed", range(20))
def test_any_arrays_come_back(seed):
    rng = np.random.default_rng(seed)
    arrays = [fill(rng, draw_shape(rng, 0, 0), pick(rng, MOVABLE)) for _ in range(6)]
    buffer, position = bytearray(rm.pack_size(*arrays)), 0
    for x in arrays:
        position = rm.pack_into(buffer, position, x)
    assert (position, buffer) == (len(buffer), rm.pack(*arrays))
    position = 0
    for x in arrays:
        out = strided(rng, x.shape, x.dtype)[0]
        position = rm.unpack_into(bytes(buffer), position, out)
        assert_same(out, x)


def test_bad_input_changes_nothing():
    out, buffer = np.zeros(2), bytearray(20)
    with pytest.raises(ValueError, match="too short to unpack 16 bytes at position 8: it has 20"):
        rm.unpack_into(b"\x01" * 20, 8, out)
    with pytest.raises(ValueError, match="too short to pack"):
        rm.pack_into(buffer, 5, np.ones(2))
    with pytest.raises(ValueError, match="position must be from 0 to 20, not -1"):
        rm.pack_into(buffer, -1, np.ones(1))
    with pytest.raises(TypeError, match="buffer must be a writable array"):
        rm.pack_into(bytes(20), 0, np.ones(1))
    with pytest.raises(ValueError, match="contiguous"):
        rm.unpack_into(np.zeros(64, np.uint8)[::2], 0, out)
    with pytest.raises(TypeError, match="dtype object"):
        rm.pack(np.array([None]))
    assert not out.any()
    assert not any(buffer)
