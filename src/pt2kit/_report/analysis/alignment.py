"""Pairs the module calls of two versions of a model, or else the values of their graphs."""

import json
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any

from msgspec import Struct

from pt2kit._ir.calls.boundary import outputs_of
from pt2kit._ir.graph.aliasing import PASS_THROUGH, VIEWS
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.program import Program
from pt2kit._ir.select.addresses import Address, value_address

_DEEPEST_WRAPPER = 4


class Site(Struct, frozen=True):
    """A module call, or a value, on one side of a comparison.

    `folds_into` is the batch norm that alone reads its result, and that a quantiser may absorb.
    """

    address: str
    class_name: str = ""
    depth: int = 0
    folds_into: str | None = None


def sites_of(program: Program) -> list[Site]:
    """In the order in which they return."""
    calls, flow = program.calls, program.flow
    places = []
    for call in sorted(calls.all, key=lambda call: (call.steps[-1].index, -call.depth)):
        users = [user for value in outputs_of(program, call).values for user in flow.users[value]]
        users = [user for user in users if user.defines]
        norm = (
            calls.owners[users[0].index]
            if len(users) == 1 and "batch_norm" in users[0].node.op
            else None
        )
        folds = norm is not None and not call.children and not norm.children
        places.append(
            Site(
                call.address, call.short_class, call.depth, norm.address if norm and folds else None
            )
        )
    return places


def pair_sites(reference: Sequence[Site], candidate: Sequence[Site]) -> dict[str, str]:
    """The reference's address for each of the candidate's that has one."""
    reference, candidate = (
        [p for p in side if Address.parse(p.address).kind == "module"]
        for side in (reference, candidate)
    )
    pairs = _by_name(reference, candidate)
    taken = set(pairs.values())
    left = [place for place in reference if place.address not in taken]
    right = [place for place in candidate if place.address not in pairs]
    pairs |= _by_class(left, right, renamed_all=not pairs)
    taken = set(pairs.values())
    folds = {
        place.address: place.folds_into
        for place in reference
        if place.folds_into not in (None, *taken)
    }
    kept = {place.address for place in candidate if place.folds_into}
    return {
        own: theirs if own in kept else folds.get(theirs) or theirs for own, theirs in pairs.items()
    }


def _by_name(reference: Sequence[Site], candidate: Sequence[Site]) -> dict[str, str]:
    """By address, after dropping the prefix that a wrapper adds on one side or on each."""

    def tails(places: Sequence[Site]) -> dict[str, dict[str, Site]]:
        found: dict[str, dict[str, Site]] = {}
        for place in places:
            parts = place.address.split(".")
            for length in range(min(len(parts), _DEEPEST_WRAPPER)):
                found.setdefault(".".join(parts[:length]), {})[".".join(parts[length:])] = place
        # A wrapper holds most of the model, so that one block is never taken for another.
        return {
            prefix: own
            for prefix, own in found.items()
            if 2 * len(own) >= len(places) - _DEEPEST_WRAPPER
        }

    best: tuple[int, int] = (0, 0)
    pairs: dict[str, str] = {}
    theirs = tails(reference)
    for prefix, own in tails(candidate).items():
        for other_prefix, other in theirs.items():
            shared = own.keys() & other.keys()
            alike = sum(own[tail].class_name == other[tail].class_name for tail in shared)
            score = (len(shared) + alike, -len(prefix) - len(other_prefix))
            if shared and score > best:
                best, pairs = score, {own[tail].address: other[tail].address for tail in shared}
    return pairs


def _by_class(
    reference: Sequence[Site], candidate: Sequence[Site], renamed_all: bool
) -> dict[str, str]:
    """Renamed modules, by their classes in order. A few strays must match exactly."""
    left, right = ([place.class_name for place in side] for side in (reference, candidate))
    if not renamed_all and left != right:
        return {}
    blocks = SequenceMatcher(None, left, right, autojunk=False).get_matching_blocks()
    spans = ((i + k, j + k) for i, j, size in blocks for k in range(size))
    return {candidate[j].address: reference[i].address for i, j in spans if left[i]}


def pair_values(reference: Program, candidate: Program) -> dict[str, str]:
    """For graphs without modules: by the node that each came from, and then by operator."""
    left, right = (
        [s for s in p.flow.root.steps if _computes(p, s)] for p in (reference, candidate)
    )
    by_name = {step.node.name or step.name: step for step in left}
    pairs: dict[str, str] = {}
    for step in right:  # Of the nodes that one was decomposed into, the last gives its result.
        origins = (
            by_name[name]
            for name, op in _origins(step)
            if name in by_name and by_name[name].node.op in op
        )
        origin = next(origins, None)
        if origin and _shape(reference, origin) == _shape(candidate, step):
            pairs[origin.name] = step.name
    if not pairs:
        keys = [
            [(s.node.op.rstrip("_"), _shape(p, s)) for s in steps]
            for p, steps in ((reference, left), (candidate, right))
        ]
        same_length = [shape for _, shape in keys[0]] == [shape for _, shape in keys[1]]
        matcher = SequenceMatcher(None, keys[0], keys[1], autojunk=False)
        blocks = [(0, 0, len(left))] if same_length else matcher.get_matching_blocks()
        pairs = {left[i + k].name: right[j + k].name for i, j, size in blocks for k in range(size)}
    return {value_address(own): value_address(theirs) for theirs, own in pairs.items()}


def _computes(program: Program, step: Step) -> bool:
    is_view = step.node.op in VIEWS or step.node.op in PASS_THROUGH
    return bool(step.defines) and not is_view and program.flow.is_tensor(step.name)


def _shape(program: Program, step: Step) -> tuple[object, ...]:
    return tuple(size if type(size) is int else None for size in program.flow.spec(step.name).shape)


def _origins(step: Step) -> Iterator[tuple[str, str]]:
    try:
        pending: Any = json.loads(step.node.metadata.get("from_node", "[]"))
    except (ValueError, RecursionError):
        return
    while isinstance(pending, list) and pending and isinstance(pending[0], dict):
        yield str(pending[0].get("name")), str(pending[0].get("target"))
        pending = pending[0].get("from_node")
