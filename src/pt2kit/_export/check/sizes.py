"""The sizes that the user declared dynamic, and inputs that have other sizes or values."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from msgspec import Struct, structs

from pt2kit._errors import InputError, first_line
from pt2kit._export.check.subject import Example, Subject
from pt2kit._judge.trial_inputs import stretched
from pt2kit._torch.containers import declared_sizes, flatten, named_leaves, unflatten

_LARGEST = 2**31 - 2
_MOST_TRIED_ALONE = 8  # More axes than this that are all equal are those of a cache.


class Axis(Struct):
    leaf: int
    axis: int
    length: Callable[[int], int]  # from the size, which differs for a Dim such as 2 * n


class Size(Struct, eq=False):
    """One dynamic size. `mode` is "named" for a `Dim("n")`, or "DYNAMIC" or "AUTO"."""

    name: str
    mode: str
    example: int
    low: int
    high: int
    axes: list[Axis]

    @property
    def is_bounded(self) -> bool:
        return self.high < _LARGEST

    def others(self, near: Iterable[int] = ()) -> list[int]:
        """Sizes in the range to try, nearest first. Tracing takes them to be at least 2."""
        n = self.example
        sizes = {n + 1, n - 1, n + 2, n + 3, 2 * n, 2 * n + 1, max(self.low, 2), self.high}
        sizes |= {value + step for value in near for step in (-1, 0, 1)}
        inside = (size for size in sizes - {n} if max(self.low, 2) <= size <= self.high)
        return sorted(inside, key=lambda size: (abs(size - n), size))


def resolved(
    model: torch.nn.Module, inputs: Example, shapes: object, more: list[Example]
) -> object:
    """A `ShapesCollection` knows tensors by identity, so it is read before they are copied."""
    if isinstance(shapes, str):
        if shapes != "infer":
            raise InputError(f"dynamic_shapes can't be {shapes!r}", "Did you mean 'infer'?")
        return _inferred(model, inputs, more)
    if hasattr(shapes, "dynamic_shapes"):
        return shapes.dynamic_shapes(model, inputs.args, inputs.kwargs)
    return shapes


def _inferred(model: torch.nn.Module, inputs: Example, more: list[Example]) -> object:
    """Each axis whose length differs among the calls is dynamic. Those that agree share a Dim."""
    if not more:
        raise InputError(
            "dynamic_shapes='infer' needs calls to compare",
            "Give some of other sizes in more_inputs.",
        )
    leaves, structure = flatten((inputs.args, inputs.kwargs))
    for call in more:
        own, other = flatten((call.args, call.kwargs))
        if other != structure or list(map(_rank, own)) != list(map(_rank, leaves)):
            raise InputError(
                f"sizes can't be inferred, since the inputs have another form {call.when}",
                "Give each call the same containers, and tensors with the same number of axes.",
            )
    # One tensor may be given twice, and the collection would take the two places for one.
    leaves = [leaf.detach() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    calls = [leaves, *(call.leaves() for call in more)]
    groups: dict[tuple[int, ...], list[tuple[int, int]]] = {}
    for place, leaf in enumerate(leaves):
        for axis in range(_rank(leaf) or 0):
            lengths = tuple(call[place].shape[axis] for call in calls)
            if len(set(lengths)) > 1:
                groups.setdefault(lengths, []).append((place, axis))
    names, dims = leaf_names(model, inputs), dict[int, dict[int, object]]()
    for axes in groups.values():
        # Torch holds a named size to its whole range, so only a shared one gets a name.
        name = re.sub(r"\W+", "_", f"{names[axes[0][0]]}.{axes[0][1]}")
        dim = torch.export.Dim(name) if len(axes) > 1 else torch.export.Dim.DYNAMIC
        for place, axis in axes:
            dims.setdefault(place, {})[axis] = dim
    shapes = torch.export.ShapesCollection()
    for place, entry in dims.items():
        shapes[leaves[place]] = entry
    return shapes.dynamic_shapes(model, *unflatten(leaves, structure)) if dims else None


def _rank(leaf: object) -> int | None:
    return leaf.dim() if isinstance(leaf, torch.Tensor) else None


def declared(subject: Subject, inputs: Example, shapes: object) -> list[Size]:
    """The dynamic sizes that `shapes` declares, each with all the axes that have it.

    Named sizes are one by name. Unnamed ones are one if they are equal in the example, and the
    model fails unless they stay so.
    """
    if not shapes:
        return []
    model = subject.model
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
    names, groups = leaf_names(model, inputs), dict[object, list[Size]]()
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
                size.axes.append(Axis(leaf, axis, getattr(dim, "fn", lambda n: n)))
                groups.setdefault(key, []).append(size)
    return [_joined(part) for group in groups.values() for part in _apart(subject, inputs, group)]


def _joined(sizes: list[Size]) -> Size:
    return structs.replace(
        sizes[0],
        low=max(size.low for size in sizes),
        high=min(size.high for size in sizes),
        axes=[axis for size in sizes for axis in size.axes],
    )


def _apart(subject: Subject, inputs: Example, equal: list[Size]) -> list[list[Size]]:
    """Equal axes, in the smallest parts that the model lets change alone.

    Each axis is tried, and then all that have one place in their tensors, as a batch has.
    """
    if equal[0].mode == "named" or equal[0].example < 2:
        return [equal]
    places = dict.fromkeys(size.axes[0].axis for size in equal)
    tries = [[size] for size in equal] if len(equal) <= _MOST_TRIED_ALONE else []
    tries += [[size for size in equal if size.axes[0].axis == place] for place in places]
    parts, rest = [], list(equal)
    for part in tries:
        part = [size for size in part if size in rest]
        if not part or len(part) == len(rest):
            continue
        joined = _joined(part)
        # A model may need a multiple of its stride, so the double is tried too.
        values = dict.fromkeys([*joined.others()[:1], min(2 * joined.example, joined.high)])
        others = [value for value in values if value != joined.example]
        if any(subject.takes(resized(inputs, {joined: value})) for value in others):
            parts.append(part)
            rest = [size for size in rest if size not in part]
    return sorted([*parts, rest], key=lambda part: equal.index(part[0]))


def _size(dim: Any, name: str, length: int) -> Size | None:
    mode = "named" if isinstance(dim, torch.export.Dim) else getattr(dim, "type", None)
    mode = getattr(mode, "name", mode)
    if mode not in ("named", "DYNAMIC", "AUTO"):
        return None
    if hasattr(dim, "root"):
        length, dim = (length - dim.fn(0)) // (dim.fn(1) - dim.fn(0)), dim.root
    high = _LARGEST if dim.max is None else int(min(dim.max, _LARGEST))
    return Size(getattr(dim, "__name__", name), mode, length, int(dim.min or 0), high, [])


def leaf_names(model: torch.nn.Module, inputs: Example) -> list[str]:
    """A name for each input leaf, such as `masks[0]`."""
    try:
        parameters = list(inspect.signature(model.forward).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"args[{index}]" for index in range(len(names), len(inputs.args))]
    arguments = (*zip(names, inputs.args, strict=False), *inputs.kwargs.items())
    return [name + path for name, value in arguments for path, _ in named_leaves(value)]


def shapes_at(leaves: list[torch.Tensor], new: Mapping[Size, int]) -> dict[int, tuple[int, ...]]:
    """The shape of each flat input that has one of these sizes, by its position."""
    shapes: dict[int, list[int]] = {}
    for size, value in new.items():
        for axis in size.axes:
            shape = shapes.setdefault(axis.leaf, list(leaves[axis.leaf].shape))
            shape[axis.axis] = axis.length(value)
    return {place: tuple(shape) for place, shape in shapes.items()}


def resized(inputs: Example, new: Mapping[Size, int]) -> Example:
    """The inputs at sizes that a guard or an example calls for."""
    leaves, structure = flatten((inputs.args, inputs.kwargs))
    for place, shape in shapes_at(leaves, new).items():
        leaves[place] = stretched(leaves[place], shape)
    when = " and ".join(f"{size.name} = {value}" for size, value in new.items())
    args, kwargs = unflatten(leaves, structure)
    return Example(args, kwargs, f"with {when}")
