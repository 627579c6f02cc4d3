"""Other values for a program's weights."""

import dataclasses
from collections.abc import Mapping

from msgspec import structs

from pt2kit._archive.blobs import as_array
from pt2kit._errors import InputError, did_you_mean, listing
from pt2kit._ir.program import Program
from pt2kit._ir.weights import BytesStorage, Storage, Weight


def with_values(
    program: Program, given: Mapping[str, Weight], label: str, *, is_whole: bool
) -> Program:
    """`given` is contiguous. If `is_whole`, it must cover every persistent weight, or its tie."""
    _check_fit(program, given, label, is_whole)
    groups: dict[Storage, dict[str, Weight]] = {}
    for name, weight in program.weights.items():
        groups.setdefault(weight.storage, {})[name] = weight
    weights = dict(program.weights)
    for group in groups.values():
        if not given.keys().isdisjoint(group):
            weights |= _refilled(group, given, label)
    return dataclasses.replace(program, weights=weights)


def _check_fit(program: Program, given: Mapping[str, Weight], label: str, is_whole: bool) -> None:
    """Raise one error that lists every name which is missing, unknown or of the wrong spec."""
    own = program.weights
    covered = {own[name].identity for name in given if name in own}
    # A view that shares a storage without data has no old values to keep.
    empty = {own[name].storage for name in given if name in own and not own[name].has_data}
    needed = [n for n, w in own.items() if (is_whole and w.persistent) or w.storage in empty]
    unknown = [name for name in given if name not in own]
    problems = {
        "lacks": [name for name in needed if own[name].identity not in covered],
        "has no place for": unknown,
        "has another shape or dtype for": [
            f"{name}: {weight.spec}, not {own[name].spec}"
            for name, weight in given.items()
            if name in own and (str(weight.spec) != str(own[name].spec) or not own[name].is_plain)
        ],
    }
    lines = [f"It {problem} {listing(names, 4)}." for problem, names in problems.items() if names]
    if unknown and (near := did_you_mean(str(unknown[0]), own)):
        lines.append(near.strip())
    if lines:
        raise InputError(f"{label} doesn't fit the program", "\n  ".join(lines))


def _refilled(
    group: Mapping[str, Weight], given: Mapping[str, Weight], label: str
) -> dict[str, Weight]:
    """One storage's weights with new values, in the layout that the graph was traced for."""
    names = [name for name in group if name in given]
    first = group[names[0]]
    is_simple = (
        len({w.identity for w in group.values()}) == 1 and first.spec.memory_format == "contiguous"
    )
    if is_simple and first.spec.offset == 0 and len(names) == 1:
        storage = given[names[0]].storage
    else:
        storage = _scattered(group, {name: given[name] for name in names}, label)
    return {
        name: Weight(
            structs.replace(w.spec, device="cpu") if w.spec.device == "meta" else w.spec,
            storage,
            w.role,
            w.persistent,
        )
        for name, w in group.items()
    }


def _scattered(group: Mapping[str, Weight], given: Mapping[str, Weight], label: str) -> Storage:
    """A copy of the group's storage, with each given weight written through its own strides.

    Weights may overlap, so a later write can undo an earlier one. Reading all back shows that.
    """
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
            f"{label} has unlike values for weights that are tied: {listing(clashing)}",
            f"In the program, {listing(group)} are one storage. Export the new model instead.",
        )
    return storage
