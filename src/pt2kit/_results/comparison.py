"""What `compare` found."""

from msgspec import Struct

from pt2kit._results.report import Report


class Errors(Struct, frozen=True):
    """How far one tensor is from another. `sqnr` is in decibels, and infinite if they are equal.

    `max_rel` is the largest error over the reference's largest magnitude, and `nan_count` counts
    the candidate's NaNs.
    """

    ok: bool
    max_abs: float
    max_rel: float
    cosine: float
    sqnr: float
    nan_count: int
    mismatched: int
    elements: int


class Row(Errors, frozen=True):
    """One pair, with the error that it has in a whole run, inherited error included.

    `address` is the reference's and `candidate` the other side's. `kind` is `activation`,
    `gradient`, `output` or `state`. `own` is the error of the candidate's module on the
    reference's inputs, where that was measured.
    """

    address: str
    candidate: str
    kind: str = "activation"
    class_name: str = ""
    depth: int = 0
    step: int = 0
    own: Errors | None = None


class Comparison(Report, frozen=True):
    """`culprit` is the first, deepest address whose own error is out of tolerance.

    `step` and `buffer` are the first step that goes wrong, and the first state that does.
    `ranking` has the layers, worst own error first, if one side has less precision.
    """

    ok: bool
    culprit: str | None
    verdict: str
    source: str
    rows: tuple[Row, ...]
    unpaired_reference: tuple[str, ...] = ()
    unpaired_candidate: tuple[str, ...] = ()
    ranking: tuple[str, ...] = ()
    step: int | None = None
    buffer: str | None = None
    inputs: str = ""
