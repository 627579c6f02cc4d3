"""A program's JSON, from any release, with its weights, to a Program."""

import json
import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import msgspec
from msgspec import structs

from pt2kit._archive import wire
from pt2kit._archive.decode_graph import GraphDecoder
from pt2kit._archive.trees import decode_tree
from pt2kit._errors import ArchiveError, damaged
from pt2kit._ir.allocation import paused_collection
from pt2kit._ir.graph.nodes import Graph, Operand, Ref
from pt2kit._ir.graph.validate import validate
from pt2kit._ir.program import Binding, ModuleSignature, Origin, Program
from pt2kit._ir.tree import Tree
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


def _normalised(item: object) -> object:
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
    if isinstance(target := fields.get("target"), str):
        fields["target"] = _TARGETS.get(target, target)
    return fields
