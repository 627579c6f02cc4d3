"""Any report as text. `pt2kit._results.NAME` is drawn by `pt2kit._render.NAME.lines`."""

import importlib

from pt2kit._render.terminal import without_colour
from pt2kit._results.report import Report


def coloured_text(report: Report) -> str:
    topic = type(report).__module__.rpartition(".")[2]
    return "\n".join(importlib.import_module(f"pt2kit._render.{topic}").lines(report))


def plain_text(report: Report) -> str:
    return without_colour(coloured_text(report))
