"""What `diff` found."""

from msgspec import Struct

from pt2kit._report.results.report import Report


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
