"""Routes around faults, by putting an equivalent form in the place of the guilty nodes."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from msgspec import Struct

from pt2kit._deliver.forms import complex_pairs, splice
from pt2kit._deliver.forms.general import forms_of
from pt2kit._deliver.forms.table import FORMS, Form
from pt2kit._errors import Error
from pt2kit._ir.graph.aliasing import is_in_place
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.program import Program
from pt2kit._judge.backend_faults.findings import grouped, most_suspect_first
from pt2kit._judge.backend_faults.search import MOST_TOGETHER, BackendFault, Search
from pt2kit._judge.backend_faults.subgraphs import Cutter, Piece, is_work
from pt2kit._judge.backend_faults.trial import Outcome, Trials, draws
from pt2kit._judge.backends.backend import OutOfTime
from pt2kit._judge.trial_inputs import Trial
from pt2kit._runtime.executor.operators import writes

_AS_REAL = "aten.view_as_real.default"
_MOST_LEVELS = 3  # of forms within forms
_MOST_REWORKED = 2  # of one node's forms, if none passes as it is


class Fixed(Struct, frozen=True, kw_only=True):
    program: Program
    operator: str
    form: str


class _Failed(Struct, frozen=True):
    """An equivalent form, with its nodes as the piece on which the back end failed."""

    fixed: Fixed
    piece: Piece
    outcome: Outcome


def has_form(program: Program, steps: Sequence[Step]) -> bool:
    """Whether one of the steps can be written without its operator, as the program calls it."""
    constants = splice.constant_steps(program)
    for step in steps:
        forms = forms_of(step.node.target, with_guesses=False)
        if _is_replaceable(program, step) and (step in constants or _fitting(program, step, forms)):
            return True
    return False


class Fixer:
    """Steps are known by the names of their results, which a rewrite keeps."""

    def __init__(self, trials: Trials, original: Program, cases: Sequence[Trial]) -> None:
        self._trials = trials
        self._original = original
        self._cases = cases

    def fixed(
        self,
        program: Program,
        faults: Sequence[BackendFault],
        guilty: Collection[str],
        level: int = 1,
    ) -> Fixed | None:
        """The program without one finding's faults. `guilty` names the nodes of all findings.

        A form is kept if the program still gives the original's outputs on our executor, and if
        the back end gets the new nodes right. The whole artefact is judged afterwards.
        """
        places = [_found_again(program, fault.steps) for fault in faults]
        if not all(places) or len(places[0]) > MOST_TOGETHER:
            return None
        involved = {step.name for place in places for step in place}
        failures: list[_Failed] = []
        tried = set()
        for candidate in self._candidates(program, places):
            changed = candidate.program
            outline = repr([(step.node.target, step.node.operands) for step in changed.flow.steps])
            if outline in tried:
                continue
            tried.add(outline)
            with suppress(Error):
                if not all(self._trials.agree(self._original, changed, c) for c in self._cases):
                    continue
                if not (steps := _new_steps(program, changed, involved)):
                    return candidate
                others = {s.index for s in changed.flow.steps if s.name in set(guilty) - involved}
                if piece := Cutter(changed, self._cases).piece(steps, others):
                    outcome = self._trials.attempt(piece.program, piece.cases)
                    if outcome is None:
                        return candidate
                    failures.append(_Failed(candidate, piece, outcome))
        # A form that still has the operator would only be given the same forms again.
        hopeful = [own for own in failures if not _has(own.piece.program, own.fixed.operator)]
        for failure in hopeful[: _MOST_REWORKED if level < _MOST_LEVELS else 0]:
            if reworked := self._reworked(failure, set(guilty) - involved, level):
                return reworked
        return None

    def _reworked(self, failure: _Failed, guilty: set[str], level: int) -> Fixed | None:
        """Search the nodes that a form leaves, and give the faulty ones forms in their turn."""
        piece, faults = failure.piece, []
        with self._trials.searching(), suppress(OutOfTime):
            faults = Search(self._trials, Cutter(piece.program, piece.cases)).run(failure.outcome)
        program, form = failure.fixed.program, failure.fixed.form
        guilty = guilty | {fault.steps[-1].name for fault in faults}
        for group in grouped(faults):
            inner = self.fixed(program, group, guilty, level + 1)
            if inner is None:
                return None
            guilty -= {fault.steps[-1].name for fault in group}
            program, form = inner.program, f"{form}, in which {inner.operator} is {inner.form}"
        return (
            Fixed(program=program, operator=failure.fixed.operator, form=form) if faults else None
        )

    def _candidates(self, program: Program, places: list[list[Step]]) -> Iterator[Fixed]:
        """Each way to write one of a fault's nodes, at all the places that have the fault."""
        for position in map(places[0].index, most_suspect_first(program, places[0])):
            steps = list(dict.fromkeys(place[position] for place in places))
            if all(_is_replaceable(program, step) for step in steps):
                for form, changed in self._rewrites(program, steps):
                    yield Fixed(program=changed, operator=steps[0].node.target, form=form)

    def _rewrites(self, program: Program, steps: list[Step]) -> Iterator[tuple[str, Program]]:
        target = steps[0].node.target
        if splice.constant_steps(program).issuperset(steps):
            with suppress(Error):
                yield "a constant", splice.folded(program, steps, self._cases[0])
        # What takes a complex result would be next to fail, so such a node goes with all of them.
        makes_complex = any(_is_complex(program, value) for value in steps[0].defines)
        if makes_complex:
            yield from self._in_real_pairs(program, steps)
        for form in forms_of(target):
            with suppress(Error):
                changed = splice.rewritten(program, steps, form)
                yield form.description, self._tidied(program, changed, target)
        if not makes_complex:
            yield from self._in_real_pairs(program, steps)

    def _in_real_pairs(self, program: Program, steps: list[Step]) -> Iterator[tuple[str, Program]]:
        """The steps in real arithmetic, with all that are joined to them by complex values."""
        region, changed = _complex_region(program, steps), program
        with suppress(Error):
            for old in region:
                (step,) = _found_again(changed, [old])
                if form := _fitting(changed, step, FORMS.get(step.node.target, [])):
                    changed = splice.rewritten(changed, [step], form)
            if region and (changed := self._tidied(program, changed, "")) is not program:
                yield f"{complex_pairs.DESCRIPTION}, as are its complex neighbours", changed

    def _tidied(self, program: Program, changed: Program, target: str) -> Program:
        """Cancel complex views, and fold the new constants that the back end couldn't compute."""
        changed = splice.without_complex_views(changed)
        steps = [
            step
            for step in sorted(splice.constant_steps(changed), key=lambda own: own.index)
            if step.name not in program.flow.values and step.node.target in (target, _AS_REAL)
        ]
        return splice.folded(changed, steps, self._cases[0]) if steps else changed


def _found_again(program: Program, steps: Sequence[Step]) -> list[Step]:
    """The steps in a later form of their program, or none if a fix has taken one along."""
    values = program.flow.values
    found = []
    for old in steps:
        step = values[old.name].step if old.name in values else None
        if step is None or step.node.target != old.node.target:
            return []
        found.append(step)
    return found


def _new_steps(program: Program, changed: Program, involved: set[str]) -> list[Step]:
    names = involved | (changed.flow.values.keys() - program.flow.values.keys())
    steps = (step for step in changed.flow.steps if not names.isdisjoint(step.defines))
    return [step for step in steps if is_work(changed.flow, step)]


def _has(program: Program, target: str) -> bool:
    return any(step.node.target == target for step in program.flow.steps)


def _is_replaceable(program: Program, step: Step) -> bool:
    """No comparison of results would show that a draw, or a write on the side, is the same."""
    writes_aside = step.index in writes(program) and not is_in_place(step.node)
    return not writes_aside and not draws(program, step)


def _fitting(program: Program, step: Step, forms: Sequence[Form]) -> Form | None:
    for form in forms:
        with suppress(Error):
            splice.traced_form(program, step, form)
            return form
    return None


def _is_complex(program: Program, value: str) -> bool:
    return "complex" in program.flow.spec(value).dtype


def _complex_region(program: Program, steps: Sequence[Step]) -> list[Step]:
    flow, pending = program.flow, list(steps)
    found: set[Step] = set()
    while pending:
        step = pending.pop()
        for value in (*step.reads, *step.defines):
            if _is_complex(program, value):
                joined = set(filter(None, (flow.values[value].step, *flow.users[value])))
                pending += joined - found
                found |= joined
    return sorted(found, key=lambda step: step.index)
