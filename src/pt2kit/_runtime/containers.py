"""A call's inputs, in any form, to a flat list, and flat outputs back to their containers."""

import collections
import dataclasses
import enum
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from pt2kit._archive.trees import STANDARD_FACTORIES, loose_json
from pt2kit._errors import InputError, did_you_mean, listing
from pt2kit._ir import tree as trees
from pt2kit._ir.program import Program
from pt2kit._ir.tree import EnumKey, Key, Tree


class Fields(collections.OrderedDict[Any, Any]):
    """Stands in for a container class that this process doesn't have.

    It reads by key, by attribute and by position, as a Hugging Face ModelOutput does.
    """

    def __getattr__(self, name: str) -> object:
        if name not in self:
            raise AttributeError(f"no field {name!r}; there are {listing(self)}")
        return self[name]

    def __missing__(self, key: object) -> object:
        if not isinstance(key, int):
            raise KeyError(key)
        return list(self.values())[key]


def _registry() -> Any:
    """Torch's registry of containers. Until something has imported torch, there is none."""
    if sys.modules.get("torch") is None:
        return None
    from pt2kit._torch import pytree

    return pytree


class Inputs(NamedTuple):
    """The inputs of one call, as the user gave them. With neither field, the archive's samples."""

    args: Any = None
    kwargs: Any = None

    @property
    def is_given(self) -> bool:
        return self.args is not None or self.kwargs is not None


SAMPLES = Inputs()


def flatten_arguments(program: Program, inputs: Inputs) -> list[object]:
    """The user inputs in order. An argument may be passed by name or by position."""
    args, kwargs = inputs
    expected = program.arguments
    only = next(iter(expected.values())) if len(expected) == 1 else None
    if isinstance(args, Mapping) and kwargs is None and only and only.keys is not None:
        args = args if args.keys() <= expected.keys() else (args,)  # Its one input is a mapping.
    elif isinstance(args, tuple) and not (only and only.type == trees.NAMED_TUPLE):
        args = tuple(args)
    args, kwargs = given_call(Inputs(args, kwargs))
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


def _fixed_arguments(program: Program) -> list[list[object] | None]:
    """For each argument that export fixed whole, its leaves. Those may be left out."""

    def find() -> list[list[object] | None]:
        values = iter(program.user_inputs.values())
        groups = [[next(values) for _ in tree.paths()] for tree in program.arguments.values()]
        literal = (int, float, str, type(None))
        return [group if all(isinstance(v, literal) for v in group) else None for group in groups]

    return program.memo("fixed arguments", find)


def flatten_argument(value: object, tree: Tree, name: str) -> list[object]:
    leaves: list[Any] = []
    _flatten(value, tree, name, leaves)
    return leaves


def _flatten(value: object, tree: Tree, place: str, leaves: list[object]) -> None:
    if tree.type is None:
        leaves.append(value)
        return
    for (key, child), item in zip(tree.items(), _children(value, tree, place), strict=True):
        _flatten(item, child, f"{place}[{key!r}]", leaves)


def _children(value: object, tree: Tree, place: str) -> Sequence[object]:
    children = None
    if tree.type not in trees.BUILT_IN and not isinstance(value, Fields):
        children = registered_children(value, tree, place)
    if children is None:
        children = _children_by_form(value, tree, place)
        check_built_in(value, tree, place)
    if len(children) != len(tree.children):
        raise InputError(
            f"input {place} must have {len(tree.children)} item(s), but has {len(children)}"
        )
    return children


def _children_by_form(value: object, tree: Tree, place: str) -> Sequence[object]:
    """By key, by position or by attribute, so that a class can be stood in for."""
    count, keys = len(tree.children), tree.keys
    is_class = tree.type not in trees.BUILT_IN
    has_fields = is_class or tree.type == trees.NAMED_TUPLE
    if is_class and count == 0 and (value is None or (isinstance(value, Mapping) and not value)):
        return ()
    if keys is not None and isinstance(value, Mapping):
        named = {own_key(key, keys): value[key] for key in value}
        if named.keys() != set(keys) or len(named) != len(value):
            raise InputError(
                f"input {place} must have the keys {listing(keys)}, but has {listing(value)}"
            )
        return [named[key] for key in keys]
    if isinstance(value, tuple | list | collections.deque):
        if keys is None or tree.type == trees.NAMED_TUPLE or (is_class and count == 0):
            return list(value)
    elif keys is not None and has_fields and all(hasattr(value, str(key)) for key in keys):
        check_absent_fields(value, tree, place)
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
    pytree: Any = None if tree.type in _SEQUENCES and not tree.native else _registry()
    if tree.native:
        return pytree.build(tree.native, children)
    if tree.type == trees.NAMED_TUPLE:
        kind = pytree and pytree.registered_named_tuple(tree.context)
        if kind is None or len(kind._fields) != len(children):
            kind = _named_tuple(tree.keys) if tree.keys else None
        return kind(*children) if kind else tuple(children)
    if tree.type == trees.DEQUE:
        return collections.deque(children, tree.context)
    if tree.type in _SEQUENCES:
        return _SEQUENCES[tree.type](children)
    if tree.type not in trees.BUILT_IN and (
        found := pytree and pytree.registered_class(tree.type, tree.context, _with_enums)
    ):
        return pytree.build(found, children)
    if tree.keys is None:
        return tuple(children)
    pairs = zip(live_keys(tree.keys), children, strict=True)
    if tree.type == trees.DEFAULT_DICT:
        return collections.defaultdict(default_factory(tree), pairs)
    return _MAPPINGS.get(tree.type, Fields)(pairs)


_SEQUENCES: dict[str, Any] = {trees.TUPLE: tuple, trees.LIST: list}
_MAPPINGS: dict[str, Any] = {trees.DICT: dict, trees.ORDERED_DICT: collections.OrderedDict}


def _with_enums(fields: dict[str, object]) -> object:
    if "__enum__" not in fields:
        return fields
    member = loaded_member(EnumKey(str(fields.get("fqn")), str(fields.get("name"))))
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


# What a container holds beside its children: a dataclass's None fields, a class's static data.
#
# Export bakes all of it into the graph, so a call with anything else would get a wrong result.


_FIXED = "Export fixed that. To change it, export again with such an input."
_LONGEST_TEXT = 200


def registered_children(value: object, tree: Tree, place: str) -> Sequence[object] | None:
    """The children by the class's own flattening, if it is registered and has the tree's context.

    None leaves the value to be matched by the names of its fields.
    """
    if type(value) in (tuple, list, dict, collections.OrderedDict, collections.defaultdict):
        return None
    pytree = _registry()
    parts = pytree and pytree.take_apart(value)
    if parts is None:
        return None
    children: list[object] = parts[0]
    context = parts[1]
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


def default_factory(tree: Tree) -> Callable[[], object] | None:
    """A defaultdict's factory, if it is a standard type. A file can't have any other called."""
    return STANDARD_FACTORIES.get(tree.context)


def _equal(first: object, second: object) -> bool:
    try:
        return first is second or bool(first == second)
    except (RuntimeError, ValueError):  # Arrays have no single truth value.
        return False


def given_call(inputs: Inputs) -> Inputs:
    """As a tuple and a dict. The user's `args` may be one input, or a dict of keywords."""
    args, kwargs = inputs
    if isinstance(args, Mapping) and kwargs is None:
        return Inputs((), dict(args))
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise InputError(
            f"kwargs must be a dict, not a {type(kwargs).__name__}", "Pass args as a tuple."
        )
    if args is None:
        args = ()
    elif type(args) not in (tuple, list):  # A named tuple is one input, and not a list of them.
        args = (args,)
    return Inputs(tuple(args), dict(kwargs or {}))


def as_call(content: object, program: Program | None = None) -> Inputs:
    """From what a function returned: `(args, kwargs)`, args, kwargs or a tensor."""
    match content:
        case tuple((tuple() | list() as args, Mapping() as kwargs)):
            if program is None or kwargs.keys() <= program.arguments.keys():
                return Inputs(tuple(args), dict(kwargs))
        case Mapping():
            return Inputs((), dict(content))
    if isinstance(content, tuple | list):
        return Inputs(tuple(content), {})
    return Inputs((content,), {})


def call_of(program: Program, leaves: list[object], *, by_position: bool = False) -> Inputs:
    """The reverse of `flatten_arguments`. With `by_position`, it names no argument."""
    args, kwargs = unflatten(program.in_tree, iter(leaves))
    if by_position:
        return Inputs((*args, *kwargs.values()), {})
    return Inputs(args, kwargs)


def calls_of(inputs: Inputs, steps: Sequence[object] | None) -> list[Inputs]:
    """The inputs of each step. A step is a tensor, args, kwargs, or `(args, kwargs)`."""
    if steps is None:
        return [inputs]
    if inputs.is_given:
        raise InputError("give either inputs or steps, not both", "Each step has its own inputs.")
    if not isinstance(steps, list | tuple) or not steps:
        raise InputError("steps must be a list with the inputs of at least one call")
    return [as_call(step) for step in steps]
