"""The machine that plans run on: a list of slots, and instructions that fill one slot each."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from operator import itemgetter
from typing import Any, TypeAlias

import torch
from msgspec import Struct

from pt2kit._errors import Error
from pt2kit._ir.graph.flow import Step
from pt2kit._torch.memory import storage_id, version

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

    def __call__(self, slots: list[Any], *arguments: object) -> list[Any]:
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


def _picker(reads: Sequence[int]) -> Callable[[list[object]], Sequence[object]]:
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


# The state of one run, and its guard on writes.
#
# Captured activations and tensors saved for backward are held without a copy. Each is copied only
# at the moment that an operator is about to write to its memory.


class SharedWrite(Exception):
    """An operator is about to write to memory that the run doesn't own."""

    def __init__(self, storage: int) -> None:
        self.storage = storage


class Held:
    """A tensor whose present value must survive later writes."""

    __slots__ = ("__weakref__", "tensor", "version")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.version: int | None = None


class Run:
    def __init__(self, slots: list[Any], writes: bool, observer: Any = None) -> None:
        self.slots = slots
        self.observer = observer
        self.weights: set[int] = set()  # storages that must be neither written nor handed out
        self.inputs: set[int] = set()  # storages that must not be written
        self.exits: list[Callable[[], Any]] = []
        self._held: dict[int, list[weakref.ref[Held]]] | None = {} if writes else None
        self._writing: dict[int, int] = {}

    def hold(self, tensor: torch.Tensor) -> Held:
        held = Held(tensor)
        if self._held is not None:
            self._held.setdefault(storage_id(tensor), []).append(weakref.ref(held))
        return held

    def release(self, value: object) -> object:
        """The value, made fit to hand to the caller: a view of a weight is copied."""
        is_weight = storage_id(value) in self.weights
        return value.clone() if is_weight and isinstance(value, torch.Tensor) else value

    def owns(self, tensor: torch.Tensor) -> bool:
        """Whether the run may write to the tensor."""
        return storage_id(tensor) not in self.weights and storage_id(tensor) not in self.inputs

    def before_write(self, *targets: object) -> None:
        self._writing.clear()
        for target in targets:
            storage = storage_id(target)
            if not storage or not isinstance(target, torch.Tensor):
                continue
            if (storage in self.weights or storage in self.inputs) and target.numel():
                raise SharedWrite(storage)
            if target.requires_grad or not target.is_inference():
                self._writing[storage] = version(target)
            for reference in self._held.pop(storage, ()) if self._held else ():
                if held := reference():
                    held.tensor, held.version = held.tensor.clone(), None

    def save_for_backward(self, tensor: torch.Tensor) -> Held:
        # An in-place operator may save the very memory that it is about to overwrite.
        if self._writing.get(storage_id(tensor)) == version(tensor):
            return Held(tensor.detach().clone())
        held = self.hold(tensor.detach())
        held.version = version(tensor)
        return held

    def share(self, other: Run) -> None:
        """Be one run with the other, as far as modes and held tensors go."""
        self.exits, self._held, self._writing = other.exits, other._held, other._writing

    def enter(self, context: AbstractContextManager[object]) -> None:
        context.__enter__()
        self.exits.append(lambda: context.__exit__(None, None, None))

    def leave(self) -> None:
        self.exits.pop()()

    def close(self) -> None:
        while self.exits:
            self.leave()
        self.slots.clear()
        self.observer = None


def restore_for_backward(held: Held) -> torch.Tensor:
    if held.version is not None and held.version != version(held.tensor):
        raise RuntimeError("a tensor that backward needs was changed in place after the run")
    return held.tensor
