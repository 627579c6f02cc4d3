"""Any report as text. `results.NAME` is drawn by `text.NAME.lines`."""

import importlib
from types import ModuleType

from pt2kit._report.text.terminal import without_colour
from pt2kit._report.results.report import Report


def renderer_of(report: Report) -> ModuleType:
    topic = type(report).__module__.rpartition(".")[2]
    return importlib.import_module(f"pt2kit._report.text.{topic}")


def coloured_text(report: Report) -> str:
    return "\n".join(renderer_of(report).lines(report))


def plain_text(report: Report) -> str:
    return without_colour(coloured_text(report))
