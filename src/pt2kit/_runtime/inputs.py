"""Checks a call's inputs against the program before anything runs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pt2kit._errors import InputError
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.spec import Spec
from pt2kit._ir.weights import Weight
from pt2kit._runtime.containers import SAMPLES, Fields, Inputs, flatten_arguments
from pt2kit._runtime.tensors import copy_of, from_numpy, in_order_of, retarget, spec_of
from pt2kit._torch import pytree

_NUMBERS: dict[str, Any] = {"int": int, "float": int | float, "bool": bool}
_MOST_REMEMBERED = 256

pytree.register_mapping(Fields)  # Its own module imports no torch.


def flat_inputs(program: Program, inputs: Inputs = SAMPLES) -> list[object]:
    """The user inputs in order, as tensors."""
    if inputs.is_given:
        leaves = flatten_arguments(program, inputs)
        return [from_numpy(v) if isinstance(v, np.ndarray | np.generic) else v for v in leaves]
    samples = sample_inputs(program)
    if samples is None:
        names = ", ".join(f"{port.name}: {port.spec}" for port in program.inputs)
        raise InputError(
            "the archive has no sample inputs that can be used",
            f"Pass the program's inputs: {names}.",
        )
    return samples


def sample_inputs(program: Program) -> list[Any] | None:
    samples = program.read_samples() if program.user_inputs else ()
    if samples is None:
        return None
    return [copy_of(leaf) if isinstance(leaf, Weight) else leaf for leaf in samples]


def checked_inputs(
    program: Program,
    leaves: Sequence[object],
    device: torch.device | None,
    *,
    any_float: bool = False,
) -> list[object]:
    """The inputs, on the device if there is one. Raises InputError if they don't fit."""
    constraints = Constraints.of(program)
    home = program.home_device
    inputs = []
    for spec, leaf in zip(constraints.specs, leaves, strict=True):
        if isinstance(leaf, torch.Tensor) and spec.kind != "tensor":
            leaf = leaf.item() if leaf.dim() == 0 else leaf
        elif isinstance(leaf, torch.Tensor):
            if device and leaf.device != (place := retarget(spec.device, home, device)):
                leaf = leaf.to(place)
            if spec.layout == "sparse_coo" and leaf.layout is torch.strided:
                leaf = leaf.to_sparse()  # Tensor files and seeded inputs are dense.
        inputs.append(leaf)
    check_inputs(program, inputs, any_float=any_float)
    return inputs


def check_inputs(program: Program, inputs: list[object], *, any_float: bool = False) -> None:
    passed: set[object] = program.memo(("passed inputs", any_float), set)
    key = tuple(map(_fingerprint, inputs))
    if key in passed:
        return
    constraints = Constraints.of(program)
    given = [spec_of(leaf) for leaf in inputs]
    ports = zip(program.user_inputs.items(), constraints.specs, given, inputs, strict=True)
    for (name, operand), spec, actual, leaf in ports:
        if isinstance(operand, Ref):
            _check_type(name, spec, actual, leaf, any_float)
        elif not _same_literal(operand, leaf):
            raise InputError(
                f"input {name!r} must be {operand!r}, but is {_describe(leaf)}",
                "Export fixed its value. To change it, export again.",
            )
    constraints.check(given)
    if len(passed) < _MOST_REMEMBERED:
        passed.add(key)


def _fingerprint(leaf: object) -> object:
    """All that the checks depend on."""
    if isinstance(leaf, torch.Tensor):
        if leaf.layout is not torch.strided:
            return leaf.shape, leaf.dtype, leaf.layout
        return leaf.shape, leaf.dtype, leaf.stride(), leaf.storage_offset()
    return type(leaf), leaf if isinstance(leaf, int | float | str) else None


def _check_type(name: str, spec: Spec, actual: Spec, leaf: object, any_float: bool) -> None:
    if spec.kind == "tensor":
        if actual.kind != "tensor":
            raise InputError(f"input {name!r} must be a tensor, {spec}, but is {_describe(leaf)}")
        floats = any_float and "float" in actual.dtype and "float" in spec.dtype
        if actual.dtype != spec.dtype and not floats:
            raise InputError(
                f"input {name!r} must be {spec}, but is {actual}",
                f"Cast it with .to(torch.{spec.dtype}).",
            )
    elif spec.kind in _NUMBERS and not isinstance(leaf, _NUMBERS[spec.kind]):
        raise InputError(f"input {name!r} must be a Python {spec.kind}, but is {_describe(leaf)}")


def _same_literal(fixed: object, leaf: object) -> bool:
    if isinstance(fixed, float) and isinstance(leaf, float) and math.isnan(fixed):
        return math.isnan(leaf)
    return isinstance(leaf, int | float | str | None) and leaf == fixed


def _describe(leaf: object) -> str:
    if isinstance(leaf, torch.Tensor):
        return f"a tensor, {spec_of(leaf)}"
    return repr(leaf) if isinstance(leaf, int | float | str | None) else f"a {type(leaf).__name__}"


def restrided(program: Program, inputs: list[object]) -> list[object] | None:
    """The inputs in the memory order that they had at export, or None if they are in it already."""
    constraints = Constraints.of(program)
    sizes = constraints.example_sizes()
    changed = list(inputs)
    for position, (spec, leaf) in enumerate(zip(constraints.specs, inputs, strict=True)):
        example = spec.at(sizes)
        is_strided = spec.kind == "tensor" and spec.layout == "strided"
        if is_strided and example.is_static and isinstance(leaf, torch.Tensor):
            changed[position] = in_order_of(example.strides, leaf)
    return None if all(a is b for a, b in zip(changed, inputs, strict=True)) else changed
