"""What `pt2 pack` and `pt2 edit` wrote."""

from pt2kit._ir.program import Port
from pt2kit._results.report import Report


class Packed(Report, frozen=True):
    """`savings` gives the bytes that each cause removed. A negative one added bytes."""

    path: str
    programs: tuple[str, ...]
    bytes_before: int
    bytes_after: int
    savings: dict[str, int]


class Edited(Report, frozen=True):
    """`moved` has the names that had to make way, and what they are now."""

    path: str
    nodes: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    moved: dict[str, str]
