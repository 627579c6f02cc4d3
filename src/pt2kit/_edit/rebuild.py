"""Builds a graph from some of a program's steps and some new nodes.

It works on the flow's values, so `no_grad` and autocast blocks are opened and closed again with
whatever must now cross their edges.
"""

from __future__ import annotations

import keyword
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence

from msgspec import Struct, structs

from pt2kit._errors import InputError
from pt2kit._ir.graph import control
from pt2kit._ir.graph.flow import Scope, Step
from pt2kit._ir.graph.nodes import Argument, Graph, Node, Operand, Ref, Subgraph, map_leaves, refs
from pt2kit._ir.program import ModuleSignature, Program
from pt2kit._ir.spec import Spec
from pt2kit._notices import notify


class _Block(Struct):
    node: Node
    settings: tuple[Argument, ...]
    items: list[Node | _Block]


class Rebuild:
    def __init__(self, program: Program, root: Scope | None = None) -> None:
        """`root` is the scope that becomes the new graph."""
        self._flow = program.flow
        self._root = root or program.flow.root
        self.specs: dict[str, Spec] = {}
        self._refs: dict[str, Ref] = {}
        self._added: dict[int, list[Node]] = defaultdict(list)
        nodes = [step.node for step in self._flow.steps]
        self._taken = {n.name for n in nodes} | {sub.name for n in nodes for sub in n.subgraphs}
        self._taken.update(self._flow.root.names)
        # A value that leaves a block keeps the name that it has outside.
        self._outer = {v: name for name, v in reversed(self._flow.root.names.items())}

    def fresh(self, name: str, spec: Spec) -> Ref:
        name = free_name(re.sub(r"\W+|^(?=\d)", "_", name, flags=re.ASCII), self._taken)
        self._taken.add(name)
        self.specs[name] = spec
        return Ref(name, spec.kind)

    def ref(self, value: str) -> Ref:
        if value not in self._refs:
            own, spec = self._flow.values[value].ref, self._flow.spec(value)
            if value in self._outer:
                self.specs[self._outer[value]] = spec
                self._refs[value] = Ref(self._outer[value], own.kind)
            else:
                self._refs[value] = self.fresh(own.name, spec)
        return self._refs[value]

    def add(
        self,
        time: int,
        target: str,
        arguments: Mapping[str, Operand],
        result: Ref,
        like: Step | None = None,
    ) -> Ref:
        """Add a node after the step `time`, with the module and source line of `like`."""
        named = tuple(Argument(name, value, None) for name, value in arguments.items())
        self._added[time].append(
            Node(target, named, (result,), like.node.metadata if like else {}, result.name)
        )
        return result

    def carried(self, operand: Operand) -> Operand:
        """What an operand of the old root graph is in the new one."""
        return (
            self.ref(self._flow.root.names[operand.name]) if isinstance(operand, Ref) else operand
        )

    def whole(self, extra: Sequence[Ref] = (), *, split_blocks: bool = False) -> Graph:
        """The whole graph, with its own inputs, and its own outputs before the extra ones."""
        old = self._flow.root.graph
        self.specs |= {ref.name: old.spec_of(ref) for ref in refs(old.inputs)}
        outputs = (*map(self.carried, old.outputs), *extra)
        return self.graph(old.inputs, outputs, split_blocks=split_blocks)

    def graph(
        self,
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        steps: Collection[int] | None = None,
        *,
        split_blocks: bool = False,
    ) -> Graph:
        """With `split_blocks`, each node of a block gets a block of its own, with its metadata."""
        items = [*self._added[-1], *self._items(self._root, steps, split_blocks)]
        return self._graph(items, inputs, outputs)[0]

    def _items(
        self, scope: Scope, steps: Collection[int] | None, split: bool
    ) -> list[Node | _Block]:
        items: list[Node | _Block] = []
        for step in scope.steps:
            if step.control and step.control.kind == "block":
                inner = self._items(step.bodies[0], steps, split)
                settings = step.node.arguments[: len(step.control.settings)]
                if step.node.target not in (control.GRAD_BLOCK, control.AUTOCAST_BLOCK):
                    items += inner
                elif split:
                    items += [_alone(step.node, settings, item) for item in inner]
                elif inner:
                    items.append(_Block(step.node, settings, inner))
            elif steps is None or step.index in steps:
                items += self._nodes(step)
            items += self._added.get(step.index, ())
        return items

    def _nodes(self, step: Step) -> list[Node]:
        """What stands in a step's place."""
        return [self._node(step)]

    def _node(self, step: Step) -> Node:
        def change(operand: Operand) -> Operand:
            return self.ref(step.scope.names[operand.name]) if isinstance(operand, Ref) else operand

        node = map_operands(step.node, change)
        if step.scope.parent is None:
            return node
        only = (
            node.results[0]
            if len(node.results) == 1 and node.returns_bare_tensor is not False
            else None
        )
        return structs.replace(node, name=only.name if isinstance(only, Ref) else "", position=-1)

    def _graph(
        self,
        items: list[Node | _Block],
        inputs: Sequence[Operand] | None,
        outputs: Sequence[Operand],
    ) -> tuple[Graph, list[Ref]]:
        """The graph, and the values that it reads from outside."""
        needed = dict.fromkeys(refs(outputs))
        nodes = []
        for item in reversed(items):
            node = self._closed(item, needed) if isinstance(item, _Block) else item
            for ref in refs(node.results):
                needed.pop(ref, None)
            needed |= dict.fromkeys(refs(node.operands))
            nodes.append(node)
        free = list(reversed(needed))
        if inputs is not None and (missing := set(free) - set(refs(inputs))):
            raise InputError(f"the edit would leave {min(ref.name for ref in missing)!r} undefined")
        own = tuple(free if inputs is None else inputs)
        named = refs((*own, *(node.results for node in reversed(nodes))))
        specs = {
            ref.name: self.specs[ref.name]
            for ref in named
            if self.specs[ref.name] != Spec(kind=ref.kind)
        }
        return Graph(own, tuple(reversed(nodes)), tuple(outputs), specs), free

    def _closed(self, block: _Block, needed: Collection[Ref]) -> Node:
        results = tuple(ref for ref in _results(block) if ref in needed)
        graph, free = self._graph(block.items, None, results)
        name = self.fresh("submod", Spec()).name
        operands = (Argument("", value) for value in (Subgraph(name, graph), *free))
        arguments = (*block.settings, *operands)
        return structs.replace(
            block.node, arguments=arguments, results=results, returns_bare_tensor=False
        )


def _results(item: Node | _Block) -> list[Ref]:
    if isinstance(item, Node):
        return refs(item.results)
    return [ref for inner in item.items for ref in _results(inner)]


def _alone(block: Node, settings: tuple[Argument, ...], item: Node | _Block) -> _Block:
    metadata = (item if isinstance(item, Node) else item.node).metadata
    return _Block(structs.replace(block, name="", metadata=metadata, position=-1), settings, [item])


def map_operands(node: Node, change: Callable[[Operand], Operand]) -> Node:
    """The node with `change` applied to each leaf of its arguments and results."""
    arguments = tuple(structs.replace(a, value=map_leaves(a.value, change)) for a in node.arguments)
    return structs.replace(node, arguments=arguments, results=map_leaves(node.results, change))


def map_graph(
    graph: Graph,
    change_node: Callable[[Node], Node],
    change_spec: Callable[[Spec], Spec] | None = None,
) -> Graph:
    def inside(operand: Operand) -> Operand:
        if isinstance(operand, Subgraph):
            return Subgraph(operand.name, map_graph(operand.graph, change_node, change_spec))
        return operand

    nodes = (map_operands(node, inside) if node.subgraphs else node for node in graph.nodes)
    specs = (
        {name: change_spec(spec) for name, spec in graph.specs.items()}
        if change_spec
        else graph.specs
    )
    return structs.replace(graph, nodes=tuple(map(change_node, nodes)), specs=specs)


def map_signatures(
    program: Program, change: Callable[[Operand], Operand]
) -> dict[str, ModuleSignature | None]:
    """The program's modules, with `change` applied to the values in their preserved signatures."""
    return {
        path: call
        and structs.replace(
            call, inputs=map_leaves(call.inputs, change), outputs=map_leaves(call.outputs, change)
        )
        for path, call in program.modules.items()
    }


# Generated code needs these for itself.
_RESERVED = ("self", "torch", "pytree", "fx_pytree", "inf", "nan", "device")


def is_valid_name(name: object) -> bool:
    is_identifier = isinstance(name, str) and name.isascii() and name.isidentifier()
    return is_identifier and not keyword.iskeyword(str(name)) and name not in _RESERVED


def check_name(name: object) -> None:
    if not is_valid_name(name):
        raise InputError(
            f"{name!r} can't be a name", "Use a Python identifier that isn't reserved."
        )


def free_name(name: str, taken: Container[str]) -> str:
    """The name if it is free, or else the next numbered one: `x_1` for `x`, `x_4` for `x_3`."""
    numbered = re.fullmatch(r"(.+)_(\d{1,9})", name)
    stem, number = (numbered[1], int(numbered[2])) if numbered else (name, 0)
    while name in taken:
        number += 1
        name = f"{stem}_{number}"
    return name


def displaced(names: Iterable[str], wanted: Mapping[str, str]) -> dict[str, str]:
    """New names for those that hold a name that is wanted, and don't give it up themselves."""
    targets = set(wanted.values())
    if len(targets) < len(wanted):
        twice = next(name for name in targets if list(wanted.values()).count(name) > 1)
        raise InputError(f"two things can't both be named {twice!r}")
    ordered = list(dict.fromkeys(names))
    taken = targets.union(ordered)
    moves = {}
    for name in ordered:
        if name in targets and name not in wanted:
            moves[name] = free_name(name, taken)
            taken.add(moves[name])
    return moves


def report_moves(moves: Mapping[str, str]) -> None:
    for old, new in moves.items():
        notify(f"{old!r} was taken, so its holder is now {new!r}")
