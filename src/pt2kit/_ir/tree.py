"""The containers that inputs arrive in and outputs leave in."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum
from typing import Any, TypeAlias

from msgspec import Struct

Key: TypeAlias = Any  # an index, a field name or a dict's key

TUPLE = "builtins.tuple"
LIST = "builtins.list"
DICT = "builtins.dict"
ORDERED_DICT = "collections.OrderedDict"
DEFAULT_DICT = "collections.defaultdict"
NAMED_TUPLE = "collections.namedtuple"
DEQUE = "collections.deque"
BUILT_IN = frozenset((TUPLE, LIST, DICT, ORDERED_DICT, DEFAULT_DICT, NAMED_TUPLE, DEQUE))


class EnumKey(Struct, frozen=True):
    """A key that is a member of an enum which we don't import. Its class is `module:Name`."""

    qualified_class: str
    name: str

    @property
    def class_name(self) -> str:
        return self.qualified_class.rpartition(":")[2].rpartition(".")[2]

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"{self.class_name}.{self.name}"


class Factory(Struct, frozen=True):
    """The name of a defaultdict's factory."""

    module: str
    name: str


class Tree(Struct, frozen=True):
    """A container, or a leaf if `type` is None. `keys` names the children, if anything does."""

    type: str | None = None
    children: tuple[Tree, ...] = ()
    keys: tuple[Key, ...] | None = None
    context: Any = None  # as the file has it, but a deque's maxlen and a defaultdict's Factory
    native: Any = None  # torch's own (class, context), for a program that was never a file

    def items(self) -> Iterator[tuple[Key, Tree]]:
        keys = range(len(self.children)) if self.keys is None else self.keys
        return zip(keys, self.children, strict=True)

    def paths(self) -> list[tuple[Key, ...]]:
        """The keys that lead to each leaf."""
        if self.type is None:
            return [()]
        return [(key, *path) for key, child in self.items() for path in child.paths()]

    def walk(self) -> Iterator[Tree]:
        yield self
        for child in self.children:
            yield from child.walk()


LEAF = Tree()


def literal_key(key: Key) -> Key:
    """The key in a form that a pickle and Python source can spell without naming a class."""
    if isinstance(key, Enum):
        return (
            key.value if isinstance(key, int | float | str) else f"{type(key).__name__}.{key.name}"
        )
    if isinstance(key, tuple):
        return tuple(map(literal_key, key))
    return key if isinstance(key, str | int | float | None) else repr(key)


def tuple_of(*children: Tree) -> Tree:
    return Tree(TUPLE, children)


def dict_of(children: dict[Key, Tree]) -> Tree:
    return Tree(DICT, tuple(children.values()), tuple(children))
