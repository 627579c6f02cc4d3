"""Weights and other tensors to and from a safetensors file.

The library would need torch for bf16 and fp8, and would hold every tensor in memory at once. It
also writes through a temporary file of its own, which a signal leaves behind.
"""

import json
import os
import struct
from collections.abc import Mapping
from typing import BinaryIO

import msgspec
from msgspec import Raw, Struct

from pt2kit._archive import limits
from pt2kit._archive.atomic import refuse_overwriting, replacing
from pt2kit._archive.blobs import elements
from pt2kit._archive.source import Source
from pt2kit._errors import ArchiveError, InputError, listing, unsupported
from pt2kit._ir.graph.validate import check_geometry
from pt2kit._ir.program import Program
from pt2kit._ir.spec import Spec, contiguous_strides
from pt2kit._ir.weights import Weight

_CODES = {
    **{
        f"{sign}int{bits}": f"{sign.upper() or 'I'}{bits}"
        for sign in ("", "u")
        for bits in (8, 16, 32, 64)
    },
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"float8_{name}": f"F8_{name.upper()}" for name in ("e5m2", "e4m3fnuz", "e5m2fnuz")},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0",
}


class _Entry(Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Stretch:
    """Some of a file's bytes. Reading them is an error once the file has been overwritten."""

    def __init__(self, source: Source, start: int, end: int) -> None:
        self._source = source
        self._place = slice(start, end)
        self.nbytes = len(range(source.nbytes)[self._place])

    def view(self) -> memoryview:
        return self._source.view()[self._place]


class _Header(Struct):
    metadata: object = msgspec.field(default=None, name="__metadata__")


def save_weights(program: Program, path: str | os.PathLike[str]) -> None:
    """Every parameter and persistent buffer, as `state_dict()` has them."""
    refuse_overwriting(path, program.origin.path)
    weights = {name: weight for name, weight in program.weights.items() if weight.persistent}
    with replacing(path) as partial, partial.open("wb") as file:
        write_weights(file, weights, {"format": "pt"})
        program.check_unchanged()


def write_weights(
    file: BinaryIO, weights: Mapping[str, Weight], metadata: Mapping[str, str] | None
) -> None:
    """Write the header, and then stream each tensor in row-major order."""
    if odd := [
        n for n, w in weights.items() if not (w.is_plain and w.has_data and w.spec.dtype in _CODES)
    ]:
        raise InputError(
            f"safetensors can't hold {listing(odd)}",
            "It takes plain tensors that have data, and of the complex dtypes only complex64.",
        )
    # Wide elements go first, so that every tensor is aligned.
    names = sorted(weights, key=lambda name: -Spec(dtype=weights[name].spec.dtype).nbytes)
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name in names:
        spec = weights[name].spec
        span = [end, end := end + spec.nbytes]
        header[name] = {"dtype": _CODES[spec.dtype], "shape": spec.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    for weight in (weights[name] for name in names):
        spec = weight.spec
        if spec.memory_format == "contiguous" and not (weight.conjugate or weight.negative):
            file.write(weight.storage.view()[spec.extent - spec.nbytes : spec.extent])
        else:
            file.writelines(elements(weight, range(len(spec.shape))))


def read_metadata(path: str | os.PathLike[str]) -> dict[str, str]:
    """The texts in a file's metadata. There are none if it isn't a safetensors file."""
    view = Source(path).view()
    size = int.from_bytes(view[:8], "little")
    try:
        metadata = msgspec.json.decode(view[8 : 8 + size], type=_Header).metadata
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return {}
    fields = metadata if isinstance(metadata, dict) else {}
    return {key: text for key, text in fields.items() if isinstance(text, str)}


def read_weights(path: str | os.PathLike[str]) -> dict[str, Weight]:
    """A file's tensors, mapped."""
    return weights_in(Source(path))


def weights_in(source: Source) -> dict[str, Weight]:
    """The file has the header's length in 8 bytes, the header as JSON, and then the data."""
    view, dtypes = source.view(), {code: name for name, code in _CODES.items()}
    size = int.from_bytes(view[:8], "little")
    if size > limits.JSON_BYTES or not bytes(view[8 : 8 + size]).lstrip().startswith(b"{"):
        raise ArchiveError(f"{source.label} is not a safetensors file")
    try:
        header = msgspec.json.decode(view[8 : 8 + size], type=dict[str, Raw])
        header.pop("__metadata__", None)  # Writers put all sorts there, null included.
        entries = {name: msgspec.json.decode(raw, type=_Entry) for name, raw in header.items()}
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ArchiveError(f"{source.label} is cut off or damaged in its header: {error}") from None
    weights = {}
    for name, entry in entries.items():
        if entry.dtype not in dtypes:
            raise unsupported(f"the dtype {entry.dtype!r} of {name!r} in {source.label}")
        start, end = (8 + size + offset for offset in entry.data_offsets)
        spec = Spec(entry.shape, dtypes[entry.dtype], contiguous_strides(entry.shape))
        weights[name] = Weight(spec, _Stretch(source, start, end))
        if (
            min(*entry.data_offsets, *entry.shape) < 0
            or weights[name].storage.nbytes != spec.nbytes
        ):
            raise ArchiveError(f"{source.label} is cut off or damaged at {name!r}")
        check_geometry(name, spec, weights[name].storage)
    return weights
