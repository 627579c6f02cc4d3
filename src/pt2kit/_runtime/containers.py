"""Nested inputs to a flat list, and a flat list of outputs back to their containers."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from pt2kit._errors import InputError, did_you_mean, listing
from pt2kit._ir import tree as trees
from pt2kit._ir.program import Program
from pt2kit._ir.tree import EnumKey, Key, Tree
from pt2kit._runtime import part_runtime_contexts as contexts
from pt2kit._runtime.part_runtime_forms import given_call
from pt2kit._torch import pytree


class Fields(collections.OrderedDict[Any, Any]):
    """Stands in for a container class that this process doesn't have.

    It reads by key, by attribute and by position, as a Hugging Face ModelOutput does.
    """

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"no field {name!r}; there are {listing(self)}")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int):
            raise KeyError(key)
        return list(self.values())[key]


pytree.register_mapping(Fields)


def flatten_arguments(program: Program, args: Any, kwargs: Mapping[str, Any] | None) -> list[Any]:
    """The user inputs in order. An argument may be passed by name or by position."""
    expected = program.arguments
    only = next(iter(expected.values())) if len(expected) == 1 else None
    if isinstance(args, Mapping) and kwargs is None and only and only.keys is not None:
        args = args if args.keys() <= expected.keys() else (args,)  # Its one input is a mapping.
    elif isinstance(args, tuple) and not (only and only.type == trees.NAMED_TUPLE):
        args = tuple(args)
    args, kwargs = given_call(args, kwargs)
    if len(args) > len(expected):
        raise InputError(
            f"the program takes {len(expected)} argument(s), but got {len(args)}",
            f"They are {listing(expected)}.",
        )
    given = dict(zip(expected, args, strict=False))
    for name, value in kwargs.items():
        if name in given:
            raise InputError(f"the argument {name!r} was given twice")
        if name not in expected:
            near = did_you_mean(str(name), map(str, expected))
            raise InputError(
                f"the program has no input {name!r}", f"{near}It takes {listing(expected)}."
            )
        given[name] = value
    leaves: list[Any] = []
    for (name, tree), fixed in zip(expected.items(), _fixed_arguments(program), strict=True):
        if name in given:
            _flatten(given[name], tree, str(name), leaves)
        elif fixed is None:
            raise InputError(
                f"the input {name!r} is missing", f"The program takes {listing(expected)}."
            )
        else:
            leaves += fixed
    return leaves


def _fixed_arguments(program: Program) -> list[list[Any] | None]:
    """For each argument that export fixed whole, its leaves. Those may be left out."""

    def find() -> list[list[Any] | None]:
        values = iter(program.user_inputs.values())
        groups = [[next(values) for _ in tree.paths()] for tree in program.arguments.values()]
        literal = (int, float, str, type(None))
        return [group if all(isinstance(v, literal) for v in group) else None for group in groups]

    return program.memo("fixed arguments", find)


def flatten_argument(value: object, tree: Tree, name: str) -> list[Any]:
    leaves: list[Any] = []
    _flatten(value, tree, name, leaves)
    return leaves


def _flatten(value: Any, tree: Tree, place: str, leaves: list[Any]) -> None:
    if tree.type is None:
        leaves.append(value)
        return
    for (key, child), item in zip(tree.items(), _children(value, tree, place), strict=True):
        _flatten(item, child, f"{place}[{key!r}]", leaves)


def _children(value: Any, tree: Tree, place: str) -> Sequence[Any]:
    children = None
    if tree.type not in trees.BUILT_IN and not isinstance(value, Fields):
        children = contexts.registered_children(value, tree, place)
    if children is None:
        children = _children_by_form(value, tree, place)
        contexts.check_built_in(value, tree, place)
    if len(children) != len(tree.children):
        raise InputError(
            f"input {place} must have {len(tree.children)} item(s), but has {len(children)}"
        )
    return children


def _children_by_form(value: Any, tree: Tree, place: str) -> Sequence[Any]:
    """By key, by position or by attribute, so that a class can be stood in for."""
    count, keys = len(tree.children), tree.keys
    is_class = tree.type not in trees.BUILT_IN
    has_fields = is_class or tree.type == trees.NAMED_TUPLE
    if is_class and count == 0 and (value is None or (isinstance(value, Mapping) and not value)):
        return ()
    if keys is not None and isinstance(value, Mapping):
        named = {contexts.own_key(key, keys): value[key] for key in value}
        if named.keys() != set(keys) or len(named) != len(value):
            raise InputError(
                f"input {place} must have the keys {listing(keys)}, but has {listing(value)}"
            )
        return [named[key] for key in keys]
    if isinstance(value, tuple | list | collections.deque):
        if keys is None or tree.type == trees.NAMED_TUPLE or (is_class and count == 0):
            return list(value)
    elif keys is not None and has_fields and all(hasattr(value, str(key)) for key in keys):
        contexts.check_absent_fields(value, tree, place)
        return [getattr(value, key) for key in keys]
    wanted = f"the keys {listing(keys)}" if keys else f"{count} item(s)"
    kind = str(tree.type).rpartition(".")[2]
    raise InputError(
        f"input {place} must be a {kind} with {wanted}, not a {type(value).__name__}",
        "A class must be registered with torch's pytree, as at export." if is_class else "",
    )


def unflatten(tree: Tree, leaves: Iterator[Any]) -> Any:
    """Build the structure around the leaves. A class that isn't registered gets a stand-in."""
    if tree.type is None:
        return next(leaves)
    children = [unflatten(child, leaves) for child in tree.children]
    if tree.native:
        return pytree.build(tree.native, children)
    if tree.type == trees.NAMED_TUPLE:
        kind = pytree.registered_named_tuple(tree.context)
        if kind is None or len(kind._fields) != len(children):
            kind = _named_tuple(tree.keys) if tree.keys else None
        return kind(*children) if kind else tuple(children)
    if tree.type == trees.DEQUE:
        return collections.deque(children, tree.context)
    if tree.type in _SEQUENCES:
        return _SEQUENCES[tree.type](children)
    if tree.type not in trees.BUILT_IN and (
        found := pytree.registered_class(tree.type, tree.context, _with_enums)
    ):
        return pytree.build(found, children)
    if tree.keys is None:
        return tuple(children)
    pairs = zip(contexts.live_keys(tree.keys), children, strict=True)
    if tree.type == trees.DEFAULT_DICT:
        return collections.defaultdict(contexts.default_factory(tree), pairs)
    return _MAPPINGS.get(tree.type, Fields)(pairs)


_SEQUENCES: dict[str, Any] = {trees.TUPLE: tuple, trees.LIST: list}
_MAPPINGS: dict[str, Any] = {trees.DICT: dict, trees.ORDERED_DICT: collections.OrderedDict}


def _with_enums(fields: dict[str, Any]) -> object:
    if "__enum__" not in fields:
        return fields
    member = contexts.loaded_member(EnumKey(str(fields.get("fqn")), str(fields.get("name"))))
    return fields if member is None else member


@lru_cache(maxsize=64)
def _named_tuple(fields: tuple[Key, ...]) -> type:
    """Built by hand, since `collections.namedtuple` would put the file's names into source."""
    members: dict[str, Any] = {
        name: property(lambda self, index=index: self[index])  # type: ignore[misc]
        for index, name in enumerate(fields)
        if not name.startswith("_")
    }
    members |= {
        "_fields": fields,
        "_make": classmethod(lambda cls, items: cls(*items)),
        "_asdict": lambda self: dict(zip(fields, self, strict=True)),
        "__new__": lambda cls, *items: tuple.__new__(cls, items),
        "__reduce__": lambda self: (tuple, (list(self),)),
    }
    return type("NamedTuple", (tuple,), members)
