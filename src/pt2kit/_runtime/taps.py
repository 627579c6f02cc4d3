"""Probes that show an observer the tensors at some addresses, as hooks would see them."""

from bisect import bisect_right
from collections.abc import Iterable
from functools import partial
from typing import Any, Protocol

import torch

from pt2kit._ir.attention import head_count
from pt2kit._ir.graph import Ref
from pt2kit._ir.program import Program
from pt2kit._ir.selection import Target, defined_at
from pt2kit._runtime import attention
from pt2kit._runtime.machine import RUN
from pt2kit._runtime.plan import Builder, Probe, Probes, memory_of
from pt2kit._runtime.state import Run
from pt2kit._runtime.tensors import is_inexact, overlaps
from pt2kit._torch.memory import in_vmap, storage_id, unbatched


class Observer(Protocol):
    def see(self, run: Run, target: Target, value: Any, handle: torch.Tensor | None) -> None:
        """`handle` has the value too, and is what to differentiate with respect to."""


def probes_at(program: Program, probes: Probes, target: Target) -> list[Probe]:
    """The probes that run at the moment that a target names."""
    if target.kind == "input" and target.call:
        return probes.before[target.call.entry.index]
    if target.scope:
        return probes.entering[target.scope]
    return probes.at(program.flow, target.value, target.time)


def add_taps(
    program: Program,
    probes: Probes,
    targets: Iterable[Target],
    *,
    gradients: bool = False,
    replaced: frozenset[str] = frozenset(),
) -> None:
    """`replaced` has the values that other probes change, and that must be followed in place."""
    handles = _Handles(program, probes, replaced) if gradients else None
    for target in targets:
        probes.wanted.append((target.value, _reached_at(target)))
        if target.kind == "fused":
            probes.after[target.time].append(partial(_tap_fused, target, gradients))
        else:
            key = handles.request(target) if handles else None
            probes_at(program, probes, target).append(partial(_tap, target, key))


def _reached_at(target: Target) -> int:
    """A step that a run must get to, if it is to show the target."""
    if target.scope and target.scope.step:
        return target.scope.step.index
    return target.call.entry.index if target.kind == "input" and target.call else target.time


def _tap(target: Target, key: str | None, builder: Builder) -> None:
    reads = [RUN, builder.slot(target.value), *([builder.slot(key)] if key else [])]

    def see(run: Run, value: Any, handle: torch.Tensor | None = None) -> None:
        run.observer.see(run, target, unbatched(value), handle)

    builder.call(see, reads)


def _tap_fused(target: Target, gradients: bool, builder: Builder) -> None:
    step = builder.program.flow.steps[target.time]
    reads = [builder.operand(step.scope, step.node.argument(name)) for name in attention.ARGUMENTS]

    def see(run: Run, result: Any, query: Any, key: Any, value: Any, *rest: Any) -> Any:
        mask, bias, is_causal, scale = rest
        probs = attention.probabilities(
            query, key, bias if mask is None else mask, is_causal, scale
        )
        follows = gradients and torch.is_grad_enabled()
        if follows:
            result = attention.Weighted.apply(result, probs.requires_grad_(), value.detach())  # type: ignore[no-untyped-call]
        run.observer.see(run, target, probs, probs if follows else None)
        return result

    slot = builder.slot(target.value)
    builder.call(see, [RUN, slot, *reads], slot)


def shown_as(program: Program, target: Target, tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of the graph in the shape that its address promises."""
    heads = head_count(program.flow, target.value) if target.kind == "softmax" else None
    return tensor.unflatten(0, (-1, heads)) if heads else tensor


class _Handles:
    """Puts each value under autograd as early as it has the contents that its address names."""

    def __init__(self, program: Program, probes: Probes, replaced: frozenset[str]) -> None:
        self._program = program
        self._probes = probes
        self._replaced = replaced
        self._keys: set[str] = set()
        self._fixed = _not_differentiable(program)

    def request(self, target: Target) -> str | None:
        """The name of the slot that will hold the target's handle."""
        program, value = self._program, target.value
        if value in self._fixed:
            return None
        writers = memory_of(program).writers(value)
        earlier = bisect_right(writers, target.time)
        time = max([defined_at(program, value), *writers[earlier - 1 : earlier]])
        in_place = value in self._replaced
        key = f"{value} {target.address if in_place else time}"
        if key not in self._keys:
            self._keys.add(key)
            probes = self._probes.at(program.flow, value, time)
            probes = probes_at(program, self._probes, target) if in_place else probes
            probes.append(partial(_follow_value, value, key, earlier < len(writers)))
        return key


def _follow_value(value: str, key: str, is_written_later: bool, builder: Builder) -> None:
    slot = builder.slot(value)
    builder.call(_own_copy, [RUN, slot], slot)
    builder.call(partial(_follow, is_written_later), [RUN, slot], builder.slot(key))


def _own_copy(run: Run, value: Any) -> Any:
    """What stays attached to autograd is handed out as it is, so it can't be a mapped weight."""
    is_handed_out = getattr(run.observer, "keep_graph", False)
    return value.clone() if is_handed_out and storage_id(value) in run.weights else value


def _follow(is_written_later: bool, run: Run, value: Any) -> torch.Tensor | None:
    if not (isinstance(value, torch.Tensor) and torch.is_grad_enabled() and is_inexact(value)):
        return None
    if in_vmap():
        whole: torch.Tensor = unbatched(value)
        return whole if whole.requires_grad and not is_written_later else None
    shared = storage_id(value) in run.weights or storage_id(value) in run.inputs
    if not is_written_later or overlaps(value) or shared:
        return value if value.requires_grad else value.requires_grad_()
    # Autograd forgets a tensor's past when it is written to. So the value goes through a copy,
    # which keeps the gradient, and back into its own memory, which keeps every alias intact.
    handle = value.clone()
    run.before_write(value)
    value.copy_(handle if handle.requires_grad else handle.requires_grad_())
    return handle


def _not_differentiable(program: Program) -> set[str]:
    """Operators fail if these require grad: running statistics, and a loss's class weights."""
    found = set()
    for step in program.flow.steps:
        is_loss = step.node.op.endswith(("_loss", "_loss_nd", "_loss_forward", "cross_entropy"))
        for argument in step.node.arguments:
            fixed = argument.name.startswith("running_") or (is_loss and argument.name == "weight")
            if fixed and type(argument.value) is Ref:
                found.add(step.scope.names[argument.value.name])
    return found
