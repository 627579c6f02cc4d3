"""The containers that inputs arrive in and outputs leave in."""

from __future__ import annotations

from collections.abc import Iterator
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


class Tree(Struct, frozen=True):
    """A container, or a leaf if `type` is None. `keys` names the children, if anything does."""

    type: str | None = None
    children: tuple[Tree, ...] = ()
    keys: tuple[Key, ...] | None = None
    context: Any = None  # as the file has it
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


def tuple_of(*children: Tree) -> Tree:
    return Tree(TUPLE, children)


def dict_of(children: dict[Key, Tree]) -> Tree:
    return Tree(DICT, tuple(children.values()), tuple(children))
