"""Probes that route a module call through a real `nn.Module.__call__`, so that its hooks fire."""

from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from pt2kit._errors import InputError, RunError
from pt2kit._ir.boundary import inputs_of, outputs_of
from pt2kit._ir.calls import Call
from pt2kit._ir.program import Program
from pt2kit._runtime.lanes import Joint
from pt2kit._runtime.machine import RUN, Body
from pt2kit._runtime.plan import Builder, Probes
from pt2kit._runtime.scoping import shadow, unshadow
from pt2kit._runtime.state import Run

# What the submodule that is being called has to compute.
pending_forward: ContextVar[tuple[str, Callable[..., Any]] | None] = ContextVar(
    "forward", default=None
)


def hook_probes(program: Program, paths: Collection[str]) -> Probes:
    """The run's observer must map each path to its module."""
    probes = Probes()
    open_calls: list[tuple[Call, Body, dict[str, int]]] = []
    calls = [call for call in program.calls.all if call.path in paths]
    for call in calls:
        probes.before[call.entry.index].append(partial(_enter, call, open_calls))
    for call in reversed(calls):
        probes.after[call.steps[-1].index].append(partial(_leave, call, open_calls))
    return probes


def _enter(call: Call, open_calls: list[Any], builder: Builder) -> None:
    slots = {value: shadow(builder, value) for value in inputs_of(builder.program, call).values}
    open_calls.append((call, builder.body, {value: old for value, (old, _) in slots.items()}))
    builder.body = Body()
    builder.body.inputs = [new for _, new in slots.values()]


def _leave(call: Call, open_calls: list[Any], builder: Builder) -> None:
    entered, outer, old_slots = open_calls.pop()
    if entered is not call:
        raise RunError(
            f"can't hook both {call.path!r} and {entered.path!r}: their nodes are interleaved",
            "Hook one at a time, or use pt2kit.capture.",
        )
    returned = outputs_of(builder.program, call).values
    body, builder.body = builder.body, outer
    body.outputs = [builder.slot(value) for value in returned]
    unshadow(builder, call, old_slots)
    outputs = [(value, builder.slot(value)) for value in returned]
    joint = Joint(
        partial(_through_module, call, len(returned)), list(old_slots.items()), outputs, body
    )
    builder.call(joint, [RUN, *old_slots.values()], bodies=[body])


def _through_module(
    call: Call, count: int, run: Run, inputs: Sequence[Any], compute: Callable[..., list[Any]]
) -> Sequence[Any]:
    def forward(*given: Any) -> Any:
        if len(given) != len(inputs):
            raise InputError(
                f"a hook gave {call.path!r} {len(given)} inputs, but it takes {len(inputs)}"
            )
        results = compute(*given)
        return results[0] if count == 1 else tuple(results)

    token = pending_forward.set((call.path, forward))
    try:
        result = run.observer[call.path](*inputs)
    finally:
        pending_forward.reset(token)
    results = [result] if isinstance(result, torch.Tensor) else result
    if not isinstance(results, Sequence) or len(results) < count:
        raise InputError(f"a hook on {call.path!r} must return {count} tensor(s), or None")
    return results[:count]
