"""What `audit` and `diff` found."""

from msgspec import Struct

from pt2kit._report.results.report import Report

KINDS = ("danger", "damage", "leak", "need", "waste")


class AuditFinding(Struct, frozen=True):
    """`kind` is one of KINDS, and `items` has the names, paths or expressions in question."""

    kind: str
    message: str
    items: tuple[str, ...] = ()


class Audit(Report, frozen=True):
    """`ok` is False for danger or damage. `loads_in` names the stock releases that open it.

    `unvouched` lists the operators that pt2kit knows nothing of. `ok` doesn't cover what they do.
    """

    path: str
    ok: bool
    findings: tuple[AuditFinding, ...]
    loads_in: str
    wasted_bytes: int
    unvouched: tuple[str, ...] = ()


class Change(Struct, frozen=True):
    """`kind` is `added`, `removed` or `changed`.

    `what` is `program`, `signature`, `module`, `node` or `weight`. Where an archive holds several
    programs, `program` names the one that changed.

    A node's `name` is `%` and its first value, in the second program unless it was removed.
    `module` is the path that it lies in. A changed weight has the largest change of an element,
    and the norm of the change over the old norm.
    """

    kind: str
    what: str
    name: str
    module: str = ""
    before: str = ""
    after: str = ""
    max_abs: float | None = None
    relative: float | None = None
    program: str = ""


class Difference(Report, frozen=True):
    """`ok` if the programs are the same in all but numbering and source lines."""

    ok: bool
    changes: tuple[Change, ...]
