"""Inputs like the given ones, at other values of a program's dynamic sizes."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from pt2kit._errors import Error
from pt2kit._ir.program import Program
from pt2kit._ir.sizes import Constraints
from pt2kit._ir.symbolic import symbols
from pt2kit._runtime.inputs import check_inputs

_LONG = 64  # A longer axis grows by one, and isn't doubled.


def dynamic_axes(program: Program) -> dict[str, tuple[int, int]]:
    """One axis for each symbol, as `input:axis`, with the input's position and the axis."""
    found: dict[str, tuple[int, int]] = {}
    seen: set[str] = set()
    for position, port in enumerate(program.inputs):
        for axis, size in enumerate(port.spec.shape):
            if not symbols(size) <= seen:
                seen |= symbols(size)
                found[f"{port.name}:{axis}"] = (position, axis)
    return found


def sizes_of(program: Program, leaves: list[Any]) -> dict[str, int]:
    return {
        name: leaves[place].shape[axis] for name, (place, axis) in dynamic_axes(program).items()
    }


def other_inputs(program: Program, leaves: list[Any]) -> Iterator[list[Any]]:
    """Up to two: fewer rows that are longer, and more rows that are shorter.

    Each so costs about what the given inputs do. A size that the program refuses gives way to the
    nearest that it takes.
    """
    given = sizes_of(program, leaves)
    made = [given]
    for is_longer in (True, False):
        sizes: dict[str, int] = {}
        for name, (_, axis) in dynamic_axes(program).items():
            now = given[name]
            if axis == 0:
                wishes = [1, now - 1] if is_longer and now > 1 else [now + 1, now + 2, 2 * now]
            elif is_longer:
                wishes = [2 * now + 1, 2 * now] if now <= _LONG else []
                wishes += [now + 1, now + 2, now + 8]
            else:
                wishes = [max(2, now // 4), now // 2, now - 1]
            # An axis that a guard ties to an earlier one goes with it, so it is left open.
            taken = (w for w in wishes if w > 0 and _resized(program, leaves, sizes | {name: w}))
            if (size := next(taken, None)) is not None:
                sizes[name] = size
        if (inputs := _resized(program, leaves, sizes)) and sizes_of(program, inputs) not in made:
            made.append(sizes_of(program, inputs))
            yield inputs


def _resized(program: Program, leaves: list[Any], sizes: dict[str, int]) -> list[Any] | None:
    """The inputs at these sizes, or None if the program doesn't take them."""
    constraints = Constraints.of(program)
    with suppress(Error):
        specs = constraints.specs_at(constraints.solve(sizes))
        inputs = [
            stretched(leaf, spec.sizes) if isinstance(leaf, torch.Tensor) else leaf
            for leaf, spec in zip(leaves, specs, strict=True)
        ]
        check_inputs(program, inputs, any_float=True)
        return inputs
    return None


def stretched(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Its own slices, evenly spread, so that ids stay valid and padding stays at its end."""
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=False)):
        if old and old != new:
            picks = torch.linspace(0, old - 1, new, device=tensor.device).round().long()
            tensor = tensor.index_select(axis, picks)
    return tensor
