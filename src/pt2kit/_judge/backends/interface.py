"""An artefact's interface: its flat inputs and outputs, their precision, and its modules."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct, structs

from pt2kit._edit.portability import plain_tree, with_plain_outputs
from pt2kit._edit.rebuild import map_graph
from pt2kit._ir.graph.nodes import Node, Operand, Ref
from pt2kit._ir.program import Binding, Program
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.sizes.symbolic import Symbol
from pt2kit._ir.spec import Spec, contiguous_spec
from pt2kit._ir.tree import LEAF, dict_of, tuple_of
from pt2kit._ir.weights import RESULT_ROLES, Role
from pt2kit._report.analysis.precision import Precision, joined


class Interface(Struct, frozen=True, kw_only=True):
    """Inputs and outputs are in order. With `is_named`, the file gives them names and shapes.

    `is_ours` means that `lower` wrote it, where that matters: it then takes the standard layout.
    """

    inputs: dict[str, Spec] = {}
    outputs: dict[str, Precision] = {}
    is_named: bool = False
    is_ours: bool = False


def input_spec(name: str, dtype: str, sizes: Sequence[int | str | None]) -> Spec:
    """A size is a number, or else dynamic. Dynamic ones of the same name are equal."""
    shape = (
        size if isinstance(size, int) else Symbol(size or f"{name}_{axis}")
        for axis, size in enumerate(sizes)
    )
    return Spec(shape=tuple(shape), dtype=dtype)


def propagated(
    nodes: Iterable[tuple[Iterable[str], Iterable[str], Precision]],
) -> dict[str, Precision]:
    """Each value's precision. A node is what it reads, what it defines, and its own precision."""
    found: dict[str, Precision] = {}
    for reads, defines, own in nodes:
        whole = joined([own, *(found[name] for name in reads if name in found)])
        found.update(dict.fromkeys(defines, whole))
    return found


class ScopeOutput(Struct, frozen=True, kw_only=True):
    """`modules` are the paths of those that it leaves, deepest first.

    `sources` names the other such values that it is computed from, and `weights` all that its own
    node reads, among which are the weights under their names in the model.
    """

    name: str
    modules: tuple[str, ...]
    value: Any
    sources: tuple[str, ...]
    weights: tuple[str, ...]


def with_plain_containers(program: Program) -> Program:
    """With dicts and tuples for all containers, so that another process needs no class."""
    return dataclasses.replace(with_plain_outputs(program), in_tree=plain_tree(program.in_tree))


def flattened(program: Program) -> Program:
    """With flat inputs and outputs, less the constants, which each converter treats its own way."""
    inputs = _without_constants(program.input_bindings, program.graph.inputs)
    outputs = _without_constants(program.output_bindings, program.graph.outputs)
    given = [binding.target for binding, _ in inputs if binding.role is Role.USER_INPUT]
    returned = sum(binding.role in RESULT_ROLES for binding, _ in outputs)
    samples = program.read_samples()
    if samples is not None:
        pairs = zip(samples, program.user_inputs.values(), strict=True)
        samples = tuple(sample for sample, value in pairs if isinstance(value, Ref))
    return dataclasses.replace(
        program,
        graph=structs.replace(
            program.graph,
            inputs=tuple(value for _, value in inputs),
            outputs=tuple(value for _, value in outputs),
        ),
        input_bindings=tuple(binding for binding, _ in inputs),
        output_bindings=tuple(binding for binding, _ in outputs),
        in_tree=tuple_of(tuple_of(*[LEAF] * len(given)), dict_of({})),
        out_tree=tuple_of(*[LEAF] * returned),
        argument_names=tuple(given),
        output_names={},
        guards=(),  # They name inputs by their old places, and no artefact checks them.
        modules=dict.fromkeys(program.modules),
        read_samples=lambda: samples,
    )


def oddly_laid_out(program: Program) -> list[str]:
    """The inputs whose examples weren't contiguous."""
    sizes = Constraints.of(program).example_sizes()
    dense = (p for p in program.inputs if p.spec.kind == "tensor" and p.spec.layout == "strided")
    return [port.name for port in dense if port.spec.at(sizes).memory_format != "contiguous"]


def in_standard_layout(program: Program) -> Program:
    """With contiguous inputs, whatever the examples were, and with no node that needs a layout.

    A converter traces the program again, and may then lay a value out differently. A `reshape` is
    the same view wherever that is possible, and else a copy.
    """
    specs = dict(program.graph.specs)
    for name in oddly_laid_out(program):
        given = program.user_inputs[name].name
        spec = specs[given]
        specs[given] = contiguous_spec(spec.shape, spec.dtype, spec.device, spec.example)

    def reshaping(node: Node) -> Node:
        if node.target != "aten.view.default":
            return node
        tensor, size = node.arguments
        arguments = (tensor, structs.replace(size, name="shape"))
        return structs.replace(node, target="aten.reshape.default", arguments=arguments)

    graph = map_graph(structs.replace(program.graph, specs=specs), reshaping)
    return dataclasses.replace(program, graph=graph)


def variable_names(ports: dict[str, Operand]) -> tuple[str, ...]:
    """The names of the inputs or outputs that `flattened` keeps."""
    return tuple(name for name, value in ports.items() if isinstance(value, Ref))


def _without_constants(
    bindings: tuple[Binding, ...], values: tuple[Operand, ...]
) -> list[tuple[Binding, Operand]]:
    return [pair for pair in zip(bindings, values, strict=True) if isinstance(pair[1], Ref)]
