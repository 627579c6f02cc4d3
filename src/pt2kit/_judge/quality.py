"""An output's quality in the field's own figures, as sums that add up over batches."""

import math
import re
from collections.abc import Sequence

import torch
from msgspec import Struct, structs

from pt2kit._judge.outputs import OutputPair
from pt2kit._runtime.metrics import Sums, same_bits

IGNORED_LABEL = -100  # As in torch's own losses.
_SCORES = re.compile(r"logit|prob|score|class|pred")
_BOXES = re.compile(r"box|mask|depth")
_UNNAMED = re.compile(r"output|0|output_?0|out")
_EMBEDDING = re.compile(r"embed|hidden|pool|feature|states")
_CHUNK = 1 << 20  # scores at a time, since a vocabulary times a batch can fill the memory
_FLAT_ENTROPY = 0.8  # as a share of the uniform distribution's


class ScoreSums(Struct, frozen=True, kw_only=True):
    """Sums over rows of class scores. A language model has a row for each token.

    `lost_probability` is what the reference gives its own top class, less what it gives the
    candidate's: the answers that the reference expects the candidate to lose.
    """

    rows: int = 0
    same: int = 0
    divergence: float = 0.0
    lost_probability: float = 0.0
    entropy: float = 0.0  # the reference's, as a share of the most that it can be
    labelled: int = 0
    reference_right: int = 0
    candidate_right: int = 0
    tokens: int = 0  # the rows whose next token is known
    reference_surprise: float = 0.0
    candidate_surprise: float = 0.0

    def __add__(self, other: "ScoreSums") -> "ScoreSums":
        fields = self.__struct_fields__
        return ScoreSums(**{name: getattr(self, name) + getattr(other, name) for name in fields})

    @property
    def agreement(self) -> float:
        return self.same / self.rows if self.rows else 1.0

    @property
    def kl(self) -> float:
        return self.divergence / self.rows if self.rows else 0.0

    @property
    def is_flat(self) -> bool:
        return self.entropy > _FLAT_ENTROPY * self.rows

    @property
    def accuracy(self) -> tuple[float, float] | None:
        if not self.labelled:
            return None
        return self.reference_right / self.labelled, self.candidate_right / self.labelled

    @property
    def perplexity(self) -> tuple[float, float] | None:
        if not self.tokens:
            return None
        totals = torch.tensor(
            [self.reference_surprise, self.candidate_surprise], dtype=torch.double
        )
        reference, candidate = (totals / self.tokens).exp().tolist()
        return reference, candidate

    def perplexity_ratio(self, least_tokens: int) -> float | None:
        perplexity = self.perplexity if self.tokens >= least_tokens else None
        return perplexity[1] / perplexity[0] if perplexity else None


class OutputSums(Struct, frozen=True, kw_only=True):
    """All that the policy needs to know of one output. `kind` is as `kinds_of` gives it."""

    kind: str
    errors: Sums
    scores: ScoreSums | None = None
    cosines: float = 0.0
    vectors: int = 0

    def __add__(self, other: "OutputSums") -> "OutputSums":
        scores = self.scores or other.scores
        if self.scores and other.scores:
            scores = self.scores + other.scores
        return structs.replace(
            self,
            errors=self.errors + other.errors,
            scores=scores,
            cosines=self.cosines + other.cosines,
            vectors=self.vectors + other.vectors,
        )

    @property
    def cosine(self) -> float | None:
        return self.cosines / self.vectors if self.vectors else None


def kinds_of(pairs: Sequence[OutputPair], vocabulary: int | None) -> list[str]:
    """What each output holds, by its name and shape. `vocabulary` is a language model's.

    "classes" and "tokens" are scores. "matrix" is a nameless first output, which may be scores or
    an embedding, and gets the figures of both. The others are "embedding", "cache", "integers" and
    "values".
    """
    kinds = []
    for position, pair in enumerate(pairs):
        tensor, name = pair.reference, pair.name.lower()
        if not isinstance(tensor, torch.Tensor) or tensor.is_complex() or tensor.is_quantized:
            kinds.append("values")
        elif not tensor.is_floating_point():
            kinds.append("integers")
        elif tensor.dim() < 2 or tensor.is_nested or tensor.layout is not torch.strided:
            kinds.append("values")
        elif tensor.dim() == 3 and tensor.shape[-1] == vocabulary and "tokens" not in kinds:
            kinds.append("tokens")
        elif tensor.dim() == 4 and vocabulary:
            kinds.append("cache")
        else:
            kinds.append(_kind_by_name(name, tensor, is_first=position == 0))
    return kinds


def _kind_by_name(name: str, tensor: torch.Tensor, *, is_first: bool) -> str:
    if tensor.shape[class_axis(tensor)] < 2:
        return "values"
    if _SCORES.search(name) and not _BOXES.search(name) and tensor.dim() <= 4:
        return "classes"
    if tensor.dim() > 3:
        return "values"
    if _EMBEDDING.search(name):
        return "embedding"
    return "matrix" if is_first and _UNNAMED.fullmatch(name) else "values"


def class_axis(scores: torch.Tensor) -> int:
    """An image's classes are its channels."""
    return 1 if scores.dim() == 4 else -1


def score_sums(
    reference: torch.Tensor,
    candidate: torch.Tensor,
    *,
    labels: torch.Tensor | None = None,
    next_tokens: torch.Tensor | None = None,
) -> ScoreSums:
    """For scores of `[rows, classes]`. The others have a class for each row, or `IGNORED_LABEL`."""
    total, step = ScoreSums(), max(1, _CHUNK // reference.shape[1])
    if labels is None and next_tokens is None and same_bits(reference, candidate):
        return ScoreSums(rows=len(reference), same=len(reference))
    are_probabilities = _are_probabilities(reference[:step])
    for start in range(0, len(reference), step):
        rows = slice(start, start + step)
        theirs = _log_probabilities(reference[rows], are_probabilities)
        own = _log_probabilities(candidate[rows], are_probabilities)
        tops = reference[rows].argmax(1).cpu(), candidate[rows].argmax(1).cpu()
        total += _distances(theirs, own, *tops)
        if labels is not None:
            total += ScoreSums(
                labelled=int((labels[rows] != IGNORED_LABEL).sum()),
                reference_right=int((tops[0] == labels[rows]).sum()),
                candidate_right=int((tops[1] == labels[rows]).sum()),
            )
        if next_tokens is not None:
            (known,) = (next_tokens[rows] != IGNORED_LABEL).nonzero(as_tuple=True)
            tokens = next_tokens[rows][known]
            total += ScoreSums(
                tokens=len(known),
                reference_surprise=-float(theirs[known, tokens].double().sum()),
                candidate_surprise=-float(own[known, tokens].double().sum()),
            )
    return total


def _are_probabilities(scores: torch.Tensor) -> bool:
    """Whether the model ends in a softmax, so that another one would flatten its scores."""
    totals = scores.float().sum(1)
    return bool((scores >= 0).all() and ((totals - 1).abs() < 0.02).all())


def _log_probabilities(scores: torch.Tensor, are_probabilities: bool) -> torch.Tensor:
    # Over a whole vocabulary, float64 would take about as long as the model does.
    scores = scores.detach().cpu().to(torch.float64 if scores.shape[1] < 4096 else torch.float32)
    if are_probabilities:  # A narrow dtype rounds a small one to 0, which isn't infinitely wrong.
        scores = scores.clamp_min(1e-12).log()
    return scores.log_softmax(1)


def _distances(
    theirs: torch.Tensor, own: torch.Tensor, their_top: torch.Tensor, own_top: torch.Tensor
) -> ScoreSums:
    chances = theirs.exp()
    is_possible = chances > 0  # A class that the reference rules out adds nothing, nor does a NaN.
    divergence = (chances * (theirs - own)).where(is_possible, 0).sum(1)
    entropy = -(chances * theirs).where(is_possible, 0).sum()
    lost = chances.gather(1, their_top[:, None]) - chances.gather(1, own_top[:, None])
    is_same = (their_top == own_top) & (theirs[:, 0].isnan() == own[:, 0].isnan())
    return ScoreSums(
        rows=len(theirs),
        same=int(is_same.sum()),
        divergence=float(divergence.nan_to_num(math.inf, math.inf).clamp_min(0).sum()),
        lost_probability=float(lost.nansum()),
        entropy=float(entropy) / math.log(theirs.shape[1]),
    )


def cosine_total(reference: torch.Tensor, candidate: torch.Tensor) -> float:
    """The sum of the cosines of `[rows, features]`. Equal rows count as 1, even if all zero."""
    theirs, own = reference.detach().cpu().double(), candidate.detach().cpu().double()
    cosines = torch.cosine_similarity(theirs, own, dim=1, eps=1e-30).nan_to_num(0.0)
    return float(cosines.where((theirs != own).any(1), 1.0).sum())
