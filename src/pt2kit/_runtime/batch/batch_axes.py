"""Which axis of each value holds the rows of a batch that was cut into lanes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from pt2kit._errors import InputError
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import source_line
from pt2kit._ir.program import Program
from pt2kit._ir.spec import shape_text
from pt2kit._notices import notify
from pt2kit._runtime.axes.literals import folded_sizes
from pt2kit._runtime.axes.rules import Position
from pt2kit._runtime.axes.tracking import Mark, track
from pt2kit._runtime.executor.operators import kernels, random_sources

_EXPORT_AGAIN = "Run it at its own batch size, or export it with a dynamic batch."
_ROWS_ALONE = ContextVar("rows alone", default=False)


@contextmanager
def rows_alone() -> Iterator[None]:
    """For a caller who wants what each row gives by itself, and not what the whole batch would.

    Lanes of one row give that for any model, so within the block none of those is refused.
    """
    token = _ROWS_ALONE.set(True)
    try:
        yield
    finally:
        _ROWS_ALONE.reset(token)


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
        self._folded = program.memo(
            ("folded sizes", *names), lambda: folded_sizes(program, self._tracked, size)
        )

    def varies(self, value: str | None) -> bool:
        """Whether the value is joined from every lane, and not taken from the first."""
        tracked = self._tracked
        if value in tracked.marks:
            return True
        if value not in tracked.implied or value in self._program.weight_inputs:
            return False
        return self._size > 1 or value in self._random

    def vet(self, value: str | None) -> None:
        """Refuse a value unless lanes are sure to give what the model would on the whole batch."""
        if value is None or (self._size == 1 and _ROWS_ALONE.get()):
            return
        if problem := self._problem(value):
            mark = self._tracked.marks.get(value)
            is_mixed = mark is not None and mark.mixed is not None
            cause = "The first axis may be time, and not a batch. " if is_mixed else ""
            raise InputError(f"any_batch can't give %{value}: {problem}", cause + _EXPORT_AGAIN)
        is_inner = value not in self._program.flow.outputs
        if is_inner and not self.varies(value) and value in self._tracked.sized:
            notify(
                f"%{value} is the same for every row, so any_batch gives it once, "
                f"{shape_text(self._tracked.links.shape(value))}; the model may repeat it"
            )

    def _problem(self, value: str) -> str:
        program, mark = self._program, self._tracked.marks.get(value, Mark())
        if mark.mixed:
            return f"the rows affect each other in {step_text(program, mark.mixed)}"
        if folded := self._folded.get(value):
            return f"{folded.problem} in {step_text(program, folded.step)}"
        if mark.unsure and not self._is_only_squeezed(value):
            return f"nothing shows that the rows stay apart in {step_text(program, mark.unsure)}"
        if len(mark.positions) > 1 and value in program.flow.outputs:
            return "the batch may be axis " + " or ".join(str(at.axis) for at in mark.positions)
        if len(mark.positions) > 1:
            notify(f"any_batch put the rows of %{value} on the first of its axes of size 1")
        return ""

    def _is_only_squeezed(self, value: str) -> bool:
        """Whether a batch of one lost its first axis, and then met only element-wise operators."""
        marks, step = self._tracked.marks, self._program.flow.values[value].step
        if step is None:
            return False
        reads = [name for name in step.reads if name in marks]
        if step is marks[value].unsure and step.node.op == "squeeze":
            return [at.axis for at in marks[reads[0]].positions] == [0]
        kernel = kernels(self._program).get(step.node.target)
        is_pointwise = kernel is not None and kernel.is_pointwise and len(step.reads) == 1
        return is_pointwise and self._is_only_squeezed(reads[0])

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
            if tuple(shape[:1]) == (self._size,):  # The axis was lost, under `rows_alone`.
                return Position(0)
            if self._size == 1:
                return None
        raise InputError(
            f"any_batch can't tell where the rows are in %{value}, {shape_text(tuple(shape))}",
            _EXPORT_AGAIN,
        )
