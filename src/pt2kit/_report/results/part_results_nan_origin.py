"""What `find_nan` found."""

from pt2kit._report.results.report import Report
from pt2kit._report.results.runs import TensorRow


class NanOrigin(Report, frozen=True):
    """`address` is the value, weight or input where the NaN or infinity first was.

    `phase` is `forward` or `backward`, `reaches` the output or gradient that it spoils, and
    `inputs` describes what the guilty node was given. If `ok`, there is none to report.
    """

    ok: bool
    address: str | None = None
    kind: str = ""
    phase: str = "forward"
    node: str | None = None
    target: str = ""
    module: str | None = None
    source: str = ""
    reaches: str = ""
    inputs: tuple[TensorRow, ...] = ()
