"""An objective given as an output and an index, as in `logits[:, 281]`, and never evaluated."""

import re
from collections.abc import Callable
from typing import Any

import torch

from pt2kit._errors import InputError, did_you_mean, listing
from pt2kit._ir.program import Program
from pt2kit._runtime.tensors import spec_of
from pt2kit._torch.pytree import tree_leaves

_OBJECTIVE = re.compile(r"\s*(?:output:)?([^\[\]]*?)\s*(?:\[([^\[\]]*)\])?\s*")
_INTEGER = re.compile(r"[+-]?\d{1,18}")
_ARGMAX = "argmax"
_FORM = "Write OUTPUT[INDEX], as in 'logits[:,281]' or 'logits[:,-1,argmax]', or script.py:func."


def parse_objective(program: Program, text: str) -> Callable[[Any], torch.Tensor]:
    """A function of the output: the sum of the picked elements. `argmax` picks the largest."""
    match = _OBJECTIVE.fullmatch(text)
    if match is None:
        raise InputError(f"can't read the objective {text!r}", _FORM)
    index = (
        []
        if match[2] is None
        else [_item(p.strip(), text) for p in match[2].rstrip(", ").split(",")]
    )
    if index.count(_ARGMAX) > 1 or index.count(...) > 1:
        raise InputError(f"the objective {text!r} has more than one argmax or '...'", _FORM)
    names = list(program.user_outputs)
    name = names[0] if match[1] in ("", "output") and len(names) == 1 else match[1]
    if name not in names:
        raise InputError(
            f"the program has no output {name!r}",
            f"{did_you_mean(name, names)}Its outputs are {listing(names)}.",
        )
    return lambda output: _picked(tree_leaves(output)[names.index(name)], index, name, text)


def _item(part: str, text: str) -> Any:
    if part in (_ARGMAX, "..."):
        return _ARGMAX if part == _ARGMAX else ...
    if _INTEGER.fullmatch(part):
        return int(part)
    bounds = [bound.strip() for bound in part.split(":")]
    if len(bounds) in (2, 3) and all(not bound or _INTEGER.fullmatch(bound) for bound in bounds):
        return slice(*(int(bound) if bound else None for bound in bounds))
    raise InputError(f"can't read the index {part!r} in {text!r}", _FORM)


def _picked(tensor: Any, index: list[Any], name: str, text: str) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
        raise InputError(f"the output {name!r} is {spec_of(tensor)}, which has no gradient")
    if ... in index:
        place = index.index(...)
        index = index[:place] + [slice(None)] * (tensor.dim() - len(index) + 1) + index[place + 1 :]
    try:
        picked = tensor[tuple(slice(None) if item == _ARGMAX else item for item in index)]
        if _ARGMAX in index:
            axis = sum(isinstance(item, slice) for item in index[: index.index(_ARGMAX)])
            picked = picked.max(axis).values
        if picked.numel() == 0:
            raise IndexError("it picks nothing")
    except (IndexError, ValueError) as error:
        raise InputError(f"{text!r} doesn't fit the output, {spec_of(tensor)}: {error}") from None
    return picked.sum()
