"""What `pt2 shapes` prints."""

from pt2kit._ir.spec import Spec
from pt2kit._report.results.report import Report


class ShapesReport(Report, frozen=True):
    """`source` says how the specs were found. `others` has the archive's other programs."""

    source: str
    specs: dict[str, Spec]
    others: dict[str, "ShapesReport"] = {}
