"""An in-memory ExportedProgram as a Program that shares its weights."""

import dataclasses
import io
import pickle
from typing import Any

import torch
from msgspec import structs
from torch.utils._pytree import TreeSpec

from pt2kit._archive.decode_program import decode_program
from pt2kit._archive.trees import context_keys, encode_tree, kept_context
from pt2kit._errors import DamageError, InputError, first_line, unsupported
from pt2kit._ir import tree as trees
from pt2kit._ir.program import Origin, Program
from pt2kit._ir.spec import ITEM_SIZES
from pt2kit._ir.tree import LEAF, Tree
from pt2kit._ir.weights import BytesStorage, Pickled, Role, Weight
from pt2kit._runtime.containers import Inputs, flatten_arguments
from pt2kit._runtime.tensors import is_literal, sample_of, short_name, weight_of
from pt2kit._torch import pytree
from pt2kit._torch.dispatcher import save_script_object
from pt2kit._torch.serde import graph_json


def from_exported(exported: torch.export.ExportedProgram, name: str = "model") -> Program:
    """Torch serialises the graph alone, and we decode it as a file's. The tensors are shared.

    The trees are then taken from the live program, since JSON can't name every container.
    """
    for key, value in (exported.state_dict | exported.constants).items():
        if isinstance(value, torch.Tensor) and short_name(value.dtype) not in ITEM_SIZES:
            raise InputError(
                f"the .pt2 format can't hold {key!r}, of dtype {short_name(value.dtype)}",
                "Store it as uint8.",
            )
    try:
        data, objects = graph_json(exported, lambda spec: encode_tree(_by_position(tree_of(spec))))
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(
            f"torch can't serialise this ExportedProgram: {first_line(error)}",
            "torch.export.save fails on it too.",
        ) from error
    weights = {
        key: weight_of(
            value, Role.PARAMETER if isinstance(value, torch.nn.Parameter) else Role.BUFFER
        )
        for key, value in exported.state_dict.items()
    }
    for key, value in (objects | exported.constants).items():
        weights[key] = weight_of(value, Role.CONSTANT, persistent=False)
    try:
        program = decode_program(name, data, lambda: weights, lambda _: None, Origin())
    except DamageError as error:
        raise unsupported(
            f"this ExportedProgram: {error.detail}",
            "If a pass has changed its graph, check that its signature still matches.",
        ) from error
    calls = exported.call_spec
    in_tree = tree_of(calls.in_spec)
    program = dataclasses.replace(
        program,
        in_tree=in_tree,
        out_tree=tree_of(calls.out_spec),
        guards=tuple(_with_quoted_keys(guard, in_tree) for guard in program.guards),
    )
    samples = _samples(program, exported.example_inputs)
    return dataclasses.replace(program, read_samples=lambda: samples)


def tree_of(spec: TreeSpec) -> Tree:
    described = pytree.describe(spec)
    if described is None:
        return LEAF
    name, saved, context, specs = described
    children = tuple(map(tree_of, specs))
    keys: Any = None
    if name == trees.NAMED_TUPLE:
        keys = context._fields
    elif name in (trees.DICT, trees.ORDERED_DICT, trees.DEFAULT_DICT):
        keys = tuple(context[1] if name == trees.DEFAULT_DICT else context)
    elif name not in trees.BUILT_IN:
        keys = context_keys(context, len(children))
    keep = name not in trees.BUILT_IN or name in (trees.NAMED_TUPLE, trees.DEFAULT_DICT)
    native = (spec.type, context) if keep else None
    return Tree(name, children, keys, kept_context(name, saved), native)


def _by_position(tree: Tree) -> Tree:
    """The tree with keys that JSON can hold. The real one replaces it after decoding."""
    if tree.type is None:
        return tree
    children = tuple(map(_by_position, tree.children))
    keys = tree.keys and tuple(key if is_literal(key) else repr(key) for key in tree.keys)
    return Tree(tree.type, children, keys, tree.context)


def _with_quoted_keys(guard: str, tree: Tree) -> str:
    """Torch prints a key by its `repr`, which for most objects is no literal until it is quoted."""
    for key in (key for node in tree.walk() for key in node.keys or ()):
        if type(key) not in (str, int, float, bool, type(None)):
            guard = guard.replace(f"[{key!r}]", f"[{repr(key)!r}]")
    return guard


def _samples(
    program: Program, example_inputs: tuple[tuple[object, ...], dict[str, object]] | None
) -> tuple[object, ...] | None:
    try:
        leaves = flatten_arguments(program, Inputs(*example_inputs)) if example_inputs else None
    except InputError:
        return None
    if leaves is None:
        return None
    samples = tuple(map(sample_of, leaves))
    return samples if all(s.has_data for s in samples if isinstance(s, Weight)) else None


def pickled(weight: Weight) -> Weight:
    """A live subclass or custom object, pickled as stock torch would. Anything else as it is."""
    value = weight.live
    if value is None or type(value) in (torch.Tensor, torch.nn.Parameter):
        return weight
    if isinstance(value, torch.Tensor):
        torch.save(value, buffer := io.BytesIO())
        data, form = buffer.getvalue(), "torch"
    elif isinstance(value, torch.ScriptObject):
        data, form = save_script_object(value), "script"
    else:
        data, form = pickle.dumps(value, 2), "pickle"
    record = Pickled(type(value).__name__, BytesStorage(data), form)
    return structs.replace(weight, live=None, pickled=record)
