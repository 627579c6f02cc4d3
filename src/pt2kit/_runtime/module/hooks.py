"""Probes that route a module call through a real `nn.Module.__call__`, so that its hooks fire."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from pt2kit._errors import InputError, RunError, damaged
from pt2kit._ir.calls.ambiguity import (
    Doubt,
    describe_guesses,
    input_doubt,
    notify_of_guesses,
    output_doubt,
)
from pt2kit._ir.calls.boundary import inputs_of, outputs_of
from pt2kit._ir.calls.call_records import Nesting
from pt2kit._ir.calls.call_tree import Call, is_torch_leaf
from pt2kit._ir.calls.later_readers import Handoff, handoff, result_handoff
from pt2kit._ir.graph.aliasing import alias_sources, is_in_place
from pt2kit._ir.program import Program
from pt2kit._ir.select.addresses import escape
from pt2kit._ir.select.selection import aliased_calls
from pt2kit._runtime.batch.lanes import Joint
from pt2kit._runtime.executor.machine import RUN, Body, Run
from pt2kit._runtime.executor.plan import Builder, Probe, Probes
from pt2kit._runtime.probes.taps import hand_back, passes_through, shadow
from pt2kit._runtime.tensors import copy_with_strides
from pt2kit._torch.memory import storage_id

# What the submodule that is being called has to compute.
pending_forward: ContextVar[tuple[str, Callable[..., Any]] | None] = ContextVar(
    "forward", default=None
)
_NO_NODE = Doubt("the module left no node in the graph, so its hooks never fire")
_WRITE_IN_LANES = Doubt("the call writes to its input, which any_batch can't keep apart from it")


def hook_probes(program: Program, paths: Collection[str], *, has_lanes: bool = False) -> Probes:
    """The run's observer must map each path to its module."""
    probes = Probes()
    open_calls: list[Call] = []
    hooked = {
        call: _HookedCall(program, call, open_calls, has_lanes)
        for call in program.calls.all
        if call.path in paths
    }
    wholes = _Wholes(program, hooked) if has_lanes else None
    for call, own in hooked.items():
        own.wholes = wholes
        probes.before[call.entry.index].append(own.enter)
    endings: dict[Call, list[Probe]] = defaultdict(list)
    for call in reversed(program.calls.all):  # Inner calls end first.
        if call in hooked:
            probes.after[call.steps[-1].index].append(hooked[call].leave)
            for value, later in hooked[call].handoffs.items():
                if later.until:
                    endings[later.until].append(partial(hooked[call].hand_back, value))
        if call in endings:
            probes.after[call.steps[-1].index] += endings[call]
    return probes


def hook_warning(program: Program, paths: Collection[str], seeing_outputs: Collection[str]) -> str:
    """What is a guess among the tensors that hooks on these modules get, or ''."""
    doubts: list[tuple[str, Doubt | None]] = []
    for call in program.calls.all:
        if call.path in seeing_outputs:
            doubts.append((call.address, output_doubt(program, call)))
        if call.path in paths:
            doubts.append((f"{call.address}#in0", input_doubt(program, call)))
    for path in program.calls.silent:
        is_hooked_elsewhere = any(c.path in paths for c in aliased_calls(program).get(path, ()))
        if path in paths and not is_hooked_elsewhere:
            doubts.append((escape(path), _NO_NODE))
    return describe_guesses("a hook is on", doubts)


class _Wholes:
    """Under any_batch, gives the next hooked call the very tensor that the last one returned.

    Joining the lanes again would give an equal tensor, but not one with the same tensor hooks.
    """

    def __init__(self, program: Program, calls: Collection[Call]) -> None:
        self._flow = program.flow
        self._memory = program.calls.memory
        self._wanted = {value for call in calls for value in inputs_of(program, call).values}
        self._kept: dict[tuple[str, int], tuple[int, int]] = {}

    def keep(self, builder: Builder, call: Call, value: str) -> int | None:
        """A slot for the whole of a value that the call returns, if another call takes it."""
        if value not in self._wanted:
            return None
        slot = builder.new_slot()
        self._kept[value, builder.slot(value)] = (slot, call.steps[-1].index)
        return slot

    def find(self, builder: Builder, call: Call, value: str) -> int | None:
        """That slot, unless the lanes have written to the value since.

        Nor will it do if the call writes to a view, since that must reach the lanes' own tensors.
        """
        slot, time = self._kept.get((value, builder.slot(value)), (None, 0))
        writers, maker = self._memory.writers(value), self._flow.values[value].step
        is_stale = any(time < index < call.steps[0].index for index in writers)
        is_view = maker is not None and bool(alias_sources(maker))
        return None if is_stale or (is_view and max(writers, default=-1) > time) else slot


class _HookedCall:
    """Compiles one call's steps into a body of their own, which the module's `forward` runs."""

    def __init__(
        self, program: Program, call: Call, open_calls: list[Call], has_lanes: bool
    ) -> None:
        self._call = call
        self._open_calls = open_calls
        self._returned = outputs_of(program, call).values
        self._taken, self._result_form = inputs_of(program, call), outputs_of(program, call).form
        self._old_slots: dict[str, int] = {}
        self._outer = Body()
        self.wholes: _Wholes | None = None
        self._whole_inputs: list[int | None] = []
        self._whole_outputs: list[int | None] = []
        self._writes_input = is_torch_leaf(call) and any(is_in_place(s.node) for s in call.steps)
        self.handoffs: dict[str, Handoff] = {}
        for value in inputs_of(program, call).values:
            later = handoff(program, call, value)
            if has_lanes and later.until and program.calls.memory.writers(value):
                # Lanes hand the call a copy, so the caller's own tensor misses its writes.
                is_renamed = len(later.names) > 1
                later = Handoff(later.names, doubt=_WRITE_IN_LANES if is_renamed else None)
            self.handoffs[value] = later
        self._result_handoff = Handoff()
        if self._returned:
            self._result_handoff = result_handoff(program, call, self._returned[0])

    def enter(self, builder: Builder) -> None:
        self._open_calls.append(self._call)
        self._outer, builder.body = builder.body, Body()
        for value in self.handoffs:
            whole = self.wholes.find(builder, self._call, value) if self.wholes else None
            self._whole_inputs.append(whole)
            self._old_slots[value], new = shadow(builder, value)
            builder.body.inputs.append(new)

    def leave(self, builder: Builder) -> None:
        call, entered = self._call, self._open_calls.pop()
        if entered is not call:
            raise RunError(
                f"can't hook both {call.path!r} and {entered.path!r}: their nodes are interleaved",
                "Hook one at a time, or use pt2kit.capture.",
            )
        body, builder.body = builder.body, self._outer
        body.outputs = [builder.slot(value) for value in self._returned]
        builder.value_slots.update(self._old_slots)
        for value in self._old_slots:
            if passes_through(builder, call, value):
                shadow(builder, value)
        outputs = [(value, builder.slot(value)) for value in self._returned]
        if self.wholes:
            self._whole_outputs = [self.wholes.keep(builder, call, v) for v in self._returned]
        joint = Joint(self._through_module, list(self._old_slots.items()), outputs, body)
        builder.call(joint, [RUN, *self._old_slots.values()], bodies=[body])

    def hand_back(self, value: str, builder: Builder) -> None:
        hand_back(builder, self.handoffs[value].names, self._old_slots[value])

    def _through_module(
        self, run: Run, inputs: Sequence[object], compute: Callable[..., list[object]]
    ) -> Sequence[object]:
        """Call the real submodule, so that torch fires its hooks around the call's own steps.

        The submodule's `forward` finds those steps in `pending_forward`. A hook may replace inputs
        or results, with a warning where the graph might not see that as the model would.
        """
        path, count = self._call.path, len(self._returned)
        computed: list[Any] = []
        kept = [run.slots[slot] if slot else None for slot in self._whole_inputs]
        inputs = [own if whole is None else whole for own, whole in zip(inputs, kept, strict=True)]

        def forward(*args: object, **kwargs: object) -> object:
            given = self._from_hooks(args, kwargs)
            if len(given) != len(inputs):
                raise InputError(
                    f"a hook gave {path!r} {len(given)} inputs, but it takes {len(inputs)}"
                )
            for later, old, new in zip(self.handoffs.values(), inputs, given, strict=True):
                self._warn_if_replaced(later, old, new)
            if self._writes_input and getattr(run.observer[path], "inplace", None) is False:
                given = tuple(map(copy_with_strides, given))
            computed[:] = compute(*given)
            if self._result_form:
                return nested(self._result_form, computed)
            return computed[0] if count == 1 else tuple(computed)

        token = pending_forward.set((path, forward))
        try:
            args, kwargs = self._for_hooks(inputs)
            result = run.observer[path](*args, **kwargs)
        finally:
            pending_forward.reset(token)
        if self._result_form:
            result = flat(self._result_form, result, path)
        results = [result] if isinstance(result, torch.Tensor) else result
        if not isinstance(results, Sequence) or len(results) < count:
            raise InputError(f"a hook on {path!r} must return {count} tensor(s), or None")
        if computed:
            self._warn_if_replaced(self._result_handoff, computed[0], results[0])
        for slot, whole in zip(self._whole_outputs, results, strict=False):
            if slot:
                run.slots[slot] = whole
        return results[:count]

    def _for_hooks(self, inputs: Sequence[object]) -> Any:
        """`(args, kwargs)`, as the model passed them if that was recorded."""
        if self._taken.form is None:
            return inputs, {}
        by_value = dict(zip(self.handoffs, inputs, strict=True))
        return nested(self._taken.form, [by_value[value] for value in self._taken.values])

    def _from_hooks(self, args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[Any, ...]:
        """One tensor for each value that the call takes."""
        if self._taken.form is None:
            return args
        path, by_value = self._call.path, dict[str, Any]()
        tensors = flat(self._taken.form, (args, kwargs), path)
        for value, tensor in zip(self._taken.values, tensors, strict=True):
            if by_value.setdefault(value, tensor) is not tensor:
                raise InputError(
                    f"{path!r} takes one tensor as several arguments, so a hook can't part them"
                )
        return tuple(by_value.values())

    def _warn_if_replaced(self, later: Handoff, old: object, new: object) -> None:
        if later.doubt and storage_id(old) != storage_id(new):
            notify_of_guesses("a hook replaced the tensor at", [(self._call.address, later.doubt)])


def nested(form: Nesting, tensors: Sequence[object]) -> object:
    """An object that the record doesn't describe is None."""
    if form.kind == "tensor":
        if type(form.value) is not int or not 0 <= form.value < len(tensors):
            raise damaged("the record of a module call names a tensor that it doesn't list")
        return tensors[form.value]
    items = [nested(item, tensors) for item in form.items]
    if form.kind == "dict":
        return dict(zip(form.keys, items, strict=False))
    return {"tuple": tuple(items), "list": items}.get(form.kind, form.value)


def flat(form: Nesting, value: object, path: str) -> list[object]:
    """The reverse of `nested`, for what a hook on the module at `path` gave."""
    try:
        found = dict(_placed(form, value))
    except (TypeError, LookupError) as error:
        raise InputError(f"a hook on {path!r} must keep the structure that it was given") from error
    return [found[place] for place in sorted(found)]


def _placed(form: Nesting, value: Any) -> Iterator[tuple[int, object]]:
    if form.kind == "tensor":
        yield int(form.value or 0), value
    elif form.items and not isinstance(value, dict | tuple | list):
        raise TypeError(form.kind)
    keys: Sequence[Any] = form.keys or range(len(form.items))
    for key, item in zip(keys, form.items, strict=False):
        if item.kind not in ("constant", "other"):
            yield from _placed(item, value[key])
