"""The options that override how a Hugging Face model is exported."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import click

from pt2kit._errors import InputError, listing
from pt2kit._inputs.hub.tasks import AUTO_CLASSES

if TYPE_CHECKING:
    from pt2kit._inputs.factory import ModelAndInputs

Ranges = dict[tuple[str, int], tuple[int, int]]


def _ranges(_: click.Context, __: object, texts: tuple[str, ...]) -> Ranges:
    ranges = {}
    for text in texts:
        match = re.fullmatch(r"(\w+):([0-9]+)=([0-9]+)\.\.([0-9]+)", text)
        if not match or int(match[3]) >= int(match[4]):
            raise click.BadParameter("write INPUT:AXIS=LOW..HIGH, as in input_ids:1=2..128")
        ranges[match[1], int(match[2])] = int(match[3]), int(match[4])
    return ranges


def set_ranges(given: ModelAndInputs, ranges: Ranges) -> None:
    """Change the example's dynamic sizes in place."""
    from torch.export import Dim

    shapes = {name: tensor.shape for name, tensor in (given.kwargs or {}).items()}
    for (name, axis), (low, high) in ranges.items():
        if axis >= len(shapes.get(name, ())):
            raise InputError(
                f"there is no size {name}:{axis}", f"The inputs are {listing(shapes)}."
            )
        if not low <= shapes[name][axis] <= high:
            raise InputError(
                f"{name}:{axis} is {shapes[name][axis]} in the example, not in {low}..{high}",
                "Give an example that fits, with --text or --image.",
            )
        given.dynamic_shapes[name][axis] = Dim.DYNAMIC(min=low, max=high)


OPTIONS = (
    click.option(
        "--task",
        type=click.Choice(list(AUTO_CLASSES)),
        metavar="TASK",
        help=f"Load hf:ID for this task: {', '.join(AUTO_CLASSES)}.",
    ),
    click.option(
        "--dtype",
        type=click.Choice(["float32", "bfloat16", "float16"]),
        default="float32",
        help="Load hf:ID in this dtype.",
    ),
    click.option(
        "--dim",
        "ranges",
        multiple=True,
        metavar="INPUT:AXIS=LOW..HIGH",
        callback=_ranges,
        help="The range of a size of hf:ID. Repeatable.",
    ),
)
