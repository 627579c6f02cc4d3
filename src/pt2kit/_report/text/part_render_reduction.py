"""The text of `pt2 reduce`."""

import os

from pt2kit._report.text.terminal import join
from pt2kit._report.text.terminal import style
from pt2kit._report.text.terminal import table
from pt2kit._report.text.terminal import wrapped
from pt2kit._report.results.part_results_reduction import Reduction
from pt2kit._report.results.part_results_reduction import RemainingNode

_MOST_NODES = 12
_CHECKS = {
    True: ", and it fails in the same way.",
    False: ", but it does not fail in the same way. Attach the archive to a report.",
    None: ".",
}


def _reduction_lines(report: Reduction) -> list[str]:
    result = _written_lines(report) if report.path else []
    result += table(("operator", "module", "line"), map(_row, report.remaining[:_MOST_NODES]))
    if len(report.remaining) > _MOST_NODES:
        result.append(f"and {len(report.remaining) - _MOST_NODES} more")
    if report.failure:
        result += wrapped(f"It fails with: {report.failure}", hanging="  ")
    if report.script:
        result.append(join("Wrote ", style(report.script, "bold"), _CHECKS[report.script_fails]))
    return result


def _row(node: RemainingNode) -> tuple[str, str, str]:
    line = f"{os.path.basename(node.file)}:{node.line}: {node.code}" if node.file else ""
    return node.operator, node.module or "the model itself", line.removesuffix(": ")
