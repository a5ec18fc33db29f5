"""The records of a zip archive whose members are stored. `zipfile` cannot leave gaps to fill.

Sizes and offsets always take the 64-bit form, so a small archive is like one of over 4 GiB. No
record has the time of day, so equal arrays give equal files.
"""

import struct
from collections.abc import Sequence
from typing import IO, NamedTuple

LOCAL_MAGIC, END_MAGIC = b"PK\x03\x04", b"PK\x05\x06"
_VERSION = 45  # The first with 64-bit sizes.
_MADE_ON_UNIX = 3 << 8
_NAME_IS_UTF8 = 1 << 11
_FIRST_DAY = 1 << 5 | 1  # Of 1980, when the format's dates begin.
_ELSEWHERE = 2**32 - 1  # The value is in the 64-bit field.
_LOCAL_BYTES = 30  # Before the name.


class Member(NamedTuple):
    name: bytes
    offset: int  # Of its local header.
    nbytes: int
    crc: int = 0

    def _common(self, *wide: int) -> tuple[bytes, bytes]:
        """Those that both of its headers have, and what follows the fixed part."""
        extra = struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide)
        start = struct.pack("<5H", _VERSION, _NAME_IS_UTF8, 0, 0, _FIRST_DAY)
        sizes = struct.pack("<3I2H", self.crc, _ELSEWHERE, _ELSEWHERE, len(self.name), len(extra))
        return start + sizes, self.name + extra

    @property
    def local_header(self) -> bytes:
        return LOCAL_MAGIC + b"".join(self._common(self.nbytes, self.nbytes))

    @property
    def central_header(self) -> bytes:
        shared, rest = self._common(self.nbytes, self.nbytes, self.offset)
        own = struct.pack("<3H2I", 0, 0, 0, 0o100644 << 16, _ELSEWHERE)
        return b"PK\x01\x02" + struct.pack("<H", _MADE_ON_UNIX | _VERSION) + shared + own + rest

    @property
    def end(self) -> int:
        return self.offset + len(self.local_header) + self.nbytes


def directory(members: Sequence[Member]) -> bytes:
    """All that follows the last member."""
    if not members:  # NumPy knows an empty archive by this start.
        return END_MAGIC + bytes(18)
    headers, count, start = (
        b"".join(m.central_header for m in members),
        len(members),
        members[-1].end,
    )
    totals = count, count, len(headers), start
    wide_end = b"PK\x06\x06" + struct.pack("<Q2H2I4Q", 44, _VERSION, _VERSION, 0, 0, *totals)
    locator = b"PK\x06\x07" + struct.pack("<IQI", 0, start + len(headers), 1)
    narrow = map(min, totals, (2**16 - 1, 2**16 - 1, _ELSEWHERE, _ELSEWHERE))
    return headers + wide_end + locator + END_MAGIC + struct.pack("<4H2IH", 0, 0, *narrow, 0)


def data_offset(file: IO[bytes], header_offset: int) -> int:
    file.seek(header_offset + _LOCAL_BYTES - 4)
    name, extra = struct.unpack("<2H", file.read(4))
    return int(header_offset + _LOCAL_BYTES + name + extra)
