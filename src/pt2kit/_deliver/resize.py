"""Pins, narrows or frees each size that was asked for, and has the result checked."""

import dataclasses
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping

import torch
from msgspec import structs

from pt2kit._errors import InputError, RunError
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.sizes.symbolic import Symbol
from pt2kit._judge.judge import Judge
from pt2kit._judge.policy import Criteria
from pt2kit._judge.sides.program import ProgramSide
from pt2kit._judge.sides.protocol import Ending, Player, Side, Visit, unvisited
from pt2kit._judge.trial_inputs import stretched
from pt2kit._judge.trial_sets import RESIZED, trial_set
from pt2kit._report.analysis.precision import Precision
from pt2kit._report.results.comparison import Comparison
from pt2kit._report.text.comparison import reasons
from pt2kit._runtime.axes import dynamic_size as freeing
from pt2kit._runtime.axes import fixed_size as pinning
from pt2kit._runtime.axes.fixed_size import Bounds
from pt2kit._runtime.axes.literals import Folded, folded_sizes
from pt2kit._runtime.axes.rules import Position
from pt2kit._runtime.axes.tracking import Tracked, track
from pt2kit._runtime.batch.batch_axes import step_text
from pt2kit._runtime.containers import Inputs, call_of
from pt2kit._runtime.executor.operators import first_used_draw
from pt2kit._runtime.inputs import sample_inputs
from pt2kit._runtime.masks import Mask, padding_masks
from pt2kit._runtime.seeded_inputs import example_inputs
from pt2kit._runtime.spec_inference import with_inferred_specs
from pt2kit._runtime.tensors import sample_of

Key = tuple[str, int]


class Resizing:
    """`checks` says what has been compared so far, and `verdicts` how that went."""

    def __init__(
        self, program: Program, dims: Mapping[str, int | tuple[int, int | None]], criteria: Criteria
    ) -> None:
        constraints = Constraints.of(program)
        origin = structs.replace(program.origin, metadata={**program.origin.metadata, RESIZED: "1"})
        self.program = dataclasses.replace(program, origin=origin)
        self._criteria = criteria
        self.checks: list[str] = []
        self.verdicts: list[Comparison] = []
        self._wanted = {constraints.key(key): _bounds(key, size) for key, size in dims.items()}

    def run(self) -> Program:
        for key, (low, high) in self._wanted.items():
            size = Constraints.of(self.program).term(key)
            if isinstance(size, int) and not size == low == high:
                self._free(
                    key, (min(low, size), high and max(high, size)) if low == high else (low, high)
                )
        before = self.program
        try:
            self._restrict(before, _with_companions(before, self._wanted, only_masks=True))
        except RunError:
            self._restrict(before, _with_companions(before, self._wanted, only_masks=False))
        return self.program

    def _restrict(self, before: Program, wanted: Mapping[Key, Bounds]) -> None:
        program = before
        for key, (low, high) in wanted.items():
            if low != high:
                program = pinning.narrowed(program, key, (low, high))
        if fixed := {key: low for key, (low, high) in wanted.items() if low == high}:
            program = with_inferred_specs(pinning.pinned(program, fixed))
        self.program = _with_samples(program, before)
        if fixed or not self.checks:
            self._check(ProgramSide(before), self.program, "the sample inputs, at the new sizes")

    def _check(self, reference: Side, candidate: Program, inputs: str) -> None:
        """The judge starts from the candidate's samples, and makes up its own padding."""
        judge = Judge(reference, ProgramSide(candidate), self._criteria)
        leaves = example_inputs(candidate)
        for place, mask in _masks_by_position(candidate).items():
            if isinstance(reference, Padded) and leaves[place].dim() == 2:
                real = torch.ones_like(leaves[place], dtype=torch.bool)
                leaves[place] = mask.values(real, leaves[place].dtype)
        verdict = judge.verdict(trial_set(judge, judge.as_call(leaves)))
        if not verdict.ok:
            raise RunError(
                f"{inputs} differ {verdict.failed_on}".rstrip() + f". {reasons(verdict)}"
            )
        if isinstance(reference, FreedReference):
            names = [f"{candidate.inputs[at].name}:{axis}" for at, axis in reference.axes.items()]
            tried = {size for name in names for size in verdict.sizes.get(name, ())}
            if not tried - {reference.size}:
                raise RunError("the original ran at no other size, so no result could be checked")
        self.checks.append(inputs)
        self.verdicts.append(verdict)

    def _free(self, key: Key, bounds: Bounds) -> None:
        """Try each reading of what the size stands for, and keep the first that holds."""
        program, place = self.program, f"{key[0]}:{key[1]}"
        if source := first_used_draw(program):
            raise InputError(
                f"can't free {place}: {step_text(program, source)} draws random numbers, so no "
                "result could be checked",
                "Export the model in eval mode, or with dynamic_shapes.",
            )
        refusals = []
        for inputs in self._input_sets(key):
            try:
                self.program = self._freed(inputs, bounds)
                return
            except RunError as error:
                refusals.append(error)
        raise InputError(
            f"can't free {place}: {refusals[0].message}", "Export it again with dynamic_shapes."
        ) from refusals[0]

    def _input_sets(self, key: Key) -> Iterator[dict[str, int]]:
        """The inputs that may share the size: all that look so, or those that are seen to."""
        program, (name, axis) = self.program, key
        specs = {port.name: port.spec for port in program.inputs}
        size = specs[name].shape[axis]

        def is_alike(other: str) -> bool:
            wish = self._wanted.get((other, axis), self._wanted[key])
            return specs[other].shape[axis : axis + 1] == (size,) and wish == self._wanted[key]

        values = {
            other: value.name
            for other, value in program.user_inputs.items()
            if isinstance(value, Ref) and is_alike(other)
        }
        own = {values[name]: axis}
        own |= {value: axis for other, value in values.items() if (other, axis) in self._wanted}
        implied = track(program, own).implied
        seen = own | {value: axis for value in values.values() if value in implied}
        every = seen | dict.fromkeys(values.values(), axis)
        yield every
        if seen != every:
            yield seen

    def _freed(self, inputs: dict[str, int], bounds: Bounds) -> Program:
        program = self.program
        names = [
            value.name if isinstance(value, Ref) else "" for value in program.user_inputs.values()
        ]
        axes = {names.index(value): axis for value, axis in inputs.items()}
        try:
            return self._freed_batch(inputs, axes, bounds)
        except RunError:
            if 0 in axes.values():
                raise
        return self._freed_length(inputs, axes, bounds)

    def _freed_batch(self, inputs: dict[str, int], axes: dict[int, int], bounds: Bounds) -> Program:
        program, failures = self.program, []
        value, axis = next(iter(inputs.items()))
        rows = track(program, inputs)
        size = rows.links.shape(value)[axis]
        readings = [freeing.with_constants(program, inputs, all_of_them=on) for on in (True, False)]
        # A constant of one row fits any batch, so one that is returned has to stay as it is.
        grown = readings[0].marks.keys() - readings[1].marks.keys()
        if size == 1 and grown.intersection(program.flow.outputs):
            del readings[0]
        for tracked in readings:
            try:
                _require_apart(program, tracked)
                _require_unfolded(program, folded_sizes(program, rows, size))
                literals = freeing.batch_literals(program, tracked)
                candidate = with_inferred_specs(freeing.freed(program, inputs, literals, bounds))
                candidate = _with_samples(candidate, program)
                reference = RowByRow(program, candidate, axes, tracked)
                self._check(reference, candidate, "batches of unlike rows")
            except RunError as error:
                failures.append(error)
                continue
            return candidate
        raise failures[0]

    def _freed_length(
        self, inputs: dict[str, int], axes: dict[int, int], bounds: Bounds
    ) -> Program:
        program = self.program
        value, axis = next(iter(inputs.items()))
        shape = program.flow.spec(value).shape
        length = shape[axis]
        assert isinstance(length, int)
        if len(shape) > 3 and axis > 1:
            raise RunError(
                "the file doesn't say what the model gives for an image of another size, so no "
                "result could be checked"
            )
        if bounds[1] is None or bounds[1] > length:
            raise RunError(
                f"a length is checked against the original on padded inputs, so it can be at most "
                f"{length}"
            )
        tracked = track(program, inputs)
        literals = freeing.length_literals(program, tracked, length)
        freed = {literal.step.index for literal in literals}
        _require_unfolded(program, folded_sizes(program, tracked, length, freed))
        candidate = with_inferred_specs(freeing.freed(program, inputs, literals, bounds))
        candidate = _with_samples(candidate, program)
        self._check(Padded(program, candidate, axes), candidate, "short inputs and padded ones")
        return candidate


def _with_companions(
    program: Program, wanted: Mapping[Key, Bounds], *, only_masks: bool
) -> dict[Key, Bounds]:
    """With the same wish for other inputs that had the same size on that axis at export.

    Export may give each input a symbol of its own and no guard, though the graph needs them equal.
    An input's mask always follows it. The others do if the original fails without that.
    """
    constraints = Constraints.of(program)
    shapes = {
        name: spec.shape
        for name, spec in zip(
            constraints.names, constraints.specs_at(constraints.example_sizes()), strict=True
        )
    }
    found = dict(wanted)
    for (name, axis), bounds in wanted.items():
        masks = [mask.name for mask in padding_masks(program).values() if name in mask.covers]
        for other in masks if only_masks else shapes:
            size = shapes[other][axis : axis + 1]
            is_alike = bool(size) and size == shapes[name][axis : axis + 1]
            if is_alike and isinstance(constraints.term((other, axis)), Symbol):
                found.setdefault((other, axis), bounds)
    return found


def _bounds(key: object, size: object) -> Bounds:
    match size:
        case int() if type(size) is int and size > 0:
            return size, size
        case [int(low), None] if low >= 0:
            return low, None
        case [int(low), int(high)] if 0 <= low <= high and high > 0:
            return low, high
    raise InputError(
        f"can't read the size {size!r} of {key!r}",
        "Give a whole number from 1, or a range such as (1, 64). None leaves its top open.",
    )


def _require_unfolded(program: Program, folded: Mapping[str, Folded]) -> None:
    flow = program.flow
    kept = [name for name, value in flow.values.items() if value.step is None]
    for value in (*flow.outputs, *kept):
        if fault := folded.get(value):
            raise RunError(f"{fault.problem} in {step_text(program, fault.step)}")


def _require_apart(program: Program, tracked: Tracked) -> None:
    for value, name in program.weight_inputs.items():
        if value in tracked.marks:
            raise RunError(f"the program writes its rows to {name!r}, whose size is fixed")
    for value in program.flow.outputs:
        if (mark := tracked.marks.get(value)) and mark.mixed:
            step = mark.mixed
            is_baked = len({name in tracked.marks for name in step.reads}) > 1 and any(
                name in tracked.implied and name not in tracked.marks for name in step.reads
            )
            cause = "a constant was made for one size" if is_baked else "the rows affect each other"
            raise RunError(f"{cause} in {step_text(program, step)}")


def _with_samples(program: Program, before: Program) -> Program:
    """With the old samples, stretched to the sizes that it has as its example."""
    samples = sample_inputs(before)
    if samples is None:
        return program
    constraints = Constraints.of(program)
    specs = constraints.specs_at(constraints.example_sizes())
    leaves = tuple(
        sample_of(stretched(leaf, spec.sizes) if isinstance(leaf, torch.Tensor) else spec.value)
        for leaf, spec in zip(samples, specs, strict=True)
    )
    return dataclasses.replace(program, read_samples=lambda: leaves)


# What a program with a freed size must give, worked out with the original at its one size.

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
        mask = _masks_by_position(self.original.program).get(place)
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


def _masks_by_position(program: Program) -> dict[int, Mask]:
    masks = padding_masks(program)
    return {place: masks[name] for place, name in enumerate(program.user_inputs) if name in masks}
