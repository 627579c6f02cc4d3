"""What a check has learnt so far. It stays readable if the check is interrupted."""

from typing import Any

from msgspec import Struct

from pt2kit._export.check.advice import Fault
from pt2kit._export.check.case import Case
from pt2kit._export.check.subject import Inputs
from pt2kit._runtime.bridge.frames import CallId


class Evidence(Struct):
    """`suspects` are faults only if the program proves wrong. `exported` is stock export's own."""

    faults: list[Fault] = []
    suspects: list[Fault] = []
    order: list[CallId] = []
    called: set[str] | None = None
    traced: set[str] = set()
    verified: list[str] = []
    passed: list[Inputs] = []
    notes: list[str] = []
    exported: Any = None
    case: Case | None = None
