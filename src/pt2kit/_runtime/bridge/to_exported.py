"""A Program as a stock ExportedProgram. Torch turns names into source, so each is checked first."""

import dataclasses
import keyword
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import torch
from msgspec import structs

from pt2kit._archive.encode_program import encode_program
from pt2kit._archive.source import DeviceLike
from pt2kit._archive.trees import STANDARD_FACTORIES
from pt2kit._edit.portability import plain_tree, retargeted, with_plain_outputs
from pt2kit._errors import Error, RunError, UnsupportedError, first_line, unsupported
from pt2kit._ir import tree as trees
from pt2kit._ir.graph.nodes import Ref, refs
from pt2kit._ir.program import Program
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.tree import EnumKey, Key, Tree
from pt2kit._ir.weights import Role
from pt2kit._runtime.containers import unflatten
from pt2kit._runtime.executor.machine import KERNEL_ERRORS
from pt2kit._runtime.executor.operators import kernels
from pt2kit._runtime.inputs import checked_inputs
from pt2kit._runtime.seeded_inputs import example_inputs
from pt2kit._runtime.tensors import choose_device
from pt2kit._runtime.weights import Parts, Weights
from pt2kit._torch import pytree
from pt2kit._torch.serde import from_json

_QUOTABLE = re.compile(r"""[^"'\\\x00-\x1f]*""")


def to_exported(program: Program, *, device: DeviceLike = None) -> torch.export.ExportedProgram:
    """`pt2kit.to_exported`, for a program that is loaded."""
    return as_exported(program, device, copy=True)


def as_exported(
    program: Program, device: DeviceLike, *, copy: bool
) -> torch.export.ExportedProgram:
    """Without `copy`, the weights are mapped, and nothing may write to them."""
    kernels(program)
    guards = Constraints.of(program).guards_by_position()
    program = _without_imports(dataclasses.replace(program, guards=guards))
    _check_names(program)
    program.check_unchanged()
    place = choose_device(program, device)
    tensors = _weights(program, place, copy)
    try:
        leaves = checked_inputs(program, example_inputs(program), place)
    except Error:
        leaves = None
    if str(place) != program.home_device:
        program = retargeted(program, str(place))
    program = dataclasses.replace(
        with_plain_outputs(program, _is_registered),
        in_tree=plain_tree(program.in_tree, _is_registered),
    )
    # Guards name an input by keys alone, so the examples that stock resolves them on are plain.
    examples = leaves and unflatten(
        _keyed(program.in_tree) if program.guards else program.in_tree, iter(leaves)
    )
    state = {name: tensors[name] for name, weight in program.weights.items() if weight.persistent}
    constants = {name: tensor for name, tensor in tensors.items() if name not in state}
    try:
        return from_json(encode_program(program), state, constants, examples or ((), {}))
    except Error:
        raise
    except (*KERNEL_ERRORS, SyntaxError) as error:
        raise RunError(f"stock torch refuses this program: {first_line(error)}") from error


def _without_imports(program: Program) -> Program:
    """Torch would import the module that an enum key or a defaultdict's factory names."""

    def cleaned(tree: Tree) -> Tree:
        is_foreign = tree.type == trees.DEFAULT_DICT and tree.context not in STANDARD_FACTORIES
        return structs.replace(
            tree,
            children=tuple(map(cleaned, tree.children)),
            keys=tree.keys and tuple(map(_named, tree.keys)),
            context=None if is_foreign else tree.context,
        )

    modules = {
        path: call
        and structs.replace(call, in_tree=cleaned(call.in_tree), out_tree=cleaned(call.out_tree))
        for path, call in program.modules.items()
    }
    return dataclasses.replace(
        program,
        in_tree=cleaned(program.in_tree),
        out_tree=cleaned(program.out_tree),
        modules=modules,
    )


def _named(key: Key) -> Key:
    if isinstance(key, EnumKey) or (isinstance(key, Enum) and not isinstance(key, int | str)):
        return key.name
    return key.value if isinstance(key, Enum) else key


def _keyed(tree: Tree) -> Tree:
    children = tuple(map(_keyed, tree.children))
    if tree.type is None or tree.type in (trees.LIST, trees.ORDERED_DICT):
        return Tree(tree.type, children, tree.keys)
    return Tree(trees.TUPLE if tree.keys is None else trees.DICT, children, tree.keys)


def _is_registered(tree: Tree) -> bool:
    if "__enum__" in str(tree.context):  # Torch would import the module that this names.
        return False
    if tree.type == trees.NAMED_TUPLE:
        return pytree.registered_named_tuple(tree.context) is not None
    return pytree.registered_class(str(tree.type), tree.context) is not None


def _weights(program: Program, device: torch.device, copy: bool) -> dict[str, Any]:
    weights = Weights(program, device, inert=False)
    present = [name for name, weight in program.weights.items() if weight.has_data]
    tensors = weights.private(present) if copy else {name: weights.mapped(name) for name in present}
    parameters: dict[object, torch.nn.Parameter] = {}
    for name, weight in program.weights.items():
        if name not in tensors:
            tensors[name] = torch.empty(
                weight.spec.sizes, dtype=getattr(torch, weight.spec.dtype), device="meta"
            )
        assert not isinstance(tensors[name], Parts)
        if weight.role is Role.PARAMETER:
            parameter = torch.nn.Parameter(tensors[name], weight.spec.requires_grad)
            tensors[name] = parameters.setdefault(weight.identity, parameter)
    return tensors


def _check_names(program: Program) -> None:
    """Stock torch pastes names into code that it runs, so refuse any that could break out."""
    for name in _identifiers(program):
        if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
            raise _refusal(name)
    keys = [
        key
        for tree in (*program.in_tree.walk(), *program.out_tree.walk())
        for key in tree.keys or ()
    ]
    literals = [value for value in program.graph.inputs if not isinstance(value, Ref)]
    for text in (
        *program.weights,
        *program.modules,
        *(k for k in (*keys, *literals) if isinstance(k, str)),
    ):
        if not _QUOTABLE.fullmatch(text.replace("\\#", "").replace("\\@", "")):
            raise _refusal(text)
    for key in keys:
        if not isinstance(key, str | int | float | None):
            raise unsupported(
                f"handing stock torch a dict with the key {repr(key)[:100]}",
                "It reads back only keys that are strings, numbers or None.",
            )


def _identifiers(program: Program) -> Iterator[str]:
    yield from (name for name in program.arguments if isinstance(name, str))
    yield from program.argument_names or ()
    yield from (
        binding.target for binding in program.input_bindings if binding.role is Role.USER_INPUT
    )
    for graph in program.graph.walk():
        yield from (ref.name for ref in refs((graph.inputs, *(n.results for n in graph.nodes))))
        for node in graph.nodes:
            yield from filter(None, (node.name, *(subgraph.name for subgraph in node.subgraphs)))
            yield from (a.name for a in node.arguments if a.name and not keyword.iskeyword(a.name))
            dicts = (value for value in node.operands if isinstance(value, Mapping))
            yield from (key for value in dicts for key in value)


def _refusal(text: str) -> Error:
    """The name may be innocent, such as a key with an apostrophe, but torch wouldn't quote it."""
    return UnsupportedError(
        f"refused to hand torch the name {text[:100]!r}, which it would put into generated code",
        "`pt2 edit rename` can give it a plain name.",
    )
