"""The nodes that differ between two programs, whatever their numbering.

Nodes are paired by their form, which is all of a node but the names of its values. What pairing
can't see is then checked for each pair: what it reads, which block or branch it lies in, and its
order among writes and random draws. Two graphs that pass all of that compute the same.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping

from pt2kit._report.analysis.part_analysis_effects import Effects
from pt2kit._report.analysis.listing import call_text
from pt2kit._report.analysis.listing import operand_text
from pt2kit._report.analysis.part_analysis_sequences import paired
from pt2kit._ir.select.addresses import value_address
from pt2kit._ir.graph.flow import Scope
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Graph
from pt2kit._ir.graph.nodes import Node
from pt2kit._ir.graph.nodes import Operand
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.graph.nodes import Subgraph
from pt2kit._ir.graph.nodes import refs
from pt2kit._ir.program import Program
from pt2kit._ir.weights import MUTATION_ROLES, RESULT_ROLES, Role
from pt2kit._report.results.part_results_difference import Change

Partners = Mapping[Step, Step]


def node_changes(old: Program, new: Program, weights: Mapping[str, str]) -> Iterator[Change]:
    """`weights` gives the new program's name for each weight that both have."""
    before, after = _by_call(old), _by_call(new)
    partners: dict[Step, Step] = {}
    for call in {**before, **after}:
        left, right = before.get(call, []), after.get(call, [])
        ours, theirs = [_form(old, step) for step in left], [_form(new, step) for step in right]
        for i, j in paired(ours, theirs):
            if i is not None and j is not None and ours[i] == theirs[j]:
                partners[left[i]] = right[j]
            elif i is not None and j is not None:
                yield _changed(new, right[j], *_texts(old, left[i], new, right[j]))
            elif i is not None:
                yield Change(
                    "removed", "node", value_address(left[i].name), call[0], _text(old, left[i])
                )
            elif j is not None:
                text = _text(new, right[j])
                yield Change("added", "node", value_address(right[j].name), call[0], after=text)
    wiring = _Wiring(old, new, partners, weights)
    yield from _in_pairs(old, new, partners, wiring)
    yield from _in_outputs(old, new, wiring)


def _by_call(program: Program) -> dict[tuple[str, int], list[Step]]:
    """The steps of each call's own code, without export's checks of dtype and device."""
    steps = defaultdict(list)
    for step, call in zip(program.flow.steps, program.calls.owners, strict=True):
        if step.node.op != "_assert_tensor_metadata":
            steps[call.path, call.index].append(step)
    return steps


def _form(program: Program, step: Step) -> Hashable:
    """The node without the names of values, which change whenever a node is added before it."""

    def name_of(name: str) -> str:
        weight = program.weight_inputs.get(step.scope.names[name])
        return weight if weight and program.weights[weight].role is not Role.CONSTANT else "_"

    if step.control is None:
        return _node_form(step.node, name_of)
    returned = tuple(operand_text(body.graph.outputs, lambda _: "_") for body in step.bodies)
    return _spelt_out(step.node, name_of), returned


def _node_form(node: Node, name_of: Callable[[str], str]) -> Hashable:
    """With any subgraphs whole, for a node whose subgraphs are no part of the flow."""
    bodies = [operand.graph for operand in node.operands if type(operand) is Subgraph]
    return _spelt_out(node, name_of), *map(_graph_form, bodies)


def _graph_form(graph: Graph) -> Hashable:
    defined = refs((graph.inputs, *(node.results for node in graph.nodes)))
    numbers = {ref.name: f"%{number}" for number, ref in enumerate(defined)}

    def name_of(name: str) -> str:
        return numbers.get(name, name)

    return *(_node_form(node, name_of) for node in graph.nodes), operand_text(
        graph.outputs, name_of
    )


def _spelt_out(node: Node, name_of: Callable[[str], str]) -> str:
    """With every argument's name: a default is left out, so `min=1` and `max=1` share a place."""
    arguments = (f"{a.name}={operand_text(a.value, name_of)}" for a in node.arguments)
    return f"{node.target}({', '.join(arguments)})"


def _text(program: Program, step: Step, spell: Callable[..., str] = call_text) -> str:
    return spell(step.node, lambda name: program.weight_inputs.get(step.scope.names[name], name))


def _texts(old: Program, a: Step, new: Program, b: Step) -> tuple[str, str]:
    """Two nodes as text, at greater length if they would look the same."""
    for spell in (call_text, _spelt_out):
        before, after = _text(old, a, spell), _text(new, b, spell)
        if before != after:
            return before, after
    remark = "another subgraph" if b.node.subgraphs else "other values of the same names"
    return _text(old, a), f"{_text(new, b)}, with {remark}"


def _changed(new: Program, step: Step, before: str, after: str) -> Change:
    path = new.calls.owners[step.index].path
    return Change(
        kind="changed",
        what="node",
        name=value_address(step.name),
        module=path,
        before=before,
        after=after,
    )


class _Wiring:
    """Which value of the new program stands for each of the old one's."""

    def __init__(
        self, old: Program, new: Program, partners: Partners, weights: Mapping[str, str]
    ) -> None:
        pairs = [*_input_pairs(old, new), *_weight_pairs(old, new, weights)]
        for a, b in partners.items():
            pairs += zip(a.defines, b.defines, strict=False)
            for ours, theirs in zip(a.bodies, b.bodies, strict=False):
                pairs += zip(_own_inputs(old, ours), _own_inputs(new, theirs), strict=False)
        self._same = dict(reversed(pairs))
        self._kept = {name for _, name in pairs}

    def differ(self, before: tuple[str, ...], after: tuple[str, ...]) -> bool:
        """A value that only one program has doesn't count, since its maker is reported."""
        pairs = zip(before, after, strict=False)
        return any(a in self._same and b in self._kept and self._same[a] != b for a, b in pairs)


def _input_pairs(old: Program, new: Program) -> Iterator[tuple[str, str]]:
    """By name if both programs have the same names, and else by position."""
    ours, theirs = old.user_inputs, new.user_inputs
    names = ours if ours.keys() == theirs.keys() else theirs
    for a, b in zip(ours.values(), (theirs[name] for name in names), strict=False):
        if isinstance(a, Ref) and isinstance(b, Ref):
            yield a.name, b.name


def _weight_pairs(
    old: Program, new: Program, weights: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    theirs = {name: new.flow.root.names[value] for value, name in new.weight_inputs.items()}
    for value, name in old.weight_inputs.items():
        if name in weights and weights[name] in theirs:
            yield old.flow.root.names[value], theirs[weights[name]]


def _own_inputs(program: Program, body: Scope) -> list[str]:
    """A loop's carried values and slices. Its other inputs are values of the outer graph."""
    names = (body.prefix + ref.name for ref in refs(body.graph.inputs))
    return [name for name in names if name in program.flow.values]


def _in_pairs(old: Program, new: Program, partners: Partners, wiring: _Wiring) -> Iterator[Change]:
    ours, theirs = Effects(old, partners.keys()), Effects(new, partners.values())
    kept = set(partners.values())
    for a, b in partners.items():
        if wiring.differ(a.reads, b.reads):
            yield _changed(new, b, *_texts(old, a, new, b))
            continue
        partner, outer = a.scope.step and partners.get(a.scope.step), b.scope.step
        is_elsewhere = partner is not None and outer in kept and partner is not outer
        if is_elsewhere or _branch(a.scope) != _branch(b.scope):
            yield _changed(new, b, _text(old, a) + _place(a), _text(new, b) + _place(b))
            continue
        for first, second in zip(ours.awaited(a), theirs.awaited(b), strict=False):
            if (first and partners[first]) is not second:
                before, after = _text(old, a) + _order(first), _text(new, b) + _order(second)
                yield _changed(new, b, before, after)
                break


def _branch(scope: Scope) -> int | None:
    """Which of its node's subgraphs the scope is, or None for the main graph."""
    return scope.step.bodies.index(scope) if scope.step else None


def _place(step: Step) -> str:
    return f", in {step.scope.prefix.rstrip('/') or 'the main graph'}"


def _order(awaited: Step | None) -> str:
    return f", after %{awaited.name}" if awaited else ", before any write or random draw"


def _in_outputs(old: Program, new: Program, wiring: _Wiring) -> Iterator[Change]:
    ours, theirs = _outputs(old), _outputs(new)
    for name in {**ours, **theirs}:
        before = old.flow.root.resolve([ours.get(name)])
        after = new.flow.root.resolve([theirs.get(name)])
        if name in ours and name in theirs:
            if wiring.differ(before, after):
                yield Change(
                    kind="changed",
                    what="signature",
                    name=name,
                    module="",
                    before=value_address(before[0]),
                    after=value_address(after[0]),
                )
        elif not name.startswith("output:"):  # Those are compared with the signature.
            kind = "removed" if name in ours else "added"
            was, now = (
                ", ".join(value_address(value) for value in values) for values in (before, after)
            )
            yield Change(kind, "signature", name, before=was, after=now)


def _outputs(program: Program) -> dict[str, Operand]:
    """What it returns, with the gradients, and what it writes back to its state and inputs."""
    outputs = {f"output:{name}": value for name, value in program.user_outputs.items()}
    inputs = {v.name: name for name, v in program.user_inputs.items() if isinstance(v, Ref)}
    for binding, value in zip(program.output_bindings, program.graph.outputs, strict=True):
        if binding.role not in (*RESULT_ROLES, Role.TOKEN):
            kind = "mutation" if binding.role in MUTATION_ROLES else "gradient"
            outputs[f"{kind} of {inputs.get(binding.target, binding.target)}"] = value
    return outputs
