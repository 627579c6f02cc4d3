"""Every type that pt2kit's functions return. Only `Trace`, `Store` and `Series` import torch."""

import importlib
from typing import TYPE_CHECKING

from pt2kit._ir.program import Port, Program, Signature
from pt2kit._ir.sizes.symbolic import Expr, InputProperty, Symbol
from pt2kit._ir.spec import Quantization, Spec
from pt2kit._ir.weights import Role, Weight
from pt2kit._report.page.document import View
from pt2kit._report.results.archives import Audit, AuditFinding, Change, Difference
from pt2kit._report.results.check import CheckReport, Finding, Fix
from pt2kit._report.results.comparison import (
    Comparison,
    Diagnosis,
    Discrepancy,
    Errors,
    Row,
    SampleError,
    Sensitivity,
)
from pt2kit._report.results.edits import EditCheck, Packed, Reduction, RemainingNode
from pt2kit._report.results.explanation import Explanation, InputPart, LensStep, Removal
from pt2kit._report.results.lowering import BackendFinding, LowerReport, Rewrite, Undelegated
from pt2kit._report.results.runs import (
    Answer,
    Cost,
    Entity,
    Generation,
    NanOrigin,
    Profile,
    RankedLabel,
    Ranking,
    RecordReport,
    RunReport,
    Span,
    StoredTensor,
    TensorRow,
)
from pt2kit._report.results.summary import (
    CodeLine,
    ModuleSummary,
    NodeInfo,
    NodeValue,
    OperatorSummary,
    SizeRange,
    Summary,
    WeightSummary,
)

if TYPE_CHECKING:
    from pt2kit._interpret.record.statistics import Statistics
    from pt2kit._interpret.record.store import Series, Store
    from pt2kit._runtime.probes.capture import Trace


__all__ = [
    "Answer",
    "Audit",
    "AuditFinding",
    "BackendFinding",
    "Change",
    "CheckReport",
    "CodeLine",
    "Comparison",
    "Cost",
    "Diagnosis",
    "Difference",
    "Discrepancy",
    "EditCheck",
    "Entity",
    "Errors",
    "Explanation",
    "Expr",
    "Finding",
    "Fix",
    "Generation",
    "InputPart",
    "InputProperty",
    "LensStep",
    "LowerReport",
    "ModuleSummary",
    "NanOrigin",
    "NodeInfo",
    "NodeValue",
    "OperatorSummary",
    "Packed",
    "Port",
    "Profile",
    "Program",
    "Quantization",
    "RankedLabel",
    "Ranking",
    "RecordReport",
    "Reduction",
    "RemainingNode",
    "Removal",
    "Rewrite",
    "Role",
    "Row",
    "RunReport",
    "SampleError",
    "Sensitivity",
    "Series",
    "Signature",
    "SizeRange",
    "Span",
    "Spec",
    "Statistics",
    "Store",
    "StoredTensor",
    "Summary",
    "Symbol",
    "TensorRow",
    "Trace",
    "Undelegated",
    "View",
    "Weight",
    "WeightSummary",
]

# These are imported on first use, since they need torch or NumPy.
_HOMES = {
    "Series": "_interpret.record.store",
    "Statistics": "_interpret.record.statistics",
    "Store": "_interpret.record.store",
    "Trace": "_runtime.probes.capture",
}

if not TYPE_CHECKING:  # Hidden from type checkers, so that they still catch a misspelt name.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'pt2kit.results' has no attribute {name!r}")
        return getattr(importlib.import_module(f"pt2kit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
