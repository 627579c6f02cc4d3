"""Call structures to and from their JSON. Type names stay names: nothing is imported."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pt2kit._archive import limits
from pt2kit._errors import damaged
from pt2kit._ir import tree as trees
from pt2kit._ir.tree import LEAF, Key, Tree

_PROTOCOL = 1
FACTORIES = ("list", "dict", "set", "int", "float", "str", "tuple")


def decode_tree(text: str, fields: Mapping[str, Sequence[str]]) -> Tree:
    """`fields` has the field names of named tuples."""
    match _loads(text):
        case [int(), root]:
            return _tree(root, fields, 0)
    raise damaged("the structure of the inputs or outputs can't be parsed")


def encode_tree(tree: Tree) -> str:
    def encode(node: Tree) -> dict[str, Any]:
        kind, context = node.type, node.context
        if kind == trees.DEFAULT_DICT and context is None:
            kind = trees.DICT
        if context is None and kind is not None:
            context = json.dumps(node.keys, default=lambda key: getattr(key, "name", str(key)))
        return {
            "type": kind,
            "context": context,
            "children_spec": [encode(child) for child in node.children],
        }

    return json.dumps([_PROTOCOL, encode(tree)])


def _loads(text: object) -> Any:
    try:
        return json.loads(text) if isinstance(text, str) else text
    except (ValueError, RecursionError):
        return None


def _tree(node: object, fields: Mapping[str, Sequence[str]], depth: int) -> Tree:
    limits.enforce("the nesting of inputs or outputs", depth, limits.NESTING)
    match node:
        case {"type": None}:
            return LEAF
        case {"type": str(name), "context": context, "children_spec": list(specs)}:
            children = tuple(_tree(child, fields, depth + 1) for child in specs)
            if name == trees.NAMED_TUPLE:
                keys = _keys(fields.get(str(context)), len(children))
            else:
                keys = context_keys(_loads(context), len(children))
            if name in (trees.TUPLE, trees.LIST, trees.DEQUE):
                keys = None
            elif keys is None and name in (trees.DICT, trees.ORDERED_DICT, trees.DEFAULT_DICT):
                raise damaged("a dict among the inputs or outputs has the wrong keys")
            # A built-in's context is written anew from its keys, so it can't carry an import.
            keep = name not in trees.BUILT_IN or name == trees.NAMED_TUPLE
            return Tree(name, children, keys, context if keep else plain_factory(context, keys))
    raise damaged("the structure of the inputs or outputs can't be parsed")


def plain_factory(context: object, keys: tuple[Key, ...] | None) -> dict[str, Any] | None:
    """A defaultdict's context, if its factory is a built-in type."""
    match context:
        case {"default_factory_module": "builtins", "default_factory_name": str(name)} if (
            name in FACTORIES
        ):
            return {
                "default_factory_module": "builtins",
                "default_factory_name": name,
                "dict_context": keys,
            }
    return None


def context_keys(context: object, count: int) -> tuple[Key, ...] | None:
    """The children's names, from a mapping's context or a dataclass's."""
    match context:
        case {"dict_context": keys}:
            return _keys(keys, count)
        case [list(names), list()] if len(names) == count and all(type(n) is str for n in names):
            return _keys(names, count)
    return _keys(context, count)


def _keys(names: object, count: int) -> tuple[Key, ...] | None:
    if not isinstance(names, list | tuple):
        return None
    keys = tuple(_key(name, 0) for name in names)
    return keys if len(keys) == len(set(keys)) == count else None


def _key(name: object, depth: int) -> Key:
    limits.enforce("the nesting of a dict's key", depth, limits.NESTING)
    if isinstance(name, dict):
        return str(name.get("name"))  # An enum member, whose class we don't import.
    return tuple(_key(part, depth + 1) for part in name) if isinstance(name, list) else name
