"""What `explain` found."""

from typing import Any, ClassVar

from msgspec import Struct

from pt2kit._report.results.report import Report

METHODS = (
    "gradient",
    "gradient-x-input",
    "integrated-gradients",
    "grad-cam",
    "attention",
    "occlusion",
    "logit-lens",
)


class InputPart(Struct, frozen=True):
    """A token, a window of an image, or a feature, with its attributions' sum, or a map's mean."""

    name: str
    weight: float


class Removal(Struct, frozen=True):
    """How far the answer's score drops when `count` parts are replaced by zeros, or by id 0.

    `top` is for the parts that the map ranks highest, and `random` the mean over random choices.
    Both are taken from `among` parts. The map has `passed` if `top` is above `random` and 0.
    """

    count: int
    top: float
    random: float
    among: int
    passed: bool


class LensStep(Struct, frozen=True):
    """What the model would answer if the block at `address` were its last."""

    address: str
    top: int
    label: str
    probability: float
    target_probability: float


class Explanation(Report, frozen=True, kw_only=True):
    """Why the `output`'s class `target` has its `score`. The figures are of the first row.

    `position` is the token whose scores those are, where each has its own. There is no
    `probability` for a single score, or for the features of a model with no head.

    `attributions` has a tensor for each input, for every row: of the input's shape, with one
    channel for a map of an image, or one figure a token for ids. For `logit-lens` it has each
    block's logits instead. `layer` is where the method looked, and `layer_map` is Grad-CAM at that
    layer's own size.

    `parts` are those of `input`, in order, less padding, and `kind` is `tokens`, `image` or
    `features`. `convergence_error` is how far the integrated gradients' sum is from the change in
    the score, and `converged` whether that is within 5% of the sum after `n_steps`. `rejected`
    names the other default methods that were tried, and failed the removal test or didn't converge.

    `shown` is the first row of that input. For an image, `colours` is the same from 0 to 255, if
    it is known how it was normalised.
    """

    unprinted: ClassVar[tuple[str, ...]] = ("attributions", "layer_map", "shown", "colours")

    method: str
    layer: str
    output: str
    position: int | None = None
    target: int
    label: str
    score: float
    probability: float | None
    input: str
    kind: str
    parts: tuple[InputPart, ...] = ()
    removal: Removal | None = None
    convergence_error: float | None = None
    converged: bool | None = None
    n_steps: int | None = None
    rejected: tuple[str, ...] = ()
    lens: tuple[LensStep, ...] = ()
    attributions: dict[str, Any] = {}
    layer_map: Any = None
    shown: Any = None
    colours: Any = None
