"""Runs an exported program beside its model: on other values, other sizes and a second call."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch

from pt2kit._check.advice import Fault
from pt2kit._check.guards import Guard
from pt2kit._check.lines import LineLog
from pt2kit._check.nodes import failing_node, node_place
from pt2kit._check.places import ROOT
from pt2kit._check.sizes import Size, resized, with_other_values
from pt2kit._check.state import Snapshot
from pt2kit._check.subject import Inputs, Run
from pt2kit._check.tracer import Plan
from pt2kit._check.values import comparable, difference
from pt2kit._torch.containers import flatten

_MOST_ELEMENTS = 1 << 22  # of the inputs, when a size is tried far from the example's
_FARTHEST = 4100


def trials(plan: Plan, more: list[Run], notes: list[str]) -> Iterator[Run]:
    """The eager runs to match. Inputs that we made up count only if the model takes them."""
    subject, example = plan.subject, plan.eager.inputs
    yield plan.eager
    yield from more
    varied = with_other_values(example)
    nearby = {size: size.others()[0] for size in plan.sizes if size.others() and size.example > 1}
    ones = [{size: 1} for size in plan.sizes if size.low <= 1 < size.example]

    def attempt(sizes: dict[Size, int]) -> Run:
        run = subject.run(resized(varied, sizes))
        return subject.run(resized(example, sizes)) if run.error else run

    tried = []
    if nearby:
        together = attempt(nearby)
        apart = together.error and len(nearby) > 1
        tried = [attempt({size: n}) for size, n in nearby.items()] if apart else [together]
    if all(run.error for run in tried) or any(size.mode == "AUTO" for size in plan.sizes):
        tried.append(subject.run(varied))
    for run in (*tried, *map(attempt, ones)):
        if run.error:
            notes.append(f"The model itself fails {run.inputs.when}, so that wasn't compared.")
        else:
            yield run


class Runnable:
    """A program as stock torch runs it, from its first state each time."""

    def __init__(self, plan: Plan, exported: Any) -> None:
        self._plan, self._exported = plan, exported
        self._snapshot: Snapshot | None = None

    @cached_property
    def _module(self) -> Any:
        module = self._exported.module()
        if self._plan.eager.written or self._plan.eager.changes:
            self._snapshot = Snapshot(module)
        return module

    def against(self, run: Run, *, after: Inputs | None = None) -> str | Exception:
        """How its result differs from the run's, or its error. '' if they agree."""
        self._plan.subject.reset()
        try:
            module = self._module
            if self._snapshot:
                self._snapshot.restore()
            for inputs in (after, run.inputs) if after else (run.inputs,):
                args, kwargs = self._plan.visible(inputs).copied()
                output = module(*args, **kwargs)
        except Exception as error:  # noqa: BLE001
            return error
        return difference(run.result, comparable((output, args, kwargs)))

    def crash(self, run: Run, error: Exception) -> Fault:
        """The fault for an error that `against` returned."""
        self._plan.subject.reset()
        place, cause = None, "crash"
        try:
            leaves = flatten(self._plan.visible(run.inputs).copied())[0]
            torch.fx.Interpreter(self._module).run(*leaves, enable_io_processing=False)
        except Exception as again:  # noqa: BLE001
            place = node_place(failing_node(again), self._plan.eager)
        if place is None and is_refusal(error):
            cause = "sizes"
        return Fault(
            cause, place or self._plan.eager.calls[ROOT].place, error, {"when": run.inputs.when}
        )


def is_refusal(outcome: str | Exception) -> bool:
    """Whether the program turned its inputs down, before it ran."""
    return isinstance(outcome, Exception) and str(outcome).startswith(
        ("Guard failed", "Expected input")
    )


def narrowing_faults(plan: Plan, guards: list[Guard], program: Runnable | None) -> list[Fault]:
    """A guard that export accepts is a fault if the model takes a size that the program won't."""
    faults: list[Fault] = []
    runs: dict[tuple[Size, int], bool] = {}
    leaves = flatten((plan.eager.inputs.args, plan.eager.inputs.kwargs))[0]
    elements = sum(leaf.numel() for leaf in leaves if isinstance(leaf, torch.Tensor))

    def is_lost(size: Size, value: int) -> bool:
        if (size, value) not in runs:
            run = plan.subject.run(resized(plan.eager.inputs, {size: value}))
            runs[size, value] = not run.error and (program is None or bool(program.against(run)))
        return runs[size, value]

    for guard in guards:
        size = guard.cut.size
        far = min(_FARTHEST, _MOST_ELEMENTS * size.example // max(elements, 1))
        # An operator's own limits are many, and mostly the model's too, so only near ones count.
        limit = max(2 * size.example + 1, 0 if guard.operator else far, *plan.also.get(size, ()))
        for value in [value for value in guard.cut.witnesses if value <= limit][:2]:
            if is_lost(size, value):
                faults.append(guard.fault(value))
                break
    return faults


def second_call(plan: Plan) -> Run:
    plan.subject.run(plan.eager.inputs)
    inputs = plan.eager.inputs
    return plan.subject.run(Inputs(inputs.args, inputs.kwargs, "on a second call"), fresh=False)


def lost_write_faults(plan: Plan) -> list[Fault]:
    """The lines that write into the model's tensors, for a program that only later goes wrong."""
    cells = plan.eager.written
    log = LineLog(None, lambda *_: [cell.has_changed(True) for cell in cells])
    plan.subject.run(plan.eager.inputs, watch=log.attach)
    return [
        Fault("state", moment.place, None, {"name": "a tensor"}) for moment in log.changes()
    ] or [Fault("state", plan.eager.calls[ROOT].place, None, {"name": "its state"})]
