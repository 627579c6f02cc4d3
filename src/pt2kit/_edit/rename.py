"""New names for inputs, outputs and values."""

import dataclasses
from collections.abc import Mapping

from msgspec import structs

from pt2kit._edit.rebuild import check_name, displaced, is_valid_name, map_operands, map_signatures
from pt2kit._errors import InputError, NotFoundError, did_you_mean, listing
from pt2kit._ir import tree as trees
from pt2kit._ir.calls.call_records import carry_records
from pt2kit._ir.graph.nodes import Node, Operand, Ref, Subgraph, map_leaves
from pt2kit._ir.graph.validate import validate_edit
from pt2kit._ir.program import Binding, Program
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.tree import Key, Tree
from pt2kit._ir.weights import Role

_NAMING_INPUTS = (
    Role.USER_INPUT,
    Role.USER_INPUT_MUTATION,
    Role.GRADIENT_TO_USER_INPUT,
    Role.TOKEN,
)


def names_like(program: Program, reference: Program) -> dict[str, str]:
    """What gives the program the reference's input names."""
    own, theirs = list(program.user_inputs), list(reference.user_inputs)
    if len(own) != len(theirs):
        raise InputError(
            f"the programs differ in their number of inputs: {len(own)} and {len(theirs)}",
            f"One takes {listing(own)}, and the other {listing(theirs)}.",
        )
    return {f"input:{old}": new for old, new in zip(own, theirs, strict=True)}


def rename_with_moves(program: Program, names: Mapping[str, str]) -> tuple[Program, dict[str, str]]:
    """The renamed program, and the names that had to make way, as `{old: new}`.

    1. Sort the wishes into graph values, arguments of `forward`, and outputs.
    2. Carry an output's new name over to the value behind it, where that is a valid name.
    3. Move whatever holds a wanted name. An argument that is one value follows that value.
    4. Make guards name inputs by position, so that they survive, and then rename.
    """
    program = _with_argument_names(program)
    inputs = {
        name: b.target for name, b in zip(program.user_inputs, _user_bindings(program), strict=True)
    }
    values: dict[str, str] = {}
    arguments: dict[str, str] = {}
    outputs: dict[str, str] = {}
    for text, new in names.items():
        kind, old = meaning_of(program, str(text))
        if kind == "output":
            outputs[old] = new
            continue
        check_name(new)
        if kind != "argument":
            values[inputs[old] if kind == "input" else old] = new
        arguments |= {old: new} if kind == "argument" else {}
    for old, new in outputs.items():
        value = program.user_outputs[old]
        is_made = isinstance(value, Ref) and value not in program.graph.inputs
        if is_made and is_valid_name(new) and new not in values.values():
            values.setdefault(value.name, new)
    whole = {
        inputs[n]: n for n, path in zip(inputs, program.input_paths, strict=True) if len(path) == 1
    }
    nested = [str(name) for name, tree in program.arguments.items() if tree.type]
    moves = displaced((*_graph_names(program), *nested), values | arguments)
    values |= moves
    arguments |= {whole[old]: new for old, new in values.items() if old in whole}
    arguments |= {old: new for old, new in moves.items() if old in nested}
    output_moves = displaced(program.user_outputs, outputs)
    program = dataclasses.replace(program, guards=Constraints.of(program).guards_by_position())
    program = _rename_arguments(_rename_values(program, values), arguments)
    return validate_edit(_rename_outputs(program, outputs | output_moves)), moves | output_moves


def _user_bindings(program: Program) -> list[Binding]:
    return [binding for binding in program.input_bindings if binding.role is Role.USER_INPUT]


def _with_argument_names(program: Program) -> Program:
    """Files from before torch 2.6 don't name `forward`'s arguments."""
    if all(isinstance(name, str) for name in program.arguments):
        return program
    alone = {
        path[0]: name
        for name, path in zip(program.user_inputs, program.input_paths, strict=True)
        if len(path) == 1
    }
    names = (
        key if isinstance(key, str) else alone.get(key, f"arg_{key}") for key in program.arguments
    )
    return dataclasses.replace(program, argument_names=tuple(names))


def _graph_names(program: Program) -> list[str]:
    nodes = program.graph.nodes
    return [
        *program.flow.root.names,
        *(binding.target for binding in _user_bindings(program)),
        *(node.name for node in nodes if node.name),
        *(subgraph.name for node in nodes for subgraph in node.subgraphs),
    ]


def meaning_of(program: Program, text: str) -> tuple[str, str]:
    """The kind and the bare name of what is to be renamed. With no prefix, inputs come first."""
    tables = {
        "input": list(program.user_inputs),
        "argument": list(map(str, program.arguments)),
        "output": list(program.user_outputs),
        "value": list(program.flow.root.names),
    }
    prefixes = {
        "input:": ("input", "argument"),
        "output:": ("output",),
        "%": ("value",),
        "": tuple(tables),
    }
    prefix = next(prefix for prefix in prefixes if text.startswith(prefix))
    name = text.removeprefix(prefix)
    for kind in prefixes[prefix]:
        if name in tables[kind]:
            return kind, name
    if name in program.flow.synonyms:
        raise InputError(f"can't rename {text!r}, which lies inside a subgraph")
    choices = (prefix + choice for kind in prefixes[prefix] for choice in tables[kind])
    raise NotFoundError(
        f"the program has nothing named {text!r}",
        f"{did_you_mean(text, choices)}It takes {listing(tables['input'])} and "
        f"gives {listing(tables['output'])}.",
    )


def _rename_values(program: Program, names: Mapping[str, str]) -> Program:
    """Rename values of the root graph, wherever the graph and the signatures mention them."""

    def change(operand: Operand) -> Operand:
        if isinstance(operand, Ref | Subgraph):
            return structs.replace(operand, name=names.get(operand.name, operand.name))
        return operand

    def change_node(node: Node) -> Node:
        return structs.replace(map_operands(node, change), name=names.get(node.name, node.name))

    def change_binding(binding: Binding) -> Binding:
        is_value = binding.role in _NAMING_INPUTS
        return (
            Binding(binding.role, names.get(binding.target, binding.target))
            if is_value
            else binding
        )

    graph = program.graph
    renamed = dataclasses.replace(
        program,
        graph=structs.replace(
            graph,
            inputs=map_leaves(graph.inputs, change),
            nodes=tuple(map(change_node, graph.nodes)),
            outputs=map_leaves(graph.outputs, change),
            specs={names.get(name, name): spec for name, spec in graph.specs.items()},
        ),
        input_bindings=tuple(map(change_binding, program.input_bindings)),
        output_bindings=tuple(map(change_binding, program.output_bindings)),
        modules=map_signatures(program, change),
    )

    def in_flow(name: str) -> str:
        """A value inside a block has the block's name before its own."""
        first, slash, rest = name.partition("/")
        return names.get(first, first) + slash + rest

    return carry_records(program, renamed, in_flow)


def _rename_arguments(program: Program, names: Mapping[str, str]) -> Program:
    if not names:
        return program
    positional, keywords = program.in_tree.children
    keywords = structs.replace(
        keywords, keys=tuple(names.get(key, key) for key in keywords.keys or ())
    )
    return dataclasses.replace(
        program,
        in_tree=trees.tuple_of(positional, keywords),
        argument_names=tuple(names.get(name, name) for name in program.arguments),
    )


def _rename_outputs(program: Program, names: Mapping[str, str]) -> Program:
    """An output that is a key of the result gets a new key. Any other keeps its place."""
    for new in names.values():
        if not isinstance(new, str) or not new:
            raise InputError(f"{new!r} can't name an output")
    tree = program.out_tree
    wanted = [names.get(name, name) for name in program.user_outputs]
    paths = zip(program.user_outputs, tree.paths(), strict=True)
    keys: dict[Key, str] = {
        path[0]: names[old] for old, path in paths if old in names and len(path) == 1
    }
    if keys and tree.keys is not None and tree.type != trees.NAMED_TUPLE:
        renamed = tuple(keys.get(key, key) for key in tree.keys)
        if len(set(renamed)) < len(renamed):
            raise InputError(f"the result already has a key among {listing(keys.values())}")
        if tree.type in (trees.ORDERED_DICT, trees.DEFAULT_DICT):
            tree = Tree(tree.type, tree.children, renamed, tree.context)
        else:
            tree = Tree(trees.DICT, tree.children, renamed)
    program = dataclasses.replace(program, out_tree=tree, output_names={})
    own = {
        place: name
        for place, name in zip(program.user_outputs, wanted, strict=True)
        if place != name
    }
    return dataclasses.replace(program, output_names=own)
