"""Changes a program step by step: drop, alter or add nodes, redirect uses, and change weights.

Steps are visited in order. The specs of the result are only as good as those that were given, so
they must be inferred again.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from msgspec import structs

from pt2kit._edit.rebuild import Rebuild, free_name, map_operands, map_signatures
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Argument, Graph, Node, Operand, Ref, Subgraph, map_leaves, refs
from pt2kit._ir.graph.validate import validate_edit
from pt2kit._ir.program import Binding, ModuleSignature, Program
from pt2kit._ir.spec import Spec
from pt2kit._ir.weights import Role, Weight

# Stock torch wants the graph's inputs in this order.
_ROLE_ORDER = {
    Role.TOKEN: 0,
    Role.PARAMETER: 1,
    Role.BUFFER: 2,
    Role.CONSTANT: 3,
    Role.CUSTOM_OBJECT: 3,
    Role.USER_INPUT: 4,
}


def is_in_reach(step: Step) -> bool:
    """Surgery opens `no_grad` and autocast blocks, but treats a branch or loop as one step."""
    return step.scope.runs_once


def reachable_steps(program: Program) -> Iterator[Step]:
    for step in program.flow.steps:
        if is_in_reach(step) and not (step.control and step.control.kind == "block"):
            yield step


class Surgery(Rebuild):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.program = program
        graph = program.graph
        for ref in refs(graph.inputs):
            self.ref(program.flow.root.names[ref.name])
            self.specs[ref.name] = graph.spec_of(ref)
        self.outputs: dict[int, Operand] = {}  # by position, those that are replaced
        self._inputs = list(zip(program.input_bindings, graph.inputs, strict=True))
        self._weights = dict(program.weights)
        self._redirected: dict[str, Operand] = {}
        self._changed: dict[int, dict[str | int, Operand]] = defaultdict(dict)
        self._before: dict[int, list[Node]] = defaultdict(list)
        self._dropped: set[int] = set()

    def read(self, value: str) -> Operand:
        """What stands for one of the old values now."""
        return self._redirected[value] if value in self._redirected else self.ref(value)

    def operand(self, step: Step, operand: Operand) -> Operand:
        """One of the step's old operands, in terms of the new graph."""
        return map_leaves(
            operand,
            lambda leaf: self.read(step.scope.names[leaf.name]) if type(leaf) is Ref else leaf,
        )

    def carried(self, operand: Operand) -> Operand:
        names = self._flow.root.names
        return self.read(names[operand.name]) if type(operand) is Ref else operand

    def redirect(self, value: str, operand: Operand) -> None:
        """Every old step that read the value reads the operand instead, and so do the outputs."""
        self._redirected[value] = operand

    def change(self, step: Step, argument: str | int, operand: Operand) -> None:
        """Give one argument, by name or by position, an operand of the new graph.

        One that the node left at its default must be the next in its schema.
        """
        self._changed[step.index][argument] = operand

    def drop(self, step: Step) -> None:
        self._dropped.add(step.index)

    def insert(self, step: Step, node: Node) -> None:
        """Put a node just before a step, or in its place if that is dropped."""
        self._before[step.index].append(node)

    def call_before(
        self, step: Step, target: str, arguments: Mapping[str, Operand], result: Ref
    ) -> Ref:
        """Insert a call, with the step's module and source line."""
        named = tuple(Argument(name, value, None) for name, value in arguments.items())
        self.insert(step, Node(target, named, (result,), step.node.metadata, result.name))
        return result

    def inline(
        self,
        step: Step,
        graph: Graph,
        inputs: Mapping[str, Operand],
        replaced: Sequence[str | None],
        metadata: Callable[[Node], dict[str, str]],
    ) -> list[Operand]:
        """Insert another graph's nodes before a step, and give what stands for its outputs.

        `inputs` has an operand for each of its inputs, by name. An output takes over the name of
        the old value at its position in `replaced`, so that `%name` goes on meaning it.
        """
        names = dict(inputs)
        made = refs(node.results for node in graph.nodes)
        for result, value in zip(graph.outputs, replaced, strict=False):
            if value and type(result) is Ref and result in made and result.name not in names:
                names[result.name] = self.ref(value)
        for ref in made:
            if ref.name not in names:
                names[ref.name] = self.fresh(ref.name, graph.spec_of(ref))

        def renamed(leaf: Operand) -> Operand:
            if type(leaf) is Subgraph:
                return Subgraph(self.fresh(leaf.name, Spec()).name, leaf.graph)
            return names[leaf.name] if type(leaf) is Ref else leaf

        for node in graph.nodes:
            node = map_operands(node, renamed)
            only = node.results[0] if len(node.results) == 1 else None
            name = only.name if type(only) is Ref else self.fresh(node.name or node.op, Spec()).name
            self.insert(
                step, structs.replace(node, metadata=metadata(node), name=name, position=-1)
            )
        return list(map(renamed, graph.outputs))

    def set_weight(self, name: str, weight: Weight) -> None:
        self._weights[name] = weight
        for binding, ref in self._inputs:
            if binding.target == name and binding.role is not Role.USER_INPUT:
                self.specs[ref.name] = weight.spec

    def add_weight(self, name: str, weight: Weight) -> Ref:
        """The weight takes the next free name, if that one is in use."""
        name = free_name(name, self._weights.keys() | self.program.modules.keys())
        ref = self.fresh(f"{weight.role.value[0]}_{name}", weight.spec)
        self._weights[name] = weight
        self._inputs.append((Binding(weight.role, name), ref))
        return ref

    def has_weight(self, name: str) -> bool:
        return name in self._weights

    def forget_weight(self, name: str) -> None:
        """Free the name of a weight that no remaining step reads."""
        del self._weights[name]
        self._inputs = [
            (binding, ref)
            for binding, ref in self._inputs
            if binding.target != name or binding.role is Role.USER_INPUT
        ]

    def finish(self) -> Program:
        """The new program, less the weights that lost their last reader."""
        program = self.program
        outputs = [
            self.outputs.get(position, self.carried(operand))
            for position, operand in enumerate(program.graph.outputs)
        ]
        graph = self.graph([ref for _, ref in self._inputs], outputs)
        orphans = self._read_weights(program.graph) - self._read_weights(graph)
        written = {binding.target for binding in program.output_bindings}
        for name, weight in list(self._weights.items()):
            if weight.identity in orphans and name not in written:
                self.forget_weight(name)
        inputs = sorted(self._inputs, key=lambda pair: _ROLE_ORDER[pair[0].role])
        gone = set(refs(graph.inputs)) - set(refs(ref for _, ref in inputs))
        specs = {name: spec for name, spec in graph.specs.items() if Ref(name) not in gone}
        graph = structs.replace(graph, inputs=tuple(ref for _, ref in inputs), specs=specs)
        return validate_edit(
            dataclasses.replace(
                program,
                graph=graph,
                input_bindings=tuple(binding for binding, _ in inputs),
                weights=self._weights,
                modules=self._signatures(graph),
            )
        )

    def _nodes(self, step: Step) -> list[Node]:
        before = self._before.get(step.index, [])
        if step.index in self._dropped:
            return before
        node, changed = self._node(step), self._changed.get(step.index, {})
        arguments = []
        for position, old in enumerate(step.node.arguments):
            key = position if position in changed else old.name
            value = changed[key] if key in changed else self.operand(step, old.value)
            # The file's tag says how the old operand was stored, which may not suit the new one.
            is_alike = [ref.kind for ref in refs([value])] == [r.kind for r in refs([old.value])]
            is_alike = is_alike and type(value) is type(old.value)
            variant = old.variant if is_alike else ""
            arguments.append(structs.replace(old, value=value, variant=variant))
        known = {argument.name for argument in arguments}
        arguments += [
            Argument(name, value)
            for name, value in changed.items()
            if isinstance(name, str) and name not in known
        ]
        return [*before, structs.replace(node, arguments=tuple(arguments))]

    def _read_weights(self, graph: Graph) -> set[Hashable]:
        read = set(refs((*(tuple(node.operands) for node in graph.nodes), graph.outputs)))
        return {
            self._weights[binding.target].identity
            for binding, ref in self._inputs
            if binding.role is not Role.USER_INPUT and binding.target in self._weights
            if ref in read
        }

    def _signatures(self, graph: Graph) -> dict[str, ModuleSignature | None]:
        """A preserved signature lasts only while all its values do."""
        defined = set(refs((graph.inputs, *(node.results for node in graph.nodes))))
        return {
            path: call if call and defined.issuperset(refs((call.inputs, call.outputs))) else None
            for path, call in map_signatures(self.program, self.carried).items()
        }
