"""Replaces values for everything downstream."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from pt2kit._errors import InputError
from pt2kit._ir.calls.ambiguity import Doubt
from pt2kit._ir.calls.later_readers import Handoff, handoff, result_handoff
from pt2kit._ir.program import Program
from pt2kit._ir.select.selection import Target, select
from pt2kit._ir.spec import shape_text
from pt2kit._runtime.inputs import from_numpy
from pt2kit._runtime.tensors import copy_with_strides, overlaps


def patch_targets(program: Program, selectors: Sequence[str]) -> dict[Target, str]:
    """Each target that is to be replaced, and the selector that picked it."""
    picked: dict[Target, str] = {}
    for selector in selectors:
        for target in select(program, selector):
            doubt = patch_doubt(program, target)
            if doubt and doubt.is_grave:
                raise InputError(
                    f"can't replace {target.address!r}: it is ambiguous, since {doubt.reason}",
                    f"Name the value itself, to change it for all its readers: '%{target.value}'.",
                )
            if target in picked:
                raise InputError(
                    f"{target.address!r} is replaced by both {picked[target]!r} and {selector!r}"
                )
            if program.flow.is_tensor(target.value):
                picked[target] = selector
    return picked


def patch_handoff(program: Program, target: Target) -> Handoff:
    """Which later reads a patch on the target must not reach."""
    if target.call is None or target.kind not in ("input", "value"):
        return Handoff()
    follow = handoff if target.kind == "input" else result_handoff
    return follow(program, target.call, target.value)


def patch_doubt(program: Program, target: Target) -> Doubt | None:
    """The gravest reason why a patch on the target may not act as a hook would."""
    doubts = filter(None, (target.doubt, patch_handoff(program, target).doubt))
    return max(doubts, key=lambda doubt: doubt.is_grave, default=None)


def check_replacements(replace: object) -> Mapping[str, object]:
    if not isinstance(replace, Mapping):
        raise InputError("replace must be a dict of selectors to tensors or functions")
    for selector, change in replace.items():
        if not (callable(change) or isinstance(change, torch.Tensor | np.ndarray)):
            raise InputError(
                f"the replacement for {selector!r} must be a tensor or a function, not {change!r}"
            )
    return replace


def replaced(address: str, value: torch.Tensor, change: object) -> torch.Tensor:
    """The new value, in memory of its own and laid out as the old one, as later views expect."""
    new = change
    if callable(change):
        given = copy_with_strides(value)  # As a hook may, the function can write and return None.
        new = change(given)
        new = given if new is None else new
    new = from_numpy(new) if isinstance(new, np.ndarray) else new
    if not isinstance(new, torch.Tensor) or new.shape != value.shape:
        got = shape_text(new.shape) if isinstance(new, torch.Tensor) else f"a {type(new).__name__}"
        raise InputError(
            f"the replacement for {address!r} must have shape {shape_text(value.shape)}, "
            f"but is {got}"
        )
    if new.is_floating_point() and not (value.is_floating_point() or value.is_complex()):
        raise InputError(
            f"the replacement for {address!r} must be {value.dtype}, but is {new.dtype}"
        )
    fresh = (
        value.new_empty(value.shape)
        if overlaps(value)
        else value.new_empty_strided(value.shape, value.stride())
    )
    return fresh.copy_(new)
