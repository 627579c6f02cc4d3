"""Who reads a tensor after a module has written to it, or has handed it back.

In `y = self.relu(h)` with an in-place ReLU, `y` and `h` are one tensor, and the graph has one name
for both. A hook that replaces the call's input or output parts them: `y` changes, and `h` doesn't.
So a replacement needs to know which later reads went through which variable.
"""

import re

from msgspec import Struct

from pt2kit._ir.calls.ambiguity import Doubt, may_have_kept_tensor, output_doubt
from pt2kit._ir.calls.boundary import inputs_of, is_read_after, is_renaming, outputs_of
from pt2kit._ir.calls.call_records import call_records
from pt2kit._ir.calls.call_sites import CallSite, ResultUse, line_in, mentions, site_of
from pt2kit._ir.calls.call_tree import Call, is_sequential
from pt2kit._ir.graph.aliasing import is_in_place
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.program import Program

_GIVEN_TWICE = Doubt(
    "the call was given one tensor as several arguments, so replacing one replaces them all",
    is_grave=True,
)
_READ_AGAIN = Doubt(
    "the call returns the very tensor that it was given, the caller reads that under both names, "
    "and the graph has one name for the two",
    is_grave=True,
)
_MAY_BE_READ_AGAIN = Doubt(
    "the call may return the very tensor that it was given, and the file doesn't show whether "
    "the caller reads that again under its old name"
)


class Handoff(Struct, frozen=True):
    """Once the call `until` has returned, the values in `names` are the caller's own tensor again.

    Before that they are the call's result. Without `until`, they stay so.
    """

    names: tuple[str, ...] = ()
    until: Call | None = None
    doubt: Doubt | None = None


def handoff(program: Program, call: Call, value: str) -> Handoff:
    """Follow one of a call's inputs outwards, through each enclosing call that was given it too.

    It ends at the first call that returns something else, or whose result is dropped: whoever
    reads the tensor after that can only have held it from before.
    """
    names = {value}
    doubt = _GIVEN_TWICE if inputs_of(program, call).values.count(value) > 1 else None
    inner = call
    while inner.parent is not None:
        for step in inner.steps:
            if step.reads and step.reads[0] in names and _keeps_tensor(program, step):
                names.update(step.defines[:1])
        returned = outputs_of(program, inner).values[:1]
        if names.isdisjoint(returned):
            if inner is call and len(names) == 1:
                doubt = doubt or _functional_doubt(program, call, value)
            if _may_hand_back(program, inner, names):
                doubt = doubt or _MAY_BE_READ_AGAIN
            return Handoff(tuple(sorted(names)), inner, doubt)
        readers = _readers(program, inner, names)
        site = site_of(program, inner)
        by_old_name = _by_old_name(program, inner, site, readers)
        if site and _is_dropped(program, inner, site, readers):
            doubt = doubt if by_old_name == readers else doubt or _MAY_BE_READ_AGAIN
            return Handoff(tuple(sorted(names)), inner, doubt)
        if by_old_name:
            doubt = _READ_AGAIN
        elif _is_read_unseen(program, inner, site, names):
            doubt = doubt or _MAY_BE_READ_AGAIN
        if not _was_given(program, inner.parent, value):
            break
        inner = inner.parent
    return Handoff(tuple(sorted(names)), None, doubt)


def result_handoff(program: Program, call: Call, value: str) -> Handoff:
    """The same for one of the call's outputs, if that may be one of its inputs."""
    for given in inputs_of(program, call).values:
        later = handoff(program, call, given)
        if value in later.names:
            return later
        if doubt := _functional_doubt(program, call, given):
            return Handoff(doubt=doubt)
    return Handoff()


def _was_given(program: Program, call: Call, value: str) -> bool:
    """Whether the value is one of the call's inputs, perhaps after earlier writes to it."""
    inputs = inputs_of(program, call).values
    while value not in inputs:
        step = program.flow.values[value].step
        if step is None or not step.reads or step.index < call.steps[0].index:
            return False
        if not (_keeps_tensor(program, step) or may_have_kept_tensor(program, step)):
            return False
        value = step.reads[0]
    return True


def _may_hand_back(program: Program, call: Call, names: set[str]) -> bool:
    """Whether the tensor is read later, and may be a result that the graph doesn't show."""
    is_read = any(is_read_after(program, call, name) for name in names)
    if not is_read or not output_doubt(program, call):
        return False
    site = site_of(program, call)
    is_settled = site and site.use in (ResultUse.TENSOR, ResultUse.DROPPED)
    side = outputs_of(program, call)
    return bool(side.rivals) or side.may_lack_result or not is_settled


def _is_read_unseen(program: Program, call: Call, site: CallSite | None, names: set[str]) -> bool:
    """Whether the tensor is read later, and the source doesn't show that to be as the result."""
    assert call.parent is not None
    if is_sequential(call.parent):
        return False
    if site is None:
        return any(is_read_after(program, call, name) for name in names)
    readers = _readers(program, call, names)
    as_result = {step for name in site.targets for step in _naming(program, call, site, name)}
    others = (step for step in readers if step not in as_result)
    return any(line_in(program, call.parent, step) != site.line for step in others)


def _is_dropped(program: Program, call: Call, site: CallSite, readers: list[Step]) -> bool:
    """A call alone on its line may also be an operand of an expression that began above."""
    assert call.parent is not None
    lines = [line_in(program, call.parent, step) for step in readers[:1]]
    began_above = any(line and line.number < site.line.number for line in lines)
    return site.use is ResultUse.DROPPED and not began_above


def _keeps_tensor(program: Program, step: Step) -> bool:
    if step.node.op == "alias" and call_records(program):
        return False  # Recording puts one on a result to set it apart from the input.
    return is_in_place(step.node) or is_renaming(program, step)


def _readers(program: Program, call: Call, names: set[str]) -> list[Step]:
    """The caller's later steps that read the tensor, one for each read."""
    assert call.parent is not None
    names, readers = set(names), []
    for step in call.parent.steps:
        if step.index > call.steps[-1].index and step.defines:
            readers += [step for name in step.reads if name in names]
            if step.reads and step.reads[0] in names and _keeps_tensor(program, step):
                names.add(step.defines[0])
    return readers


def _by_old_name(
    program: Program, call: Call, site: CallSite | None, readers: list[Step]
) -> list[Step]:
    """The readers whose line of source names the variable that the call was given."""
    if site is None or not site.arguments or not readers:
        return []
    naming = _naming(program, call, site, site.arguments[0], is_argument=True)
    return [step for step in readers if step in naming]


def _naming(
    program: Program, call: Call, site: CallSite, variable: str, *, is_argument: bool = False
) -> set[Step]:
    """The caller's later steps whose line reads the variable, until it is assigned again."""
    assert call.parent is not None
    assignment = re.compile(rf"[\w, ]*(?<![\w.]){re.escape(variable)}\b[\w, ]*=[^=]")
    found: set[Step] = set()
    assigned_on = site.line if is_argument and variable in site.targets else None
    later = program.flow.steps[call.steps[-1].index + 1 : call.parent.steps[-1].index + 1]
    for step in later if variable else ():
        line = line_in(program, call.parent, step)
        if line is None or (line.file, line.function) != (site.line.file, site.line.function):
            continue
        if assigned_on not in (None, line):
            break
        code = line.code.partition(" = ")[2] or line.code
        if line == site.line:  # `self.relu(h) + h`
            code = code.replace(f"({variable}", "(", 1)
        elif assignment.match(line.code):
            assigned_on = line
        if mentions(code, variable):
            found.add(step)
    return found


def _functional_doubt(program: Program, call: Call, value: str) -> Doubt | None:
    """Decomposing hides a write: later reads of the input become reads of a value of the call.

    The sign is a line that names the input after the graph has stopped reading it.
    """
    flow = program.flow
    users = flow.users[value]
    if not users or users[-1].index > call.steps[-1].index:
        return None
    own = (step for step in users if step.index >= call.steps[0].index)
    if not any(may_have_kept_tensor(program, step) for step in own):
        return None
    spec = flow.spec(value)
    versions = {
        name
        for name in outputs_of(program, call).values
        if (flow.spec(name).shape, flow.spec(name).dtype) == (spec.shape, spec.dtype)
    }
    inner = call
    while versions and inner.parent is not None:
        site = site_of(program, inner)
        readers = _readers(program, inner, versions)
        is_unknown = _is_read_unseen(program, inner, site, versions)
        is_dropped = site is not None and site.use is ResultUse.DROPPED
        if is_unknown or is_dropped or _by_old_name(program, inner, site, readers):
            return _MAY_BE_READ_AGAIN
        if not _was_given(program, inner.parent, value):
            break
        inner = inner.parent
        returned = outputs_of(program, inner).values
        if len(returned) > 1 and not versions.isdisjoint(returned):
            return _MAY_BE_READ_AGAIN
    return None
