"""Summaries of the tensors that a run produced."""

from typing import Any

from msgspec import Struct

from pt2kit._results.report import Report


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


class RunReport(Report, frozen=True):
    """`inputs` says where they came from."""

    inputs: str
    outputs: tuple[TensorRow, ...]


class CaptureReport(Report, frozen=True):
    inputs: str
    objective: str | None
    rows: tuple[TensorRow, ...]
    ambiguous: tuple[str, ...]
    empty: tuple[str, ...]
