"""The sizes that the user declared dynamic, and inputs that have other sizes or values."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from msgspec import Struct

from pt2kit._check.subject import Inputs
from pt2kit._eager.values import is_dense
from pt2kit._errors import InputError, first_line
from pt2kit._torch.containers import declared_sizes, flatten, named_leaves, unflatten

_LARGEST = 2**31 - 2


class Axis(Struct):
    leaf: int
    axis: int
    length: Callable[[int], int]  # from the size, which differs for a Dim such as 2 * n


class Size(Struct, eq=False):
    """One dynamic size. `mode` is "named" for a `Dim("n")`, or "DYNAMIC" or "AUTO".

    Unnamed sizes that are equal in the example are taken to vary together.
    """

    name: str
    mode: str
    example: int
    low: int
    high: int
    axes: list[Axis]

    def others(self, near: Iterable[int] = ()) -> list[int]:
        """Sizes in the range to try, nearest first. Tracing takes them to be at least 2."""
        n = self.example
        sizes = {n + 1, n - 1, n + 2, n + 3, 2 * n, 2 * n + 1, max(self.low, 2), self.high}
        sizes |= {value + step for value in near for step in (-1, 0, 1)}
        inside = (size for size in sizes - {n} if max(self.low, 2) <= size <= self.high)
        return sorted(inside, key=lambda size: (abs(size - n), size))


def resolved(model: torch.nn.Module, inputs: Inputs, shapes: Any) -> Any:
    """A `ShapesCollection` knows tensors by identity, so it is read before they are copied."""
    if hasattr(shapes, "dynamic_shapes"):
        return shapes.dynamic_shapes(model, inputs.args, inputs.kwargs)
    return shapes


def declared(model: torch.nn.Module, inputs: Inputs, shapes: Any) -> list[Size]:
    """The dynamic sizes that `shapes` declares, each with all the axes that have it.

    Named sizes are one by name. Unnamed ones are one if their mode and example are equal.
    """
    if not shapes:
        return []
    leaves, structure = flatten((inputs.args, inputs.kwargs))
    leaves = [leaf.detach() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    args, kwargs = unflatten(leaves, structure)
    try:
        pairs = declared_sizes(model, args, kwargs, shapes)
    except Exception as error:
        raise InputError(
            f"dynamic_shapes doesn't fit the inputs: {first_line(error)}",
            "Give one entry for each input, such as {'x': {0: Dim('batch')}, 'mask': None}.",
        ) from error
    names, sizes = leaf_names(model, inputs), dict[object, Size]()
    for tensor, entry in pairs:
        leaf = next(index for index, other in enumerate(leaves) if other is tensor)
        for axis, dim in entry.items() if isinstance(entry, dict) else enumerate(entry or ()):
            if not -tensor.dim() <= axis < tensor.dim():
                raise InputError(
                    f"dynamic_shapes names axis {axis} of {names[leaf]}, which has {tensor.dim()}",
                    "Count axes from 0.",
                )
            if size := _size(dim, f"{names[leaf]}.shape[{axis}]", tensor.shape[axis]):
                key = size.name if size.mode == "named" else (size.mode, size.example)
                known = sizes.setdefault(key, size)
                known.low, known.high = max(known.low, size.low), min(known.high, size.high)
                known.axes.append(Axis(leaf, axis, getattr(dim, "fn", lambda n: n)))
    return list(sizes.values())


def _size(dim: Any, name: str, length: int) -> Size | None:
    mode = "named" if isinstance(dim, torch.export.Dim) else getattr(dim, "type", None)
    mode = getattr(mode, "name", mode)
    if mode not in ("named", "DYNAMIC", "AUTO"):
        return None
    if hasattr(dim, "root"):
        length, dim = (length - dim.fn(0)) // (dim.fn(1) - dim.fn(0)), dim.root
    high = _LARGEST if dim.max is None else int(min(dim.max, _LARGEST))
    return Size(getattr(dim, "__name__", name), mode, length, int(dim.min or 0), high, [])


def leaf_names(model: torch.nn.Module, inputs: Inputs) -> list[str]:
    """A name for each input leaf, such as `masks[0]`."""
    try:
        parameters = list(inspect.signature(model.forward).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"args[{index}]" for index in range(len(names), len(inputs.args))]
    arguments = (*zip(names, inputs.args, strict=False), *inputs.kwargs.items())
    return [name + path for name, value in arguments for path, _ in named_leaves(value)]


def resized(inputs: Inputs, new: Mapping[Size, int]) -> Inputs:
    """The inputs cut or repeated to other sizes, so that their values stay valid."""
    leaves, structure = flatten((inputs.args, inputs.kwargs))
    for size, value in new.items():
        for axis in size.axes:
            tensor, length = leaves[axis.leaf], axis.length(value)
            if tensor.shape[axis.axis]:
                index = torch.arange(length, device=tensor.device) % tensor.shape[axis.axis]
                other = tensor.detach().index_select(axis.axis, index)
            else:
                other = tensor.new_zeros(
                    (*tensor.shape[: axis.axis], length, *tensor.shape[axis.axis :][1:])
                )
            leaves[axis.leaf] = other.requires_grad_(tensor.requires_grad)
    when = " and ".join(f"{size.name} = {value}" for size, value in new.items())
    args, kwargs = unflatten(leaves, structure)
    return Inputs(args, kwargs, f"with {when}")


def with_other_values(inputs: Inputs) -> Inputs:
    """Each tensor's own values in another order, and floats a little smaller, so still valid."""
    leaves, structure = flatten((inputs.args, inputs.kwargs))
    generator = torch.Generator().manual_seed(0)

    def vary(tensor: torch.Tensor) -> torch.Tensor:
        order = torch.randperm(tensor.numel(), generator=generator, device="cpu")
        values = tensor.detach().flatten()[order.to(tensor.device)].view(tensor.shape)
        if values.is_floating_point() and not torch.equal(values, values.round()):
            values = values * 0.75
        other = torch.empty_like(tensor.detach()).copy_(values)
        return other.requires_grad_(tensor.requires_grad)

    varied = [vary(leaf) if is_dense(leaf) and not leaf.is_meta else leaf for leaf in leaves]
    args, kwargs = unflatten(varied, structure)
    return Inputs(args, kwargs, "on other values")
