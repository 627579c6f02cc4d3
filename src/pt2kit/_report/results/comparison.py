"""What `compare` found."""

from typing import ClassVar, Literal

from msgspec import Struct

from pt2kit._report.results.report import Report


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

    def __bool__(self) -> bool:
        return self.ok


class Row(Errors, frozen=True):
    """One pair, with the error that it has in a whole run, inherited error included.

    `address` is the reference's and `candidate` the other side's. `kind` is `activation`,
    `gradient`, `output` or `state`. `own` is the error of the candidate's module on the
    reference's inputs, where that was measured, in this very tensor. If the module's own code does
    worse in another tensor, such as a child's input, `inside` has that error and `inside_at` the
    address. `problem` says why there are no figures, as in "is missing". Over a dataset, the
    figures are those of all samples together.
    """

    address: str
    candidate: str
    kind: str = "activation"
    class_name: str = ""
    depth: int = 0
    step: int = 0
    own: Errors | None = None
    problem: str = ""
    inside: Errors | None = None
    inside_at: str = ""


class SampleError(Struct, frozen=True):
    """How far one sample's outputs are apart. `index` is its place in the dataset."""

    index: int
    ok: bool
    max_abs: float
    sqnr: float
    same_top_class: bool | None = None

    def __bool__(self) -> bool:
        return self.ok


class Sensitivity(Struct, frozen=True):
    """`sqnr` estimates the outputs' with just this layer's error, from the gradient there.

    For a language model, the noise is twice a token's KL divergence, and the signal is 1.
    """

    address: str
    class_name: str
    sqnr: float


class Discrepancy(Struct, frozen=True, kw_only=True):
    """One reason why a comparison fails. `address` is the output or state in question.

    | `kind` | Meaning |
    | --- | --- |
    | `values` | Elements are out of tolerance. The address's row has the figures. |
    | `mismatch` | An output is lost, extra or of another shape, as `detail` says. |
    | `refused` | The candidate refused or crashed where the reference ran, saying `detail`. |
    | `incomparable` | The two differ through no fault of either, for the reason in `detail`. |
    | `text` | Two generated texts part, as `detail` says. |
    | Any other | That figure of quality has the `value`, which is past the `limit`. |
    """

    kind: str
    address: str = ""
    value: float | None = None
    limit: float | None = None
    detail: str = ""


class Diagnosis(Struct, frozen=True, kw_only=True):
    """What the search for the culprit found, by the sort of its evidence.

    | `evidence` | Meaning |
    | --- | --- |
    | `own error` | The culprit has the `errors` on the reference's inputs, or else the `detail`. |
    | `compiled alone` | A back end gets its nodes wrong in a program of their own. |
    | `artefact` | It is the first wrong module in a file, unless `other`, folded into it, is. |
    | `gradient` | The backward pass goes wrong between it and `other`. |
    | `accumulation` | Small errors add up, and the largest is in `other`. |
    | `none` | No module can be blamed, for the reason in `detail`. |
    """

    evidence: Literal["own error", "compiled alone", "artefact", "gradient", "accumulation", "none"]
    class_name: str = ""
    partner: str = ""  # the culprit's address in the candidate, if it has another
    errors: Errors | None = None
    other: str = ""
    detail: str = ""


class Comparison(Report, frozen=True, kw_only=True):
    """The judge's verdict. It is true if it is `ok`, and `verdict` says it in sentences.

    `discrepancies` are the reasons why it isn't, and `failed_on` the made-up inputs that showed
    them. `comparable` is False if that is no fault of either side, as with other random numbers.
    `is_lossy` means that a side has less precision, so that the outputs were held to their quality.

    `culprit` is the first, deepest address whose own error is out of tolerance. `culprits` has
    every such address in order, and `source` the line of the first one's guilty node. `step` and
    `buffer` are the first step that goes wrong, and the first state that does. `ranking` has the
    layers, worst own error first, if one side has less precision. `sensitivity`, if asked for, has
    them by their effect on the outputs.

    The figures of quality are those of the output `measured`, and rest on `compared` rows or
    tokens, as `unit` says. `agreement` is the share with the same top class, and `kl` the mean
    KL(reference || candidate) in nats. `accuracy` and `perplexity` are the reference's and then the
    candidate's. `cosine` is an embedding's mean. A figure that doesn't apply is None.

    `tried` names the inputs on which the two agreed, `sizes` has the values that each dynamic size
    had there, and `uncovered` says what wasn't compared. Over a dataset, `samples` counts them,
    `worst_samples` are the worst, and `worst_sample` is the first's index. For archives of several
    programs, `program` names the one that this is about, and `others` has the rest. `sides`
    names the reference and the candidate, where they have names.
    """

    ok: bool
    culprit: str | None = None
    source: str = ""
    rows: tuple[Row, ...] = ()
    discrepancies: tuple[Discrepancy, ...] = ()
    failed_on: str = ""
    diagnosis: Diagnosis | None = None
    is_lossy: bool = False
    unpaired_reference: tuple[str, ...] = ()
    unpaired_candidate: tuple[str, ...] = ()
    ranking: tuple[str, ...] = ()
    step: int | None = None
    buffer: str | None = None
    inputs: str = ""
    culprits: tuple[str, ...] = ()
    measured: str = ""
    compared: int = 0
    unit: str = "row"
    agreement: float | None = None
    kl: float | None = None
    accuracy: tuple[float, float] | None = None
    perplexity: tuple[float, float] | None = None
    cosine: float | None = None
    samples: int | None = None
    worst_sample: int | None = None
    worst_samples: tuple[SampleError, ...] = ()
    tried: tuple[str, ...] = ()
    sizes: dict[str, tuple[int, ...]] = {}
    uncovered: tuple[str, ...] = ()
    comparable: bool = True
    sensitivity: tuple[Sensitivity, ...] = ()
    program: str = ""
    sides: tuple[str, str] = ("", "")
    others: tuple["Comparison", ...] = ()

    derived: ClassVar[tuple[str, ...]] = ("verdict",)

    @property
    def verdict(self) -> str:
        return self._rendered("verdict")
