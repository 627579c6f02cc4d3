"""The weights that differ between two programs, and by how much."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from pt2kit._archive.blobs import Blob, elements
from pt2kit._archive.container import Member
from pt2kit._archive.pickles import Persistent, Record, read_pickle
from pt2kit._archive.torch_save import find_pickle
from pt2kit._ir.graph.state import layout_sensitive_weights, mutated_weights
from pt2kit._ir.program import Program
from pt2kit._ir.weights import Pickled, Storage, Weight
from pt2kit._report.results.archives import Change

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


_LIFTED = re.compile(r"lifted_tensor_\d+$")


def steady_names(program: Program) -> dict[str, str]:
    """Each weight's own name, by one under which each module counts its own literal tensors.

    Export numbers them across the model, so that one more would rename all that follow.
    """
    counts: Counter[str] = Counter()
    names = {}
    for name in program.weights:
        stem = _LIFTED.sub("lifted_tensor_", name)
        names[name if stem == name else f"{stem}{counts[stem]}"] = name
        counts[stem] += 1
    return names


def weight_changes(old: Program, new: Program) -> Iterator[Change]:
    before, after = steady_names(old), steady_names(new)
    traits = _traits(old), _traits(new)
    visible = layout_sensitive_weights(old)
    for name in {**before, **after}:
        a = old.weights[before[name]] if name in before else None
        b = new.weights[after[name]] if name in after else None
        changes = list(_in_data(name, a, b))
        yield from changes
        if a is None or b is None or changes:
            continue
        ours, theirs = traits[0][before[name]], traits[1][after[name]]
        if ours != theirs:
            was, now = (", ".join([str(a.spec), *own]) for own in (ours, theirs))
            yield _change(name, "changed", was, now)
        elif before[name] in visible and not _same_storage(a.storage, b.storage):
            yield _change(name, "changed", str(a.spec), f"{b.spec}, with other values around it")


def _traits(program: Program) -> dict[str, list[str]]:
    """What decides each weight's effect, beside its values."""
    visible = layout_sensitive_weights(program)
    written = {
        program.weights[n].storage for n in mutated_weights(program) & program.weights.keys()
    }
    first: dict[Storage, tuple[str, Weight]] = {}
    traits: dict[str, list[str]] = {}
    for name, own in sorted(steady_names(program).items()):
        weight = program.weights[own]
        traits[own] = ["trainable"] if weight.spec.requires_grad else []
        if own in visible:
            traits[own].append(f"strides {weight.spec.stride} from {weight.spec.storage_offset}")
        if weight.storage in written:
            owner, other = first.setdefault(weight.storage, (name, weight))
            if owner != name:
                distance = weight.spec.offset - other.spec.offset
                place = f"at {distance} with strides {weight.spec.stride}"
                traits[own].append(f"in the memory of {owner!r} {place}")
    return traits


def _change(
    name: str,
    kind: str,
    before: str,
    after: str,
    max_abs: float | None = None,
    relative: float | None = None,
) -> Change:
    module = name.rpartition(".")[0]
    return Change(
        kind=kind,
        what="weight",
        name=name,
        module=module,
        before=before,
        after=after,
        max_abs=max_abs,
        relative=relative,
    )


def _in_data(name: str, a: Weight | None, b: Weight | None) -> Iterator[Change]:
    """A tensor subclass is compared by its inner tensors, and then by the rest of its pickle."""
    ours, theirs = _pieces(name, a), _pieces(name, b)
    if ours.keys() | theirs.keys() != {name}:
        changes = [
            change
            for piece in {**ours, **theirs}
            for change in (_in_one if piece == name else _in_data)(
                piece, ours.get(piece), theirs.get(piece)
            )
        ]
        yield from changes
        if changes:
            return
    yield from _in_one(name, a, b)


def _pieces(name: str, weight: Weight | None) -> dict[str, Weight]:
    if weight is None:
        return {}
    return {f"{name}.{key}": part for key, part in weight.parts.items()} or {name: weight}


def _in_one(name: str, a: Weight | None, b: Weight | None) -> Iterator[Change]:
    before, after = _text(a), _text(b)
    if a is None or b is None:
        yield _change(name, "added" if a is None else "removed", before, after)
    elif before != after or not _same_bytes(a, b):
        if a.spec.shape != b.spec.shape or not all(w.is_plain and w.has_data for w in (a, b)):
            yield _change(name, "changed", before, after)
            return
        differs, largest, relative = _distance(a, b)
        if differs or before != after:
            yield _change(name, "changed", before, after, largest, relative)


def _text(weight: Weight | None) -> str:
    if weight is None:
        return ""
    return str(weight.spec) if weight.has_data else f"{weight.spec} without data"


def _same_bytes(a: Weight, b: Weight) -> bool:
    if a.pickled and b.pickled:
        return _same_object(a.pickled, b.pickled)
    if not (a.is_plain and b.is_plain):
        return a.live is not None and a.live is b.live
    if not a.has_data:
        return True
    alike = (a.spec.stride, a.conjugate, a.negative) == (b.spec.stride, b.conjugate, b.negative)
    return alike and Blob(a.storage, [a]).has_bytes_of(Blob(b.storage, [b]))


def _same_storage(a: Storage, b: Storage) -> bool:
    return Blob(a, [], whole=True).has_bytes_of(Blob(b, [], whole=True))


def _same_object(a: Pickled, b: Pickled) -> bool:
    if a.key == b.key and _same_storage(a.storage, b.storage):
        return True

    return a.format == b.format == "torch" and same_content(a, b)


def _distance(a: Weight, b: Weight) -> tuple[bool, float, float]:
    """Whether an element differs, the largest change, and the change's norm over the old norm."""
    import numpy as np

    differs = False
    largest = change = norm = 0.0
    for old, new in _in_step(a, b):
        with np.errstate(all="ignore"):
            if old.dtype == new.dtype and old.dtype.kind in "iu":
                # Floats can't tell large integers apart. This difference wraps to the exact one.
                high, low = np.maximum(old, new), np.minimum(old, new)
                error = (high.astype(np.uint64) - low.astype(np.uint64)).astype(float)
                old = old.astype(float)
            else:
                wide = complex if "c" in (old.dtype.kind, new.dtype.kind) else float
                old, new = old.astype(wide), new.astype(wide)
                both_nan = np.isnan(old) & np.isnan(new)
                error = np.where((old == new) | both_nan, 0, np.abs(new - old))
                # Dividing by a zero shows its sign.
                signs = [np.signbit(own[~both_nan].view(float)) for own in (old, new)]
                differs |= not np.array_equal(*signs)
            bounded = np.nan_to_num(error, nan=math.inf, posinf=math.inf)
            largest = max(largest, float(bounded.max(initial=0)))
            change += float(np.square(error).sum())
            norm += float(np.square(np.abs(old[np.isfinite(old)])).sum())
    if not norm:
        return differs or largest > 0, largest, math.inf if largest else 0.0
    return differs or largest > 0, largest, math.sqrt(change / norm)


def _in_step(a: Weight, b: Weight) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Both weights' elements in chunks of equal length."""
    import numpy as np

    pending: list[NDArray[Any] | None] = [None, None]
    for chunks in zip_longest(_numbers(a), _numbers(b)):
        old, new = (
            np.concatenate([part for part in pair if part is not None])
            for pair in zip(pending, chunks, strict=True)
        )
        count = min(len(old), len(new))
        yield old[:count], new[:count]
        pending = [old[count:], new[count:]]


def _numbers(weight: Weight) -> Iterator[np.ndarray]:
    import ml_dtypes
    import numpy as np

    name = {"complex32": "float16"}.get(weight.spec.dtype, weight.spec.dtype)
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    for chunk in elements(weight, range(len(weight.spec.shape))):
        numbers = np.frombuffer(chunk, dtype)
        yield numbers.astype(float).view(complex) if name != weight.spec.dtype else numbers


def same_content(first: Pickled, second: Pickled) -> bool:
    """Their bytes may still differ, in a file's serial number or in how storages are numbered."""
    (ours, our_blobs), (theirs, their_blobs) = _content(first), _content(second)
    pending = [(ours, theirs)]
    seen: set[tuple[int, int]] = set()  # A pickle can hold one object many times, or in a cycle.
    while pending:
        a, b = pending.pop()
        if (id(a), id(b)) in seen:
            continue
        seen.add((id(a), id(b)))
        match a, b:
            case Persistent((_, kind, str(key), *_)), Persistent((_, other_kind, str(other), *_)):
                if key not in our_blobs or other not in their_blobs:
                    return False
                if bytes(our_blobs[key].view()) != bytes(their_blobs[other].view()):
                    return False
                pending.append((kind, other_kind))
            case Record(), Record() if a.maker == b.maker:
                pending += [(a.args, b.args), (a.state, b.state)]
                pending += [(a.pairs, b.pairs), (a.items, b.items)]
            case (list() | tuple(), list() | tuple()):
                if len(a) != len(b):
                    return False
                pending += zip(a, b, strict=True)
            case float(), float() if a.hex() == b.hex():  # NaN is the same as NaN here.
                continue
            case _ if isinstance(a, float) or a != b:
                return False
    return True


def _content(pickled: Pickled) -> tuple[object, Mapping[str, Member]]:
    data, blobs = find_pickle(pickled.storage)
    value = read_pickle(data)
    if pickled.key is not None and isinstance(value, Record):
        value = value.fields().get(pickled.key)
    return value, blobs
