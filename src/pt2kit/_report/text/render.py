"""Any report as text or as JSON. `results.NAME` is drawn by `text.NAME.lines`.

In JSON, a number that isn't finite becomes a string: "NaN" or "Infinity".
"""

import importlib
import json
import math
from collections.abc import Mapping
from enum import Enum
from types import ModuleType

from msgspec import Struct

from pt2kit._ir.sizes.symbolic import Expr, Symbol
from pt2kit._ir.spec import Spec
from pt2kit._report.results.report import Report
from pt2kit._report.text.terminal import without_colour


def renderer_of(report: Report) -> ModuleType:
    topic = type(report).__module__.rpartition(".")[2]
    return importlib.import_module(f"pt2kit._report.text.{topic}")


def coloured_text(report: Report) -> str:
    return "\n".join(renderer_of(report).lines(report))


def plain_text(report: Report) -> str:
    return without_colour(coloured_text(report))


def to_json(report: object) -> str:
    return json.dumps(plain_data(report), indent=2)


def plain_data(item: object) -> object:
    if isinstance(item, float):
        return item if math.isfinite(item) else json.dumps(item)
    if isinstance(item, Enum):
        return item.value
    if item is None or isinstance(item, int | str):
        return item
    if isinstance(item, Spec):
        return plain_data(_spec_fields(item))
    if isinstance(item, Mapping):
        return {str(key): plain_data(value) for key, value in item.items()}
    if isinstance(item, tuple | list):
        return [plain_data(element) for element in item]
    if isinstance(item, Struct) and not isinstance(item, Expr | Symbol):
        # A class lists in `unprinted` the fields that hold live objects, and in `derived` the
        # properties to print.
        names = [n for n in item.__struct_fields__ if n not in getattr(item, "unprinted", ())]
        names += getattr(item, "derived", ())
        return {name: plain_data(getattr(item, name)) for name in names}
    if hasattr(item, "tolist"):  # an array
        return plain_data(item.tolist())
    return str(item)


def _spec_fields(spec: Spec) -> dict[str, object]:
    if spec.kind != "tensor":
        return {"kind": spec.kind, "value": spec.value}
    names = "kind shape dtype stride memory_format device requires_grad layout quantization"
    return {name: getattr(spec, name) for name in names.split()}
