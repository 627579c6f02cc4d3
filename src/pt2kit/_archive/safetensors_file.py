"""A program's weights to and from a safetensors file.

The library would need torch for bf16 and fp8, and would hold every tensor in memory at once.
"""

import dataclasses
import json
import os
import struct
from collections.abc import Mapping

from msgspec import Struct, structs

from pt2kit._archive import limits, wire
from pt2kit._archive.atomic import replacing
from pt2kit._archive.blobs import as_array, elements
from pt2kit._archive.source import Source
from pt2kit._errors import ArchiveError, InputError, listing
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
    dtype: str = ""
    shape: tuple[int, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)


def save_weights(program: Program, path: str | os.PathLike[str]) -> None:
    """Every parameter and persistent buffer, as `state_dict()` has them."""
    weights = {name: weight for name, weight in program.weights.items() if weight.persistent}
    if odd := [
        n for n, w in weights.items() if not (w.is_plain and w.has_data and w.spec.dtype in _CODES)
    ]:
        raise InputError(
            f"safetensors can't hold {listing(odd)}", "It takes plain tensors that have data."
        )
    # Wide elements go first, so that every tensor is aligned.
    names = sorted(weights, key=lambda name: -Spec(dtype=weights[name].spec.dtype).nbytes)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        spec = weights[name].spec
        span = [end, end := end + spec.nbytes]
        header[name] = {"dtype": _CODES[spec.dtype], "shape": spec.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in names:
            file.writelines(elements(weights[name], range(len(weights[name].spec.shape))))
        program.check_unchanged()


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
    if bytes(view[8:9]) != b"{" or size > min(len(view), limits.JSON_BYTES):
        raise ArchiveError(f"{source.label} is not a safetensors file")
    entries = wire.decode(
        bytes(view[8 : 8 + size]), dict[str, _Entry], f"the header of {source.label}"
    )
    entries.pop("__metadata__", None)
    weights = {}
    for name, entry in entries.items():
        start, end = (8 + size + offset for offset in entry.data_offsets)
        spec = Spec(entry.shape, dtypes.get(entry.dtype, ""), contiguous_strides(entry.shape))
        weights[name] = Weight(spec, BytesStorage(view[start:end]))
        check_geometry(name, spec, weights[name].storage)
        if weights[name].storage.nbytes != spec.nbytes:
            raise ArchiveError(f"{source.label} is cut off or damaged at {name!r}")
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
