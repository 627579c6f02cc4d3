"""Inspect, run, capture, compare and edit PyTorch exported programs (.pt2 files)."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pt2kit._analysis.audit import audit
    from pt2kit._api.compare import compare
    from pt2kit._api.diff import diff
    from pt2kit._api.extract import extract
    from pt2kit._api.inspect import inspect
    from pt2kit._api.load import load, load_all
    from pt2kit._api.record import record
    from pt2kit._api.save import save
    from pt2kit._api.shapes import shapes
    from pt2kit._api.view import view
    from pt2kit._bridge.decompose import decompose
    from pt2kit._bridge.to_exported import to_exported
    from pt2kit._check.check import check
    from pt2kit._dataset.store import open_store
    from pt2kit._debug.nan import find_nan
    from pt2kit._debug.reduce import reduce
    from pt2kit._edit.expose import expose
    from pt2kit._edit.rename import rename
    from pt2kit._errors import Error
    from pt2kit._ir.program import Program
    from pt2kit._observe.capture import capture
    from pt2kit._observe.module import to_module
    from pt2kit._runtime.run import run
    from pt2kit._runtime.trace import Trace

__version__ = "0.1.0"
__all__ = [
    "Error",
    "Program",
    "Trace",
    "audit",
    "capture",
    "check",
    "compare",
    "decompose",
    "diff",
    "expose",
    "extract",
    "find_nan",
    "inspect",
    "load",
    "load_all",
    "open_store",
    "record",
    "reduce",
    "rename",
    "run",
    "save",
    "shapes",
    "to_exported",
    "to_module",
    "view",
]

# Each name is imported on first use, so that reading a file never waits for torch.
_HOMES = {
    "Error": "_errors",
    "Program": "_ir.program",
    "Trace": "_runtime.trace",
    "audit": "_analysis.audit",
    "capture": "_observe.capture",
    "check": "_check.check",
    "compare": "_api.compare",
    "decompose": "_bridge.decompose",
    "diff": "_api.diff",
    "expose": "_edit.expose",
    "extract": "_api.extract",
    "find_nan": "_debug.nan",
    "inspect": "_api.inspect",
    "load": "_api.load",
    "load_all": "_api.load",
    "open_store": "_dataset.store",
    "record": "_api.record",
    "reduce": "_debug.reduce",
    "rename": "_edit.rename",
    "run": "_runtime.run",
    "save": "_api.save",
    "shapes": "_api.shapes",
    "to_exported": "_bridge.to_exported",
    "to_module": "_observe.module",
    "view": "_api.view",
}


def __getattr__(name: str) -> Any:
    if name in ("fx", "testing"):
        return importlib.import_module(f"pt2kit.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'pt2kit' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"pt2kit.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
