"""Traceable forms of the torch functions that export can't follow. Each is exact."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from pt2kit._torch import live_graph
from pt2kit._torch.containers import flatten
from pt2kit._torch.traced_numpy import TracedArray, numpy_on_tensors
from pt2kit._torch.tracing import SYMBOLIC

NUMPY = "NumPy's functions became torch's."
TraceableForm = tuple[Callable[..., Any], str]


def traceable_form(name: str, args: Any, kwargs: Any) -> TraceableForm | None:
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


def _stacked(data: Any, dtype: Any = None, device: Any = None, **_: Any) -> torch.Tensor:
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

    def from_numpy(array: Any) -> Any:
        return array.tensor if isinstance(array, TracedArray) else originals["from_numpy"](array)

    def as_array(name: str) -> Callable[..., Any]:
        def convert(*args: Any, **kwargs: Any) -> Any:
            value = args[0] if args else None
            if not (isinstance(value, TracedArray) or live_graph.is_traced(value)):
                return originals[name](*args, **kwargs)
            note(NUMPY)
            array: Any = TracedArray(value) if isinstance(value, torch.Tensor) else value
            dtype = args[1] if len(args) > 1 else kwargs.get("dtype")
            array = array if dtype is None else array.astype(dtype)
            return array.copy() if name == "array" else array

        return convert

    def shallow_copy(value: Any) -> Any:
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
