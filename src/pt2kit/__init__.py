"""Inspect, run, capture, compare and edit PyTorch exported programs (.pt2 files)."""

import importlib
from typing import TYPE_CHECKING, Any

from pt2kit._ir.allocation import paused_collection

if TYPE_CHECKING:
    from pt2kit import errors as errors
    from pt2kit import fx as fx
    from pt2kit import results as results
    from pt2kit import testing as testing
    from pt2kit._api.answer import answer, prepare
    from pt2kit._api.capture import capture, save_trace
    from pt2kit._api.compare import compare
    from pt2kit._api.compare_generation import compare_generation
    from pt2kit._api.convert import decompose, to_exported, to_module
    from pt2kit._api.diagnostics import find_nan, profile, seeded_inputs
    from pt2kit._api.diff import diff, nodes
    from pt2kit._api.edit import expose, extract, rename
    from pt2kit._api.explain import explain, save_explanation
    from pt2kit._api.export import check, export
    from pt2kit._api.generate import generate
    from pt2kit._api.inspect import inspect
    from pt2kit._api.load import load, load_all
    from pt2kit._api.lower import lower
    from pt2kit._api.record import record
    from pt2kit._api.reduce import reduce, reproduce
    from pt2kit._api.reshape import cast, quantize, resize, rewrite
    from pt2kit._api.run import run
    from pt2kit._api.save import pack, save, save_weights, with_weights
    from pt2kit._api.shapes import shapes
    from pt2kit._api.view import view
    from pt2kit._data.datasets.files import Dataset
    from pt2kit._errors import Error
    from pt2kit._interpret.record.store import open_store
    from pt2kit._ir.program import Program
    from pt2kit._report.analysis.audit import audit
    from pt2kit._runtime.probes.capture import Trace

__version__ = "0.1.0"
__all__ = [
    "Dataset",
    "Error",
    "Program",
    "Trace",
    "answer",
    "audit",
    "capture",
    "cast",
    "check",
    "compare",
    "compare_generation",
    "decompose",
    "diff",
    "explain",
    "export",
    "expose",
    "extract",
    "find_nan",
    "generate",
    "inspect",
    "load",
    "load_all",
    "lower",
    "nodes",
    "open_store",
    "pack",
    "prepare",
    "profile",
    "quantize",
    "record",
    "reduce",
    "rename",
    "reproduce",
    "resize",
    "rewrite",
    "run",
    "save",
    "save_explanation",
    "save_trace",
    "save_weights",
    "seeded_inputs",
    "shapes",
    "to_exported",
    "to_module",
    "view",
    "with_weights",
]

# Each name is imported on first use, so that reading a file never waits for torch.
_HOMES = {
    "Dataset": "_data.datasets.files",
    "Error": "_errors",
    "Program": "_ir.program",
    "Trace": "_runtime.probes.capture",
    "answer": "_api.answer",
    "audit": "_report.analysis.audit",
    "capture": "_api.capture",
    "cast": "_api.reshape",
    "check": "_api.export",
    "compare": "_api.compare",
    "compare_generation": "_api.compare_generation",
    "decompose": "_api.convert",
    "diff": "_api.diff",
    "explain": "_api.explain",
    "export": "_api.export",
    "expose": "_api.edit",
    "extract": "_api.edit",
    "find_nan": "_api.diagnostics",
    "generate": "_api.generate",
    "inspect": "_api.inspect",
    "load": "_api.load",
    "load_all": "_api.load",
    "lower": "_api.lower",
    "nodes": "_api.diff",
    "open_store": "_interpret.record.store",
    "pack": "_api.save",
    "prepare": "_api.answer",
    "profile": "_api.diagnostics",
    "quantize": "_api.reshape",
    "record": "_api.record",
    "reduce": "_api.reduce",
    "rename": "_api.edit",
    "resize": "_api.reshape",
    "rewrite": "_api.reshape",
    "reproduce": "_api.reduce",
    "run": "_api.run",
    "save": "_api.save",
    "save_explanation": "_api.explain",
    "save_trace": "_api.capture",
    "save_weights": "_api.save",
    "seeded_inputs": "_api.diagnostics",
    "shapes": "_api.shapes",
    "to_exported": "_api.convert",
    "to_module": "_api.convert",
    "view": "_api.view",
    "with_weights": "_api.save",
}


def __getattr__(name: str) -> Any:
    if name in ("errors", "fx", "results", "testing"):
        return importlib.import_module(f"pt2kit.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'pt2kit' has no attribute {name!r}")
    with paused_collection():
        home = importlib.import_module(f"pt2kit.{_HOMES[name]}")
    value = globals()[name] = getattr(home, name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
