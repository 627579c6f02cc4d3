"""Grounds for doubting that a call's inferred tensors are those that it took and returned.

`boundary` finds the tensors that cross a call's edge. Even a lone one may not be the first: the
graph doesn't show an argument that was read only for its shape, nor a result that the caller
left unused. What the call's class or its line of source settles is not doubted.
"""

import re
from collections.abc import Iterable

from msgspec import Struct

from pt2kit._errors import listing
from pt2kit._ir.calls.boundary import (
    foreign_weights,
    inputs_of,
    is_read_after,
    outputs_of,
    readers_of,
    weight_derived,
)
from pt2kit._ir.calls.call_sites import CallSite, ResultUse, line_in, mentions, site_of
from pt2kit._ir.calls.call_tree import Call, is_sequential, is_torch_leaf
from pt2kit._ir.graph.aliasing import PASS_THROUGH, VIEWS
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.state import is_state
from pt2kit._ir.program import Program
from pt2kit._ir.spec import is_inexact
from pt2kit._notices import notify

_METADATA_READ = re.compile(r"\b(\w+)\.(?:dtype|device|shape|size|ndim|dim|numel)\b|\blen\((\w+)\)")
_METADATA_ARGUMENTS = (
    "dtype",
    "device",
    "size",
    "shape",
    "end",
    "length",
    "repeats",
    "output_size",
)
_POOLING_OPS = ("mean", "sum", "amax", "max", "select", "index", "gather", "index_select", "slice")
_INDEXING_OPS = ("select", "slice", "unbind", "index", "numpy_T", "mT")


class Doubt(Struct, frozen=True):
    """`is_grave` if the inferred tensor is as likely to be wrong as right."""

    reason: str
    is_grave: bool = False


_UNSETTLED = Doubt("the file doesn't settle which tensor that is", is_grave=True)
_MAY_BE_A_BASE = Doubt("after a write, decomposing may have put a view's base in the view's place")


def input_doubt(program: Program, call: Call) -> Doubt | None:
    """Why the first tensor that the graph shows going into a call may not be its first argument.

    The graph shows only what the call computed with. An argument is lost if it was read for its
    shape alone, and can't be told from a weight if it came from weights. The caller's source line
    can rule these out.
    """
    side = inputs_of(program, call)
    if side.guessed:
        return _UNSETTLED
    if side.is_known:
        return None
    if not side.values:
        return Doubt("the graph shows none of the call's arguments")
    if _may_be_base(program, side.values[0], call.steps):
        return _MAY_BE_A_BASE
    site = site_of(program, call)
    arguments = site.arguments if site else None
    if call.parent and is_sequential(call.parent):
        arguments = ("",)
    foreign = [value for value in foreign_weights(program, call) if value not in side.values]
    if arguments is not None and len(arguments) == 1:
        # The one argument may be a tuple, and hold something that was computed from weights.
        foreign = [value for value in foreign if value not in program.weight_inputs]
    elif is_torch_leaf(call):
        foreign = [value for value in foreign if value not in program.weight_inputs]
        arguments = ("",)
    if foreign:
        reads = [value for step in call.steps for value in step.reads]
        return Doubt(
            "the call also reads a tensor that comes from weights, which may be its first argument",
            is_grave=reads.index(foreign[0]) < reads.index(side.values[0]),
        )
    if side.values[0] in weight_derived(program) and (arguments is None or len(arguments) > 1):
        return Doubt("the graph shows only an argument that comes from weights")
    if arguments is not None and _is_first_the_only_variable(arguments):
        return None
    if arguments is None and not _may_read_metadata(program, call):
        return None
    unread = _read_for_metadata_only(program, call)
    return Doubt(
        "the call may have an earlier argument, which it read only for its shape or type",
        is_grave=bool(unread) and unread.isdisjoint((arguments or ())[1:]),
    )


def output_doubt(program: Program, call: Call) -> Doubt | None:
    """Why the first tensor that the graph shows leaving a call may not be its first result.

    The graph shows only what was used later, and can't tell a result from a side effect. The
    tests run from the surest evidence to the weakest, and the first that applies decides. A call
    that hands on a child's tensor has that child's doubt.
    """
    side = outputs_of(program, call)
    if side.guessed:
        return _UNSETTLED
    if side.is_known or not side.values:
        return None
    value = side.values[0]
    if _may_be_base(program, value, program.flow.users[value], after=call.steps[-1].index):
        return _MAY_BE_A_BASE
    if is_torch_leaf(call):
        return None
    if is_state(program, value):
        return Doubt("the tensor is state that the call updates, and may not be its result")
    if side.rivals or side.may_lack_result:
        return Doubt("the call has a tensor that nothing uses, so its result can't be told")
    site = site_of(program, call)
    if site and site.use in (ResultUse.TENSOR, ResultUse.FIRST):
        return None
    if _may_be_side_effect(program, call, site, value):
        return Doubt("the tensor is an input that the call wrote to, and may not be its result")
    if _feeds_torch_leaf(call):
        return None
    if site and _takes_later_part(program, call, site, value):
        return Doubt("the caller uses one part of the result, and the file shows no other")
    if not is_sequential(call) and _pools_own_tensor(program, call, value):
        return Doubt("the call pools a tensor of its own, which it may have returned first")
    for child in call.children:
        if outputs_of(program, child).values[:1] == (value,):
            handed_on = site_of(program, child)
            if not handed_on or handed_on.use is ResultUse.UNKNOWN:
                doubt = output_doubt(program, child)
                return Doubt(doubt.reason) if doubt else None
    return None


def is_unpacked_first(program: Program, call: Call) -> bool:
    """Whether the source shows the call's first value to be the `a` of `a, b = self.f(x)`.

    A line of the caller's must read the value, and name `a` but not `b`. A stack trace quotes only
    the first line of a statement, so that is often not shown. But it then holds for every call of
    that class whose value the same line of its code made.
    """

    def find() -> set[object]:
        return {
            _origin(program, own) for own in program.calls.all if _is_read_as_first(program, own)
        }

    side = outputs_of(program, call)
    if side.rivals or side.may_lack_result or call.frame.guessed or not side.values:
        return False
    value = side.values[0]
    if is_state(program, value) or is_rebuilt(program, value):
        return False
    origin = _origin(program, call)
    return origin is not None and origin in program.memo("unpacked first", find)


def _origin(program: Program, call: Call) -> tuple[object, ...] | None:
    """The call's class, and the line and the operator that made its first value."""
    maker = program.flow.values[outputs_of(program, call).values[0]].step
    if maker is None or maker.index < call.steps[0].index:
        return None
    line = line_in(program, call, maker)
    return line and (call.class_name, line, maker.node.target)


def _is_read_as_first(program: Program, call: Call) -> bool:
    site = site_of(program, call)
    values = outputs_of(program, call).values
    if not (site and call.parent and values and len(site.targets) > 1 and site.targets[0]):
        return False
    first, *others = site.targets
    part = re.compile(rf"(?<![\w.]){re.escape(first)}(\[|\.\w+\b(?!\())")
    for step in readers_of(program, call, values[0])[:1]:
        line = line_in(program, call.parent, step)
        if line and line != site.line and line.code.count("(") == line.code.count(")"):
            code = line.code.partition(" = ")[2] or line.code
            is_alone = not any(mentions(code, other) for other in others if other)
            return mentions(code, first) and is_alone and not part.search(code)
    return False


def _may_be_base(program: Program, value: str, steps: list[Step], after: int = -1) -> bool:
    """Whether one of the steps may be making afresh, from the value, the view that was meant."""
    views = (step for step in steps if step.index > after and step.node.op in VIEWS)
    return is_rebuilt(program, value) and any(value in step.reads for step in views)


def _may_be_side_effect(program: Program, call: Call, site: CallSite | None, value: str) -> bool:
    """Decomposing drops a result that nothing uses, and keeps a write to the call's input."""
    if not program.calls.is_functional or not is_read_after(program, call, value):
        return False
    if site and site.use is ResultUse.DROPPED:
        return True
    step = program.flow.values[value].step
    while step and step.index >= call.steps[0].index and step.reads:
        if not (may_have_kept_tensor(program, step) or step.node.op in VIEWS):
            return False
        if was_write(program, step) and step.reads[0] in inputs_of(program, call).values:
            return True
        step = program.flow.values[step.reads[0]].step
    return False


def _is_first_the_only_variable(arguments: tuple[str, ...]) -> bool:
    """Attributes that follow it are settings or weights, as in `self.f(x, self.scale)`."""
    return all(argument.startswith("self.") for argument in arguments[1:])


def _custom_steps(program: Program, call: Call) -> list[Step]:
    owners = program.calls.owners
    return [step for step in call.steps if not is_torch_leaf(owners[step.index])]


def _own_code(program: Program, call: Call) -> set[str]:
    lines = (line_in(program, call, step) for step in call.steps)
    return {line.code for line in lines if line}


def _may_read_metadata(program: Program, call: Call) -> bool:
    """Export turns a tensor's dtype, device and fixed sizes into literals."""
    return any(
        argument.name in _METADATA_ARGUMENTS and argument.value is not None
        for step in _custom_steps(program, call)
        for argument in step.node.arguments
    ) or any(map(_METADATA_READ.search, _own_code(program, call)))


def _read_for_metadata_only(program: Program, call: Call) -> set[str]:
    """Variables of the call's code that appear only as in `x.dtype` or `len(x)`."""
    code = "\n".join(_own_code(program, call))
    names = {found[1] or found[2] for found in _METADATA_READ.finditer(code)}
    return {name for name in names if not mentions(code, name) and f".{name}" not in code}


def _feeds_torch_leaf(call: Call) -> bool:
    """In a Sequential, what goes into one of torch's own layers is a lone tensor."""
    if call.parent is None or not is_sequential(call.parent):
        return False
    siblings = call.parent.children
    return any(map(is_torch_leaf, siblings[siblings.index(call) + 1 :][:1]))


def _takes_later_part(program: Program, call: Call, site: CallSite, value: str) -> bool:
    """Whether the source indexes or unpacks the result, and no node does that to a tensor."""
    readers = readers_of(program, call, value)
    if any(step.node.op in _INDEXING_OPS for step in readers) and site.use is not ResultUse.PART:
        return False
    if site.use is ResultUse.PART:
        return not any(_indexes_at_site(program, call, site, step) for step in readers)
    if len(site.targets) != 1 or call.parent is None:
        return False
    part = re.compile(rf"(?<![\w.]){re.escape(site.targets[0])}\[(?:-?[1-9]\d*|['\"]\w+['\"])\]")
    lines = (line_in(program, call.parent, step) for step in readers)
    return any(line and part.search(line.code) for line in lines)


def _indexes_at_site(program: Program, call: Call, site: CallSite, step: Step) -> bool:
    """Whether the step indexes a tensor on the very line of the call."""
    assert call.parent is not None
    return step.node.op in _INDEXING_OPS and line_in(program, call.parent, step) == site.line


def _pools_own_tensor(program: Program, call: Call, value: str) -> bool:
    """Whether the value comes from a larger tensor of the call's, through a pooler.

    The search goes back through tensors with no more axes than the value. So it passes a pooler's
    own layers, but not the statistics of a norm, which are broadcast back.
    """
    flow, owners = program.flow, program.calls.owners
    first, derived = call.steps[0].index, weight_derived(program)

    def axes(name: str) -> int:
        return sum(size != 1 for size in flow.spec(name).shape)

    def is_own(name: str) -> bool:
        step = flow.values[name].step
        while step and step.index >= first and step.reads and step.node.op in PASS_THROUGH | VIEWS:
            step = flow.values[step.reads[0]].step
        return step is not None and step.index >= first

    most, pending, seen = axes(value), [value], {value}
    while pending:
        step = flow.values[pending.pop()].step
        if step is None or step.index < first:
            continue
        inner_calls = owners[step.index].lineage()[: owners[step.index].depth - call.depth]
        is_pooler = any("pooler" in inner.path.rpartition(".")[2] for inner in inner_calls)
        if is_pooler and "pool" not in step.node.op:
            return inner_calls[-1].steps[0].index > first
        pools = step.node.op in _POOLING_OPS or "pool" in step.node.op
        for name in step.reads:
            if name in seen or name in derived or not flow.is_tensor(name):
                continue
            if axes(name) <= most:
                seen.add(name)
                pending.append(name)
            elif pools and is_inexact(flow.spec(name).dtype) and is_own(name):
                return True
    return False


def describe_guesses(action: str, doubts: Iterable[tuple[str, Doubt | None]]) -> str:
    """A message for the addresses that are in doubt, or '' if none is."""
    by_reason: dict[str, list[str]] = {}
    for address, doubt in doubts:
        if doubt:
            by_reason.setdefault(doubt.reason, []).append(address)
    if not by_reason:
        return ""
    lines = [f"  {listing(addresses, 4)}: {reason}." for reason, addresses in by_reason.items()]
    way_out = (
        "  Exporting with preserve_module_call_signature settles what a call takes and returns."
    )
    return "\n".join([f"{action} an ambiguous address", *lines, way_out])


def notify_of_guesses(action: str, doubts: Iterable[tuple[str, Doubt | None]]) -> None:
    """Say which of the addresses are in doubt, if any is. `action` is such as "exposing"."""
    if message := describe_guesses(action, doubts):
        notify(message)


# Signs of the writes in place that decomposing has rewritten.
#
# A write becomes a new value. A write to a view also rebuilds the view's base, and whoever reads
# the view next makes it afresh. Each node still names the torch function that it came from.


_SCATTER_OPS = ("slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter")
# These take `inplace=True`, or hand back their input in eval mode, and the file shows neither.
_MAY_KEEP_TENSOR = """
    relu relu6 leaky_relu rrelu elu celu selu silu mish threshold hardtanh hardswish hardsigmoid
    dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout
""".split()


def was_write(program: Program, step: Step) -> bool:
    """Whether the step comes from a function such as `mul_`, `+=` or `x[i] = y`."""
    if not program.calls.is_functional:
        return False
    name = _function(step).rpartition(".")[2]
    if name.endswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name != "__invert__")
    return name.endswith("_")


def may_have_kept_tensor(program: Program, step: Step) -> bool:
    """Whether, before decomposing, the step may have returned the very tensor that it was given."""
    name = _function(step).rpartition(".")[2]
    return program.calls.is_functional and (name in _MAY_KEEP_TENSOR or was_write(program, step))


def is_rebuilt(program: Program, value: str) -> bool:
    """Whether the value is, or is a view of, what a write left in some tensor's memory."""
    if not program.calls.is_functional:
        return False
    step, view = program.flow.values[value].step, None
    while step and step.node.op in VIEWS and step.reads:
        step, view = program.flow.values[step.reads[0]].step, step
    if step is None:
        return False
    if step.node.op in _SCATTER_OPS or was_write(program, step):
        return True
    # An activation makes no view of its own, so this one gives its result the base's shape.
    is_written_back = view is not None and _function(view) == _function(step)
    return is_written_back and may_have_kept_tensor(program, step)


def _function(step: Step) -> str:
    return step.node.metadata.get("torch_fn", "")
