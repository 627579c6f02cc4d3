"""Any report as text. `pt2kit._results.NAME` is drawn by `pt2kit._render.NAME.lines`."""

import importlib
from types import ModuleType

from pt2kit._render.terminal import without_colour
from pt2kit._results.report import Report


def renderer_of(report: Report) -> ModuleType:
    topic = type(report).__module__.rpartition(".")[2]
    return importlib.import_module(f"pt2kit._render.{topic}")


def coloured_text(report: Report) -> str:
    return "\n".join(renderer_of(report).lines(report))


def plain_text(report: Report) -> str:
    return without_colour(coloured_text(report))
