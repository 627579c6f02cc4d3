"""A program's JSON, with its weights, to a Program."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from msgspec import structs

from pt2kit._archive import wire
from pt2kit._archive.decode_graph import GraphDecoder
from pt2kit._archive.trees import decode_tree
from pt2kit._archive.part_archive_upgrade import read_document
from pt2kit._errors import damaged
from pt2kit._ir.allocation import paused_collection
from pt2kit._ir.graph.nodes import Graph
from pt2kit._ir.graph.nodes import Operand
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Binding, ModuleSignature, Origin, Program
from pt2kit._ir.tree import Tree
from pt2kit._ir.graph.validate import validate
from pt2kit._ir.weights import WEIGHT_ROLES, Role, Weight

# Each kind of spec: its role, and the field that names what it stands for.
INPUT_KINDS = {
    "user_input": (Role.USER_INPUT, ""),
    "constant_input": (Role.USER_INPUT, "name"),
    "parameter": (Role.PARAMETER, "parameter_name"),
    "buffer": (Role.BUFFER, "buffer_name"),
    "tensor_constant": (Role.CONSTANT, "tensor_constant_name"),
    "custom_obj": (Role.CUSTOM_OBJECT, "custom_obj_name"),
    "token": (Role.TOKEN, ""),
}
OUTPUT_KINDS = {
    "user_output": (Role.USER_OUTPUT, ""),
    "loss_output": (Role.LOSS, ""),
    "buffer_mutation": (Role.BUFFER_MUTATION, "buffer_name"),
    "parameter_mutation": (Role.PARAMETER_MUTATION, "parameter_name"),
    "user_input_mutation": (Role.USER_INPUT_MUTATION, "user_input_name"),
    "gradient_to_parameter": (Role.GRADIENT_TO_PARAMETER, "parameter_name"),
    "gradient_to_user_input": (Role.GRADIENT_TO_USER_INPUT, "user_input_name"),
    "token": (Role.TOKEN, ""),
}
SampleReader = Callable[[Tree], tuple[Any, ...] | None]


def decode_program(
    name: str,
    data: bytes,
    read_weights: Callable[[], Mapping[str, Weight]],
    read_samples: SampleReader,
    origin: Origin,
) -> Program:
    """A validated program from its JSON. The weights are read now, and the samples on demand."""
    with paused_collection():
        document, data = read_document(data)
        module = document.graph_module
        decoder = GraphDecoder()
        graph = decoder.graph(module.graph)
        inputs = _bindings(module.signature.input_specs, graph.inputs, INPUT_KINDS)
        modules = _modules(module, decoder)
        root = modules.pop("", None)
        if root is None:
            raise damaged("the structure of the inputs and outputs is missing")
        version = document.schema_version
        return validate(
            Program(
                name=name,
                graph=graph,
                input_bindings=inputs,
                output_bindings=_bindings(
                    module.signature.output_specs, graph.outputs, OUTPUT_KINDS
                ),
                weights=MappingProxyType(_with_roles(read_weights(), inputs, graph)),
                in_tree=root.in_tree,
                out_tree=root.out_tree,
                argument_names=root.argument_names,
                output_names={},
                ranges={
                    key: (_bound(bounds.min_val), _bound(bounds.max_val))
                    for key, bounds in document.range_constraints.items()
                },
                guards=tuple(document.guards_code),
                modules=modules,
                read_samples=lambda: read_samples(root.in_tree),
                origin=structs.replace(
                    origin,
                    torch_version=document.torch_version,
                    schema=(version.major, version.minor),
                    verifiers=tuple(document.verifiers),
                    opsets=document.opset_version,
                    metadata=module.metadata,
                    documents={**origin.documents, "program": data},
                ),
            )
        )


def _bound(bound: int | str | None) -> int | None:
    return bound if isinstance(bound, int) else None


def _bindings(
    specs: list[dict[str, wire.PortSpec]],
    values: tuple[Operand, ...],
    kinds: dict[str, tuple[Role, str]],
) -> tuple[Binding, ...]:
    if len(specs) != len(values):
        raise damaged("the signature doesn't match the graph's inputs and outputs")
    bindings: list[Binding] = []
    for union, value in zip(specs, values, strict=True):
        if len(union) != 1 or not union.keys() <= kinds.keys():
            raise wire.too_new(f"an input or output of the kind {list(union)}")
        ((kind, spec),) = union.items()
        role, field = kinds[kind]
        own_name = value.name if isinstance(value, Ref) else f"arg{len(bindings)}"
        bindings.append(Binding(role, (field and getattr(spec, field)) or own_name))
    return tuple(bindings)


def _modules(module: wire.GraphModule, decoder: GraphDecoder) -> dict[str, ModuleSignature | None]:
    fields = {name: entry.field_names for name, entry in module.treespec_namedtuple_fields.items()}

    def signature(call: wire.CallSignature) -> ModuleSignature:
        return ModuleSignature(
            decoder.operands(call.inputs),
            decoder.operands(call.outputs),
            decode_tree(call.in_spec, fields),
            decode_tree(call.out_spec, fields),
            None if call.forward_arg_names is None else tuple(call.forward_arg_names),
        )

    return {
        entry.fqn: signature(entry.signature) if entry.signature else None
        for entry in module.module_call_graph
    }


def _with_roles(
    weights: Mapping[str, Weight], inputs: tuple[Binding, ...], graph: Graph
) -> dict[str, Weight]:
    """The signature has the last word on roles: a non-persistent buffer is stored as a constant."""
    result = dict(weights)
    for binding, value in zip(inputs, graph.inputs, strict=True):
        weight = result.get(binding.target) if binding.role in WEIGHT_ROLES else None
        if weight is None:
            continue
        if weight.role is not binding.role:
            weight = result[binding.target] = structs.replace(weight, role=binding.role)
        spec = graph.spec_of(value)
        if weight.spec.kind == "object" and spec.kind == "tensor":
            result[binding.target] = structs.replace(weight, spec=spec)
        elif spec.kind == "tensor" and spec.is_static and spec.shape != weight.spec.shape:
            raise damaged(
                f"the weight {binding.target!r} is {weight.spec}, but the graph has {spec}"
            )
    return result
