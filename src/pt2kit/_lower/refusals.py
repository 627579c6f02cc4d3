"""Says where a back end's refusal lies, for a verb that raises on one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pt2kit._backends.backend import Backend
from pt2kit._backends.failure import Failure
from pt2kit._compare.sides.program import ProgramSide
from pt2kit._compare.sides.protocol import Arguments
from pt2kit._errors import Error, InputError, RunError
from pt2kit._inputs.seeded import seeded_inputs
from pt2kit._ir.program import Program
from pt2kit._lower import findings
from pt2kit._lower.canary import heeds_its_program
from pt2kit._lower.cases import TrialInputs
from pt2kit._lower.pieces import Cutter
from pt2kit._lower.search import Search
from pt2kit._lower.trial import Outcome, Trials
from pt2kit._observe.metrics import Tolerance
from pt2kit._runtime.inputs import sample_inputs

_MOST_NAMED = 5


@contextmanager
def placing_failures(
    backend: Backend, side: ProgramSide, calls: Sequence[Arguments], tolerance: Tolerance
) -> Iterator[None]:
    """A `Failure` in the block becomes a RunError that names the operator and the module."""
    try:
        yield
    except Failure as failure:
        program = side.program
        leaves = (
            side.leaves(calls[0]) if calls else sample_inputs(program) or seeded_inputs(program)
        )
        trials = Trials(backend, program, tolerance, side.trust)
        raise _explained(trials, program, TrialInputs("", leaves), failure) from failure.__cause__


def _explained(trials: Trials, program: Program, case: TrialInputs, failure: Failure) -> Error:
    """The failure with the operators and modules that cause it."""
    whole = Outcome.of(failure)
    faults = []
    try:
        can_search = heeds_its_program(trials, whole)
    except InputError:
        if trials.backend.is_named:
            raise
        can_search = False  # The caller gets a RunError from a function of their own.
    if can_search:
        faults = Search(trials, Cutter(program, [case]), lambda *_: None).failures(whole)
    places = []
    for group in findings.grouped(faults)[:_MOST_NAMED]:
        found = findings.finding_of(program, group, trials.backend.name, case, was_fixing=False)
        module = repr(found.module) if found.module else "the model itself"
        line = f" ({found.file}:{found.line})" if found.file else ""
        places.append(f"{found.operator} in {module}{line}")
    where = f" It can't take {', '.join(places)}." if places else ""
    return RunError(
        f"{failure.message.rstrip('.')}.{where}",
        "`pt2 lower` lists every such operator, and `pt2 reduce --backend` makes a bug report.",
    )
