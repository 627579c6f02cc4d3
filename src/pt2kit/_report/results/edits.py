"""What `pack`, `edit` and `reduce` wrote."""

from typing import ClassVar

from msgspec import Struct

from pt2kit._ir.program import Port, Program
from pt2kit._report.results.comparison import Comparison
from pt2kit._report.results.report import Report


class Packed(Report, frozen=True):
    """`savings` gives the bytes that each cause removed. A negative one added bytes."""

    path: str
    programs: tuple[str, ...]
    bytes_before: int
    bytes_after: int
    savings: dict[str, int]


class EditCheck(Report, frozen=True):
    """How the edited `program` compares with the original, on `inputs`.

    `comparison` is the judge's verdict. The edit is `ok` if that is, or if it is a rewrite that was
    given no limit. `sqnr` is that of the worst `output`, in decibels, and `agreement` the share of
    rows with the same top class. An output with another shape is `reshaped`, and isn't measured.
    The bytes are those of the weights.

    `replaced` has what a rewrite replaced. `overflowed` stays in float32 since half precision can't
    hold its values. `kept` stays in float to meet the target, and `sqnr_without_kept` is the
    accuracy before any search. If nothing meets the target, `best` is the last try's verdict.

    `bits` has the width of each quantised layer, by address. Those in `float_activations` have
    integer weights, but their inputs aren't rounded.
    """

    inputs: str
    output: str
    sqnr: float | None
    max_abs: float
    agreement: float | None
    bytes_before: int
    bytes_after: int
    reshaped: tuple[str, ...] = ()
    replaced: tuple[str, ...] = ()
    overflowed: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    sqnr_without_kept: float | None = None
    program: str = ""
    ok: bool = True
    comparison: Comparison | None = None
    best: Comparison | None = None
    bits: dict[str, int] = {}
    float_activations: tuple[str, ...] = ()


class Edited(Report, frozen=True):
    """`moved` has the names that had to make way, and what they are now.

    `path` is "" if an edit missed its target, so that nothing was written.
    """

    path: str
    nodes: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    moved: dict[str, str]
    check: EditCheck | None = None


class EditedArchive(Edited, frozen=True, kw_only=True):
    """Of several programs, the first that was edited. `others` has the rest of those."""

    program: str
    others: tuple["EditedArchive", ...] = ()
    unchanged: tuple[str, ...] = ()


class RemainingNode(Struct, frozen=True, kw_only=True):
    """A node of the reduced program, and where it came from. The root module is ""."""

    operator: str
    module: str
    file: str
    line: int
    code: str


class Reduction(Edited, frozen=True, kw_only=True):
    """`program` is the reduced one, which `path` has too unless that is "".

    `failure` is the back end's reason. `script` is the path of the bug report, and `script_fails`
    says whether a run of it failed in the same way, or is None if it wasn't run.
    """

    program: Program
    remaining: tuple[RemainingNode, ...]
    failure: str = ""
    script: str | None = None
    script_fails: bool | None = None

    unprinted: ClassVar[tuple[str, ...]] = ("program",)
