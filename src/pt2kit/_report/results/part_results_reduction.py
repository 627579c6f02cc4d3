"""What is left of a program that was reduced."""

from typing import ClassVar

from msgspec import Struct

from pt2kit._ir.program import Program
from pt2kit._report.results.edits import Edited


class RemainingNode(Struct, frozen=True, kw_only=True):
    """A node of the reduced program, and where it came from. The root module is ""."""

    operator: str
    module: str
    file: str
    line: int
    code: str


class Reduction(Edited, frozen=True, kw_only=True):
    """`program` is the reduced one, which `path` has too unless that is "".

    `failure` is the back end's reason. `script` is the path of the bug report, and `script_fails`
    says whether a run of it failed in the same way, or is None if it wasn't run.
    """

    program: Program
    remaining: tuple[RemainingNode, ...]
    failure: str = ""
    script: str | None = None
    script_fails: bool | None = None

    unprinted: ClassVar[tuple[str, ...]] = ("program",)
