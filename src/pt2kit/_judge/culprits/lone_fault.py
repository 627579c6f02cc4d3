"""Spares the corrected run, where two programs provably differ in one place only.

Every value gets a label that stands for its operator, its literals and its operands' labels. Two
values with one label are computed by the same kernels from the same bits, so they are equal. A
corrected run is played out on the labels: where the candidate's differs, it takes the reference's.
If that happens just once, the first run has already measured the only own error that there is.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping

from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Operand, Ref, map_leaves
from pt2kit._ir.spec import Spec
from pt2kit._judge.culprits.blame import Match
from pt2kit._judge.lockstep import Key, Pairing
from pt2kit._judge.sides.program import ProgramSide
from pt2kit._judge.sides.protocol import Point
from pt2kit._runtime.executor.operators import is_straight, writes
from pt2kit._runtime.executor.plan import memory_of
from pt2kit._runtime.metrics import Sums, same_bits
from pt2kit._runtime.weights import Weights


def lone_own_error(match: Match, whole: Mapping[Key, Sums]) -> dict[Key, Sums] | None:
    """What a corrected run would find, given the plain one. None if only that run can tell."""
    reference, candidate = match.reference, match.candidate
    if not (isinstance(reference, ProgramSide) and isinstance(candidate, ProgramSide)):
        return None
    if not (_is_predictable(reference) and _is_predictable(candidate)):
        return None
    first = next((key for key, sums in whole.items() if not sums.is_exact), None)
    if first is None or first.kind != "activation" or whole[first].problem:
        return None
    if any(key.step for key in whole):
        return None
    if not _differ_only_at(first.point, reference, candidate, match.pairing):
        return None
    exact = {key: Sums(elements=sums.elements) for key, sums in whole.items()}
    return exact | {first: whole[first]}


def _is_predictable(side: ProgramSide) -> bool:
    """Whether the same operands always give it the same bits."""
    is_plain = all(weight.is_plain for weight in side.program.weights.values())
    is_pure = not (side.is_random or side.is_stateful)
    return side.device_type == "cpu" and is_plain and is_pure and is_straight(side.program)


def _differ_only_at(
    suspect: Point, reference: ProgramSide, candidate: ProgramSide, pairing: Pairing
) -> bool:
    """Whether all labels agree once the suspect's one tensor has been corrected."""
    labels: dict[Hashable, int] = {}
    theirs = _Labelling(reference, labels, lambda name: name)
    expected: dict[Point, list[tuple[int, int]]] = {}
    corrections: list[tuple[int, Spec]] = []
    for point, values in theirs.walk():
        expected[point] = list(map(theirs.state, values))
        if point == suspect:
            corrections = [(theirs.of[v], reference.program.flow.spec(v)) for v in values]

    own = _Labelling(candidate, labels, lambda name: _same_weight(name, reference, candidate))
    for own_point, values in own.walk():
        table = pairing.entries if own_point.is_input else pairing.results
        point = Point(table.get(own_point.address, ""), own_point.is_input)
        if point == suspect:
            if len(values) != 1 or len(corrections) != 1:
                return False
            label, spec = corrections[0]
            if spec != candidate.program.flow.spec(values[0]) or 0 in spec.stride:
                return False
            own.of[values[0]] = label
        elif values and expected.get(point) and list(map(own.state, values)) != expected[point]:
            return False
    return own.outputs() == theirs.outputs()


def _same_weight(name: str, reference: ProgramSide, candidate: ProgramSide) -> Hashable:
    """The name, if the reference has the same weight under it."""
    sides = (reference, candidate)
    weights = [side.program.weights.get(name) for side in sides]
    if weights[0] and weights[1] and weights[0].spec == weights[1].spec:
        a, b = (Weights.of(s.program, s.options.device).mapped(name) for s in sides)
        if same_bits(a, b):
            return name
    return ("changed", name)


class _Labelling:
    """One side's labels. `labels` is shared, so that equal descriptions get the same number."""

    def __init__(
        self, side: ProgramSide, labels: dict[Hashable, int], weight: Callable[[str], Hashable]
    ) -> None:
        self._side = side
        self._labels = labels
        self._weight = weight
        self._group = memory_of(side.program).group
        self._last_writes: dict[str, int] = {}  # by group of values that may share memory
        self.of: dict[str, int] = {}
        program = side.program
        for position, operand in enumerate(program.user_inputs.values()):
            if type(operand) is Ref:
                spec = program.graph.spec_of(operand)
                self.of[operand.name] = self._label(("input", position, operand.name, spec.dtype))

    def state(self, value: str) -> tuple[int, int]:
        """The value's label, and that of the last write to its memory."""
        if value not in self.of:
            name = self._side.program.weight_inputs[value]
            self.of[value] = self._label(("weight", self._weight(name)))
        return self.of[value], self._last_writes.get(self._group(value), -1)

    def outputs(self) -> dict[str, str]:
        program = self._side.program
        names = program.flow.root.names
        return {name: self._text(value, names) for name, value in program.user_outputs.items()}

    def walk(self) -> Iterator[tuple[Point, list[str]]]:
        """Label every step, pausing wherever a comparison would look at some values."""
        calls = self._side.program.calls.all
        entering: dict[int, list[Point]] = {}
        leaving: dict[int, list[Point]] = {}
        for call in calls:
            entering.setdefault(call.entry.index, []).append(Point(call.address, is_input=True))
        for call in reversed(calls):
            leaving.setdefault(call.steps[-1].index, []).append(Point(call.address))
        for step in self._side.program.flow.steps:
            for point in entering.get(step.index, ()):
                yield point, list(self._side.values(point))
            if step.control is None:
                self._add(step)
            for point in leaving.get(step.index, ()):
                yield point, list(self._side.values(point))

    def _add(self, step: Step) -> None:
        node, names = step.node, step.scope.names
        arguments = [(own.name, self._text(own.value, names)) for own in node.arguments]
        blocks = [
            (scope.step.node.target, repr(scope.step.control.settings))
            for scope in step.scope.lineage()
            if scope.step and scope.step.control
        ]
        label = self._label((node.target, *arguments, *blocks))
        for position, name in enumerate(step.defines):
            self.of[name] = self._label((label, position, len(step.defines)))
        for name in writes(self._side.program).get(step.index, ()):
            self._last_writes[self._group(name)] = label

    def _text(self, operand: Operand, names: Mapping[str, str]) -> str:
        """Text tells 1 from 1.0 and from True, which equality doesn't."""

        def labelled(leaf: Operand) -> Operand:
            return Ref(str(self.state(names[leaf.name]))) if type(leaf) is Ref else leaf

        return repr(map_leaves(operand, labelled))

    def _label(self, description: Hashable) -> int:
        return self._labels.setdefault(description, len(self._labels))
