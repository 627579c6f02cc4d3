"""pt2kit.compare"""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from pt2kit._api.load import load
from pt2kit._compare.search import compare_sides
from pt2kit._compare.sides.eager import EagerSide
from pt2kit._compare.sides.program import ProgramSide
from pt2kit._compare.sides.protocol import SavedSide, Side
from pt2kit._errors import InputError
from pt2kit._inputs.capture_file import read_capture
from pt2kit._observe.metrics import Tolerance
from pt2kit._results.comparison import Comparison
from pt2kit._runtime.containers import unflatten
from pt2kit._runtime.devices import DeviceLike
from pt2kit._runtime.inputs import flat_inputs
from pt2kit._runtime.session import calls_of
from pt2kit._runtime.trace import Trace


def compare(
    reference: Any,
    candidate: Any = None,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    steps: Sequence[Any] | None = None,
    backend: str | Callable[[Any], Callable[..., Any]] | None = None,
    grad_of: Callable[[Any], torch.Tensor] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    min_sqnr: float | None = None,
    device: DeviceLike = None,
    trust: bool = False,
) -> Comparison:
    """Find the first, deepest module whose own error is out of tolerance.

    Each side is a `Program`, an `nn.Module`, a `Trace`, or the path of an archive or of a capture
    file. In place of a candidate, `backend` is `"aoti"` or a function from an `ExportedProgram` to
    a callable. `steps` lists the inputs of several calls, between which state is carried.
    `grad_of` compares gradients too. Tolerances follow the dtype unless they are given.
    """
    if (candidate is None) == (backend is None):
        raise InputError("give either a candidate or a back end to compare with")
    tolerance = Tolerance(rtol, atol, min_sqnr)
    sides = [_side(side, device, trust) for side in (reference, candidate) if side is not None]
    calls = [_complete(call, sides) for call in calls_of(args, kwargs, steps)]
    if len(calls) > 1 and (backend or any(isinstance(side, SavedSide) for side in sides)):
        raise InputError("steps need a program or a model on both sides")
    if backend is None:
        return compare_sides(sides[0], sides[1], calls, tolerance, grad_of)
    if not isinstance(sides[0], ProgramSide) or grad_of:
        raise InputError("a back end is compared with a program, and without gradients")
    from pt2kit._compare.backend_search import BackendJudge, named_backend

    return BackendJudge(named_backend(backend), tolerance, device, trust).compare(
        sides[0].program, calls[0]
    )


def is_capture_file(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".safetensors"


def _side(source: Any, device: DeviceLike, trust: bool) -> Side:
    if isinstance(source, torch.nn.Module):
        return EagerSide(source)
    if isinstance(source, Trace):
        return SavedSide(source.activations, source.gradients)
    if is_capture_file(source):
        return SavedSide(*read_capture(source)[:2])
    return ProgramSide(load(source), device, trust)


def _complete(call: tuple[Any, Any], sides: list[Side]) -> tuple[Any, Any]:
    """One set of inputs for both sides, by position wherever their names may differ."""
    programs = [side.program for side in sides if isinstance(side, ProgramSide)]
    if not programs:
        if call == (None, None) and any(isinstance(side, EagerSide) for side in sides):
            raise InputError("an eager model has no sample inputs", "Pass args.")
        return call
    has_samples = call[0] is None and call[1] is None and programs[0].read_samples() is None
    program = programs[-1] if has_samples else programs[0]
    args, kwargs = unflatten(program.in_tree, iter(flat_inputs(program, *call)))
    if any(own.arguments.keys() != program.arguments.keys() for own in programs):
        return (*args, *kwargs.values()), {}
    return args, kwargs
