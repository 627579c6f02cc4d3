"""Finds the steps that would overflow in half precision, from how large their values get.

Looking for infinities in the outputs would miss most: an `rsqrt` or a division turns them to zeros.
"""

from collections.abc import Iterable
from functools import partial

import torch
from msgspec import Struct

from pt2kit._deliver.cast import WIDE, Dtypes
from pt2kit._edit.surgery import Surgery, reachable_steps
from pt2kit._errors import Error
from pt2kit._ir.graph.aliasing import PASS_THROUGH, VIEWS
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import refs
from pt2kit._ir.program import Program
from pt2kit._judge.sides.protocol import judging
from pt2kit._judge.trial_inputs import Trial
from pt2kit._notices import advance
from pt2kit._runtime.axes.rules import bare_name
from pt2kit._runtime.executor.plan import Builder, Options, Probes, compile_plan, memory_of
from pt2kit._runtime.executor.runner import Runner
from pt2kit._runtime.inputs import checked_inputs
from pt2kit._runtime.tensors import choose_device

_MASK = 1e38  # A mask's fill has its own conversion, and is no overflow.
_HEADROOM = 2  # for inputs that are a little larger than any that were tried
_FILLS = frozenset(
    "masked_fill where fill full full_like new_full scalar_tensor index_fill".split()
)
# A huge operand of these stays huge in the result. One of the others becomes a weight of 0.
_ARITHMETIC = """add sub rsub mul div neg cat stack clone _to_copy copy repeat index index_put
    gather triu tril amax amin max min maximum minimum log_softmax _log_softmax lift_fresh"""
_CARRIERS = VIEWS | PASS_THROUGH | _FILLS | frozenset(_ARITHMETIC.split())
_ABSORBERS = ("softmax", "_softmax", "_safe_softmax", "sigmoid", "scaled_dot_product_attention")


class Ranges(Struct):
    """The largest finite magnitude of each float32 value, and which hold a mask's fill."""

    largest: dict[str, float] = {}
    masked: set[str] = set()

    def see(self, name: str, value: object) -> None:
        if not isinstance(value, torch.Tensor) or not value.numel():
            return
        most = max(abs(float(bound)) for bound in value.to_dense().aminmax())
        if not most < _MASK:
            self.masked.add(name)
            sizes = value.to_dense().abs()
            most = float(sizes.where(sizes < _MASK, 0).max())
        self.largest[name] = max(most, self.largest.get(name, 0.0))


def ranges_of(program: Program, trials: Iterable[Trial]) -> Ranges:
    flow, ranges, probes = program.flow, Ranges(), Probes()

    def watch(name: str, builder: Builder) -> None:
        builder.call(partial(ranges.see, name), [builder.slot(name)])

    for name, value in flow.values.items():
        if flow.spec(name).dtype == WIDE and (flow.users[name] or value.step):
            is_unset = value.step is not None and "empty" in value.step.node.op
            if not is_unset:
                time = value.step.index if value.step else -1
                probes.at(flow, name, time).append(partial(watch, name))
    options = Options(choose_device(program, None))
    runner = Runner(program, compile_plan(program, options, probes), options)
    with judging():
        for done, first_choice in enumerate(trials):
            advance(done, None, "looking for overflows")
            trial: Trial | None = first_choice
            while trial is not None:
                try:
                    runner.run(checked_inputs(program, trial.leaves, options.device))
                    break
                except Error:  # The judge will say so, if these are real inputs.
                    trial = trial.fallback
    return ranges


def too_large_values(program: Program, ranges: Ranges, most: float) -> tuple[set[str], set[int]]:
    """The values that wouldn't fit, and the steps whose own numbers wouldn't."""
    values, steps = set(), set()
    for name, largest in ranges.largest.items():
        if largest * (1 if name in program.weight_inputs else _HEADROOM) > most:
            values.add(name)
    for step in program.flow.steps:
        is_listed = step.node.op == "lift_fresh_copy" and step.reads[0] in values
        if is_listed or _oversized_literals(step, most):
            steps.add(step.index)
            # A mask puts its number in no value until an input has padding.
            if not ranges.largest.get(step.name) or bare_name(step.node) not in ("mul", "div"):
                values |= _carriers_of(program, step)
    return values, steps


def _oversized_literals(step: Step, most: float) -> dict[str, float]:
    """By argument. Infinity and float32's own extremes are left out, as they are converted."""
    if not step.defines or step.scope.graph.spec_of(refs(step.node.results)[0]).dtype != WIDE:
        return {}
    oversized = {}
    for argument in step.node.arguments:
        is_number = type(argument.value) in (int, float) and argument.name not in ("start", "end")
        if is_number and most < abs(argument.value) < _MASK:
            oversized[argument.name] = argument.value
    return oversized


def _carriers_of(program: Program, step: Step) -> set[str]:
    """The values that would hold a huge number which the step made."""
    flow, memory = program.flow, memory_of(program)
    found: set[str] = set()
    for later in flow.steps[step.index :]:
        carries = later.control or bare_name(later.node) in _CARRIERS
        if later is step or (carries and found.intersection(later.reads)):
            found.update(name for name in later.defines if flow.spec(name).dtype == WIDE)
            for target in memory.writes.get(later.index, ()):
                found.update(n for n in flow.values if memory.group(n) == memory.group(target))
    return found


def with_masks_fitted(program: Program, most: float) -> Program:
    """A fill such as -1e9 that only ever reaches a softmax becomes one that the dtype holds.

    It is a quarter of the lowest number, so that adding a score or a second mask doesn't overflow.
    """
    surgery, flow, is_changed = Surgery(program), program.flow, False
    for step in reachable_steps(program):
        fills = [name for name, value in _oversized_literals(step, most).items() if value < 0]
        if not fills or bare_name(step.node) not in _FILLS:
            continue
        carriers = _carriers_of(program, step)
        readers = (
            user for name in carriers for user in flow.users[name] if user.index > step.index
        )
        ends = {user.node.op for user in readers if user.defines and user.name not in carriers}
        if carriers.isdisjoint(flow.outputs) and ends.issubset(_ABSORBERS):
            for name in fills:
                surgery.change(step, name, -most / 4)
            is_changed = True
    return surgery.finish() if is_changed else program


def overflowing(
    program: Program, dtypes: Dtypes, too_large: set[str], *, only_first: bool
) -> list[Step]:
    """The steps that would make or be given one of these values in the narrow dtype.

    What follows a kept step stays wide until it meets a weight, so it often pays to keep
    `only_first` those whose operands still fit.
    """
    found = []
    for step in program.flow.steps:
        made = any(name in too_large and name in dtypes.narrow for name in step.defines)
        inherited = [name for name in step.reads if name in too_large]
        from_start = any(
            name in dtypes.narrow and program.flow.values[name].step is None for name in inherited
        )
        lowered = _is_given_one_lowered(step, too_large, dtypes)
        if from_start or lowered or (made and not (only_first and inherited)):
            found.append(step)
    return found


def _is_given_one_lowered(step: Step, too_large: set[str], dtypes: Dtypes) -> bool:
    """Whether a value that is too large, and was made wide, is cast down for this step."""
    for operand, given in zip(step.node.operands, dtypes.given.get(step.index, ()), strict=False):
        stays_wide = WIDE in given if type(given) is tuple else given == WIDE
        values = {step.value(ref) for ref in refs([operand])}
        if not stays_wide and any(v in too_large and v not in dtypes.narrow for v in values):
            return True
    return False
