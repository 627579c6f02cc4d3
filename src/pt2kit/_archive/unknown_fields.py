"""Carries the fields that a newer torch wrote, and we don't know, into what we write."""

from typing import Any

from msgspec import Struct

from pt2kit._archive import wire

_KNOWN = {
    field
    for kind in vars(wire).values()
    if isinstance(kind, type) and issubclass(kind, Struct)
    for field in kind.__struct_fields__
}
# These map the program's own names to records. The rest hold a union or nothing but names.
_MAPS = ("tensor_values", "range_constraints", "config")
_RECORDS = ("graph_module", "signature", "schema_version", "tensor_meta", "device")
_LISTS = ("module_call_graph", "input_specs", "output_specs")


def keep_unknown(new: dict[str, Any], old: object) -> dict[str, Any]:
    """The new record, with the old one's unknown fields added at every level that both have."""
    if not isinstance(old, dict):
        return new
    merged = dict(new)
    for key, before in old.items():
        value = new.get(key)
        if key not in new and key not in _KNOWN:
            merged[key] = before
        elif key in _RECORDS and isinstance(value, dict):
            merged[key] = keep_unknown(value, before)
        elif key in _MAPS and value and isinstance(before, dict):
            merged[key] = {
                name: keep_unknown(item, before.get(name)) for name, item in value.items()
            }
        elif key in _LISTS and value and isinstance(before, list) and len(before) == len(value):
            merged[key] = list(map(_entry, value, before))
    return merged


def _entry(new: dict[str, Any], old: Any) -> dict[str, Any]:
    if "fqn" in new or not isinstance(old, dict):
        return keep_unknown(new, old)
    return {kind: keep_unknown(spec, old.get(kind)) for kind, spec in new.items()}
