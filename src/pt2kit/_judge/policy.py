"""What "agree" means. Every verb that judges gets its standard here, and holds no other.

Sides that should be equal are held to an element tolerance. Where one is lossy, element errors say
little, so its outputs are held to their quality. docs/compare.md has the measurements behind these
defaults.
"""

import math

import torch
from msgspec import Struct, structs

from pt2kit._errors import InputError
from pt2kit._judge.quality import OutputSums
from pt2kit._report.analysis.precision import Precision, coarser
from pt2kit._report.results.comparison import Discrepancy
from pt2kit._runtime.metrics import Sums, Tolerance
from pt2kit._runtime.tensors import torch_constant

MAX_TOKEN_KL = 0.08  # nats, which is about 8% of perplexity
MAX_CLASS_KL = 0.15  # A classifier is sure of itself, so a few changed answers weigh much.
MAX_ACCURACY_LOSS = 0.025
MAX_PERPLEXITY_RATIO = 1.08
MIN_COSINE = 0.99
MIN_SQNR = 20.0
MIN_FLOAT16_SQNR = 30.0
# Figures of quality can't tell a flat distribution from noise, and a cosine ignores the scale.
MIN_SQNR_BESIDE_QUALITY = 10.0
# Made-up inputs lie outside the data that a lossy model was fit to, so it must just not break.
MIN_MADE_UP_SQNR = 6.0
MAX_MADE_UP_KL = 1.0

_LEAST_PERPLEXITY_TOKENS = 100  # Over fewer, the ratio is mostly chance, and the KL decides.
_LEAST_EXPECTED_LOSS = 0.5  # in rows, so that one near tie doesn't fail a few samples
_ROUNDING_SQNR = 90.0
_ROUNDING_PEAK = 1e-3  # of the root mean square: ten times the tolerance
# If the last bit of an input causes this share of a miss's noise, the model is chaotic there.
CHAOTIC_SHARE = 0.01
# In decibels, from one layer of an artefact to the next.
HEALED_DB = 40  # No node undoes so much of an error, so the pair before it was ill matched.
JUMP_DB = 10  # A smaller rise in the error is only what builds up from layer to layer.
# A backward pass sums far more terms than a forward one, and cancels more of them.
_GRADIENT_SQNR = 40.0
_HALF_GRADIENT_SQNR = 10.0


class Criteria(Struct, frozen=True, kw_only=True):
    """The limits that the user set. Any of them replaces the defaults."""

    rtol: float | None = None
    atol: float | None = None
    min_sqnr: float | None = None
    min_agreement: float | None = None
    max_kl: float | None = None

    def __post_init__(self) -> None:
        Tolerance(self.rtol, self.atol, self.min_sqnr)  # It checks its own.
        if self.min_agreement is not None and not 0 <= self.min_agreement <= 1:
            raise InputError(f"min_agreement is a share from 0 to 1, not {self.min_agreement!r}")
        if self.max_kl is not None and not self.max_kl >= 0:
            raise InputError(f"max_kl must be 0 or more, not {self.max_kl!r}")

    @property
    def has_tolerance(self) -> bool:
        return (self.rtol, self.atol, self.min_sqnr) != (None, None, None)

    @property
    def needs_scores(self) -> bool:
        return self.min_agreement is not None or self.max_kl is not None

    @property
    def is_default(self) -> bool:
        return not (self.has_tolerance or self.needs_scores)

    def without_scores(self) -> "Criteria":
        """For a program that only feeds another, such as an encoder."""
        return structs.replace(self, min_agreement=None, max_kl=None)


class Policy(Struct, frozen=True, kw_only=True):
    """The standard for one output, or for the modules behind all of them.

    `tolerance` marks the tensors that stand out. Whether it also decides is `is_by_element`.
    """

    criteria: Criteria
    tolerance: Tolerance
    is_lossy: bool = False
    is_quantized: bool = False
    half: str = ""

    @property
    def is_by_element(self) -> bool:
        return self.criteria.has_tolerance or (self.criteria.is_default and not self.is_lossy)

    @property
    def expects_equality(self) -> bool:
        """Whether any input is a fair trial, and a module's error is a fault by itself."""
        return self.is_by_element and not self.is_lossy

    @property
    def for_gradients(self) -> Tolerance:
        if self.criteria.has_tolerance:
            return self.tolerance
        return Tolerance(min_sqnr=_HALF_GRADIENT_SQNR if self.half else _GRADIENT_SQNR)

    def may_be_rounding(self, errors: Sums) -> bool:
        """Whether float32's own rounding could explain a miss of the default tolerance.

        Random tokens can drive a deep model's activations so high that the last bits of two
        correct kernels show in a few elements, while the tensor as a whole is all but equal.
        """
        if not self.criteria.is_default or self.tolerance.coarsest is not torch.float32:
            return False
        root_mean_square = math.sqrt(errors.bulk_signal / max(errors.elements, 1))
        return errors.sqnr >= _ROUNDING_SQNR and errors.worst <= _ROUNDING_PEAK * root_mean_square

    def for_parts(self) -> "Policy":
        """A part of a program has no quality of its own, so it is held to the tolerance."""
        criteria = Criteria(
            rtol=self.tolerance.rtol, atol=self.tolerance.atol, min_sqnr=self.tolerance.min_sqnr
        )
        return Policy(criteria=criteria, tolerance=self.tolerance, half=self.half)

    def discrepancies(self, sums: OutputSums, *, is_made_up: bool) -> list[Discrepancy]:
        """Each way in which an output falls short, with no address yet."""
        if sums.errors.problem:
            return [Discrepancy(kind="mismatch", detail=sums.errors.problem)]
        is_by_element = self.expects_equality if is_made_up else self.is_by_element
        is_within = sums.errors.errors(self.tolerance).ok
        found = []
        if sums.errors.odd or (is_by_element and not is_within):
            found.append(Discrepancy(kind="values"))
        if is_made_up:
            return found if found or is_by_element else self._breakage(sums)
        if self.criteria.is_default and self.is_lossy:
            return found or self._default_quality(sums)
        if scores := sums.scores:
            found += _at_least("agreement", scores.agreement, self.criteria.min_agreement)
            found += _at_most("kl", scores.kl, self.criteria.max_kl)
        return found

    def _default_quality(self, sums: OutputSums) -> list[Discrepancy]:
        errors, scores = sums.errors, sums.scores
        if sums.kind == "integers":
            share = 1 - errors.mismatched / max(errors.elements, 1)
            return _at_least("equal elements", share, 1 - MAX_ACCURACY_LOSS)
        found = []
        if scores and (ratio := scores.perplexity_ratio(_LEAST_PERPLEXITY_TOKENS)):
            found += _at_most("perplexity", ratio, MAX_PERPLEXITY_RATIO)
        if scores and scores.accuracy:
            loss = scores.accuracy[0] - scores.accuracy[1]
            found += _at_most("accuracy", loss, MAX_ACCURACY_LOSS)
        elif scores and scores.rows and sums.kind != "tokens":
            most = max(MAX_ACCURACY_LOSS, _LEAST_EXPECTED_LOSS / scores.rows)
            found += _at_most("expected accuracy", scores.lost_probability / scores.rows, most)
        if scores:
            most = MAX_TOKEN_KL if sums.kind == "tokens" else MAX_CLASS_KL
            found += _at_most("kl", scores.kl, most)
        if sums.kind == "embedding" and sums.cosine is not None:
            found += _at_least("cosine", sums.cosine, MIN_COSINE)
        return found + _at_least("sqnr", errors.sqnr, self._least_sqnr(sums))

    def _least_sqnr(self, sums: OutputSums) -> float | None:
        if sums.kind in ("tokens", "cache"):  # Scores over a vocabulary are never flat in use.
            return MIN_SQNR_BESIDE_QUALITY if sums.scores and sums.scores.is_flat else None
        if sums.kind in ("classes", "embedding") or (sums.scores and sums.scores.accuracy):
            return MIN_SQNR_BESIDE_QUALITY
        is_float16 = self.half == "float16" and not self.is_quantized
        return MIN_FLOAT16_SQNR if is_float16 else MIN_SQNR

    def _breakage(self, sums: OutputSums) -> list[Discrepancy]:
        """Random tokens say nothing of a quantised language model, whose own text is judged."""
        if not self.is_lossy or sums.kind == "integers":
            return []
        if sums.kind in ("tokens", "cache") and self.is_quantized:
            return []
        has_classes = sums.kind in ("classes", "tokens") and sums.scores is not None
        if has_classes and sums.scores and sums.scores.kl <= MAX_MADE_UP_KL:
            return []
        asked = math.inf if self.criteria.min_sqnr is None else self.criteria.min_sqnr
        return _at_least("sqnr", sums.errors.sqnr, min(MIN_MADE_UP_SQNR, asked))


def policy_for(
    reference: Precision, candidate: Precision, criteria: Criteria, *, engines: tuple[str, str]
) -> Policy:
    """The standard for values of these precisions. `engines` says what runs each side."""
    counts = reference.quantizers.bit_count(), candidate.quantizers.bit_count()
    if "runtime" in engines:  # It computes in integers what torch only simulates in floats.
        is_quantized = any(counts)
    elif engines == ("program", "program"):
        is_quantized = counts[0] != counts[1]
    else:  # The nodes of a program and the calls of a model can't be counted alike.
        is_quantized = any(counts) and not all(counts)
    is_lossy = is_quantized or reference.half != candidate.half

    tolerance = Tolerance(criteria.rtol, criteria.atol, criteria.min_sqnr)
    if is_quantized and not criteria.has_tolerance:
        tolerance = Tolerance(min_sqnr=MIN_SQNR)
    both = reference | candidate
    dtype = both.stored if is_lossy else coarser(reference.computed, candidate.computed)
    return Policy(
        criteria=criteria,
        tolerance=structs.replace(tolerance, coarsest=torch_constant(dtype) if dtype else None),
        is_lossy=is_lossy,
        is_quantized=is_quantized,
        half=both.half,
    )


def _at_least(kind: str, value: float, limit: float | None) -> list[Discrepancy]:
    if limit is None or value >= limit:
        return []
    return [Discrepancy(kind=kind, value=value, limit=limit)]


def _at_most(kind: str, value: float, limit: float | None) -> list[Discrepancy]:
    if limit is None or value <= limit:
        return []
    return [Discrepancy(kind=kind, value=value, limit=limit)]
