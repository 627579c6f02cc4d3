"""Weights and other tensors to and from a safetensors file.

The library would need torch for bf16 and fp8, and would hold every tensor in memory at once. It
also writes through a temporary file of its own, which a signal leaves behind.
"""

import dataclasses
import json
import os
import struct
from collections.abc import Mapping
from typing import BinaryIO

import msgspec
from msgspec import Raw, Struct, structs

from pt2kit._archive import limits
from pt2kit._archive.atomic import is_same_file, replacing
from pt2kit._archive.blobs import as_array, elements
from pt2kit._archive.source import Source
from pt2kit._errors import ArchiveError, InputError, listing, unsupported
from pt2kit._ir.program import Program
from pt2kit._ir.spec import Spec, contiguous_strides
from pt2kit._ir.validate import check_geometry
from pt2kit._ir.weights import BytesStorage, Storage, Weight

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


class _Header(Struct):
    metadata: object = msgspec.field(default=None, name="__metadata__")


def save_weights(program: Program, path: str | os.PathLike[str]) -> None:
    """Every parameter and persistent buffer, as `state_dict()` has them."""
    if is_same_file(path, program.origin.path):
        raise InputError(
            f"the output {os.fspath(path)!r} is also the input", "Choose another path."
        )
    weights = {name: weight for name, weight in program.weights.items() if weight.persistent}
    with replacing(path) as partial, partial.open("wb") as file:
        write_weights(file, weights, {"format": "pt"})
        program.check_unchanged()


def write_weights(
    file: BinaryIO, weights: Mapping[str, Weight], metadata: Mapping[str, str] | None
) -> None:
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
    return _read(Source(path))


def with_weights(program: Program, path: str | os.PathLike[str]) -> Program:
    """The program with a checkpoint's values. Of tied weights, the checkpoint needs only one."""
    source = Source(path)
    given = _read(source)
    _check_fit(program, given, source.label)
    groups: dict[Storage, dict[str, Weight]] = {}
    for name, weight in program.weights.items():
        groups.setdefault(weight.storage, {})[name] = weight
    weights = dict(program.weights)
    for group in groups.values():
        if not given.keys().isdisjoint(group):
            weights |= _refilled(group, given)
    origin = structs.replace(program.origin, checks=(*program.origin.checks, source.check))
    return dataclasses.replace(program, weights=weights, origin=origin)


def _read(source: Source) -> dict[str, Weight]:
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
        weights[name] = Weight(spec, BytesStorage(view[start:end]))
        if (
            min(*entry.data_offsets, *entry.shape) < 0
            or weights[name].storage.nbytes != spec.nbytes
        ):
            raise ArchiveError(f"{source.label} is cut off or damaged at {name!r}")
        check_geometry(name, spec, weights[name].storage)
    return weights


def _check_fit(program: Program, given: Mapping[str, Weight], label: str) -> None:
    own = program.weights
    covered = {own[name].identity for name in given if name in own}
    problems = {
        "lacks": [n for n, w in own.items() if w.persistent and w.identity not in covered],
        "has no place for": [name for name in given if name not in own],
        "has another shape or dtype for": [
            f"{name}: {weight.spec}, not {own[name].spec}"
            for name, weight in given.items()
            if name in own and (str(weight.spec) != str(own[name].spec) or not own[name].is_plain)
        ],
    }
    if lines := [
        f"It {problem} {listing(names, 4)}." for problem, names in problems.items() if names
    ]:
        raise InputError(f"the checkpoint {label} doesn't fit the program", "\n  ".join(lines))


def _refilled(group: Mapping[str, Weight], given: Mapping[str, Weight]) -> dict[str, Weight]:
    """One storage's weights with new values, in the layout that the graph was traced for."""
    names = [name for name in group if name in given]
    first = group[names[0]]
    is_simple = (
        len({w.identity for w in group.values()}) == 1 and first.spec.memory_format == "contiguous"
    )
    if is_simple and first.spec.offset == 0 and len(names) == 1:
        storage = given[names[0]].storage
    else:
        storage = _scattered(group, {name: given[name] for name in names})
    return {
        name: Weight(
            structs.replace(w.spec, device="cpu") if w.spec.device == "meta" else w.spec,
            storage,
            w.role,
            w.persistent,
        )
        for name, w in group.items()
    }


def _scattered(group: Mapping[str, Weight], given: Mapping[str, Weight]) -> Storage:
    import numpy as np

    old = next(iter(group.values())).storage
    data = (
        bytearray(old.view())
        if old.nbytes
        else bytearray(max(w.spec.extent for w in group.values()))
    )
    storage = BytesStorage(data)
    pairs = {
        n: (as_array(structs.replace(group[n], storage=storage)), as_array(w))
        for n, w in given.items()
    }
    for place, values in pairs.values():
        place[...] = values
    if clashing := [name for name, pair in pairs.items() if not np.array_equal(*pair)]:
        raise InputError(
            f"the checkpoint has unlike values for weights that are tied: {listing(clashing)}",
            f"In the program, {listing(group)} are one storage. Export the new model instead.",
        )
    return storage
