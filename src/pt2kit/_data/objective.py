"""An objective given as an output and an index, as in `logits[:, 281]`, and never evaluated."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from msgspec import Struct

from pt2kit._errors import InputError, did_you_mean, listing
from pt2kit._ir.program import Program
from pt2kit._notices import notify
from pt2kit._runtime.axes.tracking import output_axes
from pt2kit._runtime.masks import masks_among
from pt2kit._runtime.tensors import spec_of
from pt2kit._torch.pytree import tree_leaves

_OBJECTIVE = re.compile(r"\s*(?:output:)?([^\[\]]*?)\s*(?:\[([^\[\]]*)\])?\s*")
_INTEGER = re.compile(r"[+-]?\d{1,18}")
_ARGMAX = "argmax"
_LAST = "last"
_FORM = "Write OUTPUT[INDEX], as in 'logits[:,281]' or 'logits[:,last,argmax]', or script.py:func."


class Padding(Struct, frozen=True):
    """`real` is `[rows, tokens]`, and False at padding. The others are axes of an output."""

    real: torch.Tensor
    batch: int
    tokens: int


def paddings(program: Program, output: str, columns: Mapping[str, object]) -> list[Padding]:
    """Each mask among the `columns` that lies along an axis of the output."""
    found = []
    for name, mask in masks_among(program, columns).items():
        values = columns[name]
        if not (mask.covers and isinstance(values, torch.Tensor) and values.dim() >= 2):
            continue
        batch = output_axes(program, output, {mask.covers[0]: 0})
        if len(batch) == 1:
            for axis in output_axes(program, output, {mask.covers[0]: 1}):
                found.append(Padding(real=mask.tokens(values), batch=batch[0], tokens=axis))
    return found


class Objective(Struct, frozen=True):
    """The sum of some elements of one output.

    In the index, `argmax` picks the largest, and `last` each row's last token that isn't padding.
    """

    program: Program
    output: str
    index: tuple[Any, ...]
    text: str

    def __call__(self, result: object, columns: Mapping[str, object] | None = None) -> torch.Tensor:
        """`columns` are the run's inputs by name, with the mask that shows their padding."""
        return self.of_tensor(self.tensor_in(result), columns or {})

    def tensor_in(self, result: object) -> torch.Tensor:
        tensor = tree_leaves(result)[list(self.program.user_outputs).index(self.output)]
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
            raise InputError(
                f"the output {self.output!r} is {spec_of(tensor)}, which has no gradient"
            )
        return tensor

    def of_tensor(self, tensor: torch.Tensor, columns: Mapping[str, object]) -> torch.Tensor:
        """The sum of the elements that the index picks, allowing for any padding in `columns`."""
        index = list(self.index)
        if ... in index:
            place = index.index(...)
            index[place : place + 1] = [slice(None)] * (tensor.dim() - len(index) + 1)
        try:
            picked = tensor
            for padding in paddings(self.program, self.output, columns):
                picked = self._allowing_for(padding, picked, index)
            items = [-1 if item == _LAST else item for item in index]
            picked = picked[tuple(slice(None) if item == _ARGMAX else item for item in items)]
            if _ARGMAX in items:
                axis = sum(isinstance(item, slice) for item in items[: items.index(_ARGMAX)])
                picked = picked.max(axis).values
            if picked.numel() == 0:
                raise IndexError("it picks nothing")
        except (IndexError, ValueError) as error:
            raise InputError(
                f"{self.text!r} doesn't fit the output, {spec_of(tensor)}: {error}"
            ) from None
        return picked.sum()

    def _allowing_for(
        self, padding: Padding, tensor: torch.Tensor, index: Sequence[int | slice | str]
    ) -> torch.Tensor:
        """The tensor, cut to each row's last real token for `last`. Warns of picking padding."""
        axes = (padding.batch, padding.tokens)
        real = padding.real.to(tensor.device)
        if real.shape != tuple(tensor.shape[axis] for axis in axes):
            return tensor
        row, token = (index[axis] if axis < len(index) else slice(None) for axis in axes)
        if token == _LAST:
            rows = torch.arange(len(real), device=real.device)
            last = tensor.movedim(axes, (0, 1))[rows, real.cumsum(1).argmax(1)]
            return last.unsqueeze(1).movedim((0, 1), axes)
        picks = tuple(slice(None) if isinstance(item, str) else item for item in (row, token))
        if not real[picks].all():
            notify(
                f"{self.text!r} picks padding, whose values mean nothing; write `last` on axis "
                f"{padding.tokens} for each row's last real token"
            )
        return tensor


def parse_objective(program: Program, text: str) -> Objective:
    match = _OBJECTIVE.fullmatch(text)
    if match is None:
        raise InputError(f"can't read the objective {text!r}", _FORM)
    parts = [] if match[2] is None else match[2].rstrip(", ").split(",")
    index = tuple(_item(part.strip(), text) for part in parts)
    if index.count(_ARGMAX) > 1 or index.count(...) > 1:
        raise InputError(f"the objective {text!r} has more than one argmax or '...'", _FORM)
    names = list(program.user_outputs)
    name = names[0] if match[1] in ("", "output") and len(names) == 1 else match[1]
    if name not in names:
        raise InputError(
            f"the program has no output {name!r}",
            f"{did_you_mean(name, names)}Its outputs are {listing(names)}.",
        )
    return Objective(program=program, output=name, index=index, text=text)


def _item(part: str, text: str) -> object:
    if part == "...":
        return ...
    if part in (_ARGMAX, _LAST):
        return part
    if _INTEGER.fullmatch(part):
        return int(part)
    bounds = [bound.strip() for bound in part.split(":")]
    if len(bounds) in (2, 3) and all(not bound or _INTEGER.fullmatch(bound) for bound in bounds):
        return slice(*(int(bound) if bound else None for bound in bounds))
    raise InputError(f"can't read the index {part!r} in {text!r}", _FORM)
