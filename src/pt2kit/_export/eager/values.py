"""Copies of what a run made, and whether two runs made the same."""

import copy
import dataclasses
from typing import Any, TypeGuard

import numpy as np
import torch
from msgspec import Struct

from pt2kit._runtime.metrics import Tolerance, default_rtol, summed
from pt2kit._torch.containers import flatten, unflatten
from pt2kit._torch.memory import is_fake
from pt2kit._torch.tracing import is_transformed

_MOST_KEPT = 1 << 14  # elements; of a larger tensor, only the shape is kept
_PLAIN = (bool, int, float, complex, str, bytes, type(None))


class Sketch(Struct):
    """A tensor that eager mode made: enough to stand in for it while tracing."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    values: torch.Tensor | None

    def tensor(self) -> torch.Tensor:
        if self.values is not None:
            return self.values.clone()
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)


class Kept(Struct):
    """A nested value, with a sketch for each tensor."""

    leaves: list[Any]
    structure: Any

    def rebuilt(self) -> Any:
        leaves = [v.tensor() if isinstance(v, Sketch) else _own(v) for v in self.leaves]
        return unflatten(leaves, self.structure)

    def shapes(self) -> list[tuple[int, ...]]:
        return [leaf.shape for leaf in self.leaves if isinstance(leaf, Sketch)]


def keep(value: object) -> Kept:
    leaves, structure = flatten(value)
    return Kept([_sketch(v) if is_dense(v) else _own(v) for v in leaves], structure)


def is_dense(value: object) -> TypeGuard[torch.Tensor]:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized or is_transformed(value))
    )


def _sketch(tensor: torch.Tensor) -> Sketch:
    values = tensor.detach().clone() if tensor.numel() <= _MOST_KEPT else None
    return Sketch(tuple(tensor.shape), tensor.dtype, tensor.device, values)


def _own(leaf: object) -> object:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def clone(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def copy_inputs(inputs: object) -> Any:
    """Inputs that a run may write to. A tensor that was passed twice stays one tensor."""
    leaves, structure = flatten(inputs)
    memo: dict[int, Any] = {id(v): clone(v) for v in leaves if isinstance(v, torch.Tensor)}
    return unflatten([_copy(leaf, memo) for leaf in leaves], structure)


def _copy(leaf: object, memo: dict[int, object]) -> object:
    try:
        return leaf if callable(leaf) else copy.deepcopy(leaf, memo)
    except (TypeError, RuntimeError, copy.Error):
        return leaf


def fingerprint(value: object, depth: int = 3) -> object:
    """The Python data in a value, comparable between runs. Tensors and objects count as alike."""
    if isinstance(value, _PLAIN):
        return repr(value) if isinstance(value, float | complex) else value
    if isinstance(value, np.ndarray | np.generic):
        return hash(value.tobytes()) if value.dtype.kind != "O" else None
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, tuple | list) and depth:
        return tuple(fingerprint(item, depth - 1) for item in value)
    return None


def comparable(value: object, depth: int = 0) -> list[object]:
    """Copies of a result's tensors and numbers. `depth` looks inside unregistered classes."""
    found: list[Any] = []
    for leaf in flatten(value)[0]:
        if isinstance(leaf, torch.Tensor):
            found.append(leaf.detach().clone())
        elif isinstance(leaf, _PLAIN):
            found += [] if leaf is None else [leaf]
        elif depth and isinstance(leaf, np.ndarray | np.generic):
            found.append(fingerprint(leaf))
        elif depth and not callable(leaf):
            found += comparable(fields(leaf), depth - 1)
    return found


def fields(value: object) -> dict[str, object]:
    if dataclasses.is_dataclass(value):
        return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    return dict(getattr(value, "__dict__", {}))


def difference(expected: list[object], got: list[object]) -> str:
    """How two results differ, as the end of a sentence, or '' if only by rounding."""
    if len(expected) != len(got):
        return f"it gives {len(got)} values instead of {len(expected)}"
    return next(filter(None, map(leaf_difference, expected, got)), "")


def leaf_difference(expected: object, got: object) -> str:
    if not isinstance(expected, torch.Tensor) or not isinstance(got, torch.Tensor):
        if isinstance(expected, float) and isinstance(got, float | int):
            return leaf_difference(torch.tensor(expected), torch.tensor(float(got)))
        alike = isinstance(expected, torch.Tensor) == isinstance(got, torch.Tensor)
        return "" if alike and expected == got else f"it gives {got!r:.40} for {expected!r:.40}"
    if is_fake(got):  # Older torch can leave one of its own among a program's constants.
        return "it gives a fake tensor, which has no values"
    if expected.is_nested and got.is_nested:
        return difference(comparable(expected.unbind()), comparable(got.unbind()))
    if expected.is_meta:
        expected, got = (torch.zeros((), dtype=t.dtype).expand(t.shape) for t in (expected, got))
    tolerance = Tolerance(same_dtype=True)
    sums = summed(expected, got, tolerance)
    errors = sums.errors(tolerance)
    if errors.ok:
        return ""
    if sums.problem:
        return f"it {sums.problem}"
    if not default_rtol(expected.dtype) and not expected.is_quantized:
        return f"{errors.mismatched} of {errors.elements} values differ"
    return f"values differ by up to {errors.max_abs:.3g}"
