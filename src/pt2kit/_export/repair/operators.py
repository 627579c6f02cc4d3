"""Traceable forms of the torch functions that export can't follow, and fakes for custom ones."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from pt2kit._torch import live_graph
from pt2kit._torch.containers import Args, Kwargs, flatten, unflatten
from pt2kit._torch.traced_numpy import TracedArray, numpy_on_tensors
from pt2kit._torch.tracing import SYMBOLIC

NUMPY = "NumPy's functions became torch's."
TraceableForm = tuple[Callable[..., Any], str]


def traceable_form(name: str, args: Args, kwargs: Kwargs) -> TraceableForm | None:
    """What to call in the place of the function of this name, and a sentence that says so."""
    first = args[0] if args else None
    if name == ".data":
        return torch.Tensor.detach, "`.data` became `.detach()`."
    if name == ".data =":
        return _assign, "The assignment to `.data` became a write in place."
    if name == "numpy" and live_graph.is_traced(first):
        return (lambda tensor, **_: TracedArray(tensor)), NUMPY
    if name == "__format__" and live_graph.is_traced(first):
        return (lambda *_: "?"), "The tensor is not formatted while tracing."
    if name == "__deepcopy__" and live_graph.is_traced(first):
        return (lambda tensor, _: tensor.detach().clone()), "The deep copy became `.clone()`."
    is_of_list = name in ("tensor", "as_tensor") and isinstance(first, list | tuple)
    if is_of_list and any(map(live_graph.is_traced, flatten(first)[0])):
        return _stacked, "The list of tensors is joined with torch.stack."
    if name == "linspace":
        steps = args[2] if len(args) > 2 else kwargs.get("steps")
        if isinstance(steps, (torch.Tensor, *SYMBOLIC)):
            return _linspace, "linspace became arithmetic on torch.arange."
    return None


def _assign(tensor: torch.Tensor, new: torch.Tensor) -> None:
    if tensor.shape != new.shape or tensor.dtype != new.dtype:
        raise ValueError("the assignment to .data changes the tensor's shape or dtype")
    tensor.detach().copy_(new.detach())


def _stacked(data: Any, dtype: Any = None, device: Any = None, **_: object) -> torch.Tensor:
    def join(item: Any) -> torch.Tensor:
        if isinstance(item, list | tuple):
            return torch.stack([join(inner) for inner in item])
        return item.detach().reshape(()) if isinstance(item, torch.Tensor) else torch.full((), item)

    return join(data).to(device=device, dtype=dtype)


def _linspace(
    start: Any, end: Any, steps: Any, *, dtype: Any = None, device: Any = None
) -> torch.Tensor:
    count = steps.item() if isinstance(steps, torch.Tensor) else steps
    places = torch.arange(count, dtype=torch.float64, device=device)
    gaps = (torch.scalar_tensor(count, dtype=torch.float64, device=device) - 1).clamp(min=1)
    values: torch.Tensor = start + (end - start) * (places / gaps)
    return values.to(dtype or torch.get_default_dtype())


@contextmanager
def conversions(note: Callable[[str], None]) -> Iterator[None]:
    """Stand in for the functions that don't ask their operand first, as torch's others do."""

    def from_numpy(array: object) -> Any:
        return array.tensor if isinstance(array, TracedArray) else originals["from_numpy"](array)

    def as_array(name: str) -> Callable[..., Any]:
        def convert(*args: object, **kwargs: object) -> Any:
            value = args[0] if args else None
            if not (isinstance(value, TracedArray) or live_graph.is_traced(value)):
                return originals[name](*args, **kwargs)
            note(NUMPY)
            array: Any = TracedArray(value) if isinstance(value, torch.Tensor) else value
            dtype = args[1] if len(args) > 1 else kwargs.get("dtype")
            array = array if dtype is None else array.astype(dtype)
            return array.copy() if name == "array" else array

        return convert

    def shallow_copy(value: Any) -> object:
        if not live_graph.is_traced(value):
            return originals["copy"](value)
        note("The shallow copy became `.detach()`.")
        return value.detach()

    stand_ins = [
        (torch, "from_numpy", from_numpy),
        (np, "asarray", as_array("asarray")),
        (np, "array", as_array("array")),
        (copy, "copy", shallow_copy),
    ]
    originals = {name: getattr(home, name) for home, name, _ in stand_ins}
    with numpy_on_tensors(lambda: note(NUMPY)), ExitStack() as undo:
        for home, name, function in stand_ins:
            undo.callback(setattr, home, name, originals[name])
            setattr(home, name, function)
        yield


Sizes = list[Any]
Rule = Callable[[Sizes], Any]


def inferred_kernel(operator: Any, args: Args, kwargs: Kwargs) -> Callable[..., Any]:
    """Run the operator on these real operands, on other values and at other sizes.

    Each size of a result gets the first rule that fits all runs: a constant, or one of the
    operands' sizes or integers, scaled or shifted. If none fits, the size depends on data.
    """
    leaves, structure = flatten((args, kwargs))
    runs: list[tuple[Sizes, list[Any]]] = []
    for operands in _variations(leaves):
        given, named = unflatten([_own(leaf) for leaf in operands], structure)
        try:
            results, layout = flatten(operator(*given, **named))
        except Exception:
            if not runs:
                raise
            continue  # The operator need not take what we made up.
        runs.append((_sizes(operands), results))
    example = runs[0][1]
    # One rule for each axis of each result, which must explain its size in every run.
    rules = []
    for index, result in enumerate(example):
        rank = result.dim() if isinstance(result, torch.Tensor) else 0
        own = []
        for axis in range(rank):
            own.append(_rule([(sizes, results[index].shape[axis]) for sizes, results in runs]))
        rules.append(own)

    def kernel(*args: object, **kwargs: object) -> Any:
        sizes = _sizes(flatten((args, kwargs))[0])
        made = [
            torch.empty([rule(sizes) for rule in own], dtype=real.dtype, device=real.device)
            if isinstance(real, torch.Tensor)
            else real
            for real, own in zip(example, rules, strict=True)
        ]
        return unflatten(made, layout)

    return kernel


def _own(leaf: object) -> object:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf


def _sizes(leaves: list[object]) -> Sizes:
    """Every size of the tensors, and then the integers."""
    shapes = [size for leaf in leaves if isinstance(leaf, torch.Tensor) for size in leaf.shape]
    return shapes + [leaf for leaf in leaves if type(leaf) in (int, torch.SymInt)]


def _variations(leaves: list[object]) -> Iterator[list[object]]:
    def each(change: Callable[[torch.Tensor], torch.Tensor]) -> list[object]:
        return [change(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    yield leaves
    yield each(torch.zeros_like)
    yield each(lambda t: t.abs() * 30 + 1 if t.is_floating_point() else t)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    for length in {size for tensor in tensors for size in tensor.shape if size}:
        for new in (length + 1, 2 * length, 3 * length):
            yield each(lambda t: _stretched(t, length, new, range(t.dim())))  # noqa: B023
            yield each(lambda t: _stretched(t, length, new, range(t.dim())[:1]))  # noqa: B023
    for index, leaf in enumerate(leaves):
        if type(leaf) is int:
            yield [*leaves[:index], leaf + 1, *leaves[index + 1 :]]


def _stretched(tensor: torch.Tensor, length: int, new: int, axes: range) -> torch.Tensor:
    for axis in axes:
        if tensor.shape[axis] == length:
            tensor = tensor.index_select(axis, torch.arange(new, device=tensor.device) % length)
    return tensor


def _rule(seen: list[tuple[Sizes, int]]) -> Rule:
    first, length = seen[0]
    rules: list[Rule] = [_linear(index, Fraction(1), 0) for index in range(len(first))]
    rules.append(lambda _: length)
    for index, size in enumerate(first):
        rules.append(_linear(index, Fraction(1), length - size))
        rules.append(_linear(index, Fraction(length, size or 1), 0))
    for rule in rules:
        if all(rule(sizes) == result for sizes, result in seen):
            return rule
    return lambda _: torch.library.get_ctx().new_dynamic_size()


def _linear(index: int, scale: Fraction, shift: int) -> Rule:
    return lambda sizes: sizes[index] * scale.numerator // scale.denominator + shift
