"""One plain run of a program."""

from collections.abc import Mapping
from typing import Any

import torch

from pt2kit._ir.program import Program
from pt2kit._runtime.devices import DeviceLike, choose_device
from pt2kit._runtime.inputs import checked_inputs, flat_inputs
from pt2kit._runtime.executor.plan import Options
from pt2kit._runtime.executor.runner import Runner
from pt2kit._runtime.executor.runner import structured
from pt2kit._runtime.part_runtime_warm_plans import WarmPlans


def run(
    program: Program,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    any_batch: bool = False,
    device: DeviceLike = None,
    trust: bool = False,
) -> Any:
    """`pt2kit.run`, for a program that is loaded. The plans are kept on the program."""
    leaves = flat_inputs(program, args, kwargs)
    backward = torch.is_grad_enabled() and any(getattr(v, "requires_grad", False) for v in leaves)
    options = Options(choose_device(program, device), backward)
    plans = program.memo(options, lambda: WarmPlans(program, options))
    if any_batch:
        from pt2kit._runtime.batch.any_batch import run_any

        runner = Runner(program, plans.general, options, trust)
        outputs, _ = run_any(runner, leaves, lambda: None)
    else:
        inputs = checked_inputs(program, leaves, options.device)
        outputs, _ = plans.observed(inputs, lambda: None, trust)
    return structured(program, outputs)
