"""Where the NaN or infinity that reaches an output was born."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from msgspec import Struct, structs
from torch.autograd.graph import Node

from pt2kit._archive.source import DeviceLike
from pt2kit._errors import InputError
from pt2kit._ir.graph.aliasing import VIEWS
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import source_line
from pt2kit._ir.program import Program
from pt2kit._ir.select.addresses import Address, value_address
from pt2kit._ir.select.selection import Target, select
from pt2kit._ir.weights import GRADIENT_ROLES, RESULT_ROLES, Role
from pt2kit._report.results.runs import NanOrigin
from pt2kit._runtime.containers import SAMPLES, Inputs
from pt2kit._runtime.executor.machine import RUN, Held, Run
from pt2kit._runtime.executor.operators import writes
from pt2kit._runtime.executor.plan import Builder, Options, Probes, compile_plan
from pt2kit._runtime.executor.runner import Runner, structured
from pt2kit._runtime.inputs import checked_inputs, flat_inputs
from pt2kit._runtime.probes.capture import Captured, gradients_of, values_at
from pt2kit._runtime.probes.summaries import real_values, summarize
from pt2kit._runtime.probes.taps import add_taps
from pt2kit._runtime.tensors import choose_device
from pt2kit._torch.memory import storage_id, unbatched

NAN, PLUS, MINUS = "NaN", "infinity", "minus infinity"
_SELECTING = {"where": ("condition", "self", "other"), "masked_fill": ("mask", "value", "self")}


class _Birth(Struct, frozen=True):
    """A step, or else the address of a weight or input. A mask's infinity is `intended`."""

    kind: str
    step: Step | None = None
    address: str = ""
    intended: bool = False


def find_nan(
    program: Program,
    call: Inputs = SAMPLES,
    *,
    grad_of: Callable[[object], torch.Tensor] | None = None,
    device: DeviceLike = None,
) -> NanOrigin:
    """`pt2kit.find_nan`, for a program that is loaded.

    A probe after every step notes which values hold a NaN or infinity, and where each got it from.
    So a flaw in an output leads back to its birth, and one that a later step removes is ignored.
    """
    options = Options(choose_device(program, device), backward=grad_of is not None)
    leaves = flat_inputs(program, call)
    rerun = partial(values_at, program, leaves=leaves, device=options.device)
    probes = Probes()
    picks = []
    if program.flow.root.resolve(list(program.user_inputs.values())):
        picks.append("input:*")
    if program.weight_inputs:
        picks.append("weight:**")
    entries = select(program, picks)
    add_taps(program, probes, entries, gradients=options.backward)
    for step in program.flow.steps:
        if step.control is None or step.control.kind == "loop":
            if step.index in writes(program):
                probes.before[step.index].append(
                    partial(_probe, _FlawTracker.before_write, step, step.reads)
                )
            probes.after[step.index].append(
                partial(_probe, _FlawTracker.after, step, (*step.reads, *step.defines))
            )
    runner = Runner(program, compile_plan(program, options, probes), options)
    with torch.inference_mode(False), torch.set_grad_enabled(options.backward):
        outputs, tracker = runner.observed(
            checked_inputs(program, leaves, options.device), partial(_FlawTracker, program)
        )
        names = iter(program.user_outputs)
        for binding, value in zip(program.output_bindings, outputs, strict=True):
            if binding.role in (*RESULT_ROLES, *GRADIENT_ROLES):
                name = (
                    str(Address("output", next(names)))
                    if binding.role in RESULT_ROLES
                    else f"grad/{binding.target}"
                )
                birth = tracker.birth_of(value)
                if birth and not birth.intended:
                    return _report(program, birth, "forward", name, rerun)
        if grad_of is None:
            return NanOrigin(True)
        gradients = gradients_of(grad_of(structured(program, outputs)), tracker.leaves, False)
    for address, gradient in gradients.items():
        if kind := _flaw(gradient):
            edge = tracker.leaves[address].edge
            birth = tracker.backward_births.get(
                edge.node if edge else None, _Birth(kind, address="the objective")
            )
            return _report(program, birth, "backward", f"the gradient of {address}", rerun)
    if not gradients:
        raise InputError("the program has no parameter or floating input to take a gradient at")
    return NanOrigin(True, phase="backward")


def _probe(
    method: Callable[..., None], step: Step, values: tuple[str, ...], builder: Builder
) -> None:
    reads = [RUN, *map(builder.slot, values)]
    builder.call(lambda run, *given: method(run.observer, step, list(map(unbatched, given))), reads)


def _flaw(value: object) -> str | None:
    """The worst that a value holds."""
    if (
        isinstance(value, torch.Tensor)
        and value.numel()
        and (value.is_floating_point() or value.is_complex())
    ):
        low, high = map(float, real_values(value).aminmax())
    elif isinstance(value, float):
        low = high = value
    else:
        return None
    if math.isnan(low):
        return NAN
    if high == math.inf:
        return PLUS
    return MINUS if low == -math.inf else None


class _FlawTracker:
    """Hands each flaw on from a step's inputs to its results, by the memory that holds it."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._births: dict[int, _Birth] = {}
        self._entries: dict[int, str] = {}
        self._before: list[_Birth] = []
        self._hooked: set[Any] = set()
        self.leaves: dict[str, Captured] = {}
        self.backward_births: dict[Any, _Birth] = {}

    def see(self, run: Run, target: Target, value: object, handle: torch.Tensor | None) -> None:
        self._entries.setdefault(storage_id(value), target.address)
        weight = self._program.weights.get(target.address.removeprefix("weight:"))
        if handle is not None and (weight is None or weight.role is Role.PARAMETER):
            self.leaves[target.address] = Captured(
                target, Held(handle), torch.autograd.graph.get_gradient_edge(handle)
            )

    def birth_of(self, value: object) -> _Birth | None:
        if not (kind := _flaw(value)):
            return None
        key = storage_id(value)
        entry = self._entries.get(key, "a constant")
        is_parameter = (
            getattr(self._program.weights.get(entry.removeprefix("weight:")), "role", None)
            is Role.PARAMETER
        )
        return self._births.get(key) or _Birth(
            kind, None, entry, kind == MINUS and not is_parameter
        )

    def before_write(self, step: Step, reads: list[object]) -> None:
        overwritten = step.node.op in ("copy_", "fill_", "zero_")
        self._before = list(filter(None, map(self.birth_of, reads[overwritten:])))

    def after(self, step: Step, values: list[object]) -> None:
        reads, results = values[: len(step.reads)], values[len(step.reads) :]
        is_write = step.index in writes(self._program)
        for result in results:
            self._hook(step, getattr(result, "grad_fn", None))
            is_view = step.node.op in VIEWS and reads and storage_id(result) == storage_id(reads[0])
            if not is_view and (kind := _flaw(result)):
                sources = self._before if is_write else self._sources(step, reads)
                self._births[storage_id(result)] = _inherited(step, kind, sources)

    def _sources(self, step: Step, reads: list[Any]) -> list[_Birth]:
        node = step.node
        if node.op in _SELECTING:  # A flaw in the part that was not selected does no harm.
            given = dict(zip(step.reads, reads, strict=True))
            test, first, second = (
                given.get(step.value(node.argument(name)) or "") for name in _SELECTING[node.op]
            )
            parts = ((first, test), (second, None if test is None else ~test))
            reads = [
                v
                for v, keep in parts
                if isinstance(v, torch.Tensor) and keep is not None and _flaw(v.where(keep, 0))
            ]
        return list(filter(None, map(self.birth_of, reads)))

    def _hook(self, step: Step, last: Node | None) -> None:
        pending = [last]
        while pending:
            node = pending.pop()
            if node is not None and node not in self._hooked and node.next_functions:
                self._hooked.add(node)
                targets = [following for following, _ in node.next_functions]
                node.register_hook(partial(self._backward, step, node, targets))
                pending += targets

    def _backward(
        self,
        step: Step,
        node: object,
        targets: list[Node | None],
        made: Sequence[torch.Tensor | None],
        given: Sequence[torch.Tensor | None],
    ) -> None:
        for target, gradient in zip(targets, made, strict=False):
            if target is not None and (kind := _flaw(gradient)):
                came_in = any(map(_flaw, given))
                earlier = self.backward_births.get(node, _Birth(kind, address="the objective"))
                self.backward_births.setdefault(target, earlier if came_in else _Birth(kind, step))


def _inherited(step: Step, kind: str, sources: list[_Birth]) -> _Birth:
    faults = sorted(
        (birth for birth in sources if not birth.intended), key=lambda birth: birth.kind != NAN
    )
    if faults:
        return faults[0]
    is_written = any(
        isinstance(operand, float) and math.isinf(operand) for operand in step.node.operands
    )
    return _Birth(kind, step, intended=kind != NAN and bool(sources or is_written))


def _report(
    program: Program,
    birth: _Birth,
    phase: str,
    reaches: str,
    rerun: Callable[[list[Target]], dict[str, object]],
) -> NanOrigin:
    """Describe a birth. The program is run again to get the guilty node's inputs."""
    report = NanOrigin(False, birth.address, birth.kind, phase, reaches=reaches)
    step = birth.step
    if step is None:
        name = Address.parse(birth.address).name
        return structs.replace(
            report, module=name.rpartition(".")[0] if name in program.weights else None
        )
    names = {value: program.weight_inputs.get(value, value_address(value)) for value in step.reads}
    before = [
        Target(
            name, value, step.index - 1, scope=step.scope if step is step.scope.steps[0] else None
        )
        for value, name in names.items()
    ]
    return structs.replace(
        report,
        address=value_address(step.name),
        node=step.name,
        target=step.node.target,
        module=program.calls.owners[step.index].path,
        source=str(source_line(step.node) or ""),
        inputs=tuple(summarize(*item) for item in rerun(before).items()),
    )
