"""The bytes to write for one storage: only those in use, and never all in memory at once."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec import Struct, structs

from pt2kit._archive.container import ALIGNMENT, Chunk, Member
from pt2kit._ir.spec import ITEM_SIZES, Spec
from pt2kit._ir.weights import Storage, Weight, used_spans

if TYPE_CHECKING:
    import numpy as np


CHUNK_BYTES = 4 << 20
_MOST_PAIRED = 64


class _Piece(Struct, frozen=True):
    """A range of the storage, or else one tensor's elements gathered, at `place` in the blob."""

    place: int
    start: int
    size: int
    gathered: Weight | None = None


class Blob:
    """`specs` has each weight's geometry in the blob, by its identity."""

    def __init__(
        self,
        storage: Storage,
        weights: Sequence[Weight],
        *,
        whole: bool = False,
        gather: bool = False,
    ) -> None:
        """`whole` keeps every byte where it is, and `gather` allows strides to change."""
        self.storage = storage
        self.specs: dict[object, Spec] = {}
        self._pieces: list[_Piece] = []
        self.nbytes = 0
        distinct = sorted({w.identity: w for w in weights}.values(), key=_start)
        for weight in (weight for weight in distinct if 0 in weight.spec.shape):
            self.specs[weight.identity] = structs.replace(weight.spec, storage_offset=0)
        waiting = [weight for weight in reversed(distinct) if weight.identity not in self.specs]
        spans = [(0, storage.nbytes)] if whole else used_spans(w.spec for w in waiting)
        for start, end in spans:
            inside = []
            while waiting and _start(waiting[-1]) < end:
                inside.append(waiting.pop())
            is_signed = any(weight.conjugate or weight.negative for weight in inside)
            if is_signed or (gather and _is_worth_gathering(inside, end - start)):
                for weight in inside:
                    self._add_gathered(weight)
            else:
                self._add_range(start, end, inside)

    def _add_range(self, start: int, end: int, weights: list[Weight]) -> None:
        # An address keeps its alignment, since that decides the order in which kernels add.
        place = self.nbytes + (start - self.nbytes) % ALIGNMENT
        self._pieces.append(_Piece(place, start, end - start))
        self.nbytes = place + end - start
        for weight in weights:
            offset = weight.spec.offset + (place - start) // ITEM_SIZES[weight.spec.dtype]
            self.specs[weight.identity] = structs.replace(weight.spec, storage_offset=offset)

    def _add_gathered(self, weight: Weight) -> None:
        spec, place = weight.spec, self.nbytes + -self.nbytes % ALIGNMENT
        strides, step = [0] * len(spec.shape), 1
        for axis in reversed(_stored_axes(spec)):
            strides[axis], step = step, step * spec.sizes[axis]
        self._pieces.append(_Piece(place, 0, _dense_bytes(spec), weight))
        self.nbytes = place + _dense_bytes(spec)
        offset = place // ITEM_SIZES[spec.dtype]
        self.specs[weight.identity] = structs.replace(
            spec, stride=tuple(strides), storage_offset=offset
        )

    @cached_property
    def known_crc(self) -> int | None:
        """The source's own CRC, if every byte of it is kept. Damage to it then stays visible."""
        as_is = all(piece.place == piece.start and not piece.gathered for piece in self._pieces)
        kept = (
            as_is
            and sum(piece.size for piece in self._pieces) == self.storage.nbytes == self.nbytes
        )
        return (
            self.storage.recorded_crc or None if kept and isinstance(self.storage, Member) else None
        )

    @cached_property
    def crc(self) -> int:
        crc = self.known_crc or 0
        for chunk in self.chunks() if self.known_crc is None else ():
            crc = zlib.crc32(chunk, crc)
        return crc

    def chunks(self) -> Iterator[Chunk]:
        position, view = 0, self.storage.view()
        for piece in self._pieces:
            yield bytes(piece.place - position)
            if piece.gathered:
                yield from elements(piece.gathered, _stored_axes(piece.gathered.spec))
            else:
                end = piece.start + piece.size
                yield from (
                    view[at : min(at + CHUNK_BYTES, end)]
                    for at in range(piece.start, end, CHUNK_BYTES)
                )
            position = piece.place + piece.size
        yield bytes(self.nbytes - position)

    def equals(self, other: Blob) -> bool:
        return self.crc == other.crc and self.has_bytes_of(other)

    def has_bytes_of(self, other: Blob) -> bool:
        if self.nbytes != other.nbytes:
            return False
        theirs, pending = other.chunks(), memoryview(b"")
        for chunk in (memoryview(own) for own in self.chunks()):
            while chunk:
                pending = pending or memoryview(next(theirs))
                size = min(len(chunk), len(pending), 1 << 16)
                if not bytes(chunk[:size]).startswith(pending[:size]):  # Faster than ==.
                    return False
                chunk, pending = chunk[size:], pending[size:]
        return True


def elements(weight: Weight, axes: Sequence[int]) -> Iterator[bytes]:
    """A tensor's values, walking the given axes in order, with its sign flags applied."""
    import numpy as np

    spec = weight.spec
    size = ITEM_SIZES[spec.dtype]
    array = as_array(weight, axes)
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    for part in np.nditer(array, flags, order="C", buffersize=CHUNK_BYTES // size):
        data = np.ascontiguousarray(part).view(np.uint8).reshape(-1, size).copy()
        is_complex = spec.dtype.startswith("complex")
        if weight.negative and is_complex:
            data[:, size // 2 - 1] ^= 0x80
        if weight.negative != (weight.conjugate and is_complex):
            data[:, -1] ^= 0x80
        yield data.tobytes()


def as_array(weight: Weight, axes: Sequence[int] | None = None) -> np.ndarray:
    """A NumPy view of the weight's elements as plain bytes."""
    import numpy as np

    spec = weight.spec
    axes = range(len(spec.shape)) if axes is None else axes
    size = ITEM_SIZES[spec.dtype]
    shape, strides = [spec.sizes[a] for a in axes], [spec.strides[a] * size for a in axes]
    return np.ndarray(shape, f"V{size}", weight.storage.view(), _start(weight), strides)


def _start(weight: Weight) -> int:
    return weight.spec.offset * ITEM_SIZES[weight.spec.dtype] if weight.spec.extent else 0


def _stored_axes(spec: Spec) -> list[int]:
    """The axes that aren't broadcast, outermost first."""
    axes = (axis for axis, step in enumerate(spec.strides) if step)
    return sorted(axes, key=lambda axis: -spec.strides[axis])


def _dense_bytes(spec: Spec) -> int:
    return structs.replace(spec, shape=tuple(spec.shape[a] for a in _stored_axes(spec))).nbytes


def _is_worth_gathering(weights: list[Weight], span: int) -> bool:
    """Whether the tensors leave gaps, and share no element that they must go on sharing."""
    if (
        sum(_dense_bytes(w.spec) + ALIGNMENT for w in weights) >= span
        or len(weights) > _MOST_PAIRED
    ):
        return False
    import numpy as np

    effort: Any = 10**5
    arrays = [as_array(weight, _stored_axes(weight.spec)) for weight in weights]
    try:
        return not any(
            np.shares_memory(a, b, effort) for i, a in enumerate(arrays) for b in arrays[:i]
        )
    except RuntimeError:  # It was too hard to tell.
        return False
