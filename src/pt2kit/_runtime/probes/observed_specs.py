"""Specs as a run sees them: a real run, or a fake one that does no arithmetic."""

from collections.abc import Sequence
from typing import Any

import torch
from msgspec import structs

from pt2kit._errors import Error, RunError
from pt2kit._ir.program import Program
from pt2kit._ir.select.selection import Target
from pt2kit._ir.sizes import expressions
from pt2kit._ir.sizes.symbolic import Symbol
from pt2kit._ir.spec import Spec
from pt2kit._ir.weights import Weight
from pt2kit._runtime.executor.machine import Run
from pt2kit._runtime.executor.plan import Options, Probes, compile_plan
from pt2kit._runtime.executor.runner import Runner
from pt2kit._runtime.probes.taps import add_taps, shown_as
from pt2kit._runtime.tensors import is_inexact, retarget, spec_of, torch_constant
from pt2kit._runtime.weights import Parts
from pt2kit._torch.fake import new_fake_mode

SYMBOLIC_KINDS = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}


class _Specs:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.found: dict[str, Spec] = {}

    def see(self, run: Run, target: Target, value: Any, handle: object) -> None:
        if isinstance(value, Parts):
            spec = self._program.flow.spec(target.value)
        else:
            spec = symbolic_spec(shown_as(self._program, target, value))
        self.found.setdefault(target.address, spec)


def symbolic_spec(value: object) -> Spec:
    """A value's spec, with torch's symbolic numbers as our own terms."""
    if type(value) in SYMBOLIC_KINDS:
        return Spec(kind=SYMBOLIC_KINDS[type(value)], value=_term(value))
    spec = spec_of(value)
    if spec.is_static:
        return spec
    shape, stride = tuple(map(_term, spec.shape)), tuple(map(_term, spec.stride))
    return structs.replace(
        spec, shape=shape, stride=stride, storage_offset=_term(spec.storage_offset)
    )


def _term(number: object) -> object:
    try:
        return number if type(number) is int else expressions.parse(str(number))
    except Error:
        return Symbol("?")


def real_specs(
    program: Program,
    targets: Sequence[Target],
    inputs: list[object],
    device: torch.device,
) -> dict[str, Spec]:
    return _observe(program, targets, inputs, Options(device), None)


def fake_tensor(program: Program, spec: Spec, device: torch.device) -> Any:
    """Under a fake mode, a tensor with a static spec's geometry. A literal is itself."""
    if spec.kind != "tensor":
        return spec.value
    place, dtype = retarget(spec.device, program.home_device, device), torch_constant(spec.dtype)
    if spec.offset and spec.extent:
        storage = torch.empty(spec.extent // dtype.itemsize, dtype=dtype, device=place)
        tensor = storage.as_strided(spec.sizes, spec.strides, spec.offset).detach()
    else:
        tensor = torch.empty_strided(spec.sizes, spec.strides, dtype=dtype, device=place)
    return tensor.requires_grad_(spec.requires_grad and is_inexact(tensor))


def fake_weights(program: Program, device: torch.device) -> dict[str, Any]:
    def stand_in(name: str, weight: Weight) -> object:
        if weight.parts:
            return Parts({key: stand_in(name, part) for key, part in weight.parts.items()})
        if weight.spec.kind != "tensor":
            raise RunError(
                f"a fake run can't stand in for the custom object {name!r}", "Use a real run."
            )
        return fake_tensor(program, weight.spec, device)

    return {name: stand_in(name, weight) for name, weight in program.weights.items()}


def fake_specs(
    program: Program, targets: Sequence[Target], inputs: Sequence[Spec], device: torch.device
) -> dict[str, Spec]:
    with new_fake_mode():
        tensors = [fake_tensor(program, spec, device) for spec in inputs]
        state = fake_weights(program, device)
        return _observe(program, targets, tensors, Options(device, fake=True), state)


def _observe(
    program: Program,
    targets: Sequence[Target],
    inputs: list[object],
    options: Options,
    state: dict[str, object] | None,
) -> dict[str, Spec]:
    probes = Probes()
    add_taps(program, probes, targets)
    runner = Runner(program, compile_plan(program, options, probes), options, state)
    return runner.observed(inputs, lambda: _Specs(program))[1].found
