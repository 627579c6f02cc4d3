"""What changed between two programs, without running either."""

import math
import re
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

from pt2kit._analysis.graph_diff import node_changes
from pt2kit._archive.blobs import Blob, elements
from pt2kit._ir.program import Program
from pt2kit._ir.sizes import Constraints
from pt2kit._ir.weights import Weight
from pt2kit._results.difference import Change, Difference

_SYMBOL = re.compile(r"\b[su]\d+\b")
_LIFTED = re.compile(r"lifted_tensor_\d+$")


def diff_programs(old: Program, new: Program) -> Difference:
    changes = [
        *_compared("signature", _signature(old), _signature(new)),
        *_compared("module", _modules(old), _modules(new)),
        *node_changes(old, new),
        *_weight_changes(_weights(old), _weights(new)),
    ]
    return Difference(not changes, tuple(changes))


def _compared(what: str, before: Mapping[str, str], after: Mapping[str, str]) -> Iterator[Change]:
    for name in {**before, **after}:
        if before.get(name) != after.get(name):
            kind = "added" if name not in before else "removed" if name not in after else "changed"
            yield Change(
                kind,
                what,
                name,
                name if what == "module" else "",
                before.get(name, ""),
                after.get(name, ""),
            )


def _signature(program: Program) -> dict[str, str]:
    """Each input, output and guard as text, with sizes numbered in order of appearance."""
    numbers: dict[str, str] = {}

    def text(item: object) -> str:
        return _SYMBOL.sub(lambda name: numbers.setdefault(name[0], f"d{len(numbers)}"), str(item))

    constraints = Constraints.of(program)
    ranges = {str(term): f"{low} to {high or 'any'}" for term, low, high in constraints.ranges}
    lines = {}
    for side, ports in (("input", program.inputs), ("output", program.outputs)):
        for port in ports:
            bounds = [
                f", {size} from {ranges[str(size)]}"
                for size in port.spec.shape
                if side == "input" and str(size) in ranges
            ]
            lines[f"{side}:{port.name}"] = text(f"{port.spec}{''.join(bounds)}")
    return lines | {f"guard {constraints.readable(guard)}": "holds" for guard in constraints.guards}


def _modules(program: Program) -> dict[str, str]:
    calls = program.calls.by_path.items()
    return {
        path: own[0].short_class + f", called {len(own)} times" * (len(own) > 1)
        for path, own in calls
    }


def _weights(program: Program) -> dict[str, Weight]:
    """Literal tensors are numbered across the model, so here each module counts its own."""
    weights: dict[str, Weight] = {}
    for name, weight in program.weights.items():
        if _LIFTED.search(name):
            stem = _LIFTED.sub("lifted_tensor_", name)
            name = next(
                stem + str(n) for n in range(len(weights) + 1) if stem + str(n) not in weights
            )
        parts = {f"{name}.{key}": part for key, part in weight.parts.items()}
        weights |= parts or {name: weight}
    return weights


def _weight_changes(before: Mapping[str, Weight], after: Mapping[str, Weight]) -> Iterator[Change]:
    for name in {**before, **after}:
        a, b, module = before.get(name), after.get(name), name.rpartition(".")[0]
        texts = [
            "" if w is None else f"{w.spec}" + " without data" * (not w.has_data) for w in (a, b)
        ]
        if a is None or b is None:
            yield Change(
                "added" if a is None else "removed", "weight", name, module, texts[0], texts[1]
            )
        elif texts[0] != texts[1] or not _same_bytes(a, b):
            measurable = a.spec.shape == b.spec.shape and all(
                w.is_plain and w.has_data for w in (a, b)
            )
            size = _distance(a, b) if measurable else (None, None)
            if texts[0] != texts[1] or size[0] != 0:
                yield Change("changed", "weight", name, module, texts[0], texts[1], *size)


def _same_bytes(a: Weight, b: Weight) -> bool:
    if a.pickled and b.pickled:
        return a.pickled.storage.view() == b.pickled.storage.view()
    if not (a.is_plain and b.is_plain and a.has_data):
        return a.live is b.live
    alike = (a.spec.stride, a.conjugate, a.negative) == (b.spec.stride, b.conjugate, b.negative)
    return alike and Blob(a.storage, [a]).has_bytes_of(Blob(b.storage, [b]))


def _distance(a: Weight, b: Weight) -> tuple[float, float]:
    """The largest change of an element, and the norm of the change over the old norm."""
    import numpy as np

    largest = change = norm = 0.0
    pending = [np.empty(0), np.empty(0)]
    for chunks in zip_longest(_numbers(a), _numbers(b), fillvalue=np.empty(0)):
        pending = [np.concatenate(pair) for pair in zip(pending, chunks, strict=True)]
        count = min(map(len, pending))
        old, new = (own[:count] for own in pending)
        pending = [own[count:] for own in pending]
        with np.errstate(all="ignore"):
            error = np.where((old == new) | (np.isnan(old) & np.isnan(new)), 0, np.abs(new - old))
            largest = max(
                largest, float(np.nan_to_num(error, nan=math.inf, posinf=math.inf).max(initial=0))
            )
            change += float(np.square(error).sum())
            norm += float(np.square(np.abs(old[np.isfinite(old)])).sum())
    return largest, math.sqrt(change / norm) if norm else math.inf


def _numbers(weight: Weight) -> Iterator[Any]:
    import ml_dtypes
    import numpy as np

    name = {"complex32": "float16"}.get(weight.spec.dtype, weight.spec.dtype)
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    for chunk in elements(weight, range(len(weight.spec.shape))):
        yield np.frombuffer(chunk, dtype).astype(complex if dtype.kind == "c" else float)
