"""Gives a piece inputs and outputs of the plain sort that every back end takes."""

import dataclasses
import math
from typing import Any

from msgspec import structs

from pt2kit._edit.part_edit_mapping import map_operands
from pt2kit._edit.part_edit_naming import free_name
from pt2kit._ir.graph.nodes import Argument
from pt2kit._ir.graph.nodes import Node
from pt2kit._ir.graph.nodes import Operand
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program
from pt2kit._ir.spec import Spec
from pt2kit._ir.sizes.symbolic import Expr
from pt2kit._ir.sizes.symbolic import Term
from pt2kit._runtime.executor.plan import memory_of

_REAL_PARTS = {"complex64": "float32", "complex128": "float64"}


def with_plain_edges(program: Program) -> Program:
    return _with_real_outputs(_insulated(program))


def _insulated(program: Program) -> Program:
    """The program with contiguous inputs, and a copy in place of each that it writes to."""
    graph, memory = program.graph, memory_of(program)
    specs = dict(graph.specs)
    copies: dict[Operand, Ref] = {}
    clones = []
    for given in program.user_inputs.values():
        spec = graph.spec_of(given)
        if spec.kind != "tensor" or spec.layout != "strided":
            continue
        spec = specs[given.name] = _contiguous(spec.shape, spec.dtype, spec.device, spec.example)
        if memory.writers(given.name):
            copy = copies[given] = Ref(free_name(f"{given.name}_copy", specs))
            specs[copy.name] = spec
            clones.append(Node("aten.clone.default", (Argument("self", given),), (copy,), {}))

    def redirect(operand: Operand) -> Operand:
        return copies.get(operand, operand) if isinstance(operand, Ref) else operand

    nodes = (*clones, *(map_operands(node, redirect) for node in graph.nodes))
    return dataclasses.replace(program, graph=structs.replace(graph, nodes=nodes, specs=specs))


def _with_real_outputs(program: Program) -> Program:
    """A back end that computes with complex numbers may still be unable to return them."""
    graph = program.graph
    specs, nodes, outputs = dict(graph.specs), list(graph.nodes), []
    for output in graph.outputs:
        spec = graph.spec_of(output)
        if spec.dtype in _REAL_PARTS:
            real = Ref(free_name(f"{output.name}_real", specs))
            example = (*spec.example, 2) if spec.example else ()
            dtype = _REAL_PARTS[spec.dtype]
            specs[real.name] = _contiguous((*spec.shape, 2), dtype, spec.device, example)
            nodes.append(
                Node("aten.view_as_real.default", (Argument("self", output),), (real,), {})
            )
            output = real
        outputs.append(output)
    graph = structs.replace(graph, nodes=tuple(nodes), outputs=tuple(outputs), specs=specs)
    return dataclasses.replace(program, graph=graph)


def _contiguous(shape: tuple[Term, ...], dtype: str, device: str, example: tuple[Any, ...]) -> Spec:
    strides = tuple(_product(shape[axis + 1 :]) for axis in range(len(shape)))
    return Spec(shape=shape, dtype=dtype, stride=strides, device=device, example=example)


def _product(sizes: tuple[Term, ...]) -> Term:
    known = math.prod(max(size, 1) for size in sizes if isinstance(size, int))
    unknown = [size for size in sizes if not isinstance(size, int)]
    return Expr("Mul", (known, *unknown)) if unknown else known
