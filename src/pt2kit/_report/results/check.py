"""What a check of a model found."""

from typing import Any, ClassVar

from msgspec import Struct

from pt2kit._report.results.report import Report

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
EXACT = "exact"
GUARDED = "guarded"


class Fix(Struct, frozen=True):
    """A change that gets a model past a fault, made in memory and never to a file.

    `sort` is "exact" if the program then equals the model for every input. It is "guarded" if the
    program holds only while `condition` does, and refuses any other input. `code` is the text of
    the line, and `replacement` the new source, if the fix is a rewrite.
    """

    sort: str
    description: str
    file: str = ""
    line: int = 0
    code: str = ""
    condition: str = ""
    replacement: str = ""


class Finding(Struct, frozen=True):
    """One reason why a model won't export, or exports wrongly.

    `places` has the address of every call with this fault, such as `layers.3` or `act@1`, and
    `module` is the path of the first. The root is "". `code` is the text of the guilty line.
    `exception` is what torch raised, if it did, and `error` is its type and first line.

    `fix` is what `export` would try first with `fix=True`. If the line is in an installed package,
    `library` names that, and `reached_from` is the user's own `file:line` that led there. `stub` is
    the start of a script that replaces the guilty function, for `--import`.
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
    fix: Fix | None = None
    library: str = ""
    reached_from: str = ""
    stub: str = ""

    unprinted: ClassVar[tuple[str, ...]] = ("exception",)


class CheckReport(Report, frozen=True):
    """`ok` means that the check ran to its end and found nothing.

    `modules` has each module's verdict by path, parents first, and `types` its class name.
    `verified` names the runs in which the program matched the model, and `notes` says what
    couldn't be tried. `exported` is the `ExportedProgram` if torch makes one, which it also does
    for a model whose faults are all silent. `imports` names what a new process must import before
    stock torch can load the saved program.

    After a repair, `fixes` are the changes that were made, `findings` the faults that are left, and
    `patch` a unified diff of the fixes that rewrite the user's own source.
    """

    ok: bool
    findings: tuple[Finding, ...]
    modules: dict[str, str]
    types: dict[str, str]
    verified: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    interrupted: bool = False
    exported: Any = None
    fixes: tuple[Fix, ...] = ()
    patch: str = ""
    imports: tuple[str, ...] = ()

    unprinted: ClassVar[tuple[str, ...]] = ("exported",)
