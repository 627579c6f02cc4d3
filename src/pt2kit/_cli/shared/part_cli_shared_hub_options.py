"""The options that override how a Hugging Face model is exported."""

import re

import click

from pt2kit._data.processors.tasks import AUTO_CLASSES
from pt2kit._data.processors.tasks import DTYPES


def _ranges(_: click.Context, __: object, texts: tuple[str, ...]) -> dict[str, tuple[int, int]]:
    ranges = {}
    for text in texts:
        match = re.fullmatch(r"(\w+:[0-9]+)=([0-9]+)\.\.([0-9]+)", text)
        if not match or int(match[2]) >= int(match[3]):
            raise click.BadParameter("write INPUT:AXIS=LOW..HIGH, as in input_ids:1=2..128")
        ranges[match[1]] = int(match[2]), int(match[3])
    return ranges


OPTIONS = (
    click.option(
        "--task",
        type=click.Choice(list(AUTO_CLASSES)),
        metavar="TASK",
        help=f"Load hf:ID for this task: {', '.join(AUTO_CLASSES)}.",
    ),
    click.option(
        "--dtype",
        type=click.Choice(DTYPES),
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
