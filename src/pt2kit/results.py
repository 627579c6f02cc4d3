"""Every type that pt2kit's functions return. Only `Trace`, `Store` and `Series` import torch."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pt2kit._interpret.record.statistics import Statistics
    from pt2kit._interpret.record.store import Series, Store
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

_HOMES = {
    "Answer": "_report.results.runs",
    "Audit": "_report.results.archives",
    "AuditFinding": "_report.results.archives",
    "BackendFinding": "_report.results.lowering",
    "Change": "_report.results.archives",
    "CheckReport": "_report.results.check",
    "CodeLine": "_report.results.summary",
    "Comparison": "_report.results.comparison",
    "Cost": "_report.results.runs",
    "Diagnosis": "_report.results.comparison",
    "Difference": "_report.results.archives",
    "Discrepancy": "_report.results.comparison",
    "EditCheck": "_report.results.edits",
    "Entity": "_report.results.runs",
    "Errors": "_report.results.comparison",
    "Explanation": "_report.results.explanation",
    "Expr": "_ir.sizes.symbolic",
    "Finding": "_report.results.check",
    "InputPart": "_report.results.explanation",
    "Fix": "_report.results.check",
    "InputProperty": "_ir.sizes.symbolic",
    "LowerReport": "_report.results.lowering",
    "LensStep": "_report.results.explanation",
    "ModuleSummary": "_report.results.summary",
    "NanOrigin": "_report.results.runs",
    "NodeInfo": "_report.results.summary",
    "NodeValue": "_report.results.summary",
    "OperatorSummary": "_report.results.summary",
    "Port": "_ir.program",
    "Packed": "_report.results.edits",
    "Profile": "_report.results.runs",
    "Program": "_ir.program",
    "Quantization": "_ir.spec",
    "RankedLabel": "_report.results.runs",
    "Ranking": "_report.results.runs",
    "RecordReport": "_report.results.runs",
    "Reduction": "_report.results.edits",
    "RemainingNode": "_report.results.edits",
    "Rewrite": "_report.results.lowering",
    "Removal": "_report.results.explanation",
    "Role": "_ir.weights",
    "Row": "_report.results.comparison",
    "RunReport": "_report.results.runs",
    "SampleError": "_report.results.comparison",
    "Sensitivity": "_report.results.comparison",
    "Series": "_interpret.record.store",
    "Signature": "_ir.program",
    "SizeRange": "_report.results.summary",
    "Span": "_report.results.runs",
    "Spec": "_ir.spec",
    "Statistics": "_interpret.record.statistics",
    "Store": "_interpret.record.store",
    "StoredTensor": "_report.results.runs",
    "Summary": "_report.results.summary",
    "Symbol": "_ir.sizes.symbolic",
    "Generation": "_report.results.runs",
    "TensorRow": "_report.results.runs",
    "Trace": "_runtime.probes.capture",
    "Undelegated": "_report.results.lowering",
    "View": "_report.page.document",
    "Weight": "_ir.weights",
    "WeightSummary": "_report.results.summary",
}

if not TYPE_CHECKING:  # Hidden from type checkers, so that they still catch a misspelt name.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'pt2kit.results' has no attribute {name!r}")
        return getattr(importlib.import_module(f"pt2kit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
