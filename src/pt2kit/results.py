"""Every type that pt2kit's functions return. Only `Trace`, `Store` and `Series` import torch."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pt2kit._dataset.store import Series, Store
    from pt2kit._ir.program import Port, Program, Signature
    from pt2kit._ir.spec import Quantization, Spec
    from pt2kit._ir.symbolic import Expr, InputProperty, Symbol
    from pt2kit._ir.weights import Role, Weight
    from pt2kit._render.page.document import View
    from pt2kit._results.audit import Audit, AuditFinding
    from pt2kit._results.check import CheckReport, Finding, Fix
    from pt2kit._results.comparison import (
        Comparison,
        Diagnosis,
        Discrepancy,
        Errors,
        Row,
        SampleError,
        Sensitivity,
    )
    from pt2kit._results.difference import Change, Difference
    from pt2kit._results.explanation import Explanation, InputPart, LensStep, Removal
    from pt2kit._results.generation import Generation
    from pt2kit._results.lowering import (
        BackendFinding,
        LowerReport,
        Rewrite,
        Undelegated,
    )
    from pt2kit._results.nan_origin import NanOrigin
    from pt2kit._results.nodes import NodeInfo, NodeValue
    from pt2kit._results.profile import Cost, Profile, Span
    from pt2kit._results.record import RecordReport, StoredTensor
    from pt2kit._results.reduction import Reduction, RemainingNode
    from pt2kit._results.summary import (
        CodeLine,
        ModuleSummary,
        OperatorSummary,
        SizeRange,
        Summary,
        WeightSummary,
    )
    from pt2kit._results.tensors import TensorRow
    from pt2kit._results.written import EditCheck
    from pt2kit._runtime.trace import Trace
    from pt2kit._store.statistics import Statistics

__all__ = [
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
    "Port",
    "Profile",
    "Program",
    "Quantization",
    "RecordReport",
    "Reduction",
    "RemainingNode",
    "Removal",
    "Rewrite",
    "Role",
    "Row",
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
    "Audit": "_results.audit",
    "AuditFinding": "_results.audit",
    "BackendFinding": "_results.lowering",
    "Change": "_results.difference",
    "CheckReport": "_results.check",
    "CodeLine": "_results.summary",
    "Comparison": "_results.comparison",
    "Cost": "_results.profile",
    "Diagnosis": "_results.comparison",
    "Difference": "_results.difference",
    "Discrepancy": "_results.comparison",
    "EditCheck": "_results.written",
    "Errors": "_results.comparison",
    "Explanation": "_results.explanation",
    "Expr": "_ir.symbolic",
    "Finding": "_results.check",
    "InputPart": "_results.explanation",
    "Fix": "_results.check",
    "InputProperty": "_ir.symbolic",
    "LowerReport": "_results.lowering",
    "LensStep": "_results.explanation",
    "ModuleSummary": "_results.summary",
    "NanOrigin": "_results.nan_origin",
    "NodeInfo": "_results.nodes",
    "NodeValue": "_results.nodes",
    "OperatorSummary": "_results.summary",
    "Port": "_ir.program",
    "Profile": "_results.profile",
    "Program": "_ir.program",
    "Quantization": "_ir.spec",
    "RecordReport": "_results.record",
    "Reduction": "_results.reduction",
    "RemainingNode": "_results.reduction",
    "Rewrite": "_results.lowering",
    "Removal": "_results.explanation",
    "Role": "_ir.weights",
    "Row": "_results.comparison",
    "SampleError": "_results.comparison",
    "Sensitivity": "_results.comparison",
    "Series": "_dataset.store",
    "Signature": "_ir.program",
    "SizeRange": "_results.summary",
    "Span": "_results.profile",
    "Spec": "_ir.spec",
    "Statistics": "_store.statistics",
    "Store": "_dataset.store",
    "StoredTensor": "_results.record",
    "Summary": "_results.summary",
    "Symbol": "_ir.symbolic",
    "Generation": "_results.generation",
    "TensorRow": "_results.tensors",
    "Trace": "_runtime.trace",
    "Undelegated": "_results.lowering",
    "View": "_render.page.document",
    "Weight": "_ir.weights",
    "WeightSummary": "_results.summary",
}

if not TYPE_CHECKING:  # Hidden from type checkers, so that they still catch a misspelt name.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'pt2kit.results' has no attribute {name!r}")
        return getattr(importlib.import_module(f"pt2kit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
