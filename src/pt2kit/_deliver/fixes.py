"""Routes around faults, by putting an equivalent form in the place of the guilty nodes alone."""

from collections.abc import Collection, Sequence

from msgspec import Struct

from pt2kit._judge.trial_inputs import Trial
from pt2kit._errors import Error
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.program import Program
from pt2kit._judge.backend_faults.part_lower_chance import draws
from pt2kit._deliver.equivalent_forms import Form
from pt2kit._deliver.equivalent_forms import forms_of
from pt2kit._judge.backend_faults.subgraphs import Cutter
from pt2kit._judge.backend_faults.subgraphs import is_work
from pt2kit._deliver.part_lower_rewriting import rewritten
from pt2kit._judge.backend_faults.search import MOST_TOGETHER
from pt2kit._judge.backend_faults.search import BackendFault
from pt2kit._judge.backend_faults.trial import Trials
from pt2kit._runtime.executor.operators import writes


class Fixed(Struct, frozen=True, kw_only=True):
    program: Program
    operator: str
    form: str


class Fixer:
    """Steps are known by the names of their results, which a rewrite keeps."""

    def __init__(self, trials: Trials, original: Program, cases: Sequence[Trial]) -> None:
        self._trials = trials
        self._original = original
        self._cases = cases

    def fixed(
        self, program: Program, faults: Sequence[BackendFault], guilty: Collection[str]
    ) -> Fixed | None:
        """The program without one finding's faults. `guilty` names the nodes of all findings.

        A form is kept if the program still gives the original's outputs on our executor, and if
        the back end gets the new nodes right. The whole artefact is judged afterwards.
        """
        places = [[_step_named(program, step.name) for step in fault.steps] for fault in faults]
        if len(places[0]) > MOST_TOGETHER:
            return None
        for position in reversed(range(len(places[0]))):
            steps = list(dict.fromkeys(place[position] for place in places))
            if any(step.index in writes(program) or draws(program, step) for step in steps):
                continue  # No comparison of outputs would show that a form is the same.
            for form in forms_of(steps[0].node.target):
                if changed := self._tried(program, steps, form, places, guilty):
                    operator = steps[0].node.target
                    return Fixed(program=changed, operator=operator, form=form.description)
        return None

    def _tried(
        self,
        program: Program,
        steps: list[Step],
        form: Form,
        places: list[list[Step]],
        guilty: Collection[str],
    ) -> Program | None:
        try:
            changed = rewritten(program, steps, form.function)
            involved = {step.name for place in places for step in place}
            added = changed.flow.values.keys() - program.flow.values.keys()
            new_steps = [
                step
                for step in changed.flow.steps
                if is_work(changed.flow, step) and not (involved | added).isdisjoint(step.defines)
            ]
            others = {s.index for s in changed.flow.steps if s.name in set(guilty) - involved}
            piece = Cutter(changed, self._cases).piece(new_steps, others)
            is_good = (
                piece is not None
                and self._is_equivalent(changed)
                and self._trials.attempt(piece.program, piece.cases) is None
            )
        except Error:
            return None
        return changed if is_good else None

    def _is_equivalent(self, changed: Program) -> bool:
        return all(self._trials.agree(self._original, changed, case) for case in self._cases)


def _step_named(program: Program, value: str) -> Step:
    step = program.flow.values[value].step
    assert step is not None
    return step
