"""What `lower` found, and what it made."""

from typing import ClassVar

from msgspec import Struct

from pt2kit._ir.program import Program
from pt2kit._report.results.check import Finding
from pt2kit._report.results.comparison import Comparison
from pt2kit._report.results.report import Report


class BackendFinding(Finding, frozen=True):
    """One thing that a back end gets wrong. `kind` is "refused", "crash" or "wrong".

    `operator` is like `aten.gelu.default`, or several joined by " + " if they fail only together.
    It is empty, and `module` is "", if the fault lies in no node. `nodes` has the address of each
    guilty node. `message` has the back end's own reason, and `error` all that it said.
    """

    operator: str = ""
    nodes: tuple[str, ...] = ()


class Rewrite(Struct, frozen=True, kw_only=True):
    """A fault that was routed around: the finding, and the form that took its nodes' place."""

    finding: BackendFinding
    operator: str
    form: str


class Undelegated(Struct, frozen=True, kw_only=True):
    """The operators of one module that stay outside the delegate."""

    module: str
    operators: tuple[str, ...]


class LowerReport(Report, frozen=True, kw_only=True):
    """`ok` means that the back end took the whole program, and that nothing was found.

    `program` is the one that was lowered, with the changes that `fixes` lists. `verified` names
    the runs in which the artefact matched, and `notes` says what wasn't or couldn't be compared.
    `files` are those that were written. `size` is the artefact's in bytes, `milliseconds` its
    median latency, and `reference_milliseconds` pt2kit's own. For a delegating back end,
    `partitions` counts the delegates and `undelegated` lists what they leave. `conversions` counts
    the programs that the back end was given. Of a quantised program's linear layers and
    convolutions, `integer_layers` run on integer kernels, and `float_layers` names the rest.

    `comparison` is the judge's verdict on the artefact, with its figures of quality. For an archive
    of several programs, `others` has the reports of the rest, and `ok` and `files` cover them all.
    """

    ok: bool
    backend: str
    findings: tuple[BackendFinding, ...]
    program: Program
    comparison: Comparison
    fixes: tuple[Rewrite, ...] = ()
    verified: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    size: int | None = None
    milliseconds: float | None = None
    reference_milliseconds: float | None = None
    partitions: int | None = None
    undelegated: tuple[Undelegated, ...] = ()
    integer_layers: int | None = None
    float_layers: tuple[str, ...] = ()
    conversions: int = 0
    inputs: str = ""
    others: tuple["LowerReport", ...] = ()

    unprinted: ClassVar[tuple[str, ...]] = ("program",)


class RuntimeTable(Report, frozen=True, kw_only=True):
    """One report for each of several back ends. `ok` means that all of them are."""

    ok: bool
    reports: tuple[LowerReport, ...]
