"""One plain run of a program."""

import torch

from pt2kit._archive.source import DeviceLike
from pt2kit._ir.program import Program
from pt2kit._runtime.containers import SAMPLES, Inputs
from pt2kit._runtime.executor.plan import Options, compile_plan
from pt2kit._runtime.executor.runner import Runner, structured
from pt2kit._runtime.inputs import checked_inputs, flat_inputs
from pt2kit._runtime.tensors import choose_device


def run(
    program: Program,
    call: Inputs = SAMPLES,
    *,
    any_batch: bool = False,
    device: DeviceLike = None,
) -> object:
    """`pt2kit.run`, for a program that is loaded. The plan is kept on the program."""
    leaves = flat_inputs(program, call)
    backward = torch.is_grad_enabled() and any(getattr(v, "requires_grad", False) for v in leaves)
    options = Options(choose_device(program, device), backward)
    plan = program.memo(options, lambda: compile_plan(program, options))
    runner = Runner(program, plan, options)
    if any_batch:
        from pt2kit._runtime.batch.lanes import run_any

        outputs, _ = run_any(runner, leaves, lambda: None)
    else:
        inputs = checked_inputs(program, leaves, options.device)
        outputs, _ = runner.observed(inputs, lambda: None)
    return structured(program, outputs)
