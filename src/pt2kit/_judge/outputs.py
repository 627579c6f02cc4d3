"""Pairs two sides' outputs. One that is lost, extra, None or reshaped is a failure."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from msgspec import Struct

from pt2kit._ir.program import output_places
from pt2kit._judge.sides.protocol import Ending
from pt2kit._runtime.metrics import Sums
from pt2kit._runtime.tensors import from_numpy
from pt2kit._torch.pytree import keyed_children

Measure = Callable[[torch.Tensor, torch.Tensor], Sums]
_NUMBER = int | float | complex


class OutputPair(Struct):
    """`name` is the reference's, unless only the candidate has a name for the output.

    `partner` is always the candidate's name, and `origin` the reference's where that isn't `name`.
    """

    name: str
    partner: str
    reference: Any
    candidate: Any
    problem: str = ""
    origin: str = ""

    def sums(self, measure: Measure) -> Sums:
        a, b = self.reference, self.candidate
        if self.problem:
            return Sums(problem=self.problem)
        if isinstance(a, str) or isinstance(b, str):
            is_same = isinstance(a, str) and isinstance(b, str) and a == b
            return Sums(elements=1) if is_same else Sums(problem=f"is {b!r:.40}, not {a!r:.40}")
        return measure(as_tensor(a), as_tensor(b))


def as_tensor(value: object) -> torch.Tensor:
    return torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)


def named_leaves(result: object) -> dict[str, Any]:
    """What a model or a runtime returned, by place, as a program names its outputs."""
    paths, leaves = [], []
    for path, leaf in _walk(result, ()):
        paths.append(path)
        is_array = not isinstance(leaf, torch.Tensor) and hasattr(leaf, "__array__")
        leaves.append(from_numpy(np.asarray(leaf)) if is_array else leaf)
    return dict(zip(output_places(paths), leaves, strict=True))


def _walk(value: object, path: tuple[object, ...]) -> Iterator[tuple[tuple[object, ...], object]]:
    children = keyed_children(value)
    if children is None and isinstance(value, Mapping):  # A runtime's own kind of mapping.
        children = list(value.items())
    if children is None:
        yield path, value
    for key, child in children or ():
        yield from _walk(child, (*path, key))


def is_comparable(value: object) -> bool:
    """Whether it is a tensor or a plain value, and not an object that we can't see into."""
    return value is None or isinstance(value, torch.Tensor | _NUMBER | str)


def pair_outputs(reference: Ending, candidate: Ending, measure: Measure) -> list[OutputPair]:
    """Mappings pair by key, and sequences by position.

    A runtime often returns a flat list, without the Nones, and some put the inputs that the program
    wrote to beside the results. So lists of unequal length are paired by what the tensors hold.
    """
    theirs, own = (
        {name: value for name, value in side.outputs.items() if is_comparable(value)}
        for side in (reference, candidate)
    )
    partners = _by_name(reference, candidate, theirs, own)
    if reference.is_partial or candidate.is_partial:
        return [OutputPair(a, b, theirs[a], own[b]) for a, b in partners.items()]
    if not partners:
        partners = _by_position(theirs, own, measure)
    pairs = []
    for name, value in theirs.items():
        partner = partners.get(name)
        other = None if partner is None else own[partner]
        label = partner if partner and _is_position(name) and not _is_position(partner) else name
        if value is not None and other is None:
            problem = "is missing from the candidate" if partner is None else "is None"
            pairs.append(OutputPair(label, partner or name, value, None, problem))
        elif value is None and other is not None:
            pairs.append(OutputPair(label, partner or name, None, other, "should be None"))
        elif value is not None:
            pairs.append(OutputPair(label, partner or name, value, other, origin=name))
    taken = set(partners.values())
    for name, value in own.items():
        if name not in taken and value is not None and not _is_state(value, reference, measure):
            pairs.append(OutputPair(name, name, None, value, "is only in the candidate"))
    return pairs


def _is_position(name: str) -> bool:
    return name == "output" or all(part.isdecimal() for part in name.split("."))


def _by_name(
    reference: Ending, candidate: Ending, theirs: Mapping[str, object], own: Mapping[str, object]
) -> dict[str, str]:
    """The outputs that have a name in common, or had one before a rename. Empty if names fail."""
    places = {candidate.places.get(name, name): name for name in own}
    partners = {name: name for name in theirs if name in own}
    for name in theirs:
        twin = places.get(reference.places.get(name, name))
        if name not in partners and twin is not None and twin not in partners:
            partners[name] = twin
    is_partial = reference.is_partial or candidate.is_partial
    # Positions shift when an output comes or goes, so they count only if all of them match.
    if all(map(_is_position, partners)) and not is_partial:
        return partners if len(partners) == len(theirs) == len(own) else {}
    return partners


def _by_position(
    theirs: Mapping[str, object], own: Mapping[str, object], measure: Measure
) -> dict[str, str]:
    if len(theirs) == len(own):
        return dict(zip(theirs, own, strict=True))
    left, right = (
        [name for name, value in side.items() if value is not None] for side in (theirs, own)
    )
    if len(left) == len(right):
        return dict(zip(left, right, strict=True))

    def likeness(pair: tuple[str, str]) -> float:
        return OutputPair(*pair, theirs[pair[0]], own[pair[1]]).sums(measure).sqnr

    # The best order-keeping pairing of the shorter list, built up one output at a time.
    best: list[list[tuple[int, float, tuple[tuple[str, str], ...]]]] = [
        [(0, 0.0, ())] * (len(right) + 1)
    ]
    for name in left:
        row = [best[-1][0]]
        for column, other in enumerate(right):
            count, score, pairs = best[-1][column]
            gain = max(-_BEST_SQNR, min(_BEST_SQNR, likeness((name, other))))
            paired = (count + 1, score + gain, (*pairs, (name, other)))
            row.append(max(row[-1], best[-1][column + 1], paired, key=lambda entry: entry[:2]))
        best.append(row)
    return dict(best[-1][-1][2])


_BEST_SQNR = 200.0


def _is_state(value: object, reference: Ending, measure: Measure) -> bool:
    """Whether an extra output is just an input or a buffer as the call left it."""
    return isinstance(value, torch.Tensor) and any(
        not (sums := measure(state, value)).problem and not sums.mismatched
        for state in reference.state.values()
    )
