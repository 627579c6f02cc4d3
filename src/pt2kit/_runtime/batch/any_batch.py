"""Runs a plan on any batch size."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch

from pt2kit._errors import Error
from pt2kit._ir.graph import policy
from pt2kit._runtime.batch.lanes import Batch, Joint, in_step, output_values
from pt2kit._runtime.executor.machine import KERNEL_ERRORS
from pt2kit._runtime.executor.operators import kernels
from pt2kit._runtime.executor.runner import Runner
from pt2kit._runtime.inputs import checked_inputs
from pt2kit._torch.modes import quiet_vmap

T = TypeVar("T")


def run_any(
    runner: Runner, leaves: list[object], make_observer: Callable[[], T]
) -> tuple[list[object], T]:
    if batch := Batch.of(runner.program, leaves):
        return run_batch(runner, batch, make_observer)
    inputs = checked_inputs(runner.program, leaves, runner.options.device)
    return runner.observed(inputs, make_observer)


def run_batch(
    runner: Runner, batch: Batch, make_observer: Callable[[], T]
) -> tuple[list[object], T]:
    """The graph's outputs for the whole batch, and the observer that saw it."""
    program, plan, options = runner.program, runner.plan, runner.options
    any_float = options.cast is not None
    lanes = [
        checked_inputs(program, lane, options.device, any_float=any_float) for lane in batch.lanes()
    ]
    values = output_values(program) if options.outputs else []
    for value in values:
        batch.vet(value)
    has_joints = any(isinstance(item[0], Joint) for item in plan.body.instructions)
    # A graph's own vmap and jvp name their levels by number, which one more would shift.
    has_levels = not policy.TRANSFORM_FUNCTIONS.isdisjoint(kernels(program))
    failures: set[object] = program.memo("vmap failures", set)
    needs_loop = has_joints or has_levels or plan.written or options.device.type == "meta"
    if not needs_loop and options not in failures:
        try:
            stacked = _under_vmap(runner, batch, lanes[0])
            return [batch.join(v, s) for v, s in zip(values, stacked, strict=True)], make_observer()
        except (Error, *KERNEL_ERRORS):
            failures.add(options)  # A real fault shows again below.

    def attempt(_: list[Any]) -> tuple[list[Any], T]:
        observer = make_observer()
        with ExitStack() as stack:
            runs = [stack.enter_context(runner.started(lane, observer)) for lane in lanes]
            for run in runs[1:]:
                run.share(runs[0])
            with runner.autograd(runs[0]):
                in_step(plan.body.instructions, batch, runs)
                outputs = [
                    runner.finished(run, [run.slots[s] for s in plan.body.outputs]) for run in runs
                ]
                parts = zip(values, zip(*outputs, strict=True), strict=True)
                return [batch.join(value, own) for value, own in parts], observer

    return runner.retrying(attempt, lanes[0])


def _under_vmap(runner: Runner, batch: Batch, first: list[Any]) -> list[Any]:
    outputs: list[Any] = []

    def lane(*batched: torch.Tensor) -> list[torch.Tensor]:
        given = dict(zip(batch.positions, batched, strict=True))
        outputs[:] = runner.run([given.get(position, leaf) for position, leaf in enumerate(first)])
        return [value for value in outputs if isinstance(value, torch.Tensor)]

    inputs = [
        tensor.to(first[p].device)
        for p, tensor in zip(batch.positions, batch.stacked(), strict=True)
    ]
    with quiet_vmap():
        tensors = iter(torch.vmap(lane, randomness="different")(*inputs))
    return [next(tensors) if isinstance(value, torch.Tensor) else [value] for value in outputs]
