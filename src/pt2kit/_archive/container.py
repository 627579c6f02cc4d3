"""Reads a zip file's members as storages, in place if they aren't compressed, and writes a zip."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterable
from typing import BinaryIO

from pt2kit._archive import limits
from pt2kit._errors import ArchiveError, damaged
from pt2kit._ir.weights import Storage

LOCAL_HEADER = b"PK\x03\x04"
_HEADER_SIZE = 30
_APPLE_DOUBLE = b"\x00\x05\x16\x07"
# zipfile raises NotImplementedError for a version field that is too high, as damage can leave it.
_UNREADABLE = (zipfile.BadZipFile, struct.error, NotImplementedError, ValueError, OverflowError)


class Member:
    """One file in a zip."""

    __slots__ = ("_container", "_inflated", "_info", "name", "nbytes")

    def __init__(self, container: Storage, info: zipfile.ZipInfo) -> None:
        self._container = container
        self._info = info
        self._inflated: memoryview | None = None
        self.name = info.filename.replace("\\", "/")
        self.nbytes = info.file_size

    @property
    def recorded_crc(self) -> int:
        """Zero where the writer skipped it, as torch can be told to."""
        return self._info.CRC

    def view(self) -> memoryview:
        if self._inflated is not None:
            return self._inflated
        whole, start = self._container.view(), self._info.header_offset
        header = whole[start : start + _HEADER_SIZE] if start >= 0 else whole[:0]
        if len(header) < _HEADER_SIZE or header[:4] != LOCAL_HEADER:
            raise damaged(f"the member {self.name!r} is not where the zip's index says")
        start += _HEADER_SIZE + sum(struct.unpack_from("<HH", header, 26))
        data = whole[start : start + self._info.compress_size]
        if self._info.compress_type == zipfile.ZIP_DEFLATED:
            data = self._inflated = self._inflate(data)
        if len(data) != self.nbytes:
            self._inflated = None
            raise damaged(f"the member {self.name!r} is not as long as the zip's index says")
        return data

    def is_intact(self) -> bool:
        return self.recorded_crc in (0, zlib.crc32(self.view()))

    def read(self, limit: int) -> bytes:
        """The bytes of a member that is about to be parsed, checked against its CRC."""
        limits.enforce(f"the size of {self.name!r}", self.nbytes, limit)
        data = bytes(self.view())
        if self.recorded_crc not in (0, zlib.crc32(data)):
            raise damaged(f"the member {self.name!r} fails its CRC check")
        return data

    def _inflate(self, data: memoryview) -> memoryview:
        try:
            return memoryview(zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, self.nbytes + 1))
        except zlib.error as error:
            raise damaged(f"the member {self.name!r} can't be inflated ({error})") from None


def is_zip(storage: Storage) -> bool:
    return storage.view()[:2] == LOCAL_HEADER[:2]


def read_members(container: Storage) -> dict[str, Member]:
    """The zip's members by name, from its index alone. Sizes are capped before any is inflated."""
    try:
        with zipfile.ZipFile(_Reader(container.view())) as index:
            infos = [info for info in index.infolist() if not info.filename.endswith("/")]
    except _UNREADABLE:
        raise damaged("it is cut off or truncated: the zip's index is missing or broken") from None
    limits.enforce(
        "the inflated size in bytes",
        sum(info.file_size for info in infos),
        limits.FREE_INFLATION + limits.INFLATION_RATIO * container.nbytes,
    )
    members = {}
    for info in infos:
        if info.flag_bits & 1 or info.compress_type not in (
            zipfile.ZIP_STORED,
            zipfile.ZIP_DEFLATED,
        ):
            raise ArchiveError(
                f"the member {info.filename!r} is encrypted, or compressed other than by deflate",
                "Unzip the archive and zip it again with the default settings.",
            )
        member = Member(container, info)
        if member.name in members:
            # Readers disagree on which one counts, so a scanner could be shown the harmless one.
            raise damaged(f"two members are named {member.name!r}")
        if not _is_litter(member):
            members[member.name] = member
    return members


def _is_litter(member: Member) -> bool:
    """What macOS adds to a zip."""
    base = member.name.rpartition("/")[2]
    if member.name.startswith("__MACOSX/") or base == ".DS_Store":
        return True
    return base.startswith("._") and member.view()[:4] == _APPLE_DOUBLE


class _Reader(io.RawIOBase):
    """A file over a memoryview. BytesIO would copy it."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._position = 0

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, len(self._data))[whence]
        if position < 0:
            raise OSError("before the start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        chunk = bytes(self._data[self._position : None if size < 0 else self._position + size])
        self._position += len(chunk)
        return chunk


# A zip that we write has its members aligned for mapping, and is the same for the same input.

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
