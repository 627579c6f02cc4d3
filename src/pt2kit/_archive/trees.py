"""Call structures to and from their JSON. Type names stay names: nothing is imported."""

import collections
import json
from collections.abc import Callable, Mapping, Sequence
from enum import Enum

from pt2kit._archive import limits
from pt2kit._errors import damaged
from pt2kit._ir import tree as trees
from pt2kit._ir.tree import LEAF, EnumKey, Factory, Key, Tree

_PROTOCOL = 1
STANDARD_FACTORIES: dict[Factory | None, Callable[[], object]] = {
    Factory(kind.__module__, kind.__name__): kind
    for kind in (
        *(list, dict, set, int, float, str, tuple, bool, frozenset),
        *(collections.OrderedDict, collections.defaultdict, collections.deque, collections.Counter),
    )
}


def decode_tree(text: str, fields: Mapping[str, Sequence[str]]) -> Tree:
    """`fields` has the field names of named tuples."""
    match _loads(text):
        case [int(), root]:
            return _tree(root, fields, 0)
    raise damaged("the structure of the inputs or outputs can't be parsed")


def encode_tree(tree: Tree) -> str:
    """The tree as torch's pytree JSON, where most contexts are themselves JSON in a string."""

    def encode(node: Tree) -> dict[str, object]:
        kind, context = node.type, node.context
        keys = json.dumps(node.keys, default=_key_json)
        if kind == trees.DEQUE:
            context = json.dumps(context)
        elif kind == trees.DEFAULT_DICT and context is None:
            kind, context = trees.DICT, keys
        elif kind == trees.DEFAULT_DICT:
            context = {
                "default_factory_module": context.module,
                "default_factory_name": context.name,
                "dict_context": json.loads(keys),
            }
        elif context is None and kind is not None:
            context = keys
        return {
            "type": kind,
            "context": context,
            "children_spec": [encode(child) for child in node.children],
        }

    return json.dumps([_PROTOCOL, encode(tree)])


def _key_json(key: object) -> object:
    if isinstance(key, Enum):
        key = EnumKey(f"{type(key).__module__}:{type(key).__qualname__}", key.name)
    if isinstance(key, EnumKey):
        return {"__enum__": True, "fqn": key.qualified_class, "name": key.name}
    return getattr(key, "name", str(key))


def loose_json(context: object) -> object:
    """A saved context in one form, whether it is JSON text or not, and has tuples or lists."""
    try:
        return json.loads(context if isinstance(context, str) else json.dumps(context))
    except (TypeError, ValueError, RecursionError):
        return context


def _loads(text: object) -> object:
    try:
        return json.loads(text) if isinstance(text, str) else text
    except (ValueError, RecursionError):
        return None


def _tree(node: object, fields: Mapping[str, Sequence[str]], depth: int) -> Tree:
    """One node of torch's pytree JSON. `fields` has the field names of each named tuple."""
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
            context = kept_context(name, context)
            if name == trees.DEQUE and isinstance(context, int) and context < len(children):
                raise damaged("a deque among the inputs or outputs is longer than its maxlen")
            return Tree(name, children, keys, context)
    raise damaged("the structure of the inputs or outputs can't be parsed")


def kept_context(name: str, saved: object) -> object:
    """What a Tree keeps of a saved context. A built-in's is written anew from that and its keys."""
    if name not in trees.BUILT_IN or name == trees.NAMED_TUPLE:
        return saved
    match name, _loads(saved):
        case trees.DEQUE, int(maxlen) if maxlen < 2**63:
            return maxlen
        case trees.DEFAULT_DICT, {
            "default_factory_module": str(module),
            "default_factory_name": str(factory),
        }:
            return Factory(module, factory)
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
        return EnumKey(str(name.get("fqn")), str(name.get("name")))
    return tuple(_key(part, depth + 1) for part in name) if isinstance(name, list) else name
