"""What an audit found."""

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
