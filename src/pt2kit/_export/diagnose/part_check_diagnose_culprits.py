"""The module calls at which a program departs from its model, by the judge's culprit search."""

from typing import Any

from pt2kit._export.check.subject import Inputs
from pt2kit._export.check.subject import Subject
from pt2kit._export.check.space import decoded
from pt2kit._judge.culprits.blame import Match
from pt2kit._judge.judge import Judge
from pt2kit._judge.sides.eager import EagerSide
from pt2kit._judge.sides.program import ProgramSide
from pt2kit._runtime.bridge.frames import CallId
from pt2kit._errors import Error
from pt2kit._ir.select.addresses import Address


def departures(subject: Subject, exported: Any, inputs: Inputs, visible: Inputs) -> list[CallId]:
    """Every call whose own code makes a difference, in order. Empty if that can't be told.

    The program is the reference, and the model is corrected, because only a model can go on with a
    tensor of another shape. `visible` are the inputs as the program takes them.
    """
    try:
        program = ProgramSide(decoded(exported), None, False)
        call = visible.copied()
        sites = program.sites(call)  # The program has the model's own addresses.
        match = Match(program, EagerSide(subject.model, inputs.copied()), sites, sites)
        tolerance = Judge(program, program).policy(call).tolerance
        subject.reset()
        with subject.running():
            found = match.own_errors([call], tolerance, by_shape=True)
    except Error:
        return []
    finally:
        subject.reset()
    failing = (
        b for b in match.blames(found, tolerance) if not b.errors.ok and b.key.kind != "state"
    )
    owners = (
        Address.parse(blame.owner if blame.key.kind == "activation" else "") for blame in failing
    )
    return list(
        dict.fromkeys((owner.name, owner.call) for owner in owners if owner.kind == "module")
    )
