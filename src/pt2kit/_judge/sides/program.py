"""A program as one side of a comparison."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from pt2kit._archive.source import DeviceLike
from pt2kit._ir.calls.boundary import inputs_of, outputs_of
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import refs
from pt2kit._ir.program import Program
from pt2kit._ir.select.addresses import Address, value_address
from pt2kit._ir.select.selection import Target, select
from pt2kit._ir.spec import is_inexact
from pt2kit._ir.weights import MUTATION_ROLES
from pt2kit._judge.sides.protocol import Ending, Player, Point, Side, Visit, unvisited
from pt2kit._report.analysis.alignment import Site, sites_of
from pt2kit._report.analysis.precision import Precision, output_precisions
from pt2kit._runtime.batch.lanes import Joint
from pt2kit._runtime.containers import Inputs, call_of
from pt2kit._runtime.executor.machine import RUN, Held, Run, execute
from pt2kit._runtime.executor.operators import random_sources
from pt2kit._runtime.executor.plan import Builder, Options, Probes, compile_plan, memory_of
from pt2kit._runtime.executor.runner import Runner, Session
from pt2kit._runtime.inputs import checked_inputs, flat_inputs
from pt2kit._runtime.probes.capture import capture, values_at
from pt2kit._runtime.tensors import choose_device, torch_constant
from pt2kit._torch.memory import in_vmap


class ProgramSide(Side):
    engine = "program"
    can_be_corrected = True

    def __init__(self, program: Program, device: DeviceLike = None) -> None:
        self.program = self.signature = program
        self.options = Options(choose_device(program, device), owns_inputs=True)
        self.device_type = self.options.device.type
        self.is_random = bool(random_sources(program))
        memory = memory_of(program)
        inputs = (ref.name for ref in refs(program.graph.inputs))
        returns_state = any(b.role in MUTATION_ROLES for b in program.output_bindings)
        self.is_stateful = returns_state or any(map(memory.writers, inputs))
        self._calls = {call.address: call for call in reversed(program.calls.all)}

    def precisions(self, call: Inputs) -> Mapping[str, Precision]:
        return output_precisions(self.program)

    def input_dtypes(self, call: Inputs) -> list[tuple[str, torch.Tensor, torch.dtype]]:
        return float_inputs(self.program, call)

    def sites(self, call: Inputs) -> list[Site]:
        return sites_of(self.program)

    def values(self, point: Point) -> Sequence[str]:
        """The values at a point, less those that may be leftovers and not results."""
        program = self.program
        if _is_value(point.address):
            return [] if point.is_input else [select(program, point.address)[0].value]
        call = self._calls[point.address]
        if call.index_varies:  # The other side may mean another call by this address.
            return []
        if point.is_input:  # The program's own inputs differ by no more than their cast.
            made = (v for v in inputs_of(program, call).values if program.flow.values[v].step)
            return [value for value in made if is_inexact(program.flow.spec(value).dtype)]
        side, users = outputs_of(program, call), program.flow.users
        if side.may_lack_result:
            return []
        used = [v for v in side.values[1:] if users[v] or v in program.flow.outputs]
        # Each of the other side's tensors goes with the most like it, so a run picks among rivals.
        return list(dict.fromkeys([*side.values[:1], *used, *side.rivals]))

    def maker(self, point: Point, position: int) -> Step | None:
        """The step that computed one of a point's values."""
        values = self.values(point)
        return self.program.flow.values[values[position]].step if position < len(values) else None

    def makers(self, point: Point) -> list[Step]:
        """The steps behind all of a point's values. There are none if it lacks the point."""
        if point.address not in self._calls and not _is_value(point.address):
            return []
        steps = (self.program.flow.values[value].step for value in self.values(point))
        return [step for step in steps if step]

    def owner(self, step: Step) -> str:
        return self.program.calls.owners[step.index].address

    def call_around(self, step: Step, address: str) -> str:
        """The innermost call that holds both a step and the call at an address."""
        around = self._calls[address].lineage()[1:]
        lineage = self.program.calls.owners[step.index].lineage()
        return next(call.address for call in lineage if call in around)

    def last_writer(self, address: Address) -> Step | None:
        """The step that made an output, or that last wrote to a piece of state."""
        program, flow = self.program, self.program.flow
        if address.kind == "output":
            values, written = [program.user_outputs.get(address.name)], []
        else:
            pairs = zip(program.output_bindings, program.graph.outputs, strict=True)
            values = [value for binding, value in pairs if binding.target == address.name]
            written = [v for v, name in program.weight_inputs.items() if name == address.name]
        steps = [flow.values[value].step for value in flow.root.resolve(values)]
        steps += [flow.steps[i] for value in written for i in program.calls.memory.writers(value)]
        return next(filter(None, reversed(steps)), None)

    def drawn_in(self, address: Address) -> str | None:
        """The call, or else the node, whose random numbers a compared tensor depends on."""
        if address.kind in ("module", "value"):
            steps = self.makers(Point(str(address.site), address.side == "in"))
        else:
            steps = list(filter(None, [self.last_writer(address)]))
        sources = random_sources(self.program)
        source = next((sources[step.name] for step in steps if step.name in sources), None)
        return None if source is None else self.owner(source) or value_address(source.name)

    def made_by(self, address: str, call: Inputs) -> list[torch.Tensor] | None:
        own = self._calls.get(address) if address else self.program.calls.root
        if own is None:
            return None
        steps = [step for step in own.steps if self.owner(step) == address]
        return list(self.values_made(steps, call).values())

    def values_made(self, steps: Sequence[Step], call: Inputs) -> dict[str, torch.Tensor]:
        """The tensors that some steps compute, by the value's name."""
        targets = [
            Target(name, name, step.index)
            for step in steps
            for name in filter(self.program.flow.is_tensor, step.defines)
        ]
        seen = values_at(self.program, targets, self.leaves(call), self.options.device)
        return {
            t.value: seen[t.address]
            for t in targets
            if isinstance(seen.get(t.address), torch.Tensor)
        }

    def player(self, addresses: Collection[str]) -> Player:
        return _ProgramPlayer(self, addresses)

    def probes(self, addresses: Collection[str]) -> Probes:
        probes = Probes()
        for call in self.program.calls.all:
            if call.address in addresses:
                probes.before[call.entry.index].append(
                    partial(self._show, Point(call.address, True))
                )
        for call in reversed(self.program.calls.all):
            if call.address in addresses:
                probes.after[call.steps[-1].index].append(partial(self._show, Point(call.address)))
        for address in filter(_is_value, addresses):
            (target, *_) = select(self.program, address)
            probes.at(self.program.flow, target.value, target.time).append(
                partial(self._show, Point(address))
            )
        return probes

    def _show(self, point: Point, builder: Builder) -> None:
        def show(run: Run, tensors: Sequence[torch.Tensor], _: object) -> Sequence[torch.Tensor]:
            return tensors if in_vmap() else run.observer(run, point, list(tensors))

        if pairs := [(value, builder.slot(value)) for value in self.values(point)]:
            builder.call(Joint(show, pairs, pairs), [RUN, *(slot for _, slot in pairs)])

    def leaves(self, call: Inputs) -> list[Any]:
        """The inputs, cast to the program's own floating dtypes."""
        return cast_inputs(self.program, call)

    def gradients(
        self,
        call: Inputs,
        addresses: Collection[str],
        grad_of: Callable[[object], torch.Tensor],
        *,
        through_no_grad: bool = False,
    ) -> Mapping[str, torch.Tensor | None]:
        picks = [a if _is_value(a) or self._calls[a].index else f"{a}@0" for a in addresses]
        trace = capture(
            self.program,
            call_of(self.program, self.leaves(call)),
            select=picks,
            grad_of=grad_of,
            through_no_grad=through_no_grad,
            device=self.options.device,
        )
        return {a: gradient for a, gradient in trace.gradients.items() if a not in trace.ambiguous}


class _ProgramPlayer(Player):
    def __init__(self, side: ProgramSide, addresses: Collection[str]) -> None:
        self._side = side
        program, options = side.program, side.options
        self._plan = program.memo(
            ("compare", options, *addresses),
            lambda: compile_plan(program, options, side.probes(addresses)),
        )
        self._session = Session(program, options.device)

    def _start(self, call: Inputs) -> tuple[Runner, list[object]]:
        side = self._side
        inputs = checked_inputs(
            side.program, self._session.own(side.leaves(call)), side.options.device
        )
        return Runner(side.program, self._plan, side.options, self._session.state), inputs

    def _ending(self, outputs: list[object], inputs: list[object]) -> Ending:
        program = self._side.program
        results = program.results_among(outputs)
        return Ending(
            dict(zip(program.user_outputs, results, strict=True)),
            self._session.carry(outputs, inputs),
            places={name: place for place, name in program.output_names.items()},
        )

    def play(self, call: Inputs, visit: Visit = unvisited) -> Ending:
        runner, inputs = self._start(call)

        memory = memory_of(self._side.program)

        def observe(run: Run, point: Point, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            # The other side runs inside this call, and must not inherit this one's autocast.
            with torch.autocast(self._side.options.device.type, enabled=False):
                results = visit(point, tensors)
            # What the program writes to changes in place, so that its aliases stay aliases.
            values = zip(self._side.values(point), tensors, results, strict=True)
            return [
                old.copy_(new)
                if new is not old and memory.writers(value) and run.owns(old)
                else new
                for value, old, new in values
            ]

        return self._ending(runner.observed(inputs, lambda: observe)[0], inputs)

    def stream(self, call: Inputs, seen: dict[Point, list[Held]]) -> Iterator[Ending | None]:
        runner, inputs = self._start(call)

        def observe(run: Run, point: Point, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            seen.setdefault(point, list(map(run.hold, tensors)))
            return tensors

        with runner.started(inputs, observe) as run:
            for instruction in self._plan.body.instructions:
                execute((instruction,), run.slots)
                if not run.exits and isinstance(instruction[0], Joint):
                    yield None
            outputs = [run.slots[slot] for slot in self._plan.body.outputs]
        yield self._ending(outputs, inputs)


def _is_value(address: str) -> bool:
    return Address.parse(address).kind == "value"


def float_inputs(program: Program, call: Inputs) -> list[tuple[str, torch.Tensor, torch.dtype]]:
    """Each float input's name and value, and the dtype that the program takes it in."""
    return [
        (port.name, leaf, torch_constant(port.spec.dtype))
        for leaf, port in zip(flat_inputs(program, call), program.inputs, strict=True)
        if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
        if is_inexact(port.spec.dtype)
    ]


def cast_inputs(program: Program, call: Inputs) -> list[object]:
    pairs = zip(flat_inputs(program, call), program.inputs, strict=True)
    return [cast_float(leaf, port.spec.dtype) for leaf, port in pairs]


def cast_float(value: object, dtype: str) -> object:
    """A mask's lowest number stays the lowest, where a plain cast would make it infinite."""
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and is_inexact(dtype)):
        return value
    cast = value.to(torch_constant(dtype))
    if cast.is_floating_point() and cast.element_size() == 2 and cast is not value:
        is_lowest = value == torch.finfo(value.dtype).min
        return cast.masked_fill(is_lowest, torch.finfo(cast.dtype).min) if is_lowest.any() else cast
    return cast
