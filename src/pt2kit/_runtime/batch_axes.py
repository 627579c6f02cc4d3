"""Which axis of each value holds the rows of a batch that was cut into lanes."""

from collections.abc import Sequence

from pt2kit._errors import InputError
from pt2kit._ir.flow import Step
from pt2kit._ir.program import Program
from pt2kit._ir.source import source_line
from pt2kit._ir.spec import shape_text
from pt2kit._notices import notify
from pt2kit._runtime.axes.position import Position
from pt2kit._runtime.axes.tracking import Mark, track
from pt2kit._runtime.operators import random_sources

_EXPORT_AGAIN = "Run it at its own batch size, or export it with a dynamic batch."


def step_text(program: Program, step: Step) -> str:
    """A step as a message names it."""
    module = program.calls.owners[step.index].address
    text = f"%{step.name} ({step.node.target})"
    if module:
        text += f" in {module!r}"
    line = source_line(step.node)
    return f"{text}, at {line}" if line else text


class BatchAxes:
    """For a program whose inputs `names` have a batch of `size` on their first axis."""

    def __init__(self, program: Program, names: Sequence[str], size: int) -> None:
        self._program = program
        self._size = size
        self._tracked = track(program, dict.fromkeys(names, 0))
        self._random = random_sources(program)

    def varies(self, value: str | None) -> bool:
        """Whether the value is joined from every lane, and not taken from the first."""
        tracked = self._tracked
        if value in tracked.marks:
            return True
        if value not in tracked.implied or value in self._program.weight_inputs:
            return False
        return self._size > 1 or value in self._random

    def vet(self, value: str | None) -> None:
        """Refuse a value that lanes would get wrong, and warn of one that they might."""
        if value is None:
            return
        mark = self._tracked.marks.get(value)
        if mark is None:
            self._vet_constant(value)
        elif mark.mixed:
            problem = f"the rows affect each other in {step_text(self._program, mark.mixed)}"
            if self._size > 1:
                raise InputError(
                    f"any_batch can't give %{value}: {problem}",
                    f"The first axis may be time, and not a batch. {_EXPORT_AGAIN}",
                )
            notify(f"any_batch ran each row alone, but in the model {problem}")
        elif mark.unsure:
            step = step_text(self._program, mark.unsure)
            notify(f"any_batch assumes, but can't prove, that the rows stay apart in {step}")
        elif len(mark.positions) > 1:
            axes = " or ".join(str(position.axis) for position in mark.positions)
            notify(f"the batch of %{value} may be axis {axes}, and any_batch took the first")

    def _vet_constant(self, value: str) -> None:
        if self.varies(value) or value in self._program.weight_inputs:
            return
        step, shape = self._program.flow.values[value].step, self._tracked.links.shape(value)
        is_result = value in self._program.flow.outputs
        if value in self._tracked.sized or (step and is_result and self._size in shape):
            notify(
                f"%{value} doesn't depend on the rows, so any_batch gives it as exported, "
                f"{shape_text(shape)}; the model may repeat it for each row"
            )

    def position(self, value: str, shape: Sequence[int]) -> Position | None:
        """Where one lane's tensor has its rows. None if it is one row, with no axis for that."""
        tracked = self._tracked
        mark = tracked.marks.get(value) or Mark((tracked.implied[value],))
        declared = tracked.links.shape(value)
        for position in mark.positions:
            if position.span(declared) == self._size and len(shape) == len(declared):
                # What the rows are merged with may have a dynamic size.
                others = shape[position.axis] // self._size
                if position.outer == 1:
                    return Position(position.axis, inner=others)
                if position.inner == 1:
                    return Position(position.axis, outer=others)
                if others == position.outer * position.inner:
                    return position
                break
        else:
            if tuple(shape[:1]) == (self._size,):  # `vet` has said that this is a guess.
                return Position(0)
            if self._size == 1:
                return None
        raise InputError(
            f"any_batch can't tell where the rows are in %{value}, {shape_text(tuple(shape))}",
            _EXPORT_AGAIN,
        )
