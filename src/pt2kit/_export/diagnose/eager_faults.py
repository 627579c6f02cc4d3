"""Faults that eager runs alone show: what makes the model differ from one call to the next."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from types import FrameType
from typing import Any

from pt2kit._export.check.advice import Fault
from pt2kit._export.check.subject import EagerRun, Subject
from pt2kit._export.eager.process_state import load_dice
from pt2kit._export.eager.values import comparable, difference, fingerprint
from pt2kit._export.eager.walker import LineLog, Note, SeenCall, parting, parting_step
from pt2kit._runtime.bridge.frames import CallId, Place

_CLOCK_STEP = 1_234_567.891  # seconds
Rerun = Callable[..., EagerRun]


def differs(one: EagerRun, other: EagerRun) -> bool:
    if one.error or other.error:
        return bool(one.error) != bool(other.error)
    hidden = (comparable(run.output, 3) for run in (one, other))
    return bool(difference(one.result, other.result) or difference(*hidden))


def baked_faults(subject: Subject, eager: EagerRun) -> list[Fault]:
    """Runs again from the same state and torch seed, but with other luck and at another time."""
    found: dict[CallId, Place] = {}
    for luck in range(3 if eager.used_chance else 1):
        again = partial(
            subject.run,
            eager.inputs,
            prepare=partial(load_dice, luck),
            clock=_CLOCK_STEP * (luck + 1),
        )
        other = again()
        if differs(eager, other):
            suspects = {c: p for c, p in partings(eager, other).items() if c not in found}
            found |= _lines(suspects, partial(subject.run, eager.inputs), again, _locals)
    return [Fault("baked", place) for place in found.values()]


def training_faults(subject: Subject, eager: EagerRun) -> list[Fault]:
    """The lines at which training mode changes the output or the state.

    1. Run with every module's flag off. If that changes nothing, there is no fault.
    2. Run so again: calls that differ between these two runs are noise, and are set aside.
    3. Find the line at which each other call parts from the run in training mode.
    4. Keep the lines whose modules have an effect when only they train, or all if none has.
    """
    training = {path for path, module in subject.model.named_modules() if module.training}
    if not training:
        return []

    def run(paths: Iterable[str] = (), **options: Any) -> EagerRun:
        def prepare() -> None:  # Not eval(), which a module can override to do more.
            for path, module in subject.model.named_modules():
                module.training = path in paths

        return subject.run(eager.inputs, prepare=prepare, **options)

    def has_effect(one: EagerRun) -> bool:
        return differs(one, evaluated) or one.written != evaluated.written

    evaluated = run()
    if evaluated.error or not has_effect(eager):
        return []
    repeat = run()
    noise = partings(evaluated, repeat)
    suspects = {c: p for c, p in partings(eager, evaluated).items() if c not in noise}
    by_line: dict[Any, list[Place]] = defaultdict(list)
    for place in _lines(suspects, partial(run, training), run, None).values():
        by_line[place.file, place.line].append(place)
    groups = list(by_line.values())
    confirmed = [group for group in groups if has_effect(run({p.call[0] for p in group}))]
    return [Fault("training", place) for group in confirmed or groups for place in group]


def partings(one: EagerRun, other: EagerRun) -> dict[CallId, Place]:
    """The calls whose own code did something else, and not just with other tensors."""
    found = {}
    for id_, call in one.calls.items():
        twin = other.calls.get(id_)
        place = parting_step(call, twin, by_data=True)
        if place and twin and not _read_other_values(call, twin):
            found[id_] = place
    return found


def _read_other_values(one: SeenCall, other: SeenCall) -> bool:
    """Whether a number came out of a tensor that differed, before the two calls parted."""
    for key, step in one.steps.items():
        twin = other.steps.get(key)
        if twin is None or twin.given != step.given:
            return False
        ours, theirs = (fingerprint(each.result and each.result.leaves) for each in (step, twin))
        if ours != theirs:
            return True
    return False


def _lines(
    suspects: dict[CallId, Place], one: Rerun, other: Rerun, note: Note | None
) -> dict[CallId, Place]:
    """Moves each place from the operator that differed to the line that made it differ."""
    if not suspects:
        return {}
    logs = LineLog(suspects, note), LineLog(suspects, note)
    one(watch=logs[0].attach)
    other(watch=logs[1].attach)
    return {call: parting(*logs, call) or place for call, place in suspects.items()}


def _locals(frame: FrameType, returned: object) -> object:
    return fingerprint(dict(frame.f_locals)), fingerprint(returned)
