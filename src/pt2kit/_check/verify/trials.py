"""Runs to hold a program against: on other values, at other sizes, and after an earlier call."""

from collections.abc import Iterator
from enum import Enum
from functools import cached_property
from typing import Any

import torch

from pt2kit._check.advice import Fault
from pt2kit._check.case import Case
from pt2kit._check.diagnose.node_lines import failing_node, node_place
from pt2kit._check.sizes import Size, resized, with_other_values
from pt2kit._check.subject import EagerRun, Inputs
from pt2kit._check.tracing.guards import Guard
from pt2kit._eager.snapshot import Snapshot
from pt2kit._eager.values import comparable, difference
from pt2kit._torch.containers import flatten
from pt2kit._torch.pytree import keyed_children

_MOST_ELEMENTS = 1 << 22  # of the inputs, when a size is tried far from the example's
_FARTHEST = 4100


def trials(case: Case, *, is_narrow: bool) -> Iterator[EagerRun]:
    """Eager runs, some of which may have failed: the model need not take what we made up.

    Other values come with another size, to save a run, unless the program may refuse that size.
    """
    subject, example = case.subject, case.eager.inputs
    yield from case.more
    varied = with_other_values(example)
    free = [size for size in case.sizes if size.example > 1]
    nearby = {size: size.others()[0] for size in free if size.others()}

    def attempt(sizes: dict[Size, int]) -> EagerRun:
        run = subject.run(resized(varied, sizes))
        return subject.run(resized(example, sizes)) if run.error else run

    tried = [attempt(nearby)] if nearby else []
    if len(nearby) > 1 and tried[0].error:
        tried = [attempt({size: length}) for size, length in nearby.items()]
    yield from tried
    if all(run.error for run in tried) or is_narrow:
        yield subject.run(varied)
    yield from (attempt({size: 1}) for size in free if size.low <= 1)


def second_call(case: Case) -> EagerRun:
    inputs = case.eager.inputs
    case.subject.run(inputs)
    return case.subject.run(Inputs(inputs.args, inputs.kwargs, "on a second call"), fresh=False)


class Runnable:
    """A program as stock torch runs it, from its first state each time."""

    def __init__(self, case: Case, exported: Any) -> None:
        self._case, self._exported = case, exported
        self._snapshot: Snapshot | None = None

    @cached_property
    def _module(self) -> Any:
        return self._exported.module()

    def against(self, run: EagerRun, *, after: Inputs | None = None) -> str | Exception:
        """How its result differs from the run's, or its error. '' if they agree."""
        self._case.subject.reset()
        # Only what torch's code raises is the program's fault, so our own stays outside the `try`.
        if self._snapshot:
            self._snapshot.restore()
        try:
            module = self._module
        except Exception as error:  # noqa: BLE001
            return error
        if self._snapshot is None and (self._case.eager.written or self._case.eager.changes):
            self._snapshot = Snapshot(module)
        try:
            for inputs in (after, run.inputs) if after else (run.inputs,):
                args, kwargs = self._case.visible(inputs).copied()
                with self._case.subject.running():
                    output = module(*args, **kwargs)
        except Exception as error:  # noqa: BLE001
            return error
        return difference(run.result, comparable((output, args, kwargs)))

    def crash(self, run: EagerRun, error: Exception) -> Fault:
        """The fault for an error that `against` returned."""
        case, place = self._case, None
        if isinstance(error, SyntaxError) and (kind := _enum_of_keys(run.inputs)):
            return Fault("enum-key", case.subject.origin, error, {"type": kind.__name__})
        case.subject.reset()
        try:
            leaves = flatten(case.visible(run.inputs).copied())[0]
            torch.fx.Interpreter(self._module).run(*leaves, enable_io_processing=False)
        except Exception as again:  # noqa: BLE001
            place = node_place(failing_node(again), case)
        cause = "sizes" if place is None and is_refusal(error) else "crash"
        return Fault(cause, place or case.root, error, {"when": run.inputs.when})


def _enum_of_keys(inputs: Inputs) -> type | None:
    """Torch prints the keys of the inputs into code, which an enum's members are not."""
    pending: list[Any] = [inputs.args, inputs.kwargs]
    while pending:
        for key, child in keyed_children(pending.pop()) or ():
            if isinstance(key, Enum):
                return type(key)
            pending.append(child)
    return None


def is_refusal(error: Exception) -> bool:
    """Whether the program turned its inputs down, before it ran."""
    return str(error).startswith(("Guard failed", "Expected input"))


def narrowing_faults(case: Case, guards: list[Guard], program: Runnable | None) -> list[Fault]:
    """A guard that export accepts is a fault if the model takes a size that the program won't."""
    faults: list[Fault] = []
    lost: dict[tuple[Size, int], bool] = {}
    leaves = case.eager.inputs.leaves()
    elements = sum(leaf.numel() for leaf in leaves if isinstance(leaf, torch.Tensor))

    def is_lost(size: Size, value: int) -> bool:
        if (size, value) not in lost:
            run = case.subject.run(resized(case.eager.inputs, {size: value}))
            lost[size, value] = not run.error and (program is None or bool(program.against(run)))
        return lost[size, value]

    for guard in guards:
        size = guard.cut.size
        far = min(_FARTHEST, _MOST_ELEMENTS * size.example // max(elements, 1))
        # An operator's own limits are many, and mostly the model's too, so only near ones count.
        limit = max(2 * size.example + 1, 0 if guard.operator else far, *case.given_lengths(size))
        for value in [value for value in guard.cut.witnesses if value <= limit][:2]:
            if is_lost(size, value):
                faults.append(guard.fault(value))
                break
    return faults
