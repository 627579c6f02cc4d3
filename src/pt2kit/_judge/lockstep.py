"""Runs two sides in step, measuring each pair as it appears and then letting go of it."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from msgspec import Struct

from pt2kit._ir.select.addresses import Address
from pt2kit._judge.outputs import pair_outputs
from pt2kit._judge.sides.protocol import Ending, Point, Side
from pt2kit._runtime.containers import Inputs
from pt2kit._runtime.executor.machine import Held
from pt2kit._runtime.metrics import Sums, Tolerance, summed
from pt2kit._runtime.tensors import overlaps
from pt2kit._torch.modes import seed_generators, write_count


class Key(Struct, frozen=True):
    """One compared tensor: the `position`th at the reference's `point`. Or an output or state."""

    step: int
    kind: str
    point: Point
    position: int = 0

    @property
    def address(self) -> Address:
        site = Address.parse(self.point.address)
        return site.port("in" if self.point.is_input else "out", self.position)


def output_key(name: str, step: int = 0) -> Key:
    return Key(step, "output", Point(str(Address("output", name))))


class Pairing(Struct, frozen=True):
    """For each of the candidate's sites, the reference's whose result it should have.

    `entries` has the one whose inputs it should have, which differs where two calls were folded.
    """

    results: Mapping[str, str] = {}
    entries: Mapping[str, str] = {}


class Lockstep:
    """Makes calls on both sides, which carry their state from one to the next.

    When `corrected`, the candidate goes on with the reference's tensor after each pair. Every error
    is then its own, and none is inherited. With `by_shape`, a module's lone result that has another
    shape counts too; otherwise the two are taken to lay it out differently. With `merges`, the sums
    are fit to be added up. `on_error` is shown each pair that isn't equal.
    """

    def __init__(
        self,
        reference: Side,
        candidate: Side,
        pairing: Pairing,
        tolerance: Tolerance,
        *,
        corrected: bool = False,
        by_shape: bool = False,
        merges: bool = False,
        on_error: Callable[[Key, torch.Tensor, torch.Tensor], None] | None = None,
    ) -> None:
        self.found: dict[Key, Sums] = {}  # in order of execution
        self._tables = {False: pairing.results, True: pairing.entries if corrected else {}}
        self._reference = reference.player({a for t in self._tables.values() for a in t.values()})
        self._candidate = candidate.player(set(pairing.results))
        self._is_random = reference.is_random or candidate.is_random
        self._takes_any_shape = candidate.takes_any_shape
        self._tolerance = tolerance
        self._corrected = corrected
        self._by_shape = by_shape
        self._merges = merges
        self._on_error = on_error
        self._step = 0
        self._wanted: set[Point] = set()
        self._seen: dict[Point, list[Held]] = {}
        self._ending: Ending | None = None
        self._stream: Iterator[Ending | None] = iter(())
        self._last: tuple[Any, ...] = ()
        # The corrections that had to be rounded. The newest is held, as a copy of it may follow.
        self._rounded: list[weakref.ref[torch.Tensor]] = []
        self._newest: torch.Tensor | None = None

    def run(self, call: Inputs, step: int = 0) -> tuple[Ending, Ending]:
        """Gives how the reference and the candidate end. Only a corrected run measures that."""
        self._step, self._ending, self._seen = step, None, {}
        self._wanted = {Point(a, side) for side, t in self._tables.items() for a in t.values()}
        self._stream = self._reference.stream(call, self._seen)
        if self._is_random:  # Both must draw the same numbers, so they can't take turns.
            seed_generators(step)
            self._advance(None)
            seed_generators(step)
        own = self._candidate.play(call, self._visit)
        self._advance(None)
        assert self._ending is not None
        theirs, self._ending = self._ending, None
        if self._corrected:
            self._compare_endings(theirs, own)
        return theirs, own

    def _advance(self, point: Point | None) -> None:
        """Run the reference until it has shown the point, or to its end."""
        while self._ending is None and point not in self._seen:
            self._ending = next(self._stream)
            for unwanted in self._seen.keys() - self._wanted:
                del self._seen[unwanted]

    def _visit(self, own: Point, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        point = Point(self._tables[own.is_input].get(own.address, ""), own.is_input)
        if point not in self._wanted:
            return tensors
        self._advance(point)
        self._wanted.discard(point)
        theirs = [held.tensor for held in self._seen.pop(point, ())]
        matches = self._matches(theirs, tensors)
        is_lone = len(theirs) == len(tensors) == 1 and not point.is_input
        if self._by_shape and is_lone and not matches:
            matches = [(0, 0, self._measure(theirs[0], tensors[0]))]
        results = list(tensors)
        for position, index, sums in matches:
            key = Key(self._step, "activation", point, position)
            if self._rounded and not sums.is_exact:
                sums = self._own_error(theirs[position], tensors[index])
            self.found[key] = sums
            if self._on_error and not sums.is_exact:
                self._on_error(key, theirs[position], tensors[index])
            if self._corrected and not sums.is_exact:
                results[index] = self._correction(theirs[position], tensors[index], sums)
        return results

    def _correction(self, right: torch.Tensor, own: torch.Tensor, sums: Sums) -> torch.Tensor:
        """The reference's values, laid out as the candidate's later views expect."""
        if sums.problem or overlaps(own) or own.layout is not torch.strided:
            return right.to(own.device, copy=True) if self._takes_any_shape else own
        correction = own.new_empty_strided(own.shape, own.stride()).copy_(right)
        if own.dtype != right.dtype:
            self._newest = correction
            self._rounded = [held for held in self._rounded if held() is not None]
            self._rounded.append(weakref.ref(correction))
        return correction

    def _own_error(self, right: torch.Tensor, own: torch.Tensor) -> Sums:
        """There is none if the tensor is off only by the rounding of an earlier correction.

        That error is ours. A module that hands its input on, as a dropout does, adds nothing.
        """
        may_be_rounded = self._rounded and own.dtype != right.dtype and own.layout is torch.strided
        if may_be_rounded and torch.equal(own, right.to(own)):
            alive = (tensor for held in self._rounded if (tensor := held()) is not None)
            if any(torch.equal(own.flatten(), tensor.flatten().to(own)) for tensor in alive):
                return self._measure(right, right)
        return self._measure(right, own)

    def _matches(
        self, theirs: list[torch.Tensor], own: list[torch.Tensor]
    ) -> list[tuple[int, int, Sums]]:
        """A file rarely has the order of a call's tensors, so each goes with the most like it."""
        options = [
            (position, index, self._measure(a, b))
            for position, a in enumerate(theirs)
            for index, b in enumerate(own)
            if a.shape == b.shape and a.is_floating_point() == b.is_floating_point()
        ]
        matches: list[tuple[int, int, Sums]] = []
        for option in sorted(options, key=lambda item: (-item[2].sqnr, abs(item[0] - item[1]))):
            if not any(option[0] == match[0] or option[1] == match[1] for match in matches):
                matches.append(option)
        return sorted(matches, key=lambda match: match[0])

    def _measure(self, theirs: torch.Tensor, own: torch.Tensor) -> Sums:
        """A module often returns what its last child did, and that is measured once."""
        stamp = (write_count(theirs), write_count(own))
        last = self._last
        if not (last and last[0]() is theirs and last[1]() is own and last[2] == stamp):
            sums = summed(theirs, own, self._tolerance, merges=self._merges)
            self._last = (weakref.ref(theirs), weakref.ref(own), stamp, sums)
        measured: Sums = self._last[3]
        return measured

    def _compare_endings(self, theirs: Ending, own: Ending) -> None:
        for pair in pair_outputs(theirs, own, self._measure):
            self.found[output_key(pair.name, self._step)] = pair.sums(self._own_error)
        for address in filter(own.state.__contains__, theirs.state):
            sums = self._measure(theirs.state[address], own.state[address])
            self.found[Key(self._step, "state", Point(address))] = sums
            if not (sums.is_exact or sums.problem):
                own.state[address].copy_(theirs.state[address])
