"""Summaries of the tensors that a run produced."""

from typing import Any, Literal

from msgspec import Struct

from pt2kit._report.results.report import Report


class TensorRow(Struct, frozen=True):
    """The range and mean leave NaNs out. For anything but a tensor, there is only `value`."""

    address: str
    class_name: str = ""
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    min: float | None = None
    mean: float | None = None
    max: float | None = None
    nan_count: int = 0
    grad_norm: float | None = None
    ambiguous: bool = False
    value: Any = None


class RankedLabel(Struct, frozen=True):
    index: int
    label: str
    probability: float


class Answer(Struct, frozen=True):
    """The likeliest choices for one row, or for one `position` in it, which holds `token`.

    An object's `box` is its left, top, right and bottom, as fractions of the image.
    """

    row: int
    kind: Literal["class", "tag", "next token", "masked token", "object"]
    choices: tuple[RankedLabel, ...]
    position: int | None = None
    token: str | None = None
    box: tuple[float, float, float, float] | None = None


class RunReport(Report, frozen=True):
    """`inputs` says where they came from. `values` has the small outputs in full."""

    inputs: str
    outputs: tuple[TensorRow, ...]
    values: dict[str, Any] = {}
    answers: tuple[Answer, ...] = ()


class CaptureReport(Report, frozen=True):
    inputs: str
    objective: str | None
    rows: tuple[TensorRow, ...]
    ambiguous: tuple[str, ...]
    empty: tuple[str, ...]
