"""Graphs, nodes and their arguments."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

from msgspec import Struct

from pt2kit._ir.spec import Spec

# A Ref, TorchEnum, Device, Operator, Subgraph or Python literal, or a tuple or dict of operands.
Operand: TypeAlias = Any
# Decoding puts `#` before a target that lies outside torch.
_DIALECT = re.compile(r"^#executorch\.exir\.dialects\.(edge|backend)\._?ops\.")


class Ref(Struct, frozen=True, gc=False):
    """A value of the graph. `kind` is `tensor`, `int`, `float`, `bool` or `object`."""

    name: str
    kind: str = "tensor"


class TorchEnum(Struct, frozen=True, gc=False):
    """A `dtype`, `layout` or `memory_format`, by its attribute name in torch."""

    kind: str
    name: str


class Device(Struct, frozen=True, gc=False):
    name: str


class Operator(Struct, frozen=True, gc=False):
    target: str


class Subgraph(Struct, frozen=True):
    name: str
    graph: Graph


class Argument(Struct, frozen=True, gc=False):
    """`positional` is None in files that leave binding to the name. `variant` is the file's tag."""

    name: str
    value: Operand
    positional: bool | None = True
    variant: str = ""


class Node(Struct, frozen=True, gc=False):
    """One operator call. `target` is `aten.add.Tensor`, `higher_order.cond` or a function's name.

    `results` mirrors what the operator returns: an entry for each element of a tuple, and one
    nested tuple for a list of tensors.
    """

    target: str
    arguments: tuple[Argument, ...]
    results: tuple[Operand, ...]
    metadata: Mapping[str, str]
    name: str = ""
    returns_bare_tensor: bool | None = None
    position: int = -1  # in its graph as the file had it

    @property
    def op(self) -> str:
        return op_name(self.target)

    def argument(self, name: str, default: Operand = None) -> Operand:
        return next((arg.value for arg in self.arguments if arg.name == name), default)

    @property
    def operands(self) -> list[Operand]:
        return [argument.value for argument in self.arguments]

    @property
    def subgraphs(self) -> list[Subgraph]:
        return [arg.value for arg in self.arguments if type(arg.value) is Subgraph]


class Graph(Struct, frozen=True):
    """Nodes in execution order. `specs` describes every value by name."""

    inputs: tuple[Operand, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Operand, ...]
    specs: Mapping[str, Spec]
    returns_bare_tensor: bool = False

    def spec_of(self, operand: Operand) -> Spec:
        if not isinstance(operand, Ref):
            return Spec.of_literal(operand)
        return self.specs.get(operand.name) or Spec(kind=operand.kind)

    def walk(self) -> Iterator[Graph]:
        """This graph and all that are nested in it."""
        yield self
        for node in self.nodes:
            if node.target.startswith("higher_order."):
                for subgraph in node.subgraphs:
                    yield from subgraph.graph.walk()


def without_dialect(target: str) -> str:
    """ExecuTorch's dialects wrap registered operators. This gives the target inside."""
    return _DIALECT.sub("", target)


@lru_cache(maxsize=4096)
def op_name(target: str) -> str:
    """The operator's bare name: `add` for `aten.add.Tensor`."""
    parts = without_dialect(target).split(".")
    return parts[1] if len(parts) == 3 and parts[0] != "torch" else parts[-1]


def refs(operands: Iterable[Operand]) -> list[Ref]:
    """Every value that the operands name, in order."""
    found = []
    for operand in operands:
        kind = type(operand)
        if kind is Ref:
            found.append(operand)
        elif kind is tuple:
            found += refs(operand)
        elif kind is dict:
            found += refs(operand.values())
    return found


def map_leaves(operand: Operand, change: Callable[[Operand], Operand]) -> Operand:
    """The operand with `change` applied to everything inside its tuples and dicts."""
    if type(operand) is tuple:
        return tuple(map_leaves(item, change) for item in operand)
    if type(operand) is dict:
        return {key: map_leaves(item, change) for key, item in operand.items()}
    return change(operand)


# The line of the model's code that made a node.

_FRAME = re.compile(r'File "([^"\n]*)", line (\d{1,9}), in [^\n]*(?:\n +(?!File ")(\S[^\n]*))?')
ABSOLUTE_PATH = re.compile(
    r"""(?<![\w./\\:~<-])(?:/|\b[A-Za-z]:[/\\]+|\\\\)[^\s"',;/\\]+[/\\][^"',;\n]*"""
)
_FRAMEWORK = re.compile(r"^<|[/\\]torch[/\\]")


class SourceLine(Struct, frozen=True):
    file: str
    line: int
    code: str = ""

    def __str__(self) -> str:
        name = re.split(r"[/\\]", self.file)[-1]
        return f"{name}:{self.line}: {self.code}" if self.code else f"{name}:{self.line}"


def frames(stack_trace: str) -> list[SourceLine]:
    return [SourceLine(file, int(line), code) for file, line, code in _FRAME.findall(stack_trace)]


def source_line(node: Node) -> SourceLine | None:
    return innermost_frame(node.metadata.get("stack_trace", ""))


def innermost_frame(stack_trace: str) -> SourceLine | None:
    """The innermost frame outside torch itself, or else the innermost."""
    every = frames(stack_trace)
    own = [frame for frame in every if not _FRAMEWORK.search(frame.file)]
    return (own or every)[-1] if every else None
