"""The fixes that are chosen before an export. The tracer makes the others as it goes."""

from msgspec import Struct

from pt2kit._export.check.sizes import Size
from pt2kit._export.repair.rewrites import SourceRewrite


class FixPlan(Struct, frozen=True):
    """`at_least_two` are the sizes for which the program refuses 0 and 1.

    Torch guesses that a size which depends on data isn't 1. With `trusts_no_guess`, each such guess
    that is false for the example gives way to a guard.
    """

    rewrites: tuple[SourceRewrite, ...] = ()
    at_least_two: tuple[Size, ...] = ()
    trusts_no_guess: bool = False
