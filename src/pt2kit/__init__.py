"""Inspect, run, capture, compare and edit PyTorch exported programs (.pt2 files)."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pt2kit._analysis.audit import audit
    from pt2kit._api.inspect import inspect
    from pt2kit._api.load import load, load_all
    from pt2kit._api.record import record
    from pt2kit._api.shapes import shapes
    from pt2kit._dataset.store import open_store
    from pt2kit._errors import Error
    from pt2kit._ir.program import Program
    from pt2kit._runtime.capture import capture
    from pt2kit._runtime.runner import run
    from pt2kit._runtime.trace import Trace

__version__ = "0.1.0"
__all__ = [
    "Error",
    "Program",
    "Trace",
    "audit",
    "capture",
    "inspect",
    "load",
    "load_all",
    "open_store",
    "record",
    "run",
    "shapes",
]

# Each name is imported on first use, so that reading a file never waits for torch.
_HOMES = {
    "Error": "_errors",
    "Program": "_ir.program",
    "Trace": "_runtime.trace",
    "audit": "_analysis.audit",
    "capture": "_runtime.capture",
    "inspect": "_api.inspect",
    "load": "_api.load",
    "load_all": "_api.load",
    "open_store": "_dataset.store",
    "record": "_api.record",
    "run": "_runtime.runner",
    "shapes": "_api.shapes",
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
