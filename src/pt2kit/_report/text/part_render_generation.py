"""The text of `pt2 generate`."""

from pt2kit._report.text.terminal import safe
from pt2kit._report.results.part_results_generation import Generation


def _generation_lines(report: Generation) -> list[str]:
    if report.text is None:
        return [" ".join(map(str, report.ids))]
    return [safe(line) for line in report.text.split("\n")]
