"""Probes that show an observer the tensors at some addresses as hooks would see them, and that
patch them for everything downstream.
"""

import math
from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from pt2kit._errors import InputError
from pt2kit._ir.calls.ambiguity import Doubt
from pt2kit._ir.calls.boundary import outputs_of
from pt2kit._ir.calls.call_tree import Call
from pt2kit._ir.calls.later_readers import Handoff, handoff, result_handoff
from pt2kit._ir.graph.attention import head_count
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program
from pt2kit._ir.select.selection import Target, defined_at, execution_order, select
from pt2kit._ir.spec import shape_text
from pt2kit._runtime.batch.lanes import Joint
from pt2kit._runtime.executor.machine import RUN, Run
from pt2kit._runtime.executor.plan import Builder, Probe, Probes, memory_of
from pt2kit._runtime.tensors import copy_with_strides, from_numpy, is_inexact, overlaps
from pt2kit._torch.memory import in_vmap, unbatched


def probes_at(program: Program, probes: Probes, target: Target) -> list[Probe]:
    """The probes that run at the moment that a target names."""
    if target.kind == "input" and target.call:
        return probes.before[target.call.entry.index]
    if target.scope:
        return probes.entering[target.scope]
    return probes.at(program.flow, target.value, target.time)


def add_taps(
    program: Program,
    probes: Probes,
    targets: Iterable[Target],
    *,
    gradients: bool = False,
    patched: Collection[Target] = (),
    joint: bool = False,
) -> None:
    """The run's observer gets `see(run, target, value, handle)` for each of the targets.

    `handle` has the value too, and is what to differentiate with respect to. The observer is asked
    to `patch` the patched targets. `joint` is for runs with lanes.
    """
    seen = dict.fromkeys(targets)
    handles = (
        _Handles(program, probes, {t.value for t in patched}) if gradients and not joint else None
    )
    replacements = [_Replacement(program, target) for target in patched if target.call]
    kept_apart = {replacement.target: replacement for replacement in replacements}
    events: Iterable[Target | _Replacement] = seen
    if patched:
        endings = [replacement for replacement in replacements if replacement.later.until]
        events = sorted([*{**seen, **dict.fromkeys(patched)}, *endings], key=_moment)
    for event in events:
        if isinstance(event, _Replacement):
            probes.after[_moment(event)[0]].append(event.hand_back)
            continue
        target = event
        probes.wanted.append((target.value, _reached_at(target)))
        is_seen, is_patched = target in seen, target in patched
        if target.kind == "fused":
            probes.after[target.time].append(
                partial(_tap_fused, target, gradients, is_seen, is_patched)
            )
            continue
        at = probes_at(program, probes, target)
        if target in kept_apart:
            kept_apart[target].add_probes(probes, at)
        if is_patched or joint:
            at.append(
                partial(_tap_whole, target, gradients and joint, is_seen and joint, is_patched)
            )
        if is_seen and not joint:
            key = handles.request(target) if handles else None
            at.append(partial(_tap, target, key))


class _Replacement:
    """Keeps a patch on a call from reaching the tensor that the caller still holds."""

    def __init__(self, program: Program, target: Target) -> None:
        self.target = target
        self.later = _patch_handoff(program, target)
        self._kept = -1

    def add_probes(self, probes: Probes, at: list[Probe]) -> None:
        call, is_input = self.target.call, self.target.kind == "input"
        if is_input or self.later.until:
            at.append(self._part)
        if call and is_input:
            probes.after[call.steps[-1].index].insert(0, partial(self._end_call, call))

    def hand_back(self, builder: Builder) -> None:
        hand_back(builder, self.later.names, self._kept)

    def _part(self, builder: Builder) -> None:
        self._kept, new = shadow(builder, self.target.value)
        builder.call(lambda value: value, [self._kept], new)

    def _end_call(self, call: Call, builder: Builder) -> None:
        if not passes_through(builder, call, self.target.value):
            hand_back(builder, [self.target.value], self._kept)


def _moment(event: Target | _Replacement) -> tuple[int, ...]:
    """Execution order. A patch ends once its call's outputs have been seen, inner ones first."""
    if isinstance(event, _Replacement):
        until, call = event.later.until, event.target.call
        assert until is not None and call is not None
        is_input = event.target.kind == "input"
        return (until.steps[-1].index, 1, -until.depth, 1, -call.depth, is_input)
    if event.call is None and event.address.startswith("output:"):
        return (event.time, 3)
    return execution_order(event)


def _tap_whole(
    target: Target, follows: bool, is_seen: bool, is_patched: bool, builder: Builder
) -> None:
    """A tap that may put another tensor in the value's place, and that sees all lanes at once."""

    def visit(run: Run, inputs: Sequence[Any], _: object) -> list[object]:
        value = inputs[0]
        if is_patched:
            value = run.observer.patch(target, shown_as(builder.program, target, value)).view(
                value.shape
            )
        if is_seen:
            value = _own_copy(run, value)
            run.observer.see(run, target, value, _follow(False, run, value) if follows else None)
        return [value]

    pair = [(target.value, builder.slot(target.value))]
    builder.call(Joint(visit, pair, pair), [RUN, pair[0][1]])


def _reached_at(target: Target) -> int:
    """A step that a run must get to, if it is to show the target."""
    if target.scope and target.scope.step:
        return target.scope.step.index
    return target.call.entry.index if target.kind == "input" and target.call else target.time


def _tap(target: Target, key: str | None, builder: Builder) -> None:
    reads = [RUN, builder.slot(target.value), *([builder.slot(key)] if key else [])]

    def see(run: Run, value: object, handle: torch.Tensor | None = None) -> None:
        run.observer.see(run, target, unbatched(value), handle)

    builder.call(see, reads)


def _tap_fused(
    target: Target, gradients: bool, is_seen: bool, is_patched: bool, builder: Builder
) -> None:
    """Compute a fused attention's probabilities beside it, from its own operands.

    If they are patched, the result is computed again from them. Otherwise the kernel's result is
    kept, and is only linked to them so that a gradient reaches them.
    """
    step = builder.program.flow.steps[target.time]
    operands = [step.node.argument(name) for name in ARGUMENTS]
    inputs = [(target.value, builder.slot(target.value))]
    inputs += [
        (step.value(operand) or "", builder.operand(step.scope, operand)) for operand in operands
    ]

    def visit(run: Run, values: Sequence[Any], _: object) -> list[object]:
        result, query, key, value, mask, bias, is_causal, scale = values
        if not is_patched:
            query, key = query.detach(), key.detach()
        probs = probabilities(query, key, bias if mask is None else mask, is_causal, scale)
        follows = gradients and torch.is_grad_enabled()
        if is_patched:
            probs = run.observer.patch(target, probs)
            probs = probs.requires_grad_() if follows else probs
            result = torch.empty_like(result).copy_(probs @ for_each_head(value, query))
        elif follows:
            probs = probs.detach().requires_grad_()
            result = Weighted.apply(result, probs, value.detach())  # type: ignore[no-untyped-call]
        if is_seen:
            run.observer.see(run, target, probs, probs if follows else None)
        return [result]

    builder.call(Joint(visit, inputs, inputs[:1]), [RUN, *(slot for _, slot in inputs)])


def shown_as(program: Program, target: Target, tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of the graph in the shape that its address promises."""
    heads = head_count(program.flow, target.value) if target.kind == "softmax" else None
    return tensor.unflatten(0, (-1, heads)) if heads else tensor


class _Handles:
    """Puts each value under autograd as early as it has the contents that its address names."""

    def __init__(self, program: Program, probes: Probes, replaced: set[str]) -> None:
        self._program = program
        self._probes = probes
        self._replaced = replaced
        self._keys: set[str] = set()
        self._fixed = _not_differentiable(program)

    def request(self, target: Target) -> str | None:
        """The name of the slot that will hold the target's handle."""
        program, value = self._program, target.value
        if value in self._fixed:
            return None
        writers = memory_of(program).writers(value)
        earlier = bisect_right(writers, target.time)
        time = max([defined_at(program, value), *writers[earlier - 1 : earlier]])
        in_place = value in self._replaced
        key = f"{value} {target.address if in_place else time}"
        if key not in self._keys:
            self._keys.add(key)
            probes = self._probes.at(program.flow, value, time)
            probes = probes_at(program, self._probes, target) if in_place else probes
            probes.append(partial(_follow_value, value, key, earlier < len(writers)))
        return key


def _follow_value(value: str, key: str, is_written_later: bool, builder: Builder) -> None:
    slot = builder.slot(value)
    builder.call(_own_copy, [RUN, slot], slot)
    builder.call(partial(_follow, is_written_later), [RUN, slot], builder.slot(key))


def _own_copy(run: Run, value: object) -> object:
    """What stays attached to autograd is handed out as it is, so it can't be a mapped weight."""
    is_handed_out = getattr(run.observer, "keep_graph", False)
    return run.release(value) if is_handed_out else value


def _follow(is_written_later: bool, run: Run, value: object) -> torch.Tensor | None:
    if not (isinstance(value, torch.Tensor) and torch.is_grad_enabled() and is_inexact(value)):
        return None
    if in_vmap():
        whole: torch.Tensor = unbatched(value)
        return whole if whole.requires_grad and not is_written_later else None
    if not is_written_later or overlaps(value) or not run.owns(value):
        return value if value.requires_grad else value.requires_grad_()
    # Autograd forgets a tensor's past when it is written to. So the value goes through a copy,
    # which keeps the gradient, and back into its own memory, which keeps every alias intact.
    handle = value.clone()
    run.before_write(value)
    value.copy_(handle if handle.requires_grad else handle.requires_grad_())
    return handle


def _not_differentiable(program: Program) -> set[str]:
    """Operators fail if these require grad: running statistics, and a loss's class weights."""
    found = set()
    for step in program.flow.steps:
        is_loss = step.node.op.endswith(("_loss", "_loss_nd", "_loss_forward", "cross_entropy"))
        for argument in step.node.arguments:
            fixed = argument.name.startswith("running_") or (is_loss and argument.name == "weight")
            if fixed and type(argument.value) is Ref:
                found.add(step.scope.names[argument.value.name])
    return found


ARGUMENTS = ("query", "key", "value", "attn_mask", "attn_bias", "is_causal", "scale")


def probabilities(
    query: torch.Tensor,
    key: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool | None,
    scale: float | None,
) -> torch.Tensor:
    """The softmax of the masked scores, which a fused attention kernel never hands out."""
    precise = torch.promote_types(query.dtype, torch.float32)
    keys = for_each_head(key, query).to(precise).transpose(-2, -1)
    scores = query.to(precise) @ keys
    scores = scores * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if is_causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores.masked_fill_(future, -math.inf)
    if mask is not None:
        is_flags = mask.dtype is torch.bool
        scores = scores.masked_fill(~mask, -math.inf) if is_flags else scores + mask
    # The fused kernels give zeros, and not NaN, for a row that is masked whole.
    blind = scores.isneginf().all(-1, keepdim=True)
    return scores.softmax(-1).masked_fill(blind, 0).to(query.dtype)


def for_each_head(shared: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    """Grouped-query attention shares each key and value among several heads."""
    if query.dim() < 3 or shared.dim() < 3 or not 1 < shared.shape[-3] < query.shape[-3]:
        return shared
    return shared.repeat_interleave(query.shape[-3] // shared.shape[-3], dim=-3)


class Weighted(torch.autograd.Function):
    """The fused result as it is, with the gradient that it implies for the probabilities."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, probs: torch.Tensor, value: torch.Tensor) -> Any:
        ctx.save_for_backward(value)
        ctx.dtype = probs.dtype
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> object:
        (gradient,), (value,) = gradients, ctx.saved_tensors
        values = for_each_head(value, gradient).to(gradient.dtype).transpose(-2, -1)
        return gradient, (gradient @ values).to(ctx.dtype), None


def shadow(builder: Builder, value: str) -> tuple[int, int]:
    """Give a value a new slot from here on. Returns the old slot and the new."""
    old = builder.slot(value)
    builder.value_slots[value] = builder.new_slot()
    return old, builder.value_slots[value]


def hand_back(builder: Builder, names: Iterable[str], slot: int) -> None:
    """From here on, these values are the tensor that the caller kept in the slot."""
    builder.value_slots.update(dict.fromkeys(names, slot))


def passes_through(builder: Builder, call: Call, value: str) -> bool:
    """Whether the input is also the call's result, so that its new slot outlives the call."""
    return call.entry.scope.runs_once and value in outputs_of(builder.program, call).values


def patch_targets(program: Program, selectors: Sequence[str]) -> dict[Target, str]:
    """Each target that is to be replaced, and the selector that picked it."""
    picked: dict[Target, str] = {}
    for selector in selectors:
        for target in select(program, selector):
            doubt = patch_doubt(program, target)
            if doubt and doubt.is_grave:
                raise InputError(
                    f"can't replace {target.address!r}: it is ambiguous, since {doubt.reason}",
                    f"Name the value itself, to change it for all its readers: '%{target.value}'.",
                )
            if target in picked:
                raise InputError(
                    f"{target.address!r} is replaced by both {picked[target]!r} and {selector!r}"
                )
            if program.flow.is_tensor(target.value):
                picked[target] = selector
    return picked


def _patch_handoff(program: Program, target: Target) -> Handoff:
    """Which later reads a patch on the target must not reach."""
    if target.call is None or target.kind not in ("input", "value"):
        return Handoff()
    follow = handoff if target.kind == "input" else result_handoff
    return follow(program, target.call, target.value)


def patch_doubt(program: Program, target: Target) -> Doubt | None:
    """The gravest reason why a patch on the target may not act as a hook would."""
    doubts = filter(None, (target.doubt, _patch_handoff(program, target).doubt))
    return max(doubts, key=lambda doubt: doubt.is_grave, default=None)


def check_replacements(replace: object) -> Mapping[str, object]:
    if not isinstance(replace, Mapping):
        raise InputError("replace must be a dict of selectors to tensors or functions")
    for selector, change in replace.items():
        if not (callable(change) or isinstance(change, torch.Tensor | np.ndarray)):
            raise InputError(
                f"the replacement for {selector!r} must be a tensor or a function, not {change!r}"
            )
    return replace


def replaced(address: str, value: torch.Tensor, change: object) -> torch.Tensor:
    """The new value, in memory of its own and laid out as the old one, as later views expect."""
    new = change
    if callable(change):
        given = copy_with_strides(value)  # As a hook may, the function can write and return None.
        new = change(given)
        new = given if new is None else new
    new = from_numpy(new) if isinstance(new, np.ndarray) else new
    if not isinstance(new, torch.Tensor) or new.shape != value.shape:
        got = shape_text(new.shape) if isinstance(new, torch.Tensor) else f"a {type(new).__name__}"
        raise InputError(
            f"the replacement for {address!r} must have shape {shape_text(value.shape)}, "
            f"but is {got}"
        )
    if new.is_floating_point() and not (value.is_floating_point() or value.is_complex()):
        raise InputError(
            f"the replacement for {address!r} must be {value.dtype}, but is {new.dtype}"
        )
    fresh = (
        value.new_empty(value.shape)
        if overlaps(value)
        else value.new_empty_strided(value.shape, value.stride())
    )
    return fresh.copy_(new)
