"""What a program with a freed size must give, worked out with the original at its one size."""

from abc import abstractmethod
from collections.abc import Collection, Mapping

import torch

from pt2kit._ir.program import Program
from pt2kit._judge.input_space import call_of
from pt2kit._judge.sides.program import ProgramSide
from pt2kit._judge.sides.protocol import Ending, Player, Side, Visit, unvisited
from pt2kit._judge.trial_inputs import stretched
from pt2kit._report.analysis.precision import Precision
from pt2kit._runtime.axes.rules import Position
from pt2kit._runtime.axes.tracking import Tracked
from pt2kit._runtime.containers import Inputs
from pt2kit._runtime.masks import Mask, padding_masks

_MOST_LANES = 5


class FreedReference(Side):
    """It takes what `freed` does. `axes` gives the freed axis of each input, by its position."""

    engine = "eager"  # Its signature's graph isn't what it runs.

    def __init__(self, original: Program, freed: Program, axes: Mapping[int, int]) -> None:
        self.original, self._freed = ProgramSide(original), ProgramSide(freed)
        self.signature, self.device_type = freed, self.original.device_type
        self.axes = axes
        first, axis = next(iter(axes.items()))
        self.symbol = freed.inputs[first].spec.shape[axis]
        size = original.inputs[first].spec.shape[axis]
        assert isinstance(size, int)
        self.size = size

    def precisions(self, call: Inputs) -> Mapping[str, Precision]:
        return self.original.precisions(call)

    def player(self, addresses: Collection[str]) -> Player:
        return _Lanes(self)

    def split(self, call: Inputs) -> tuple[list[list[object]], int]:
        """The flat inputs of each run of the original, and the size that the call has."""
        leaves = self._freed.leaves(call)
        first, axis = next(iter(self.axes.items()))
        given = leaves[first].shape[axis]
        lanes = [list(leaves) for _ in range(0, given, self.size)]
        for place, axis in self.axes.items():
            shape = list(leaves[place].shape)
            shape[axis] = len(lanes) * self.size
            filled = self._filled(place, stretched(leaves[place], tuple(shape)), given)
            for lane, piece in zip(lanes, filled.split(self.size, axis), strict=True):
                lane[place] = piece.contiguous()
        return lanes, given

    def _filled(self, place: int, tensor: torch.Tensor, given: int) -> torch.Tensor:
        """An input whose slices beyond the `given` ones are repeats."""
        return tensor

    @abstractmethod
    def joined(self, name: str, parts: list[torch.Tensor], given: int) -> torch.Tensor:
        """One output of all the runs, less what only filled them."""


class RowByRow(FreedReference):
    """The original on one lane of the batch after another."""

    def __init__(
        self, original: Program, freed: Program, axes: Mapping[int, int], tracked: Tracked
    ) -> None:
        super().__init__(original, freed, axes)
        least = freed.ranges[str(self.symbol)][0] or 1
        self.size_limits = {str(self.symbol): least + _MOST_LANES * self.size}
        self._positions: dict[str, Position] = {}
        for name, operand in original.user_outputs.items():
            for value in original.flow.root.resolve([operand]):
                if (mark := tracked.marks.get(value)) and mark.positions:
                    self._positions[name] = mark.positions[0]

    def joined(self, name: str, parts: list[torch.Tensor], given: int) -> torch.Tensor:
        if name not in self._positions:
            return parts[0]
        axis, outer = self._positions[name].axis, self._positions[name].outer
        split = [part.unflatten(axis, (outer, self.size, -1)) for part in parts]
        return torch.cat(split, axis + 1).narrow(axis + 1, 0, given).flatten(axis, axis + 2)


class Padded(FreedReference):
    """The original on the inputs padded to its length, which its masks then hide."""

    def _filled(self, place: int, tensor: torch.Tensor, given: int) -> torch.Tensor:
        mask = masks_by_position(self.original.program).get(place)
        if mask is None:
            return tensor
        real = mask.real(tensor)
        real.narrow(self.axes[place], given, self.size - given).fill_(False)
        values: torch.Tensor = mask.values(real, tensor.dtype)
        return values

    def joined(self, name: str, parts: list[torch.Tensor], given: int) -> torch.Tensor:
        (result,), freed = parts, self._freed.program
        for axis, size in enumerate(freed.graph.spec_of(freed.user_outputs[name]).shape):
            if str(size) == str(self.symbol):
                result = result.narrow(axis, 0, given)
        return result


class _Lanes(Player):
    """Each lane keeps a state of its own from call to call."""

    def __init__(self, side: FreedReference) -> None:
        self._side = side
        self._players: list[Player] = []

    def play(self, call: Inputs, visit: Visit = unvisited) -> Ending:
        original = self._side.original
        lanes, given = self._side.split(call)
        self._players += [original.player(()) for _ in lanes[len(self._players) :]]
        results = [
            player.play(call_of(original.program, lane)).outputs
            for player, lane in zip(self._players, lanes, strict=False)
        ]
        outputs = dict(results[0])
        for name, first in outputs.items():
            if isinstance(first, torch.Tensor):
                outputs[name] = self._side.joined(name, [own[name] for own in results], given)
        return Ending(outputs)


def masks_by_position(program: Program) -> dict[int, Mask]:
    masks = padding_masks(program)
    return {place: masks[name] for place, name in enumerate(program.user_inputs) if name in masks}
