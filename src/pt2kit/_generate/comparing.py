"""Follows one side's greedy generation with a second side, up to the step at which they part."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from msgspec import structs

from pt2kit._generate.decoder import Decoder
from pt2kit._generate.loop import Sampling, continuation
from pt2kit._generate.prompting import Prompted
from pt2kit._generate.stepping import Stepper
from pt2kit._ir.program import Program
from pt2kit._results.comparison import Comparison
from pt2kit._runtime.containers import unflatten
from pt2kit._runtime.devices import DeviceLike

Arguments = tuple[Any, Any]


class _Parted(Exception):
    """Ends the generation."""


def first_difference(
    program: Program,
    prompted: Prompted,
    most: int,
    device: DeviceLike,
    compare: Callable[[Sequence[Arguments]], Comparison],
) -> Comparison:
    """The comparison of the first step that differs, or else of the last.

    A cache that is an input goes to both sides, so each step is judged alone, as it is made. A
    program that keeps state must be replayed from its start, so its calls are judged at the end.
    """
    stepper = Stepper(program, device)
    unjudged: list[list[Any]] = []
    decoder = Decoder(stepper, prompted.context, unjudged.append)
    steps: list[list[Arguments]] = []
    results: list[Comparison] = []

    def judge(*_: object) -> None:
        calls = [unflatten(program.in_tree, iter(leaves)) for leaves in unjudged]
        unjudged.clear()
        steps.append(calls if stepper.has_state else [])
        for call in () if stepper.has_state else calls:
            results[:] = [compare([call])]
            if not results[0].ok:
                raise _Parted

    with suppress(_Parted):
        continuation(decoder, prompted.start, prompted.decoding, Sampling(), most, judge)
    if stepper.has_state:
        result = compare([call for calls in steps for call in calls])
        step_of_call = [step for step, calls in enumerate(steps) for _ in calls]
        step = step_of_call[result.step or 0]
    else:
        result, step = results[0], len(steps) - 1
    if result.ok:
        inputs = f"{len(steps)} steps of generation from {prompted.phrase}, which all agree"
        return structs.replace(result, inputs=inputs)
    inputs = f"step {step} of generation from {prompted.phrase}, the first that differs"
    if stepper.has_state and len(step_of_call) > len(steps):
        inputs += f" (the prompt takes {len(steps[0])} calls, and each is a step below)"
    return structs.replace(result, inputs=inputs, step=step)
