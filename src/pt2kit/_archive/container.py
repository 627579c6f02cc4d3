"""A zip file's members as storages. Those that aren't compressed are used in place."""

import io
import struct
import zipfile
import zlib
from typing import Any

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

    def read(self, size: int = -1) -> Any:
        chunk = bytes(self._data[self._position : None if size < 0 else self._position + size])
        self._position += len(chunk)
        return chunk
