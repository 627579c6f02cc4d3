"""A program to its JSON document, in the current schema."""

import re
from typing import Any

import msgspec

from pt2kit._archive import wire
from pt2kit._archive.decode_program import INPUT_KINDS, OUTPUT_KINDS
from pt2kit._archive.encode_graph import GraphEncoder, Json, keep_unknown
from pt2kit._archive.trees import encode_tree
from pt2kit._errors import InputError
from pt2kit._ir.graph.nodes import Operand, Ref
from pt2kit._ir.program import Binding, ModuleSignature, Program
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.sizes.symbolic import InputProperty, leaves, substitute, to_python
from pt2kit._ir.tree import BUILT_IN, NAMED_TUPLE, literal_key
from pt2kit._ir.weights import Role

# One line, with neither a comment nor an attribute of an input.
_PLAIN_GUARD = re.compile(
    r"(?!.*\]\.(?!size\(|stride\(|storage_offset\())[\w .,:()\[\]'+*/%<>=!&|^-]*", re.ASCII
)


def original(program: Program, document: str) -> Json:
    """One of the JSON documents that the program was read from, or an empty one."""
    data = program.origin.documents.get(document)
    return wire.decode(data, dict[str, Any]) if data else {}


def encode_program(program: Program) -> bytes:
    """The program as torch's JSON document, with any fields from a newer release kept."""
    origin, graph, old = program.origin, program.graph, original(program, "program")
    encoder = GraphEncoder(Constraints.of(program).example_sizes())
    encoded_graph = encoder.graph(graph, old.get("graph_module", {}).get("graph"))
    root = ModuleSignature((), (), program.in_tree, program.out_tree, program.argument_names)
    signatures = {"": root, **program.modules}
    trees = [
        t for s in signatures.values() if s for side in (s.in_tree, s.out_tree) for t in side.walk()
    ]
    for tree in trees:
        is_named = tree.type in BUILT_IN - {NAMED_TUPLE} or tree.context is not None
        if tree.type and not is_named:
            kind = tree.native[1] if tree.type == NAMED_TUPLE else tree.type
            raise InputError(
                f"the container {getattr(kind, '__name__', kind)!r} has no serialised name",
                "Register it with a serialized_type_name, or for an output use plain_outputs=True.",
            )
    inputs = zip(program.input_bindings, graph.inputs, strict=True)
    outputs = zip(program.output_bindings, graph.outputs, strict=True)
    major, minor = max(wire.SCHEMA, origin.schema)
    document = {
        "graph_module": {
            "graph": encoded_graph,
            "signature": {
                "input_specs": [_port(program, encoder, *pair, INPUT_KINDS) for pair in inputs],
                "output_specs": [_port(program, encoder, *pair, OUTPUT_KINDS) for pair in outputs],
            },
            "module_call_graph": [
                {"fqn": path, "signature": signature and _call(encoder, signature)}
                for path, signature in signatures.items()
            ],
            "metadata": dict(origin.metadata),
            "treespec_namedtuple_fields": {
                t.context: {"field_names": t.keys}
                for t in trees
                if t.type == NAMED_TUPLE and t.keys
            },
        },
        "opset_version": dict(origin.opsets),
        "range_constraints": {
            key: {"min_val": low, "max_val": high} for key, (low, high) in program.ranges.items()
        },
        "schema_version": {"major": major, "minor": minor},
        "verifiers": origin.verifiers or ("ATEN",),
        "torch_version": origin.torch_version,
        "guards_code": _guards(program),
    }
    return msgspec.json.encode(keep_unknown(document, old))


def _guards(program: Program) -> list[str]:
    """Stock finds a guard's inputs by their place in the sample inputs, as we write those."""
    constraints, paths = Constraints.of(program), program.input_paths

    def placed(leaf: InputProperty) -> InputProperty:
        path = literal_key(paths[constraints.position(leaf)])
        return InputProperty(path, leaf.kind, leaf.axis)

    guards = []
    for text, guard in zip(program.guards, constraints.guards, strict=True):
        constraints.over_symbols(guard)
        in_place = all(
            isinstance(leaf, InputProperty) and placed(leaf) == leaf for leaf in leaves(guard)
        )
        is_kept = in_place and _PLAIN_GUARD.fullmatch(text)
        guards.append(text if is_kept else to_python(substitute(guard, placed)))
    return guards


def _port(
    program: Program,
    encoder: GraphEncoder,
    binding: Binding,
    value: Operand,
    kinds: dict[str, tuple[Role, str]],
) -> Json:
    """One entry of the signature. `kinds` gives each tag's role, and the field for its target."""
    if binding.role is Role.USER_INPUT and not isinstance(value, Ref):
        return {"constant_input": {"name": binding.target, "value": encoder.operand(value)}}
    kind, field = next(
        (kind, field) for kind, (role, field) in kinds.items() if role is binding.role
    )
    argument = encoder.operand(value)
    is_union = binding.role in (Role.USER_INPUT, Role.USER_OUTPUT)
    spec = {"arg": argument if is_union else next(iter(argument.values()))}
    if field:
        spec[field] = binding.target
    if binding.role is Role.BUFFER:
        spec["persistent"] = program.weights[binding.target].persistent
    return {kind: spec}


def _call(encoder: GraphEncoder, signature: ModuleSignature) -> Json:
    return {
        "inputs": [encoder.operand(value) for value in signature.inputs],
        "outputs": [encoder.operand(value) for value in signature.outputs],
        "in_spec": encode_tree(signature.in_tree),
        "out_spec": encode_tree(signature.out_tree),
        "forward_arg_names": signature.argument_names,
    }
