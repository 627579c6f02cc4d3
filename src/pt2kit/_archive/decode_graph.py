"""A wire graph to the IR's. Specs and metadata are decoded only when something asks for them."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeVar

from msgspec import Raw

from pt2kit._archive import limits, wire
from pt2kit._errors import damaged
from pt2kit._ir.graph.nodes import (
    Argument,
    Device,
    Graph,
    Node,
    Operand,
    Operator,
    Ref,
    Subgraph,
    TorchEnum,
    refs,
)
from pt2kit._ir.sizes import expressions
from pt2kit._ir.sizes.symbolic import InputProperty, Number, Term, leaves
from pt2kit._ir.spec import Spec

T = TypeVar("T")
_NON_FINITE = ("Infinity", "-Infinity", "NaN")
_DEVICE_TYPE = re.compile(r"[a-z][a-z0-9_]{0,31}")


class Metadata(Mapping[str, str]):
    __slots__ = ("_fields", "raw")

    def __init__(self, raw: Raw) -> None:
        self.raw = raw
        self._fields: dict[str, Raw] | None = None

    def _decoded(self) -> dict[str, Raw]:
        if self._fields is None:
            self._fields = wire.decode(self.raw, dict[str, Raw], "a node's metadata")
        return self._fields

    def __getitem__(self, key: str) -> str:
        return wire.decode(self._decoded()[key], str, "a node's metadata")

    def __iter__(self) -> Iterator[str]:
        return iter(self._decoded())

    def __len__(self) -> int:
        return len(self._decoded())


class Specs(Mapping[str, Spec]):
    def __init__(self, graph: wire.Graph) -> None:
        self._tables = {
            "tensor": graph.tensor_values,
            "int": graph.sym_int_values,
            "bool": graph.sym_bool_values,
            "float": graph.sym_float_values,
            "object": graph.custom_obj_values,
        }

    def __getitem__(self, name: str) -> Spec:
        for kind, table in self._tables.items():
            if name in table:
                return decode_spec(kind, bytes(table[name]))
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return (name for table in self._tables.values() for name in table)

    def __len__(self) -> int:
        return sum(map(len, self._tables.values()))


@lru_cache(maxsize=4096)
def decode_spec(kind: str, data: bytes) -> Spec:
    """The spec of one value of this kind, with the sizes that export saw as its `example`."""
    if kind == "object":
        return Spec(kind=kind, value=wire.decode(data, wire.CustomObject).class_fqn)
    if kind != "tensor":
        number = wire.decode(data, wire.Sym)
        return Spec(kind=kind, value=_term(number), example=(_hint(number),))
    meta = wire.decode(data, wire.TensorMeta, "a tensor's description")
    shape = tuple(map(_size, meta.sizes))
    layout = enum_name(wire.LAYOUTS, meta.layout, "layout")
    if layout == "strided" and len(meta.strides) != len(shape):
        raise damaged("a tensor's sizes and strides differ in number")
    return Spec(
        shape=shape,
        dtype=enum_name(wire.DTYPES, meta.dtype, "dtype"),
        stride=tuple(map(_size, meta.strides)),
        storage_offset=_size(meta.storage_offset),
        device=device_name(meta.device),
        requires_grad=meta.requires_grad,
        layout=layout,
        example=tuple(map(_hint, meta.sizes)),
    )


def enum_name(names: dict[int, str], number: int, what: str) -> str:
    if number not in names:
        raise wire.too_new(f"the {what} number {number}")
    return names[number]


def device_name(device: wire.Device) -> str:
    if not _DEVICE_TYPE.fullmatch(device.type):
        raise damaged(f"{device.type!r} is not a device")
    return device.type if device.index is None else f"{device.type}:{device.index}"


def decode_float(number: float | str) -> float:
    if isinstance(number, str) and number not in _NON_FINITE:
        raise damaged(f"{number!r} is not a number")
    return float(number)


def literal_number(number: wire.Sym | wire.SymArgument) -> Number:
    if number.as_int is not None:
        return number.as_int
    if number.as_float is not None:
        return decode_float(number.as_float)
    if number.as_bool is not None:
        return number.as_bool
    raise damaged("a number has no value")


def _term(number: wire.Sym) -> Term:
    if number.as_expr is None:
        return literal_number(number)
    term = expressions.parse(number.as_expr.expr_str)
    if any(isinstance(leaf, InputProperty) for leaf in leaves(term)):
        raise damaged(f"{number.as_expr.expr_str[:100]!r} is not a size")
    return term


def _size(number: wire.Sym) -> Term:
    term = _term(number)
    if isinstance(term, float | bool) or (isinstance(term, int) and not 0 <= term < 2**63):
        raise damaged(f"{term} is not a size")
    return term


def _hint(number: wire.Sym) -> Number | None:
    if number.as_expr is None:
        return literal_number(number)
    hint = next(iter((number.as_expr.hint or {}).values()), None)
    return decode_float(hint) if isinstance(hint, str) else hint


OPS_PREFIX = "torch.ops."
_POSITIONAL = {1: True, 2: False}
_Float: Any = float | str


def _symbolic(kind: str) -> Callable[[wire.SymArgument], Operand]:
    return lambda arg: literal_number(arg) if arg.as_name is None else Ref(arg.as_name, kind)


def _enum(kind: str, names: dict[int, str]) -> Callable[[int], TorchEnum]:
    return lambda number: TorchEnum(kind, enum_name(names, number, kind))


def _each(convert: Callable[[T], Operand]) -> Callable[[list[T]], Operand]:
    return lambda items: tuple(map(convert, items))


def _tensor(named: wire.Named) -> Ref:
    return Ref(named.name)


def _optional(union: wire.Union) -> Ref | None:
    return _tensor(wire.decode(union["as_tensor"], wire.Named)) if "as_tensor" in union else None


# Each variant's payload type, and what turns it into an operand.
_VARIANTS: dict[str, tuple[Any, Callable[[Any], Operand]]] = {
    "as_none": (Any, lambda _: None),
    "as_bool": (bool, bool),
    "as_int": (int, int),
    "as_float": (_Float, decode_float),
    "as_string": (str, str),
    "as_complex": (wire.Complex, lambda z: complex(decode_float(z.real), decode_float(z.imag))),
    "as_bools": (list[bool], tuple),
    "as_ints": (list[int], tuple),
    "as_floats": (list[_Float], _each(decode_float)),
    "as_strings": (list[str], tuple),
    "as_int_lists": (list[list[int]], _each(tuple)),
    "as_float_lists": (list[list[_Float]], _each(_each(decode_float))),
    "as_tensor": (wire.Named, _tensor),
    "as_tensors": (list[wire.Named], _each(_tensor)),
    "as_nested_tensors": (list[list[wire.Named]], _each(_each(_tensor))),
    "as_optional_tensor": (wire.Union, _optional),
    "as_optional_tensors": (list[wire.Union], _each(_optional)),
    "as_sym_int": (wire.SymArgument, _symbolic("int")),
    "as_sym_bool": (wire.SymArgument, _symbolic("bool")),
    "as_sym_float": (wire.SymArgument, _symbolic("float")),
    "as_sym_ints": (list[wire.SymArgument], _each(_symbolic("int"))),
    "as_sym_bools": (list[wire.SymArgument], _each(_symbolic("bool"))),
    "as_sym_floats": (list[wire.SymArgument], _each(_symbolic("float"))),
    "as_scalar_type": (int, _enum("dtype", wire.DTYPES)),
    "as_layout": (int, _enum("layout", wire.LAYOUTS)),
    "as_memory_format": (int, _enum("memory_format", wire.MEMORY_FORMATS)),
    "as_device": (wire.Device, lambda device: Device(device_name(device))),
    "as_operator": (str, lambda target: Operator(short_target(target))),
    "as_custom_obj": (wire.CustomObject, lambda named: Ref(named.name, "object")),
}


def short_target(target: str) -> str:
    """`aten.add.Tensor` for `torch.ops.aten.add.Tensor`. A function keeps its whole name."""
    short = target.removeprefix(OPS_PREFIX)
    if short.startswith(("torch.", "_operator.", "math.", "builtins.", "#")) == (short == target):
        return short
    return f"#{target}"  # Neither an operator nor a function, and so never taken for one.


class GraphDecoder:
    """Decodes one program's graphs. Operands repeat a lot, so each is decoded once."""

    def __init__(self) -> None:
        self._operands: dict[tuple[str, bytes], Operand] = {}
        self._targets: dict[str, str] = {}
        self._nodes = 0
        self._depth = 0

    def graph(self, graph: wire.Graph) -> Graph:
        self._nodes += len(graph.nodes)
        limits.enforce("the number of nodes", self._nodes, limits.NODES)
        inputs = self.operands(graph.inputs)
        nodes = tuple([self._node(node, position) for position, node in enumerate(graph.nodes)])
        for ref in refs(inputs):
            if (
                ref.kind == "tensor"
                and ref.name not in graph.tensor_values
                and "token" not in ref.name
            ):
                raise damaged(f"the graph's input {ref.name!r} has no description")
        outputs = self.operands(graph.outputs)
        return Graph(inputs, nodes, outputs, Specs(graph), graph.is_single_tensor_return)

    def operands(self, unions: list[wire.Union]) -> tuple[Operand, ...]:
        return tuple([self._operand(union)[1] for union in unions])

    def _node(self, node: wire.Node, position: int) -> Node:
        arguments = []
        for given in node.inputs:
            variant, value = self._operand(given.arg)
            positional = _POSITIONAL.get(given.kind or 0) if given.name else True
            arguments.append(Argument(given.name, value, positional, variant))
        target = self._targets.get(node.target)
        if target is None:
            target = self._targets[node.target] = short_target(node.target)
        return Node(
            target,
            tuple(arguments),
            self.operands(node.outputs),
            Metadata(node.metadata),
            node.name or "",
            node.is_hop_single_tensor_return,
            position,
        )

    def _operand(self, union: wire.Union) -> tuple[str, Operand]:
        if len(union) != 1:
            raise damaged(f"an argument has {len(union)} variants, not one")
        ((variant, raw),) = union.items()
        if variant not in _VARIANTS:
            return variant, self._nested(variant, raw)
        key = (variant, bytes(raw))
        if key not in self._operands:
            kind, convert = _VARIANTS[variant]
            self._operands[key] = convert(wire.decode(raw, kind, f"an argument ({variant})"))
        return variant, self._operands[key]

    def _nested(self, variant: str, raw: Raw) -> Operand:
        self._depth += 1
        limits.enforce("the nesting of subgraphs", self._depth, limits.NESTING)
        if variant == "as_graph":
            subgraph = wire.decode(raw, wire.Subgraph, "a subgraph")
            operand: Operand = Subgraph(subgraph.name, self.graph(subgraph.graph))
        elif variant == "as_string_to_argument":
            unions = wire.decode(raw, dict[str, wire.Union])
            operand = dict(zip(unions, self.operands(list(unions.values())), strict=True))
        else:
            raise wire.too_new(f"an argument of the kind {variant!r}")
        self._depth -= 1
        return operand
