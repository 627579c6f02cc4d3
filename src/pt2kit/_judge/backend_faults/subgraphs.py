"""Some of a program's nodes as a program that a back end can be given, with their real inputs.

A piece must not fail for a reason that the whole doesn't have. So it brings along what a converter
would see for itself there (constants, size arithmetic and views), its inputs are contiguous, and it
writes to none of them. The reference is always the piece itself on our own executor.
"""

import dataclasses
from collections.abc import Collection, Iterable, Sequence

import torch
from msgspec import Struct, structs

from pt2kit._edit.extract import Part, cut
from pt2kit._edit.rebuild import free_name, map_operands
from pt2kit._errors import Error
from pt2kit._ir.graph.aliasing import VIEWS
from pt2kit._ir.graph.flow import Flow, Step
from pt2kit._ir.graph.nodes import Argument, Node, Operand, Ref
from pt2kit._ir.program import Program
from pt2kit._ir.select.selection import Target
from pt2kit._ir.sizes.symbolic import Expr, Symbol, symbols
from pt2kit._ir.spec import Spec, contiguous_spec
from pt2kit._judge.backend_faults.trial import case_of, draws, is_uninitialised
from pt2kit._judge.trial_inputs import Trial
from pt2kit._runtime.executor.plan import memory_of
from pt2kit._runtime.probes.capture import values_at
from pt2kit._runtime.tensors import sample_of

_CHECKS = ("_assert", "sym_constrain_range", "_functional_assert")


class Piece(Struct, frozen=True, kw_only=True):
    """`makers` gives, for each output's name, the index of the parent's step that makes it."""

    program: Program
    cases: list[Trial]
    makers: dict[str, int]


class Cutter:
    """`steps` are those that can be tried. A branch or a loop counts as one."""

    def __init__(self, program: Program, cases: Sequence[Trial]) -> None:
        self.program = program
        self.cases = list(cases)
        self._flow = flow = program.flow
        self.steps = [step for step in flow.steps if step.scope.runs_once and is_work(flow, step)]
        self._given = [
            flow.root.names[value.name]
            for value in program.user_inputs.values()
            if isinstance(value, Ref)
        ]
        self._known_sizes = _symbols_of(flow.spec(value) for value in self._given)
        self._constants = {flow.root.names[value] for value in program.weight_inputs}
        for step in flow.steps:
            is_fixed = not (step.control or draws(program, step) or is_uninitialised(step))
            if step.node.op == "sym_size" or (is_fixed and self._constants.issuperset(step.reads)):
                self._constants.update(step.defines)

    def support(self, step: Step, avoided: Collection[int]) -> set[int] | None:
        """The step with those that it brings along, or None if it can't do without one avoided."""
        found, pending = {step.index}, [step]
        while pending:
            for value in _operands(pending.pop()):
                maker = self._flow.values[value].step
                if maker is None or maker.index in found:
                    continue
                if maker.index in avoided:
                    if not self._can_be_input(value):
                        return None
                elif not self._can_be_input(value) or self._is_brought_along(value, maker):
                    found.add(maker.index)
                    pending.append(maker)
        return found

    def piece(self, steps: Sequence[Step], avoided: Collection[int]) -> Piece | None:
        """The steps, less any that need an avoided one. None if that leaves nothing to run."""
        flow = self._flow
        supports = {step.index: self.support(step, avoided) for step in steps}
        steps = [step for step in steps if supports[step.index] is not None]
        indices = set().union(*filter(None, supports.values()))
        chosen = {step.index for step in steps}
        # A result that the piece doesn't use is returned, or a converter would drop its node.
        returned = {}
        for step in steps:
            for value in step.defines:
                can_return = flow.is_tensor(value) or len(step.defines) == 1
                is_used = any(user.index in chosen for user in flow.users[value])
                is_end = value in flow.outputs or not is_used
                if can_return and is_end and _is_wanted(flow, step, value):
                    returned[value] = step.index
        if not returned:
            return None
        try:
            part = cut(self.program, indices, self._inputs(indices, avoided), list(returned))
            inputs = [(case.label, self._inputs_in(part, case)) for case in self.cases]
        except Error:
            return None
        cases = [case_of(part.program, own, label) for label, own in inputs if own is not None]
        if not cases:
            return None  # It lies in a branch that these inputs don't take.
        samples = tuple(map(sample_of, cases[0].leaves))
        program = dataclasses.replace(
            _with_real_outputs(_insulated(part.program)), read_samples=lambda: samples
        )
        makers = dict(zip(program.user_outputs, returned.values(), strict=True))
        return Piece(program=program, cases=cases, makers=makers)

    def _can_be_input(self, value: str) -> bool:
        """Only an ordinary tensor can: not complex or quantised, nor of a size set by data."""
        maker, spec = self._flow.values[value].step, self._flow.spec(value)
        is_special = "complex" in spec.dtype or (maker is not None and _quantises(maker))
        is_sized = _symbols_of([spec]) <= self._known_sizes
        return self._flow.is_tensor(value) and is_sized and not is_special

    def _is_brought_along(self, value: str, maker: Step) -> bool:
        is_dequantized = maker.node.op.startswith("dequantize")
        return value in self._constants or maker.node.op in VIEWS or is_dequantized

    def _inputs(self, indices: set[int], avoided: Collection[int]) -> list[Target]:
        """What avoided steps make, and the program's inputs that the piece learns its sizes from.

        `cut` adds the other inputs.
        """
        flow = self._flow
        steps = [flow.steps[index] for index in sorted(indices)]
        made = {value for step in steps for value in step.defines}
        read = dict.fromkeys(v for step in steps for v in _operands(step) if v not in made)
        makers = {value: flow.values[value].step for value in read}
        inputs = [
            Target(f"%{value}", value, maker.index)
            for value, maker in makers.items()
            if maker and maker.index in avoided
        ]
        outside = [value for value in read if value not in self.program.weight_inputs]
        shown = {s.name for v in outside for s in flow.spec(v).shape if isinstance(s, Symbol)}
        hidden = _symbols_of(flow.spec(value) for value in (*read, *made)) - shown
        for value in self._given:
            own = _symbols_of([flow.spec(value)])
            needs_any = not outside and not inputs and flow.is_tensor(value)
            if own & hidden or needs_any:
                inputs.append(Target(f"%{value}", value, -1))
                hidden -= own
        return inputs

    def _inputs_in(self, part: Part, case: Trial) -> list[object] | None:
        seen = values_at(self.program, part.inputs, case.leaves)
        if any(target.address not in seen for target in part.inputs):
            return None
        return [_dense(seen[target.address]) for target in part.inputs]


def is_work(flow: Flow, step: Step) -> bool:
    """Whether the step computes with tensors, and isn't a block, a check or size arithmetic."""
    if step.node.op.startswith(_CHECKS) or step.node.op == "sym_size" or not step.defines:
        return False
    return not _quantises(step) and any(map(flow.is_tensor, (*step.reads, *step.defines)))


def _quantises(step: Step) -> bool:
    """Back ends take this only together with the node that dequantises its result."""
    return step.node.op.startswith("quantize_")


def _is_wanted(flow: Flow, step: Step, value: str) -> bool:
    """Of several results, one that the model ignores may be one that a back end never makes."""
    used = [own for own in step.defines if flow.users[own] or own in flow.outputs]
    return value in used or not used


def _operands(step: Step) -> tuple[str, ...]:
    return step.scope.resolve(step.node.operands)


def _symbols_of(specs: Iterable[Spec]) -> set[str]:
    terms = (term for spec in specs for term in (*spec.shape, spec.value))
    return {name for term in terms if isinstance(term, Symbol | Expr) for name in symbols(term)}


def _dense(value: object) -> object:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return value.detach().clone(memory_format=torch.contiguous_format)
    return value


_REAL_PARTS = {"complex64": "float32", "complex128": "float64"}


def _insulated(program: Program) -> Program:
    """The program with contiguous inputs, and a copy in place of each that it writes to."""
    graph, memory = program.graph, memory_of(program)
    specs = dict(graph.specs)
    copies: dict[Operand, Ref] = {}
    clones = []
    for given in program.user_inputs.values():
        spec = graph.spec_of(given)
        if spec.kind != "tensor" or spec.layout != "strided":
            continue
        spec = specs[given.name] = contiguous_spec(
            spec.shape, spec.dtype, spec.device, spec.example
        )
        if memory.writers(given.name):
            copy = copies[given] = Ref(free_name(f"{given.name}_copy", specs))
            specs[copy.name] = spec
            clones.append(Node("aten.clone.default", (Argument("self", given),), (copy,), {}))

    def redirect(operand: Operand) -> Operand:
        return copies.get(operand, operand) if isinstance(operand, Ref) else operand

    nodes = (*clones, *(map_operands(node, redirect) for node in graph.nodes))
    return dataclasses.replace(program, graph=structs.replace(graph, nodes=nodes, specs=specs))


def _with_real_outputs(program: Program) -> Program:
    """A back end that computes with complex numbers may still be unable to return them."""
    graph = program.graph
    specs, nodes, outputs = dict(graph.specs), list(graph.nodes), []
    for output in graph.outputs:
        spec = graph.spec_of(output)
        if spec.dtype in _REAL_PARTS:
            real = Ref(free_name(f"{output.name}_real", specs))
            example = (*spec.example, 2) if spec.example else ()
            dtype = _REAL_PARTS[spec.dtype]
            specs[real.name] = contiguous_spec((*spec.shape, 2), dtype, spec.device, example)
            nodes.append(
                Node("aten.view_as_real.default", (Argument("self", output),), (real,), {})
            )
            output = real
        outputs.append(output)
    graph = structs.replace(graph, nodes=tuple(nodes), outputs=tuple(outputs), specs=specs)
    return dataclasses.replace(program, graph=graph)
