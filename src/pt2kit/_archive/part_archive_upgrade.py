"""Brings every release's JSON to the current schema. No other module knows the old ones."""

import json
import math
from typing import Any

import msgspec

from pt2kit._archive import wire
from pt2kit._errors import ArchiveError, damaged

_OLDEST_MAJOR = 2
_RELEASES = {2: "2.2", 3: "2.3", 4: "2.3", 5: "2.3 or 2.4"}
_TARGETS = {
    "torch.ops.aten.sym_size": "torch.ops.aten.sym_size.int",
    "torch.ops.aten.sym_stride": "torch.ops.aten.sym_stride.int",
    "torch.sym_sqrt": "torch._sym_sqrt",
    "torch.fx.experimental.symbolic_shapes.sym_sqrt": "torch._sym_sqrt",
    "torch._higher_order_ops.wrap.wrap_with_set_grad_enabled": (
        "torch.ops.higher_order.wrap_with_set_grad_enabled"
    ),
}


def read_document(data: bytes) -> tuple[wire.ExportedProgram, bytes]:
    """The typed document, and its JSON in the current schema."""
    try:
        document = wire.decode(data, wire.ExportedProgram)
        if document.schema_version.major == wire.SCHEMA[0]:
            return document, data
    except ArchiveError:
        pass  # It may be old, or hold a bare Infinity. Real damage is reported below.
    data = _upgraded(data)
    return wire.decode(data, wire.ExportedProgram), data


def _upgraded(data: bytes) -> bytes:
    try:
        document = json.loads(data)
        if not isinstance(document, dict):
            raise ValueError("it is not an object")
        version = document.get("schema_version")
        if type(version) is int:
            version = document["schema_version"] = {"major": version, "minor": 0}
        if isinstance(version, dict) and type(major := version.get("major")) is int:
            _check_major(major, version.get("minor"), document.get("torch_version"))
            if major in _RELEASES:
                document["torch_version"] = _RELEASES[major]
        if "dialect" in document:
            document.setdefault("verifiers", [document.pop("dialect")])
        return msgspec.json.encode(_normalised(document))
    except (ValueError, OverflowError) as error:
        raise damaged(f"the program's JSON can't be parsed: {error}") from None
    except RecursionError:
        raise damaged("the program's JSON is nested too deeply") from None


def _check_major(major: int, minor: object, torch_version: object) -> None:
    if major < _OLDEST_MAJOR:
        raise ArchiveError(
            f"the archive is in the prototype format of torch 2.1 (schema {major})",
            "pt2kit reads torch 2.2 and later. Export the model again with a newer torch.",
        )
    if major > wire.SCHEMA[0]:
        raise ArchiveError(
            f"the archive has schema version {major}.{minor!r} (torch {torch_version!r}), "
            f"but the newest major version that pt2kit reads is {wire.SCHEMA[0]}",
            "Upgrade pt2kit, or export the model with an older torch.",
        )


def _normalised(item: Any) -> Any:
    if isinstance(item, float) and not math.isfinite(item):
        return json.dumps(item)
    if isinstance(item, list):
        return [_normalised(element) for element in item]
    if not isinstance(item, dict):
        return item
    # Torch 2.2 lists every variant of a union, with null for the unused ones.
    fields = {key: _normalised(value) for key, value in item.items() if value is not None}
    if type(fields.get("storage_offset")) is int:
        fields["storage_offset"] = {"as_int": fields["storage_offset"]}
    if type(fields.get("target")) is str:
        fields["target"] = _TARGETS.get(fields["target"], fields["target"])
    return fields
