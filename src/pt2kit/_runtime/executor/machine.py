"""The machine that plans run on: a list of slots, and instructions that fill one slot each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

from msgspec import Struct

from pt2kit._errors import Error
from pt2kit._ir.graph.flow import Step

RUN = 0  # the slot that holds the state of the run
DISCARD = 1
KERNEL_ERRORS = (
    RuntimeError,
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    AssertionError,
    AttributeError,
    MemoryError,
)
# What to call, what picks its arguments from the slots, the result's slot, the slots that are
# dead afterwards, and the step to blame for a failure.
Instruction: TypeAlias = tuple[
    Callable[..., Any], Callable[[list[Any]], Any], int, tuple[int, ...], Step | None
]


class Operation(Struct):
    """An instruction while its plan is being built."""

    function: Callable[..., Any]
    reads: Sequence[int]
    slot: int
    step: Step | None = None
    bodies: Sequence[Body] = ()


class Body:
    """Instructions with slots for their arguments and results: a graph, branch or module call."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.instructions: list[Instruction] = []
        self.inputs: list[int] = []
        self.outputs: list[int] = []

    def __call__(self, slots: list[Any], *arguments: Any) -> list[Any]:
        for slot, value in zip(self.inputs, arguments, strict=True):
            slots[slot] = value
        execute(self.instructions, slots)
        return [slots[slot] for slot in self.outputs]

    def finish(self, keep: Callable[[int], bool]) -> set[int]:
        """Make the instructions, freeing each slot after its last use. Returns those read."""
        live = set(self.outputs)

        def needed(slot: int) -> bool:
            return slot in live or keep(slot)

        for operation in reversed(self.operations):
            reads = used = operation.reads
            for body in operation.bodies:
                own = {inner.slot for inner in body.operations}.union(body.inputs)
                inside = body.finish(lambda slot, own=own: slot not in own or needed(slot))  # type: ignore[misc]
                used = (*used, *inside)
            touched = {operation.slot, *used} - live
            dead = tuple([slot for slot in touched if not keep(slot)])
            live.update(used)
            pick = itemgetter(*reads) if len(reads) > 1 else _picker(reads)
            self.instructions.append(
                (operation.function, pick, operation.slot, dead, operation.step)
            )
        self.instructions.reverse()
        self.operations = []
        return live


def _picker(reads: Sequence[int]) -> Callable[[list[Any]], Any]:
    return itemgetter(slice(reads[0], reads[0] + 1) if reads else slice(0))


class StepFailure(Exception):
    """A kernel raised. The runner turns this into a message."""

    def __init__(self, step: Step, slots: list[Any]) -> None:
        self.step = step
        self.slots = slots.copy()


def execute(instructions: Iterable[Instruction], slots: list[object]) -> None:
    step = None
    try:
        for function, pick, slot, dead, step in instructions:  # noqa: B007
            slots[slot] = function(*pick(slots))
            if dead:
                for unused in dead:
                    slots[unused] = None
    except KERNEL_ERRORS as error:
        if step is None or isinstance(error, Error):
            raise
        raise StepFailure(step, slots) from error
