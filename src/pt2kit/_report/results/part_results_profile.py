"""Where a run's time and memory went."""

from typing import ClassVar

from msgspec import Struct

from pt2kit._report.results.report import Report


class Cost(Struct, frozen=True):
    """A module, operator or node. `bytes` is the memory of the tensors that it made."""

    name: str
    class_name: str
    count: int
    milliseconds: float
    bytes: int


class Span(Struct, frozen=True):
    """One operator or module call on the timeline, in microseconds."""

    name: str
    category: str
    start: float
    duration: float
    live_bytes: int = 0


class Profile(Report, frozen=True):
    """Each list is in order of time. A module's figures include the modules inside it."""

    unprinted: ClassVar[tuple[str, ...]] = ("timeline",)

    inputs: str
    runs: int
    milliseconds: float
    peak_bytes: int
    modules: tuple[Cost, ...]
    operators: tuple[Cost, ...]
    nodes: tuple[Cost, ...]
    timeline: tuple[Span, ...]
