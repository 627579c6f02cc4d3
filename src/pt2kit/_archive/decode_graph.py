"""A wire graph to the IR's."""

from collections.abc import Callable
from typing import Any

from msgspec import Raw

from pt2kit._archive import limits, wire
from pt2kit._archive.part_archive_decode_values import Metadata
from pt2kit._archive.part_archive_decode_values import Specs
from pt2kit._archive.part_archive_decode_values import decode_float
from pt2kit._archive.part_archive_decode_values import device_name
from pt2kit._archive.part_archive_decode_values import enum_name
from pt2kit._archive.part_archive_decode_values import literal_number
from pt2kit._errors import damaged
from pt2kit._ir.graph.nodes import Argument
from pt2kit._ir.graph.nodes import Device
from pt2kit._ir.graph.nodes import Graph
from pt2kit._ir.graph.nodes import Node
from pt2kit._ir.graph.nodes import Operand
from pt2kit._ir.graph.nodes import Operator
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.graph.nodes import Subgraph
from pt2kit._ir.graph.nodes import TorchEnum
from pt2kit._ir.graph.nodes import refs

OPS_PREFIX = "torch.ops."
_POSITIONAL = {1: True, 2: False}
_Float: Any = float | str


def _symbolic(kind: str) -> Callable[[wire.SymArgument], Operand]:
    return lambda arg: literal_number(arg) if arg.as_name is None else Ref(arg.as_name, kind)


def _enum(kind: str, names: dict[int, str]) -> Callable[[int], TorchEnum]:
    return lambda number: TorchEnum(kind, enum_name(names, number, kind))


def _each(convert: Callable[[Any], Operand]) -> Callable[[list[Any]], Operand]:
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
