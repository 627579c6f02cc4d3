"""A graph and its subgraphs as one list of steps over one set of value names.

A value of a subgraph is named by its path, such as `cond/true/add`. Where two names are one
tensor (a subgraph's input and its operand, a block's result and the value that it returns, tied
weights), the steps use only the first.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import cached_property

from msgspec import Struct

from pt2kit._errors import damaged
from pt2kit._ir.graph.control import Control, control_of, flat_results
from pt2kit._ir.graph.nodes import Graph, Node, Operand, Ref, refs
from pt2kit._ir.spec import Spec


class Scope:
    """One graph's place in the flow. `names` maps its own names to those of the flow."""

    __slots__ = ("graph", "kind", "names", "node", "parent", "prefix", "step", "steps")

    def __init__(self, graph: Graph, prefix: str, parent: Scope | None, node: Node | None) -> None:
        self.graph = graph
        self.prefix = prefix
        self.parent = parent
        self.node = node
        self.kind = "root"
        self.step: Step | None = None  # the one that runs this scope
        self.names: dict[str, str] = {}
        self.steps: list[Step] = []

    def resolve(self, operands: list[Operand] | tuple[Operand, ...]) -> tuple[str, ...]:
        try:
            return tuple([self.names[ref.name] for ref in refs(operands)])
        except KeyError as error:
            raise damaged(f"the graph reads {error}, which nothing defines") from None

    def lineage(self) -> list[Scope]:
        """This scope and those around it, innermost first."""
        return [self, *self.parent.lineage()] if self.parent else [self]

    @property
    def runs_once(self) -> bool:
        """Whether it lies outside every branch and loop."""
        return all(scope.kind in ("root", "block") for scope in self.lineage())


class Step(Struct, eq=False):
    """A node in its scope. A node with subgraphs comes after their steps."""

    index: int
    node: Node
    scope: Scope
    reads: tuple[str, ...]
    defines: tuple[str, ...]
    control: Control | None = None
    bodies: tuple[Scope, ...] = ()

    @property
    def name(self) -> str:
        return self.defines[0] if self.defines else self.scope.prefix + self.node.name

    def value(self, operand: Operand) -> str | None:
        """The flow's name for one of this step's operands, if it is a value."""
        return self.scope.names[operand.name] if type(operand) is Ref else None


class Value(Struct, eq=False):
    """Where a value is defined: by a step, or as an input of its scope."""

    ref: Ref
    scope: Scope
    step: Step | None = None


class Flow:
    """Building one proves that every name is defined once, before it is read."""

    def __init__(self, graph: Graph, ties: Mapping[str, str]) -> None:
        self.steps: list[Step] = []
        self.values: dict[str, Value] = {}
        self.synonyms: dict[str, str] = {}  # every name, in execution order, to the one in use
        self.parameters: dict[str, Scope] = {}  # the inputs of subgraphs
        self.root = Scope(graph, "", None, None)
        for ref in refs(graph.inputs):
            same = ties.get(ref.name, ref.name)
            self._define(self.root, ref, None if same == ref.name else same)
        self._add_nodes(self.root)
        self.outputs = self.root.resolve(graph.outputs)

    def spec(self, name: str) -> Spec:
        value = self.values[name]
        return value.scope.graph.spec_of(value.ref)

    def is_tensor(self, name: str) -> bool:
        return self.values[name].ref.kind == "tensor"

    @cached_property
    def users(self) -> dict[str, list[Step]]:
        users: dict[str, list[Step]] = {name: [] for name in self.values}
        for step in self.steps:
            for name in step.reads:
                users[name].append(step)
        return users

    def _define(
        self, scope: Scope, ref: Ref, same_as: str | None = None, step: Step | None = None
    ) -> str:
        name = scope.prefix + ref.name
        if name in self.synonyms:
            raise damaged(f"the graph defines {name!r} twice")
        if same_as is None:
            self.values[name] = Value(ref, scope, step)
        scope.names[ref.name] = self.synonyms[name] = same_as or name
        return name

    def _add_nodes(self, scope: Scope) -> None:
        labels: Counter[str] = Counter()
        for node in scope.graph.nodes:
            control = control_of(node)
            if control is None:
                self._add_step(scope, node, scope.resolve(node.operands))
                continue
            count = labels[node.op]
            labels[node.op] += 1
            label = node.name or (f"{node.op}_{count}" if count else node.op)
            self._add_control(scope, node, control, f"{scope.prefix}{label}/")

    def _add_step(self, scope: Scope, node: Node, reads: tuple[str, ...]) -> Step:
        step = Step(len(self.steps), node, scope, reads, ())
        step.defines = tuple([self._define(scope, ref, None, step) for ref in refs(node.results)])
        self.steps.append(step)
        scope.steps.append(step)
        return step

    def _add_control(self, scope: Scope, node: Node, control: Control, prefix: str) -> None:
        """Add the steps of a node's subgraphs, and then the node's own.

        A shared operand keeps its name inside. So does a block's result outside, which leaves the
        block's step with nothing to read or define. A branch or loop reads what its bodies return.
        """
        own = len(control.carried) + len(control.sliced)
        reads = scope.resolve((*control.settings, *control.carried, *control.sliced))
        bodies = []
        for label, graph in control.bodies.items():
            body = Scope(graph, f"{prefix}{label}/", scope, node)
            body.kind = control.kind
            for ref in graph.inputs[:own]:
                if not isinstance(ref, Ref):
                    raise damaged(f"a subgraph of {node.op} has a literal for an input")
                self._define(body, ref)
            for ref, operand in zip(graph.inputs[own:], control.shared, strict=True):
                self._pass(operand, scope, ref, body)
            self.parameters |= {body.prefix + ref.name: body for ref in refs(graph.inputs)}
            self._add_nodes(body)
            bodies.append(body)
        if control.kind == "block":
            step = Step(len(self.steps), node, scope, (), ())
            self.steps.append(step)
            scope.steps.append(step)
            (body,) = bodies
            for ref, operand in zip(flat_results(node), body.graph.outputs, strict=False):
                self._pass(operand, body, ref, scope)
        else:
            returned = [name for body in bodies for name in body.resolve(body.graph.outputs)]
            step = self._add_step(scope, node, (*reads, *returned))
        step.control, step.bodies = control, tuple(bodies)
        for body in bodies:
            body.step = step

    def _pass(self, operand: Operand, source: Scope, ref: Operand, destination: Scope) -> None:
        """Make `ref` stand for an operand of another scope. A literal leaves it a bare value."""
        if isinstance(ref, Ref):
            same = source.resolve([operand])[0] if isinstance(operand, Ref) else None
            self._define(destination, ref, same)
