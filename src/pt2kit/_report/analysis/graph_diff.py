"""The nodes that differ between two programs, whatever their numbering.

Nodes are paired by their form, which is all of a node but the names of its values. What pairing
can't see is then checked for each pair: what it reads, which block or branch it lies in, and its
order among writes and random draws. Two graphs that pass all of that compute the same.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher

from pt2kit._ir.graph import policy
from pt2kit._ir.graph.aliasing import Memory, operator_targets
from pt2kit._ir.graph.flow import Scope, Step
from pt2kit._ir.graph.nodes import Graph, Node, Operand, Ref, Subgraph, refs
from pt2kit._ir.program import Program
from pt2kit._ir.select.addresses import value_address
from pt2kit._ir.weights import MUTATION_ROLES, RESULT_ROLES, Role
from pt2kit._report.analysis.nodes import call_text, operand_text
from pt2kit._report.results.archives import Change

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


_RANDOM = frozenset(
    """rand rand_like randn randn_like randint randint_like randperm random normal uniform
    bernoulli binomial multinomial poisson exponential geometric cauchy log_normal
    standard_gamma sample_dirichlet""".split()
)
_MODES = ("train", "training")


class Effects:
    """Only the steps in `counted` are waited for, so that one new write is one change."""

    def __init__(self, program: Program, counted: Iterable[Step]) -> None:
        self._steps = program.flow.steps
        writes = dict(program.calls.memory.writes)
        for step in self._steps:
            if _is_opaque(step.node):  # The file doesn't say what it writes to.
                writes[step.index] = step.reads
        self._memory = Memory(program, writes)
        self._writers: dict[str, list[int]] = defaultdict(list)
        self._draws: list[int] = []
        for step in sorted(counted, key=lambda step: step.index):
            for name in writes.get(step.index, ()):
                self._writers[self._memory.group(name)].append(step.index)
            if _may_draw(step.node):
                self._draws.append(step.index)

    def awaited(self, step: Step) -> list[Step | None]:
        """The last write before it to each value that it reads, then the draw before its own."""
        earlier = [self._writers.get(self._memory.group(name), []) for name in step.reads]
        if _may_draw(step.node):
            earlier.append(self._draws)
        return [self._last(indices, step) for indices in earlier]

    def _last(self, indices: list[int], step: Step) -> Step | None:
        count = bisect_left(indices, step.index)
        return self._steps[indices[count - 1]] if count else None


def _is_opaque(node: Node) -> bool:
    return any(map(policy.is_custom, operator_targets(node)))


def _may_draw(node: Node) -> bool:
    op = node.op.strip("_").removesuffix("_functional")
    if op in _RANDOM or _is_opaque(node) or node.argument("dropout_p"):
        return True
    is_training = any(node.argument(mode) is True for mode in _MODES)
    return is_training and bool("dropout" in op or "rrelu" in op or node.argument("dropout"))


_WINDOW = 48
Pair = tuple[int | None, int | None]


def paired(left: Sequence[Hashable], right: Sequence[Hashable]) -> Iterator[Pair]:
    """Each position of either side once, in order, with its counterpart's or with None.

    Counterparts are equal, or stand in each other's place. `SequenceMatcher` is quadratic or worse
    on sequences that repeat, as an unrolled loop does, so it only ever sees a window that starts
    at a difference. The window grows while it has no match, which costs little.
    """
    i = j = 0
    window = _WINDOW
    while i < len(left) or j < len(right):
        if i < len(left) and j < len(right) and left[i] == right[j]:
            yield i, j
            i, j = i + 1, j + 1
            continue
        ours, theirs = left[i : i + window], right[j : j + window]
        is_last = i + window >= len(left) and j + window >= len(right)
        if not is_last and set(ours).isdisjoint(theirs):
            window *= 2
            continue
        if window > _WINDOW and not set(ours).isdisjoint(theirs):
            spans = [_up_to_first_match(ours, theirs)]
        else:
            spans = _spans(ours, theirs, is_last)
        for own, other in spans:
            for offset in range(max(own, other)):
                yield i + offset if offset < own else None, j + offset if offset < other else None
            i, j = i + own, j + other
        window = _WINDOW


def _spans(
    ours: Sequence[Hashable], theirs: Sequence[Hashable], is_last: bool
) -> list[tuple[int, int]]:
    """The lengths on each side of the runs that are equal or differ."""
    blocks = SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()
    if not is_last and blocks[-1][0] != "equal":
        blocks.pop()  # Its match may lie beyond the window.
    return [(i_end - i, j_end - j) for _, i, i_end, j, j_end in blocks]


def _up_to_first_match(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> tuple[int, int]:
    first = {item: j for j, item in reversed(list(enumerate(theirs)))}
    return min(((i, first[item]) for i, item in enumerate(ours) if item in first), key=sum)
