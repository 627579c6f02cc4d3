"""What `compare` found."""

from msgspec import Struct

from pt2kit._results.report import Report


class Errors(Struct, frozen=True):
    """How far one tensor is from another. `sqnr` is in decibels, and infinite if they are equal.

    `max_rel` is the largest error over the reference's largest magnitude, and `nan_count` counts
    the candidate's NaNs. Of the `elements`, `mismatched` are out of tolerance.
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
    reference's inputs, where that was measured. `problem` says why there are no figures, as in
    "is missing". Over a dataset, the figures are those of all samples together.
    """

    address: str
    candidate: str
    kind: str = "activation"
    class_name: str = ""
    depth: int = 0
    step: int = 0
    own: Errors | None = None
    problem: str = ""


class SampleError(Struct, frozen=True):
    """How far one sample's outputs are apart. `index` is its place in the dataset."""

    index: int
    ok: bool
    max_abs: float
    sqnr: float
    same_top_class: bool | None = None


class Sensitivity(Struct, frozen=True):
    """`sqnr` is the worst output's, in a run of the reference with just this layer's error."""

    address: str
    class_name: str
    sqnr: float


class Comparison(Report, frozen=True):
    """`culprit` is the first, deepest address whose own error is out of tolerance.

    `culprits` has every such address in order, and `source` the line of the first one's guilty
    node. `step` and `buffer` are the first step that goes wrong, and the first state that does.
    `ranking` has the layers, worst own error first, if one side has less precision.
    `sensitivity`, if asked for, has them by their effect on the outputs.

    `agreement` is the share of rows with the same top class, if an output has one. Over a dataset,
    `samples` counts them, `worst_samples` are the worst, and `worst_sample` is the first's index.
    `uncovered` says what wasn't compared. `comparable` is False if the two differ for a reason that
    is no fault of either, such as other inputs or other random numbers.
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
    culprits: tuple[str, ...] = ()
    agreement: float | None = None
    samples: int | None = None
    worst_sample: int | None = None
    worst_samples: tuple[SampleError, ...] = ()
    uncovered: tuple[str, ...] = ()
    comparable: bool = True
    sensitivity: tuple[Sensitivity, ...] = ()
