"""What a check of a model found."""

from typing import Any, ClassVar

from msgspec import Struct

from pt2kit._results.report import Report

KINDS = (
    "data-dependent-branch",
    "data-dependent-value",
    "leaves-torch",
    "untraced-op",
    "unregistered-type",
    "missing-fake-kernel",
    "dim-specialized",
    "state-mutation",
    "baked-in-value",
    "trace-divergence",
    "train-mode",
    "wont-reload",
    "other",
)
EXPORTS = "exports"
FAILS = "fails"
FAILS_THROUGH_CHILD = "fails through a child"
NEVER_CALLED = "never called"
NOT_JUDGED = "not judged"  # The check was interrupted, or couldn't trace that far.


class Finding(Struct, frozen=True):
    """One reason why a model won't export, or exports wrongly.

    `places` has the address of every call with this fault, such as `layers.3` or `act@1`, and
    `module` is the path of the first. The root is "". `code` is the text of the guilty line.
    `exception` is what torch raised, if it did, and `error` is its type and first line.
    """

    module: str
    kind: str
    file: str
    line: int
    message: str
    hint: str
    code: str = ""
    places: tuple[str, ...] = ()
    error: str = ""
    exception: BaseException | None = None

    unprinted: ClassVar[tuple[str, ...]] = ("exception",)


class CheckReport(Report, frozen=True):
    """`ok` means that the check ran to its end and found nothing.

    `modules` has each module's verdict by path, parents first, and `types` its class name.
    `verified` names the runs in which the program matched the model, and `notes` says what
    couldn't be tried. `exported` is the `ExportedProgram` if torch makes one, which it also does
    for a model whose faults are all silent.
    """

    ok: bool
    findings: tuple[Finding, ...]
    modules: dict[str, str]
    types: dict[str, str]
    verified: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    interrupted: bool = False
    exported: Any = None

    unprinted: ClassVar[tuple[str, ...]] = ("exported",)
