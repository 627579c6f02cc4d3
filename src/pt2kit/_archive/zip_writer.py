"""Writes a zip whose members are aligned for mapping, and the same for the same input."""

import struct
import zlib
from collections.abc import Iterable
from typing import BinaryIO

ALIGNMENT = 64
_LIMIT = 0xFFFFFFFF
_UTF8, _VERSION, _FIRST_DAY = 0x0800, 45, 0x21
_CRC_FIELD = 14
Chunk = bytes | memoryview


class ZipWriter:
    """`zipfile` can neither align members nor take a CRC that is already known."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._index: list[bytes] = []

    def add(self, name: str, data: Chunk) -> None:
        self.stream(name, [data], len(data), zlib.crc32(data))

    def add_deflated(self, name: str, data: Chunk) -> None:
        """For a document, which is parsed and never mapped."""
        deflater = zlib.compressobj(wbits=-zlib.MAX_WBITS)
        deflated = deflater.compress(data) + deflater.flush()
        self.stream(name, [deflated], len(data), zlib.crc32(data), deflated=len(deflated))

    def stream(
        self,
        name: str,
        chunks: Iterable[Chunk],
        size: int,
        crc: int | None = None,
        deflated: int = 0,
    ) -> None:
        """Write one member, with its header padded so that the data is aligned.

        If the CRC isn't given, it is computed on the way and patched into the header afterwards.
        """
        file, path = self._file, name.encode()
        offset = file.tell()
        extra = struct.pack("<2H2Q", 1, 16, size, size) if size >= _LIMIT else b""
        padding = -(offset + 30 + len(path) + len(extra) + 4) % ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + bytes(padding)
        file.write(b"PK\x03\x04" + _fields(crc or 0, size, deflated, path, extra) + path + extra)
        running = 0
        for chunk in chunks:
            file.write(chunk)
            running = zlib.crc32(chunk, running) if crc is None else crc
        if crc is None:
            end = file.tell()
            file.seek(offset + _CRC_FIELD)
            file.write(struct.pack("<I", running))
            file.seek(end)
        large = [number for number in (size, size, offset) if number >= _LIMIT]
        extra = struct.pack(f"<2H{len(large)}Q", 1, 8 * len(large), *large) if large else b""
        self._index.append(
            struct.pack("<4sH", b"PK\x01\x02", _VERSION)
            + _fields(running, size, deflated, path, extra)
            + struct.pack("<3H2I", 0, 0, 0, 0, min(offset, _LIMIT))
            + path
            + extra
        )

    def close(self) -> None:
        file, count = self._file, len(self._index)
        start = file.tell()
        size = file.write(b"".join(self._index))
        totals = (count, count, size, start)
        file.write(struct.pack("<4sQ2H2I4Q", b"PK\x06\x06", 44, _VERSION, _VERSION, 0, 0, *totals))
        file.write(struct.pack("<4sIQI", b"PK\x06\x07", 0, start + size, 1))
        short = (min(count, 0xFFFF), min(count, 0xFFFF), min(size, _LIMIT), min(start, _LIMIT))
        file.write(struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, *short, 0))


def _fields(crc: int, size: int, deflated: int, path: bytes, extra: bytes) -> bytes:
    """What a member's two headers have in common."""
    size = min(size, _LIMIT)
    method = zlib.DEFLATED if deflated else 0
    sizes = (deflated or size, size, len(path), len(extra))
    return struct.pack("<5H3I2H", _VERSION, _UTF8, method, 0, _FIRST_DAY, crc, *sizes)
