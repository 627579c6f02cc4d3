"""Where an axis of the inputs lies in every value, and whether its slices have stayed apart.

An equal size proves nothing, so the axis is followed from step to step. Each operand that has it
says where it goes in the result. If two operands send it to different places, as in `x @ x.T`, the
slices mix.

An axis of size 1 can leave a reshape in several places. All are kept as candidates, and those that
later steps contradict are dropped at the end.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct, structs

from pt2kit._ir.graph import control
from pt2kit._ir.graph.flow import Scope, Step
from pt2kit._ir.graph.nodes import Operand, Ref
from pt2kit._ir.program import Program
from pt2kit._runtime.axes import rules
from pt2kit._runtime.axes.links import Links, try_out
from pt2kit._runtime.axes.rules import Effect, Position, Use
from pt2kit._runtime.executor.operators import kernels
from pt2kit._runtime.executor.plan import memory_of


class Mark(Struct, frozen=True):
    """A value that depends on the followed axis.

    `mixed` is the first step that mixed the slices, and `unsure` the first that may have.
    Unless it is mixed, several `positions` are alternatives. If the axis was `lost` on the way,
    `positions` is a guess, or lacks one.
    """

    positions: tuple[Position, ...] = ()
    mixed: Step | None = None
    unsure: Step | None = None
    lost: bool = False


class Tracked(Struct, frozen=True):
    """`implied` has the constants that must have the axis, to fit a value that depends on it.

    `sized` are those of them that got it from a size written in the graph, which may be the axis's.
    """

    marks: Mapping[str, Mark]
    implied: Mapping[str, Position]
    sized: frozenset[str]
    links: Links


def track(program: Program, seeds: Mapping[str, int | Position]) -> Tracked:
    """Follow one axis, given by where it lies in some inputs or other values."""
    key = ("axis", *seeds.items())
    return program.memo(key, lambda: _Tracker(program, seeds).result())


def _merged(marks: Iterable[Mark], step: Step) -> Mark:
    """What is left of several marks that must hold for one value at once."""
    marks = list(marks)
    mixed = next((mark.mixed for mark in marks if mark.mixed), None)
    unsure = next((mark.unsure for mark in marks if mark.unsure), None)
    placed = [mark.positions for mark in marks if mark.positions]
    every = tuple(dict.fromkeys(position for positions in placed for position in positions))
    common = tuple(position for position in every if all(position in own for own in placed))
    lost = any(mark.lost for mark in marks)
    if mixed or (placed and not common):
        return Mark(every, mixed or step, unsure, lost)
    return Mark(common, None, unsure, lost)


def _after(mark: Mark, positions: Sequence[Position], effect: Effect, step: Step) -> Mark:
    mixed = mark.mixed or (step if effect is Effect.MIXED else None)
    unsure = mark.unsure or (step if effect is Effect.UNSURE else None)
    lost = mark.lost or (effect is Effect.UNSURE and not positions)
    return Mark(tuple(dict.fromkeys(positions)), mixed, unsure, lost)


class _Tracker:
    def __init__(self, program: Program, seeds: Mapping[str, int | Position]) -> None:
        self._program = program
        self._flow = program.flow
        self._links = Links(program)
        self._memory = memory_of(program)
        places = {name: Position(at) if isinstance(at, int) else at for name, at in seeds.items()}
        self._marks = {name: Mark((at,)) for name, at in places.items()}
        self._span = next((at.span(self._links.shape(name)) for name, at in places.items()), 1)
        self._implied: dict[str, Position] = {}
        self._claims: dict[tuple[str, Position], Effect] = {}
        self._aliases: dict[str, list[str]] = defaultdict(list)
        for name in self._flow.values:
            self._aliases[self._memory.group(name)].append(name)

    def result(self) -> Tracked:
        self._scope(self._flow.root)
        for step in reversed(self._flow.steps):
            self._drop_contradicted(step)
        return Tracked(self._marks, self._implied, self._sized(), self._links)

    def _scope(self, scope: Scope) -> None:
        for step in scope.steps:
            if step.control is None:
                self._operator(step)
                self._writes(step)
            elif step.control.kind == "loop":
                self._loop(step, step.control)
            else:
                for body in step.bodies:
                    self._scope(body)
                if step.control.kind == "branch":
                    self._branch(step, step.control)

    def _operator(self, step: Step) -> None:
        if not any(name in self._marks for name in step.reads):
            return
        uses = self._links.uses(step)
        marked = [use for use in uses if use.value in self._marks]
        # A number that was read from the data, or a size that depends on it, affects every slice.
        numbers = [
            self._marks[name]
            for name in step.reads
            if name in self._marks and not self._flow.is_tensor(name)
        ]
        if step.node.op.startswith("sym_") and marked:
            if step.defines and self._links.depends_on_data(step.name):
                numbers.append(Mark(mixed=step))
            marked = []
        if not marked and not numbers:
            return
        if self._links.is_known(step) or not marked:
            arriving = [
                [self._through(step, use, result) for use in marked]
                for result in range(len(step.defines))
            ]
        else:
            arriving = [[mark] for mark in self._tried(step, marked)]
        for result, name in enumerate(step.defines):
            mark = _merged([*arriving[result], *numbers], step)
            self._marks[name] = self._with_constants(step, uses, result, mark)

    def _through(self, step: Step, use: Use, result: int) -> Mark:
        """One operand's mark as it arrives in a result."""
        mark = self._marks[use.value]
        answers = [self._links.forward(step, use, at, result) for at in mark.positions]
        effects = {effect for _, effect in answers}
        effect = next((effect for effect in Effect if effect in effects), Effect.APART)
        if mark.mixed and ([], Effect.UNSURE) in answers:
            mark = structs.replace(mark, lost=True)
        if answers and not mark.mixed:
            # Of several candidates, those that fare best are kept. But the first of several
            # whole axes is the likeliest, so giving it up is no proof.
            is_overruled = answers[0][1] is not effect and mark.positions[0].is_whole
            answers = [answer for answer in answers if answer[1] is effect]
            effect = Effect.UNSURE if is_overruled else effect
        return _after(mark, [at for places, _ in answers for at in places], effect, step)

    def _tried(self, step: Step, marked: list[Use]) -> list[Mark]:
        """The results' marks for an operator that has no rule."""
        marks = {use.value: self._marks[use.value] for use in marked}
        before = _merged([structs.replace(mark, positions=()) for mark in marks.values()], step)
        positions = {name: mark.positions[0] for name, mark in marks.items() if mark.positions}
        if not positions or not step.defines:
            return [before] * len(step.defines)
        kernel = kernels(self._program).get(step.node.target)
        outcomes = None
        # Made-up integers may not suit another library's operator, and a random one never repeats.
        dtypes = (self._flow.spec(name).dtype for name in step.reads if self._flow.is_tensor(name))
        is_safe = step.node.target.startswith("aten.") or all("float" in own for own in dtypes)
        if kernel and is_safe and not kernel.is_random:
            outcomes = try_out(step, kernel, self._links.spec, positions, self._span)
        if outcomes is None:
            outcomes = [(self._guess(name, positions), Effect.UNSURE) for name in step.defines]
            before = structs.replace(before, lost=True)
        return [_after(before, [at] if at else [], effect, step) for at, effect in outcomes]

    def _guess(self, result: str, positions: Mapping[str, Position]) -> Position | None:
        """Most operators leave the leading axes where they are."""
        name, position = next(iter(positions.items()))
        leading = self._links.shape(name)[: position.axis + 1]
        return position if self._links.shape(result)[: len(leading)] == leading else None

    def _with_constants(self, step: Step, uses: list[Use], result: int, mark: Mark) -> Mark:
        """The mark, allowing for the operands that don't depend on the axis but line up with it."""
        if not self._links.is_known(step):
            return mark
        for use in uses:
            is_counter = step.node.op == "index" and self._links.is_counter(use.value)
            if use.value in self._marks or is_counter:
                continue
            for position in mark.positions if mark.mixed else mark.positions[:1]:
                for source, _ in self._links.backward(step, use, position, result):
                    mark = _after(mark, mark.positions, self._claim(use.value, source), step)
        return mark

    def _claim(self, name: str, position: Position) -> Effect:
        """Note that a constant has the axis, and say whether its slices are all alike.

        They are if the axis leads back only to expansions and fills. If it reaches a weight, some
        input or a count, each slice has a value of its own, as with an encoding of time.
        """
        if (name, position) in self._claims:
            return self._claims[name, position]
        effects = {Effect.APART}
        pending, seen = [(name, position)], set()
        while pending:
            value, place = claim = pending.pop()
            if claim in seen or value in self._marks:
                continue
            seen.add(claim)
            self._implied.setdefault(value, place)
            step = self._flow.values[value].step
            if step is None:
                effects.add(Effect.MIXED)
            elif self._links.is_known(step) and not step.control:
                for use in self._links.uses(step):
                    sources = self._links.backward(step, use, place, step.defines.index(value))
                    effects.update(effect for _, effect in sources)
                    pending += [(use.value, source) for source, _ in sources]
                effects.add(self._effect_of_making(step, place))
            elif not rules.is_fill(rules.bare_name(step.node)):
                effects.add(Effect.MIXED if not step.reads else Effect.UNSURE)
        worst = next(effect for effect in reversed(Effect) if effect in effects)
        self._claims[name, position] = Effect.APART if self._span == 1 else worst
        return self._claims[name, position]

    def _effect_of_making(self, step: Step, position: Position) -> Effect:
        """An axis that no operand has is new. Only broadcasting makes its slices alike."""
        uses = self._links.uses(step)
        if any(self._links.backward(step, use, position, 0) for use in uses):
            return Effect.APART
        is_broadcast = rules.bare_name(step.node) in (
            "expand",
            "expand_as",
            "broadcast_to",
            "repeat",
        )
        return Effect.APART if is_broadcast else Effect.UNSURE

    def _writes(self, step: Step) -> None:
        """What is written to a tensor shows in all that share its memory."""
        written = self._memory.writes.get(step.index, ())
        arriving = [self._marks[name] for name in step.reads if name in self._marks]
        if not written or not arriving:
            return
        for target in written:
            is_result = step.defines and self._memory.group(step.name) == self._memory.group(target)
            mark = self._marks.get(step.name) if is_result else Mark(mixed=step)
            if mark is not None:
                self._spread(mark, target, step)

    def _spread(self, mark: Mark, target: str, writer: Step) -> None:
        for name in self._aliases[self._memory.group(target)]:
            step = self._flow.values[name].step
            if step and step.index >= writer.index:
                break
            if name not in self._marks and name in self._implied:
                self._marks[name] = Mark((self._implied[name],))
            elif name not in self._marks and step and not step.control:
                self._operator(step)  # A view of one that has just been marked.
            own = self._marks.get(name, Mark(mixed=writer))
            self._marks[name] = structs.replace(
                own, mixed=own.mixed or mark.mixed, unsure=own.unsure or mark.unsure
            )

    def _mark_of(self, scope: Scope, operand: Operand) -> list[Mark]:
        return [self._marks[name] for name in scope.resolve([operand]) if name in self._marks]

    def _set(self, scope: Scope, operand: Operand, marks: list[Mark], step: Step) -> None:
        for name in scope.resolve([operand]) if marks else ():
            self._marks[name] = _merged(marks, step)

    def _decided_by(self, step: Step, tests: list[Mark]) -> list[Mark]:
        """One test that reads the slices chooses the path for all of them."""
        return [Mark(mixed=test.mixed or step) for test in tests]

    def _branch(self, step: Step, layout: control.Control) -> None:
        test = self._decided_by(step, self._mark_of(step.scope, layout.settings[0]))
        for place, result in enumerate(control.flat_results(step.node)):
            taken = [
                mark
                for body in step.bodies
                for operand in body.graph.outputs[place : place + 1]
                for mark in self._mark_of(body, operand)
            ]
            self._set(step.scope, result, taken + test, step)

    def _loop(self, step: Step, layout: control.Control) -> None:
        """Follows the body until what it carries no longer changes."""
        body, count = step.bodies[-1], len(layout.carried)
        is_map = step.node.target == control.MAP
        is_stacked = step.node.target in (control.MAP, control.SCAN)
        given = [self._mark_of(step.scope, item) for item in (*layout.carried, *layout.sliced)]
        along: list[Mark] = []  # for a loop over the followed axis itself
        for place in range(count if is_stacked else 0, len(given)):
            for mark in given[place]:
                if any(position.axis == 0 for position in mark.positions):
                    effect = Effect.APART if is_map else Effect.MIXED
                    along.append(_after(mark, mark.positions[:1], effect, step))
            if is_stacked:
                given[place] = [_shifted(mark, -1) for mark in given[place] if not along]
        for _ in range(len(layout.carried) + 2):
            for scope in step.bodies:
                for ref, marks in zip(scope.graph.inputs, given, strict=False):
                    self._set(scope, ref, marks, step)
                self._scope(scope)
            returned = [self._mark_of(body, operand) for operand in body.graph.outputs]
            given[:count] = [old + new for old, new in zip(given[:count], returned, strict=False)]
        tests = []
        if step.node.target == control.WHILE:
            tests = self._mark_of(step.bodies[0], step.bodies[0].graph.outputs[0])
            along = []
        for place, result in enumerate(control.flat_results(step.node)[: len(returned)]):
            if place < count:
                marks = given[place] + self._decided_by(step, tests + along)
            else:
                marks = [_shifted(mark, 1) for mark in returned[place]] + along
            self._set(step.scope, result, marks, step)

    def _drop_contradicted(self, step: Step) -> None:
        """Keep only the operands' candidates that lead to one of the result's."""
        mark = self._marks.get(step.name)
        if mark is None or mark.mixed or step.control or not self._links.is_known(step):
            return
        for use in self._links.uses(step):
            own = self._marks.get(use.value)
            if own and len(own.positions) > 1 and not own.mixed:
                fitting = tuple(
                    position
                    for position in own.positions
                    if set(self._links.forward(step, use, position, 0)[0]) & set(mark.positions)
                )
                self._marks[use.value] = structs.replace(own, positions=fitting or own.positions)

    def _sized(self) -> frozenset[str]:
        sized: set[str] = set()
        for step in self._flow.steps:
            for name in filter(self._implied.__contains__, step.defines):
                op = rules.bare_name(step.node)
                sizes = step.node.argument("size", step.node.argument("shape"))
                axis = self._implied[name].axis
                is_written = type(sizes) is tuple and axis < len(sizes) and sizes[axis] != -1
                is_copied = rules.is_fill(op) or op in ("expand_as", "repeat")
                if is_written or is_copied or not sized.isdisjoint(step.reads):
                    sized.add(name)
        return frozenset(sized)


def _shifted(mark: Mark, by: int) -> Mark:
    """The mark on a tensor that has gained or lost a leading axis."""
    positions = tuple(at.on(at.axis + by) for at in mark.positions if at.axis + by >= 0)
    return structs.replace(mark, positions=positions)


def output_axes(program: Program, output: str, inputs: Mapping[str, int]) -> list[int]:
    """The axes of an output that are the same as the given axis of each of some inputs."""
    value = program.user_outputs[output]
    if not isinstance(value, Ref):
        return []
    seeds = {program.user_inputs[name].name: axis for name, axis in inputs.items()}
    mark = track(program, seeds).marks.get(program.flow.root.names[value.name])
    return [position.axis for position in mark.positions if position.is_whole] if mark else []
