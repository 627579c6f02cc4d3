"""The IR's graphs and specs to JSON values. Every expression is printed anew from its tree."""

import json
import math
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from pt2kit._archive import wire
from pt2kit._archive.decode_graph import OPS_PREFIX
from pt2kit._errors import InputError
from pt2kit._ir.graph.control import flat_results
from pt2kit._ir.graph.nodes import Device, Graph, Node, Operand, Operator, Ref, Subgraph, TorchEnum
from pt2kit._ir.sizes.symbolic import Expr, Number, Symbol, Term, evaluate
from pt2kit._ir.spec import Spec

Json = dict[str, Any]
_ENUMS = {
    "dtype": ("as_scalar_type", {name: number for number, name in wire.DTYPES.items()}),
    "layout": ("as_layout", {name: number for number, name in wire.LAYOUTS.items()}),
    "memory_format": ("as_memory_format", {n: number for number, n in wire.MEMORY_FORMATS.items()}),
}
_LITERALS: dict[type, str] = {bool: "as_bool", int: "as_int", float: "as_float", str: "as_string"}
_KINDS = {True: 1, False: 2, None: None}


class GraphEncoder:
    """`sizes` has the symbols' values at export, which stock torch takes as hints."""

    def __init__(self, sizes: Mapping[str, Number]) -> None:
        self._sizes = sizes
        self._metas: dict[Spec, Json] = {}
        self._classes: dict[str, str] = {}

    def graph(self, graph: Graph, original: Json | None = None) -> Json:
        """`original` is the graph's JSON as it was read, if it was."""
        tables: dict[str, Json] = {
            kind: {} for kind in ("tensor", "int", "bool", "float", "object")
        }
        for name, spec in graph.specs.items():
            if spec.kind == "tensor":
                tables["tensor"][name] = self.tensor_meta(spec)
            elif spec.kind == "object":
                self._classes[name] = spec.value
                tables["object"][name] = {"name": name, "class_fqn": spec.value}
            else:
                tables[spec.kind][name] = self._number(spec.value, *spec.example[:1])
        old_nodes = original.get("nodes", ()) if isinstance(original, dict) else ()
        encoded = {
            "inputs": [self.operand(value) for value in graph.inputs],
            "outputs": [self.operand(value) for value in graph.outputs],
            "nodes": None,
            "tensor_values": tables["tensor"],
            "sym_int_values": tables["int"],
            "sym_bool_values": tables["bool"],
            "is_single_tensor_return": graph.returns_bare_tensor,
            "custom_obj_values": tables["object"],
            "sym_float_values": tables["float"],
        }
        encoded = keep_unknown(encoded, original)
        encoded["nodes"] = [
            self._node(
                node, old_nodes[node.position] if 0 <= node.position < len(old_nodes) else None
            )
            for node in graph.nodes
        ]
        return encoded

    def _node(self, node: Node, original: Json | None) -> Json:
        """`original` is the node as its file had it. It has the fields that we don't know."""
        original = (
            original if original and original.get("target") == full_target(node.target) else {}
        )
        old_inputs = original.get("inputs", [])
        inputs = []
        for position, argument in enumerate(node.arguments):
            value, old = argument.value, old_inputs[position] if position < len(old_inputs) else {}
            entry: Json = {"name": argument.name, "arg": None, "kind": _KINDS[argument.positional]}
            entry = keep_unknown(entry, old)
            if isinstance(value, Subgraph):
                inner = self.graph(value.graph, old.get("arg", {}).get("as_graph", {}).get("graph"))
                entry["arg"] = {"as_graph": {"name": value.name, "graph": inner}}
            else:
                entry["arg"] = self.operand(value, argument.variant)
            inputs.append(entry)
        results, is_bare = node.results, node.returns_bare_tensor
        if node.subgraphs and is_bare is None:  # Before torch 2.7, one result came as a list.
            results, is_bare = flat_results(node), node.subgraphs[-1].graph.returns_bare_tensor
        encoded = {
            "target": full_target(node.target),
            "inputs": None,
            "outputs": [self.operand(result) for result in results],
            "metadata": dict(node.metadata),
            "is_hop_single_tensor_return": is_bare,
            "name": node.name or None,
        }
        return keep_unknown(encoded, original) | {"inputs": inputs}

    def operand(self, operand: Operand, variant: str = "") -> Json:
        """`variant` is the tag that it had, which decides where the value alone can't."""
        match operand:
            case None:
                return {"as_none": True}
            case Ref(name, "tensor"):
                return {"as_tensor": {"name": name}}
            case Ref(name, "object"):
                return {"as_custom_obj": {"name": name, "class_fqn": self._classes.get(name, "")}}
            case Ref(name, kind):
                return {f"as_sym_{kind}": {"as_name": name}}
            case TorchEnum(kind, name):
                return {_ENUMS[kind][0]: enum_number(kind, name)}
            case Device(name):
                return {"as_device": _device(name)}
            case Operator(target):
                return {"as_operator": full_target(target)}
            case complex():
                return {"as_complex": {"real": _float(operand.real), "imag": _float(operand.imag)}}
            case dict():
                return {"as_string_to_argument": {k: self.operand(v) for k, v in operand.items()}}
            case tuple():
                return self._list(operand, variant)
        return {_LITERALS[type(operand)]: _float(operand) if type(operand) is float else operand}

    def _list(self, items: tuple[Operand, ...], variant: str) -> Json:
        unions = [self.operand(item) for item in items]
        tags = {tag for union in unions for tag in union}
        symbolic = next((tag for tag in tags if tag.startswith("as_sym_")), None)
        if not variant or (symbolic and not variant.startswith("as_sym_")):
            tag = symbolic or (
                "as_optional_tensor" if "as_none" in tags else min(tags, default="as_tensor")
            )
            variant = tag + "s"
        if variant == "as_optional_tensors":
            return {variant: unions}
        payloads = [next(iter(union.values())) for union in unions]
        if variant.startswith("as_sym_"):
            pairs = zip(items, payloads, unions, strict=True)
            return {
                variant: [name if type(item) is Ref else literal for item, name, literal in pairs]
            }
        return {variant: payloads}

    def tensor_meta(self, spec: Spec) -> Json:
        if spec not in self._metas:
            hints = spec.example or (None,) * len(spec.shape)
            self._metas[spec] = {
                "dtype": enum_number("dtype", spec.dtype),
                "sizes": [self._number(*pair) for pair in zip(spec.shape, hints, strict=True)],
                "requires_grad": spec.requires_grad,
                "device": _device(spec.device),
                "strides": [self._number(step) for step in spec.stride],
                "storage_offset": self._number(spec.storage_offset),
                "layout": enum_number("layout", spec.layout),
            }
        return self._metas[spec]

    def _number(self, term: Term, hint: Number | None = None) -> Json:
        if isinstance(term, int | float):
            return self.operand(term)
        value = evaluate(term, self._sizes) if hint is None else hint
        known = self.operand(value) if isinstance(value, int | float) else None
        return {"as_expr": {"expr_str": srepr(term), "hint": known}}


def srepr(term: Term) -> str:
    match term:
        case bool():
            return str(term).lower()
        case int():
            return f"Integer({term})"
        case float() if math.isfinite(term):
            return f"Float('{term!r}', precision=53)"
        case Symbol(name, assumptions):
            usual = {"s": "positive=True, integer=True", "u": "integer=True"}.get(
                name[0], "real=True"
            )
            return f"Symbol('{name}', {', '.join(f'{k}={v}' for k, v in assumptions) or usual})"
        case Expr("Div", (left, right)):
            return srepr(Expr("Mul", (left, Expr("Pow", (right, -1)))))
        case Expr(op, args):
            return f"{op}({', '.join(map(srepr, args))})"
    return str(term).replace("inf", "oo")


def full_target(target: str) -> str:
    is_function = target.startswith(("torch.", "_operator.", "math.", "builtins.", "#"))
    return target if is_function else OPS_PREFIX + target


def enum_number(kind: str, name: str) -> int:
    if name not in _ENUMS[kind][1]:
        raise InputError(
            f"the .pt2 format has no {kind} {name}", "Store it as another, and view it."
        )
    return _ENUMS[kind][1][name]


def _device(name: str) -> Json:
    kind, _, index = name.partition(":")
    return {"type": kind, "index": int(index) if index else None}


def _float(number: float) -> float | str:
    return number if math.isfinite(number) else json.dumps(number)


# The fields that a newer torch wrote, and we don't know, are carried into what we write.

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


def keep_unknown(new: Json, old: object) -> Json:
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


def _entry(new: Json, old: object) -> Json:
    if "fqn" in new or not isinstance(old, dict):
        return keep_unknown(new, old)
    return {kind: keep_unknown(spec, old.get(kind)) for kind, spec in new.items()}
