"""Runs two sides in step, measuring each pair as it appears and then letting go of it."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from msgspec import Struct

from pt2kit._compare.sides.protocol import Arguments, Ending, Player, Point, Side
from pt2kit._observe.metrics import Tolerance, measure
from pt2kit._results.comparison import Errors
from pt2kit._runtime.state import Held
from pt2kit._runtime.tensors import overlaps
from pt2kit._torch.memory import version

MISSHAPEN = Errors(False, float("inf"), float("inf"), 0.0, float("-inf"), 0, 0, 0)


class Key(Struct, frozen=True):
    """One compared tensor: the `position`th at the reference's `point`. Or an output or state."""

    step: int
    kind: str
    point: Point
    position: int = 0


def run_in_step(
    reference: Side,
    candidate: Side,
    pairs: Mapping[str, str],
    calls: Sequence[Arguments],
    tolerance: Tolerance,
    *,
    corrected: bool = False,
    entries: Mapping[str, str] | None = None,
) -> dict[Key, Errors]:
    """The errors in order of execution. `entries` pairs the places whose inputs are compared too.

    When `corrected`, the candidate goes on with the reference's tensor after each pair. Every
    error is then its own, and none is inherited.
    """
    entries = entries or {}
    found: dict[Key, Errors] = {}
    theirs = reference.player({*pairs.values(), *entries.values()})
    own = candidate.player(set(pairs))
    for step, call in enumerate(calls):
        one = _Step(step, pairs, entries, tolerance, corrected, found)
        one.run(theirs, own, call, buffered=reference.is_random or candidate.is_random)
    return found


class _Step:
    def __init__(
        self,
        step: int,
        pairs: Mapping[str, str],
        entries: Mapping[str, str],
        tolerance: Tolerance,
        corrected: bool,
        found: dict[Key, Errors],
    ) -> None:
        self._step = step
        self._tables = {False: pairs, True: entries}
        self._wanted = {
            Point(a, side) for side, table in self._tables.items() for a in table.values()
        }
        self._tolerance = tolerance
        self._corrected = corrected
        self._found = found
        self._seen: dict[Point, list[Held]] = {}
        self._ending: Ending | None = None
        self._stream: Iterator[Ending | None] = iter(())
        self._last: tuple[Any, ...] = ()

    def run(self, reference: Player, candidate: Player, call: Arguments, buffered: bool) -> None:
        self._stream = reference.stream(call, self._seen)
        if buffered:  # Both draw the same random numbers, so they can't take turns.
            torch.manual_seed(self._step)
            self._advance(None)
            torch.manual_seed(self._step)
        ending = candidate.play(call, self._visit)
        self._advance(None)
        assert self._ending is not None
        self._compare_outputs(self._ending.outputs, ending.outputs)
        for address in filter(ending.state.__contains__, self._ending.state):
            theirs, own = self._ending.state[address], ending.state[address]
            errors = self._found[Key(self._step, "state", Point(address))] = self._measure(
                theirs, own
            )
            if self._corrected and theirs.shape == own.shape and errors.max_abs:
                own.copy_(theirs)

    def _advance(self, point: Point | None) -> None:
        while self._ending is None and point not in self._seen:
            self._ending = next(self._stream)
            for unwanted in self._seen.keys() - self._wanted:
                del self._seen[unwanted]

    def _visit(self, own: Point, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        address = self._tables[own.is_input].get(own.address)
        point = Point(address or "", own.is_input)
        if point not in self._wanted:
            return tensors
        self._advance(point)
        self._wanted.discard(point)
        theirs = [held.tensor for held in self._seen.pop(point, ())]
        results = list(tensors)
        for position, index, errors in self._matches(theirs, tensors):
            self._found[Key(self._step, "activation", point, position)] = errors
            if self._corrected and errors.max_abs and not overlaps(tensors[index]):
                like = tensors[index]
                results[index] = like.new_empty_strided(like.shape, like.stride()).copy_(
                    theirs[position]
                )
        return results

    def _matches(
        self, theirs: list[torch.Tensor], own: list[torch.Tensor]
    ) -> list[tuple[int, int, Errors]]:
        """A file rarely has the order of a call's tensors, so each goes with the most like it."""
        options = [
            (position, index, self._measure(a, b))
            for position, a in enumerate(theirs)
            for index, b in enumerate(own)
            if a.shape == b.shape and a.is_floating_point() == b.is_floating_point()
        ]
        matches: list[tuple[int, int, Errors]] = []
        for option in sorted(options, key=lambda item: (-item[2].sqnr, abs(item[0] - item[1]))):
            if not any(option[0] == match[0] or option[1] == match[1] for match in matches):
                matches.append(option)
        return sorted(matches, key=lambda match: match[0])

    def _measure(self, theirs: torch.Tensor, own: torch.Tensor) -> Errors:
        """A module often returns what its last child did, and that is measured once."""
        if theirs.shape != own.shape:
            return MISSHAPEN
        stamp = (version(theirs), version(own))
        if (
            self._last
            and self._last[0]() is theirs
            and self._last[1]() is own
            and self._last[2] == stamp
        ):
            errors: Errors = self._last[3]
            return errors
        errors = measure(theirs, own, self._tolerance)
        self._last = (weakref.ref(theirs), weakref.ref(own), stamp, errors)
        return errors

    def _compare_outputs(self, theirs: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        named = [{k: v for k, v in side.items() if v is not None} for side in (theirs, own)]
        shared = [name for name in named[0] if name in named[1]]
        by_name = len(shared) == min(map(len, named))
        for name, other in (
            zip(shared, shared, strict=True) if by_name else zip(*named, strict=False)
        ):
            a, b = named[0][name], named[1][other]
            if isinstance(a, str) or isinstance(b, str):
                continue
            label = other if name.isdecimal() and len(theirs) == len(own) else name
            self._found[Key(self._step, "output", Point(f"output:{label}"))] = self._measure(
                torch.as_tensor(a), torch.as_tensor(b)
            )
