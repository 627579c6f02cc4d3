"""Calls one program again and again, with taps and patches, and carries its state."""

from collections.abc import Mapping
from functools import partial

import torch

from pt2kit._archive.source import DeviceLike
from pt2kit._edit.rounding_nodes import UNPACKING, without_idle_nodes
from pt2kit._edit.surgery import Surgery, reachable_steps
from pt2kit._errors import listing
from pt2kit._ir.calls.ambiguity import notify_of_guesses
from pt2kit._ir.graph.control import GRAD_BLOCK
from pt2kit._ir.graph.state import mutated_weights
from pt2kit._ir.program import Program
from pt2kit._ir.select.selection import Selectors, Target, as_tuple, select
from pt2kit._ir.weights import Role
from pt2kit._notices import notify
from pt2kit._runtime.executor.operators import is_straight
from pt2kit._runtime.executor.plan import Options, Probes, compile_plan, memory_of
from pt2kit._runtime.executor.runner import Runner, Session
from pt2kit._runtime.inputs import checked_inputs
from pt2kit._runtime.probes.capture import Collector, tensor_targets, values_at
from pt2kit._runtime.probes.taps import (
    add_taps,
    check_replacements,
    patch_doubt,
    patch_targets,
    shown_as,
)
from pt2kit._runtime.seeded_inputs import example_inputs
from pt2kit._runtime.tensors import choose_device, weight_of

_MOST_DEQUANTIZED = 2 << 30  # bytes


class Stepper:
    """Unlike `capture(steps=)`, it lets each call's inputs depend on the last call's outputs."""

    def __init__(
        self,
        program: Program,
        device: DeviceLike,
        picks: Selectors = (),
        replace: Mapping[str, object] | None = None,
    ) -> None:
        self.program = program
        if not (as_tuple(picks) or replace):
            program = _with_weights_dequantized(program)
        self._program = program
        self.has_state = bool(mutated_weights(program))
        changes = check_replacements(replace or {})
        targets = tensor_targets(program, select(program, picks)) if as_tuple(picks) else ()
        patched, probes = patch_targets(program, tuple(changes)), Probes()
        doubts = [(t.address, doubt) for t in patched if (doubt := patch_doubt(program, t))]
        notify_of_guesses("replacing", doubts)
        if guessed := [target.address for target in targets if target.guessed]:
            notify(f"the file doesn't settle the tensor of {listing(guessed, 3)}, so it is a guess")
        add_taps(program, probes, targets, gradients=False, patched=patched, joint=False)
        self._options = Options(
            choose_device(program, device),
            owns_inputs=self.has_state,
            skips_autograd=not patched and _records_nothing(program),
        )
        self._plan = compile_plan(program, self._options, probes)
        self._patches = {target: changes[selector] for target, selector in patched.items()}
        self._session = Session(program, self._options.device) if self.has_state else None

    def __call__(self, leaves: list[object]) -> tuple[list[object], dict[str, torch.Tensor]]:
        """The program's flat results, and the selected tensors by address."""
        program, session = self._program, self._session
        inputs = checked_inputs(program, leaves, self._options.device)
        runner = Runner(
            program, self._plan, self._options, state=session.state if session else None
        )
        with torch.no_grad():
            outputs, collector = runner.observed(inputs, partial(Collector, False, self._patches))
            tensors = {}
            for address, record in collector.records.items():
                tensor = session.released(record.held.tensor) if session else record.held.tensor
                if record.target.kind == "softmax":
                    tensor = shown_as(program, record.target, tensor)
                tensors[address] = tensor
            if session:
                session.carry(outputs, inputs)
        return program.results_among(outputs), tensors


def _with_weights_dequantized(program: Program) -> Program:
    """Doing so in every call would take most of its time. A large model must, to fit in memory."""
    flow, memory = program.flow, memory_of(program)
    fixed = {value for value in program.weight_inputs if not memory.writers(value)}
    steps = []
    for step in reachable_steps(program):
        is_last = step.node.op.startswith("dequantize_per_channel")
        is_fixed = (is_last or step.node.op in UNPACKING) and fixed.issuperset(step.reads)
        if is_fixed and not (memory.writers(step.name) or step.name in flow.outputs):
            fixed.add(step.name)
            steps += [step] if is_last else []
    if not 0 < sum(flow.spec(step.name).nbytes for step in steps) <= _MOST_DEQUANTIZED:
        return program
    targets = [Target(step.name, step.name, step.index) for step in steps]
    values = values_at(program, targets, example_inputs(program))
    surgery = Surgery(program)
    for name, value in values.items():
        surgery.redirect(name, surgery.add_weight(name, weight_of(value, Role.BUFFER)))
    return without_idle_nodes(surgery.finish())


def _records_nothing(program: Program) -> bool:
    """Whether autograd has no work in a run under `no_grad`, which no block turns on again."""
    blocks = (step for step in program.flow.steps if step.node.target == GRAD_BLOCK)
    turned_on = any(step.control and step.control.settings[0] for step in blocks)
    return is_straight(program) and not turned_on
