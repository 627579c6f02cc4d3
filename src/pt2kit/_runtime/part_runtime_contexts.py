"""What a container holds beside its children: a dataclass's None fields, a class's static data.

Export bakes all of it into the graph, so a call with anything else would get a wrong result.
"""

import collections
import dataclasses
import enum
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pt2kit._archive.trees import STANDARD_FACTORIES, loose_json
from pt2kit._errors import InputError, listing
from pt2kit._ir import tree as trees
from pt2kit._ir.tree import EnumKey, Key, Tree
from pt2kit._torch import pytree

_FIXED = "Export fixed that. To change it, export again with such an input."
_LONGEST_TEXT = 200


def registered_children(value: object, tree: Tree, place: str) -> Sequence[object] | None:
    """The children by the class's own flattening, if it is registered and has the tree's context.

    None leaves the value to be matched by the names of its fields.
    """
    if type(value) in (tuple, list, dict, collections.OrderedDict, collections.defaultdict):
        return None
    parts = pytree.take_apart(value)
    if parts is None:
        return None
    children, context = parts
    name, saved = pytree.serialised(type(value), context)
    is_same_class = type(value) is tree.native[0] if tree.native else name == tree.type
    if not is_same_class:
        if tree.keys is None:
            raise InputError(f"input {place} must be a {tree.type}, not a {name}", _FIXED)
        return None
    if tree.native:
        expected, actual = tree.native[1], context
    else:
        expected, actual = loose_json(tree.context), loose_json(saved)
    if _equal(expected, actual):
        return children
    if isinstance(value, Mapping) and tree.keys and _equal(expected, list(tree.keys)):
        return None  # Its context is only its keys, which may come in any order.
    check_absent_fields(value, tree, place)
    raise InputError(
        f"input {place} was exported with the context {repr(expected)[:_LONGEST_TEXT]}, "
        f"but has {repr(actual)[:_LONGEST_TEXT]}",
        f"That is what its class keeps beside the tensors. {_FIXED}",
    )


def check_absent_fields(value: object, tree: Tree, place: str) -> None:
    """Refuse an object that has a value in a field which the program would ignore."""
    absent: list[str] = []
    match tree.native[1] if tree.native else loose_json(tree.context):
        case [list(), list(names)] if tree.keys is not None:  # A dataclass's, with its None fields.
            absent = [name for name in names if isinstance(name, str)]
        case list() if dataclasses.is_dataclass(value) and tree.keys is not None:
            absent = [f.name for f in dataclasses.fields(value) if f.name not in tree.keys]
    if given := [name for name in absent if getattr(value, name, None) is not None]:
        raise InputError(f"input {place} has {listing(given)}, which was None at export", _FIXED)


def check_built_in(value: object, tree: Tree, place: str) -> None:
    """A plain dict, list or tuple may stand in. The class itself must be as it was at export."""
    expected: object
    actual: object
    if tree.type == trees.DEQUE and isinstance(value, collections.deque):
        what, expected, actual = "the maxlen", tree.context, value.maxlen
    elif tree.type == trees.DEFAULT_DICT and isinstance(value, collections.defaultdict):
        if value.default_factory is None or tree.context is None:
            return
        what, expected = "the factory", tree.context.name
        actual = getattr(value.default_factory, "__qualname__", None)
    elif tree.type == trees.NAMED_TUPLE and tree.keys and hasattr(value, "_fields"):
        what, expected, actual = "the fields", tree.keys, tuple(value._fields)
    elif tree.type == trees.ORDERED_DICT and isinstance(value, collections.OrderedDict):
        what, expected = "the keys", tree.keys
        actual = tuple(own_key(key, tree.keys or ()) for key in value)
    else:
        return
    if expected != actual:
        raise InputError(f"input {place} must have {what} {expected!r}, not {actual!r}", _FIXED)


def own_key(given: Key, keys: Sequence[Key]) -> Key:
    """The tree's key that a given one stands for. An enum member may be given by its name."""
    if given in keys:
        return given
    matching = [key for key in keys if _stands_for(given, key)]
    return matching[0] if len(matching) == 1 else given


def _stands_for(given: Key, key: Key) -> bool:
    if isinstance(given, tuple) and isinstance(key, tuple) and len(given) == len(key):
        return all(a == b or _stands_for(a, b) for a, b in zip(given, key, strict=True))
    if isinstance(key, EnumKey) and isinstance(given, enum.Enum):
        return (type(given).__name__, given.name) == (key.class_name, key.name)
    if isinstance(key, EnumKey):
        return bool(given in (key.name, repr(key)))
    return isinstance(given, enum.Enum) and given.name == key  # Release 0.1 saved only the name.


def live_keys(keys: Sequence[Key]) -> list[Key]:
    """Enum members where this process has their class, and else their names."""
    if not any(isinstance(key, EnumKey | tuple) for key in keys):
        return list(keys)
    live = [_live_key(key, str) for key in keys]
    return live if len(set(live)) == len(live) else [_live_key(key, repr) for key in keys]


def _live_key(key: Key, spell: Callable[[EnumKey], str]) -> Key:
    if isinstance(key, tuple):
        return tuple(_live_key(part, spell) for part in key)
    if not isinstance(key, EnumKey):
        return key
    member = loaded_member(key)
    return spell(key) if member is None else member


def loaded_member(key: EnumKey) -> enum.Enum | None:
    """Looks only in the dicts of what is loaded already, so the file's names run nothing."""
    module, _, path = key.qualified_class.partition(":")
    found: object = sys.modules.get(module)
    for name in path.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found.__members__.get(key.name) if isinstance(found, enum.EnumMeta) else None


def default_factory(tree: Tree) -> Callable[[], Any] | None:
    """A defaultdict's factory, if it is a standard type. A file can't have any other called."""
    return STANDARD_FACTORIES.get(tree.context)


def _equal(first: object, second: object) -> bool:
    try:
        return first is second or bool(first == second)
    except (RuntimeError, ValueError):  # Arrays have no single truth value.
        return False
