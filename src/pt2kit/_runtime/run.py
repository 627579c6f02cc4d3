"""One plain run of a program, and the choice of its plan: general, rehearsal or warm."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from pt2kit._ir.program import Program
from pt2kit._runtime.containers import SAMPLES, Inputs
from pt2kit._runtime.devices import DeviceLike, choose_device
from pt2kit._runtime.executor.plan import Options, Plan, Probes, compile_plan
from pt2kit._runtime.executor.runner import Runner, structured
from pt2kit._runtime.inputs import checked_inputs, flat_inputs
from pt2kit._torch.modes import is_plain_tensor, plain_settings


def run(
    program: Program,
    call: Inputs = SAMPLES,
    *,
    any_batch: bool = False,
    device: DeviceLike = None,
) -> Any:
    """`pt2kit.run`, for a program that is loaded. The plans are kept on the program."""
    leaves = flat_inputs(program, call)
    backward = torch.is_grad_enabled() and any(getattr(v, "requires_grad", False) for v in leaves)
    options = Options(choose_device(program, device), backward)
    plans = program.memo(options, lambda: WarmPlans(program, options))
    if any_batch:
        from pt2kit._runtime.batch.any_batch import run_any

        runner = Runner(program, plans.general, options)
        outputs, _ = run_any(runner, leaves, lambda: None)
    else:
        inputs = checked_inputs(program, leaves, options.device)
        outputs, _ = plans.observed(inputs, lambda: None)
    return structured(program, outputs)


T = TypeVar("T")
# A rehearsal costs about as much as compiling twice, so it waits until a call keeps coming back.
_CALLS_BEFORE_REHEARSAL = 2
_MOST_COUNTED = 256
_MOST_PLANS = 8


class WarmPlans:
    """The plans for one program, one set of options and one set of probes.

    The probes may only look: they must list what they read in `wanted`, and replace nothing.
    """

    def __init__(
        self, program: Program, options: Options, make_probes: Callable[[], Probes] | None = None
    ) -> None:
        self._program = program
        self._options = options
        self._make_probes = make_probes
        self.general = compile_plan(program, options, self._probes())
        self._calls: dict[Hashable, int] = {}
        self._warm: dict[Hashable, Plan] = {}
        self._can_warm = options == Options(torch.device("cpu"))

    def observed(self, inputs: list[Any], make_observer: Callable[[], T]) -> tuple[list[Any], T]:
        """`Runner.observed`, on the fastest plan that is known to fit these inputs."""
        key = _call_key(inputs) if self._can_warm else None
        plan = self._warm.get(key)
        if plan is None and key is not None and self._is_repeated(key):
            return self._rehearse(key, inputs, make_observer)
        runner = Runner(self._program, plan or self.general, self._options)
        return runner.observed(inputs, make_observer)

    def _probes(self) -> Probes | None:
        return self._make_probes() if self._make_probes else None

    def _is_repeated(self, key: Hashable) -> bool:
        if len(self._calls) >= _MOST_COUNTED:
            self._calls.clear()
        calls = self._calls[key] = self._calls.get(key, 0) + 1
        return calls > _CALLS_BEFORE_REHEARSAL and len(self._warm) < _MOST_PLANS

    def _rehearse(
        self, key: Hashable, inputs: list[object], make_observer: Callable[[], T]
    ) -> tuple[list[object], T]:
        """Answer the call with a run that is watched, and keep a plan for what it showed."""
        from pt2kit._runtime.executor.rehearsal import Rehearsal, can_rehearse
        from pt2kit._runtime.executor.shortcuts import find_shortcuts

        program, options = self._program, self._options
        if not can_rehearse(program):
            self._can_warm = False
            return self.observed(inputs, make_observer)
        probes = self._probes() or Probes()
        rehearsal = Rehearsal(program, probes)
        runner = Runner(program, compile_plan(program, options, probes), options)
        result = runner.observed(inputs, make_observer)
        if rehearsal.is_repeatable:
            shortcuts = find_shortcuts(program, rehearsal, probes.wanted)
            self._warm[key] = compile_plan(program, options, self._probes(), shortcuts)
        else:
            self._can_warm = False
        return result


def _call_key(inputs: list[object]) -> Hashable | None:
    """All that the sizes and dtypes in a run depend on, or None if we can't tell."""
    settings = plain_settings()
    if settings is None:
        return None
    key: list[Hashable] = [settings]
    for leaf in inputs:
        if not isinstance(leaf, torch.Tensor):
            key.append(repr(leaf))
        elif is_plain_tensor(leaf):
            key.append((leaf.shape, leaf.dtype, leaf.stride(), leaf.requires_grad))
        else:
            return None
    return tuple(key)
