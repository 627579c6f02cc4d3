"""Every type that pt2kit's functions return. Only `Trace`, `Store` and `Series` import torch."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pt2kit._interpret.record.store import Series
    from pt2kit._interpret.record.store import Store
    from pt2kit._ir.program import Port, Program, Signature
    from pt2kit._ir.spec import Quantization, Spec
    from pt2kit._ir.sizes.symbolic import Expr
    from pt2kit._ir.sizes.symbolic import InputProperty
    from pt2kit._ir.sizes.symbolic import Symbol
    from pt2kit._ir.weights import Role, Weight
    from pt2kit._report.page.document import View
    from pt2kit._report.results.archives import Audit
    from pt2kit._report.results.archives import AuditFinding
    from pt2kit._report.results.check import CheckReport
    from pt2kit._report.results.check import Finding
    from pt2kit._report.results.check import Fix
    from pt2kit._report.results.comparison import Comparison
    from pt2kit._report.results.comparison import Diagnosis
    from pt2kit._report.results.comparison import Discrepancy
    from pt2kit._report.results.comparison import Errors
    from pt2kit._report.results.comparison import Row
    from pt2kit._report.results.comparison import SampleError
    from pt2kit._report.results.comparison import Sensitivity
    from pt2kit._report.results.part_results_difference import Change
    from pt2kit._report.results.part_results_difference import Difference
    from pt2kit._report.results.explanation import Explanation
    from pt2kit._report.results.explanation import InputPart
    from pt2kit._report.results.explanation import LensStep
    from pt2kit._report.results.explanation import Removal
    from pt2kit._report.results.part_results_generation import Generation
    from pt2kit._report.results.lowering import BackendFinding
    from pt2kit._report.results.lowering import LowerReport
    from pt2kit._report.results.lowering import Rewrite
    from pt2kit._report.results.lowering import Undelegated
    from pt2kit._report.results.part_results_nan_origin import NanOrigin
    from pt2kit._report.results.part_results_nodes import NodeInfo
    from pt2kit._report.results.part_results_nodes import NodeValue
    from pt2kit._report.results.part_results_profile import Cost
    from pt2kit._report.results.part_results_profile import Profile
    from pt2kit._report.results.part_results_profile import Span
    from pt2kit._report.results.part_results_record import RecordReport
    from pt2kit._report.results.part_results_record import StoredTensor
    from pt2kit._report.results.part_results_reduction import Reduction
    from pt2kit._report.results.part_results_reduction import RemainingNode
    from pt2kit._report.results.summary import CodeLine
    from pt2kit._report.results.summary import ModuleSummary
    from pt2kit._report.results.summary import OperatorSummary
    from pt2kit._report.results.summary import SizeRange
    from pt2kit._report.results.summary import Summary
    from pt2kit._report.results.summary import WeightSummary
    from pt2kit._report.results.runs import TensorRow
    from pt2kit._report.results.edits import EditCheck
    from pt2kit._runtime.probes.part_runtime_trace import Trace
    from pt2kit._interpret.record.statistics import Statistics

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
    "Audit": "_report.results.archives",
    "AuditFinding": "_report.results.archives",
    "BackendFinding": "_report.results.lowering",
    "Change": "_report.results.part_results_difference",
    "CheckReport": "_report.results.check",
    "CodeLine": "_report.results.summary",
    "Comparison": "_report.results.comparison",
    "Cost": "_report.results.part_results_profile",
    "Diagnosis": "_report.results.comparison",
    "Difference": "_report.results.part_results_difference",
    "Discrepancy": "_report.results.comparison",
    "EditCheck": "_report.results.edits",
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
    "NanOrigin": "_report.results.part_results_nan_origin",
    "NodeInfo": "_report.results.part_results_nodes",
    "NodeValue": "_report.results.part_results_nodes",
    "OperatorSummary": "_report.results.summary",
    "Port": "_ir.program",
    "Profile": "_report.results.part_results_profile",
    "Program": "_ir.program",
    "Quantization": "_ir.spec",
    "RecordReport": "_report.results.part_results_record",
    "Reduction": "_report.results.part_results_reduction",
    "RemainingNode": "_report.results.part_results_reduction",
    "Rewrite": "_report.results.lowering",
    "Removal": "_report.results.explanation",
    "Role": "_ir.weights",
    "Row": "_report.results.comparison",
    "SampleError": "_report.results.comparison",
    "Sensitivity": "_report.results.comparison",
    "Series": "_interpret.record.store",
    "Signature": "_ir.program",
    "SizeRange": "_report.results.summary",
    "Span": "_report.results.part_results_profile",
    "Spec": "_ir.spec",
    "Statistics": "_interpret.record.statistics",
    "Store": "_interpret.record.store",
    "StoredTensor": "_report.results.part_results_record",
    "Summary": "_report.results.summary",
    "Symbol": "_ir.sizes.symbolic",
    "Generation": "_report.results.part_results_generation",
    "TensorRow": "_report.results.runs",
    "Trace": "_runtime.probes.part_runtime_trace",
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
