"""Faults that eager runs alone show: luck, training mode, and state that a later call reads."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from types import FrameType
from typing import Any

import torch

from pt2kit._export.check.advice import Fault
from pt2kit._export.check.case import Case, DeclaredSpace
from pt2kit._export.check.subject import EagerRun, Example, Subject
from pt2kit._export.eager.process_state import load_dice
from pt2kit._export.eager.snapshot import MISSING, Content, StateChange, apply, same
from pt2kit._export.eager.values import comparable, difference, fingerprint, is_dense
from pt2kit._export.eager.walker import LineLog, Note, SeenCall, Walker, parting, parting_step
from pt2kit._judge.trial_inputs import TrialMaker, Variations
from pt2kit._runtime.bridge.frames import ROOT, CallId, Place, is_installed, parsed
from pt2kit._torch.modes import seed_generators

# Calls to skip ahead by. A count near the last is a multiple of most periods that people choose.
_LEAPS = (2, 2**10 * 3**3 * 5**4 * 7 - 1, 2**10 * 3**3 * 5**4 * 7)
_LONGEST_LIST = 2**10 * 3**3 * 5**2
_MOST_THRESHOLDS = 8
_LATER = 5  # calls
_FAR = 1000  # A running statistic is moved by this factor, to either side.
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

    def run(
        paths: Iterable[str] = (), watch: Callable[[Walker], object] = lambda _: None
    ) -> EagerRun:
        def prepare() -> None:  # Not eval(), which a module can override to do more.
            for path, module in subject.model.named_modules():
                module.training = path in paths

        return subject.run(eager.inputs, prepare=prepare, watch=watch)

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


def state_faults(case: Case, kept_up: set[str], baked: Callable[[], list[Fault]]) -> list[Fault]:
    """Python state is a fault only if starting from its later values changes a result.

    `kept_up` are the buffers that the program does update.
    """
    subject, eager = case.subject, case.eager
    first = _python_changes(eager, kept_up)
    if not first:
        return []
    is_noisy = baked() and differs(eager, subject.run(eager.inputs))
    noisy = {fault.place.call[0] for fault in baked() if is_noisy}
    space = DeclaredSpace(case, eager.inputs.call)
    trials = TrialMaker(space, Variations()).trials()
    others = [Example(*trial.calls[0]) for trial in trials if not trial.is_large]
    others += [run.inputs for run in case.more]
    baselines = [eager, *(run for run in map(subject.run, others) if not run.error)]

    def matters(changes: list[StateChange], inputs: list[EagerRun]) -> bool:
        for baseline in inputs:
            run = subject.run(baseline.inputs, prepare=partial(apply, changes))
            if differs(baseline, run) and not (noisy and _only_noise(baseline, run, noisy)):
                return True
        return False

    guilty: dict[str, list[StateChange]] = {}
    for future in _futures(case, first, kept_up):
        inputs = baselines if future is first else baselines[:1]
        open_changes = [change for change in future if change.cell.owner not in guilty]
        if not open_changes or not matters(open_changes, inputs):
            continue
        for owner in dict.fromkeys(change.cell.owner for change in open_changes):
            own = [change for change in open_changes if change.cell.owner == owner]
            if len(own) == len(open_changes) or matters(own, inputs):
                guilty[owner] = _essential(own, partial(matters, inputs=inputs))
        if all(change.cell.owner in guilty for change in first):
            break
    found = {(id(change.cell), change.key) for changes in guilty.values() for change in changes}
    faults = []
    for place, change in case.unmoved.items():
        if (id(change.cell), change.key) in found:
            found.remove((id(change.cell), change.key))
            faults.append(Fault("state", place, None, {"name": change.name}))
    moved = [c for changes in guilty.values() for c in changes if (id(c.cell), c.key) in found]
    return faults + _writers(subject, eager, moved)


def unmoved_numbers(subject: Subject, eager: EagerRun) -> dict[Place, StateChange]:
    """The numbers that a function stores after reading a tensor, if the example left them as is.

    A running maximum or a count of outliers is state, though no snapshot shows it change.
    """
    tree = cache(parsed)
    moved = {(change.cell.owner, change.key) for change in eager.changes}
    found = {}
    for read in eager.data_reads:
        for key, line in _stores_around(tree(read.file), read.line):
            for cell in subject.cells:
                value = cell.saved.get(key)
                is_own = cell.owner == read.call[0] and (cell.owner, key) not in moved
                if is_own and type(value) in (bool, int, float):
                    moved.add((cell.owner, key))
                    found[Place(read.call, read.file, line)] = StateChange(cell, key, value)
    return found


def _stores_around(tree: ast.Module, line: int) -> Iterator[tuple[object, int]]:
    """The attributes, keys and outer variables that the function at a line assigns to."""
    for function in ast.walk(tree):
        if not isinstance(function, ast.FunctionDef):
            continue
        if not function.lineno <= line <= (function.end_lineno or 0):
            continue
        nodes = list(ast.walk(function))
        declared = (node for node in nodes if isinstance(node, ast.Global | ast.Nonlocal))
        outer = {name for node in declared for name in node.names}
        for node in nodes:
            match node:
                case ast.Attribute(ctx=ast.Store(), attr=key):
                    yield key, node.lineno
                case ast.Subscript(ctx=ast.Store(), slice=ast.Constant(value=constant)):
                    yield constant, node.lineno
                case ast.Name(ctx=ast.Store(), id=key) if key in outer:
                    yield key, node.lineno


def _futures(
    case: Case, first: list[StateChange], kept_up: set[str]
) -> Iterator[list[StateChange]]:
    """The state after one call, after a few, as other data would leave it, and far ahead."""
    yield first
    inputs = case.eager.inputs
    run = case.subject.run(inputs, prepare=partial(seed_generators, 1))  # It may keep a draw.
    for _ in range(_LATER - 1):
        run = case.subject.run(inputs, fresh=False)
    later = _python_changes(run, kept_up)
    yield later
    values = {(id(change.cell), change.key): change.value for change in later}
    moves: list[Callable[[StateChange], Any]] = [
        partial(_after_other_data, case.eager, factor) for factor in (_FAR, -_FAR)
    ]
    for calls in (*_LEAPS, *_thresholds(case, first)):
        moves.append(partial(_after_calls, values, calls))
    for move in moves:
        future = [StateChange(change.cell, change.key, move(change)) for change in first]
        if any(new.value is not old.value for new, old in zip(future, first, strict=True)):
            yield future


def _after_other_data(eager: EagerRun, factor: int, change: StateChange) -> object:
    """The state, with what it took from the inputs moved far away. A cache by size stays."""
    has_read = any(read.call[0] == change.cell.owner for read in eager.data_reads)

    def moved(value: Any) -> Any:
        if isinstance(value, Content) and isinstance(value.items, list):
            return Content([moved(item) for item in value.items])
        if is_dense(value) and value in eager.from_data:
            if value.dtype == torch.bool:
                return ~value
            return ((value.detach().abs() + 1) * factor).to(value.dtype)
        if has_read and type(value) in (bool, int, float):
            return not value if type(value) is bool else (abs(value) + 1) * factor
        return value

    return moved(change.value)


def _after_calls(later: dict[tuple[int, object], Any], calls: int, change: StateChange) -> object:
    """A counter, a sum or a growing list, as it would be after that many calls."""
    value, then = change.value, later.get((id(change.cell), change.key), MISSING)
    if isinstance(value, Content) and isinstance(value.items, list):
        added = value.items[len(change.before.items) :]
        if not added or not isinstance(then, Content) or len(then.items) <= len(value.items):
            return value
        repeats = calls if calls < _LONGEST_LIST else _LONGEST_LIST - calls % 2
        return Content(value.items + added * min(repeats - 1, _LONGEST_LIST // len(added)))
    if type(value) in (int, float) and type(then) is type(value) and then != value:
        return value + type(value)((then - value) / (_LATER - 1)) * (calls - 1)
    if is_dense(value) and is_dense(then) and value.numel() == then.numel() == 1:
        step = (then.item() - value.item()) / (_LATER - 1)
        return (value.detach() + step * (calls - 1)).to(value.dtype) if step else value
    return value


def _thresholds(case: Case, changes: list[StateChange]) -> list[int]:
    """Counts at which the code may act, as in `if self.calls == 1000`, and those before them."""
    numbers: list[object] = []
    for owner in dict.fromkeys(change.cell.owner for change in changes):
        module = case.subject.model.get_submodule(owner)
        code = getattr(type(module).forward, "__code__", None)
        if code and not is_installed(code.co_filename):
            numbers += [*code.co_consts, *vars(module).values()]
    counts = sorted({n for n in numbers if type(n) is int and n > _LATER}, reverse=True)
    return [count - back for count in counts[:_MOST_THRESHOLDS] for back in (0, 1)]


def _only_noise(baseline: EagerRun, run: EagerRun, noisy: set[str]) -> bool:
    return not run.error and all(path in noisy for path, _ in partings(baseline, run))


def _python_changes(run: EagerRun, kept_up: set[str]) -> list[StateChange]:
    """A torch.Generator is left out too: the program holds one, which a second call judges."""

    def is_in_program(change: StateChange) -> bool:
        if change.cell.is_generator:
            return is_dense(change.value.items)
        return f"{change.cell.owner}.{change.key}".lstrip(".") in kept_up

    return [change for change in run.changes if not is_in_program(change)]


def _essential(
    changes: list[StateChange], matters: Callable[[list[StateChange]], bool]
) -> list[StateChange]:
    """Of one module's changes, those to report: not its bookkeeping, nor a flag beside data."""
    alone = [change for change in changes if len(changes) > 1 and matters([change])]
    if any(not isinstance(change.value, bool) for change in alone):
        return [change for change in alone if not isinstance(change.value, bool)]
    data = [change for change in changes if is_dense(change.value)]
    return (data or alone or changes)[:1]


def _writers(subject: Subject, eager: EagerRun, changes: list[StateChange]) -> list[Fault]:
    """Each line that makes one of the changes."""
    if not changes:
        return []
    last: list[Any] = []

    def note(*_: object) -> list[StateChange]:
        now = [change.cell.read().get(change.key, MISSING) for change in changes]
        moved = [c for c, a, b in zip(changes, last or now, now, strict=True) if not same(a, b)]
        last[:] = now
        return moved

    log = LineLog(None, note)
    subject.run(eager.inputs, watch=log.attach)
    places: dict[tuple[int, CallId], tuple[StateChange, Place]] = {}
    for moment in log.in_order:
        for change in moment.note:
            owner = (change.cell.owner, 0)
            # Torch's own modules and hooks have no lines of the user's, so their caller shows.
            is_inner = owner in eager.calls and owner not in log.moments
            place = moment.place.at(owner) if is_inner else moment.place
            places.setdefault((id(change), place.call), (change, place))
    for change in changes:
        if not any(change is found for found, _ in places.values()):
            call = eager.calls.get((change.cell.owner, 0), eager.calls[ROOT])
            places[id(change), call.id] = change, call.place
    return [
        Fault("baked" if change.cell.is_generator else "state", place, None, {"name": change.name})
        for change, place in places.values()
    ]
