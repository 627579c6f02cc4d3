"""Compiles a program to instructions, with operators resolved and operands placed ahead."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from msgspec import Struct
from torch.autograd.forward_ad import unpack_dual

from pt2kit._errors import unsupported
from pt2kit._ir.allocation import paused_collection
from pt2kit._ir.graph import control, policy
from pt2kit._ir.graph.aliasing import Memory, needed_steps
from pt2kit._ir.graph.flow import Flow, Scope, Step
from pt2kit._ir.graph.nodes import Device, Operand, Operator, Ref, TorchEnum, refs
from pt2kit._ir.program import Program
from pt2kit._ir.weights import Role
from pt2kit._runtime.executor import higher_order as loops
from pt2kit._runtime.executor import higher_order as transforms
from pt2kit._runtime.executor import higher_order as wrappers
from pt2kit._runtime.executor.machine import DISCARD, RUN, Body, Operation, Run
from pt2kit._runtime.executor.operators import bind, differentiable, kernels, writes
from pt2kit._runtime.tensors import retarget, torch_constant
from pt2kit._torch.fake import assume

if TYPE_CHECKING:
    from pt2kit._runtime.executor.narrowing import Narrowing


_METADATA_CHECK = "aten._assert_tensor_metadata.default"
Probe: TypeAlias = "Callable[[Builder], object]"


class Options(Struct, frozen=True):
    device: torch.device
    backward: bool = False  # whether someone will differentiate the run
    through_no_grad: bool = False
    outputs: bool = True
    fake: bool = False
    owns_inputs: bool = False  # whether writes are meant to reach the caller's tensors
    skips_autograd: bool = False  # whether its kernels are known to record nothing
    cast: tuple[str, str] | None = None  # the weights' dtype at export, and their dtype now


class Probes:
    """What an observer adds to a plan, before and after steps and on entering a graph."""

    def __init__(self) -> None:
        self.before: dict[int, list[Probe]] = defaultdict(list)
        self.after: dict[int, list[Probe]] = defaultdict(list)
        self.entering: dict[Scope, list[Probe]] = defaultdict(list)
        self.wanted: list[tuple[str, int]] = []  # the values that they read, and when

    def at(self, flow: Flow, value: str, time: int) -> list[Probe]:
        """The probes that run after a step. For step -1, those that run once the value exists."""
        return self.after[time] if time >= 0 else self.entering[flow.values[value].scope]


class Plan(Struct):
    """`written` has the slots of the weights and inputs that the program may write to."""

    body: Body
    slots: list[Any]
    value_slots: dict[str, int]
    weights: list[tuple[int, str]]
    inputs: list[int]
    written: set[int]
    has_writes: bool
    filled: tuple[object, list[Any]] = (None, [])  # some weights, and the slots with them in
    has_data: bool = False  # whether its weights have been seen to have data


def memory_of(program: Program) -> Memory:
    return program.memo("memory", lambda: Memory(program, writes(program)))


def compile_plan(program: Program, options: Options, probes: Probes | None = None) -> Plan:
    with paused_collection():
        return Builder(program, options, probes).build()


class Builder:
    def __init__(
        self,
        program: Program,
        options: Options,
        probes: Probes | None,
        narrowing: Narrowing | None = None,
    ) -> None:
        self.program = program
        self.options = options
        self.body = Body()
        self.slots: list[Any] = [None, None]
        self.value_slots: dict[str, int] = {}
        self._first_slots: dict[str, int] = {}  # A probe may move a value to another slot.
        self._probes = probes or Probes()
        self._kernels = kernels(program)
        self._writes = writes(program)
        is_plain = not (probes or options.backward or options.fake or self._writes)
        has_history = is_plain and not options.skips_autograd
        self._cuts = cuts(program.flow) if has_history else set()
        self._home = program.home_device
        self._narrowing = narrowing or _narrowing(program, options)
        self._constants: dict[int, int] = {}
        self._fixed = {RUN}
        self._needed: set[int] | None = None

    def build(self) -> Plan:
        program, flow = self.program, self.program.flow
        if not self.options.outputs:
            self._needed = needed_steps(flow, memory_of(program), self._probes.wanted)
        inputs = [self.operand(flow.root, value) for value in program.user_inputs.values()]
        for binding, value in zip(program.input_bindings, program.graph.inputs, strict=True):
            if binding.role is Role.TOKEN:
                self.slots[self.slot(value.name)] = torch.empty(0)
        self._scope(flow.root)
        entries = self._first_slots
        if self.options.outputs:
            self.body.outputs = [self.operand(flow.root, value) for value in program.graph.outputs]
        self.body.finish(self._fixed.__contains__)
        weights = [(entries[v], name) for v, name in program.weight_inputs.items() if v in entries]
        names = [ref.name for ref in refs(program.graph.inputs) if ref.name in entries]
        written = {entries[n] for n in names if self._writes and memory_of(program).writers(n)}
        return Plan(
            body=self.body,
            slots=self.slots,
            value_slots=self.value_slots,
            weights=weights,
            inputs=inputs,
            written=written,
            has_writes=bool(self._writes),
        )

    def new_slot(self) -> int:
        self.slots.append(None)
        return len(self.slots) - 1

    def slot(self, name: str) -> int:
        slot = self.value_slots.get(name)
        if slot is None:
            slot = self.value_slots[name] = self._first_slots[name] = self.new_slot()
        return slot

    def call(
        self,
        function: Callable[..., object],
        reads: Sequence[int],
        slot: int = DISCARD,
        step: Step | None = None,
        bodies: Sequence[Body] = (),
    ) -> int:
        self.body.operations.append(Operation(function, reads, slot, step, bodies))
        return slot

    def operand(self, scope: Scope, operand: Operand) -> int:
        """The slot that holds an operand when the next instruction runs."""
        kind = type(operand)
        if kind is Ref:
            return self.slot(scope.names[operand.name])
        # Decoding shares equal literals, and the program keeps them alive.
        if (slot := self._constants.get(id(operand))) is not None:
            return slot
        if kind is tuple and refs(operand):
            items = [self.operand(scope, item) for item in operand]
            if self._fixed.issuperset(items):
                return self._fix(self.new_slot(), [self.slots[item] for item in items])
            return self.call(_as_list, items, self.new_slot())
        if kind is dict:
            items = [self.operand(scope, item) for item in operand.values()]
            return self.call(partial(_as_dict, tuple(operand)), items, self.new_slot())
        slot = self._constants[id(operand)] = self.new_slot()
        return self._fix(slot, self._literal(operand))

    def _fix(self, slot: int, value: object) -> int:
        """Fill a slot for every run."""
        self.slots[slot] = value
        self._fixed.add(slot)
        return slot

    def _literal(self, operand: Operand) -> Any:
        kind = type(operand)
        if kind is tuple:
            return [self._literal(item) for item in operand]
        if kind is TorchEnum:
            old, new = self.options.cast or ("", "")
            follows = operand.name == old and not self._narrowing
            return torch_constant(new if follows else operand.name)
        if kind is Device:
            return retarget(operand.name, self._home, self.options.device)
        if kind is Operator:
            if operand.target not in self._kernels:
                raise unsupported(f"passing the operator {operand.target!r} to this node")
            return self._kernels[operand.target]
        return operand

    def _scope(self, scope: Scope) -> None:
        before, after, needed = self._probes.before, self._probes.after, self._needed
        for probe in self._probes.entering.get(scope, ()):
            probe(self)
        for step in scope.steps:
            index = step.index
            if index in before:
                for probe in before[index]:
                    probe(self)
            if needed is None or index in needed:
                if step.control is None:
                    self._operator(step)
                elif step.control.kind == "block":
                    self._block(step, step.control)
                else:
                    self._control(step, step.control)
            if index in after:
                for probe in after[index]:
                    probe(self)

    def _operator(self, step: Step) -> None:
        """Emit one step: choose its function, adapt that to the options, and bind its operands.

        A writing operator is preceded by a check of the memory that it really targets.
        """
        node, scope = step.node, step.scope
        if node.target == _METADATA_CHECK and node.argument("stride") is None:
            return  # Dtypes and devices follow from the inputs, which have been checked.
        kernel = self._kernels.get(node.target)
        function = kernel.call if kernel else wrappers.FUNCTIONS[node.target]
        args, kwargs = bind(node, kernel)
        if kernel and kernel.binding and not kwargs and 0 < len(args) <= len(kernel.parameters):
            function = (
                kernel.binding if type(args[0]) is Ref and args[0].kind == "tensor" else function
            )
        if self.options.fake and node.op == "_assert_scalar":
            function = assume
        if self.options.backward:
            written = self._writes and step.defines and memory_of(self.program).writers(step.name)
            function = differentiable(node, function, bool(written))
        if self._narrowing:
            function = self._narrowing.adapted(step, args, function)
        reads = [self.operand(scope, operand) for operand in args]
        if kwargs:
            if refs(kwargs.values()):
                reads.append(self.operand(scope, kwargs))
                function = partial(_call_with_keywords, function)
            else:
                function = partial(function, **{k: self._literal(v) for k, v in kwargs.items()})
        if node.target in policy.TRANSFORM_FUNCTIONS and node.op in transforms.LEVEL_CHANGES:
            function, reads = partial(transforms.change_level, node.op, function), [RUN, *reads]
        if step.index in self._writes:
            self.call(Run.before_write, [RUN, *map(self.slot, self._writes[step.index])])
        results = node.results
        if len(results) == 1 and kernel:  # A wrapper always returns a tuple.
            results = results[0]
        self._results(step, results, function, reads)
        if step.index in self._cuts:
            self.call(without_history, [self.slot(step.name)], self.slot(step.name), step)

    def _results(
        self,
        step: Step,
        results: Operand,
        function: Callable[..., object],
        reads: Sequence[int],
        bodies: Sequence[Body] = (),
    ) -> None:
        """Call the function, and put each part of what it returns in its value's slot."""
        if type(results) is Ref:
            self.call(function, reads, self.slot(step.scope.names[results.name]), step, bodies)
        elif type(results) is tuple and refs(results):
            whole = self.call(function, reads, self.new_slot(), step, bodies)
            for position, part in enumerate(results):
                if refs([part]):
                    self._results(step, part, itemgetter(position), [whole])
        else:
            self.call(function, reads, DISCARD, step, bodies)

    def _block(self, step: Step, layout: control.Control) -> None:
        enter: Callable[[], Any] | None = None
        if step.node.target == control.GRAD_BLOCK and not self.options.through_no_grad:
            enter = partial(torch.set_grad_enabled, layout.settings[0])
        elif step.node.target == control.AUTOCAST_BLOCK:
            recorded, dtype, enabled, cache = layout.settings
            moved = recorded == self._home.partition(":")[0] and self.options.device.type != "meta"
            device = self.options.device.type if moved else recorded
            if device in ("cpu", self.options.device.type):
                enter = partial(torch.autocast, device, self._literal(dtype), enabled, cache)
        if enter:
            self.call(lambda run: run.enter(enter()), [RUN], step=step)
        (scope,) = step.bodies
        self._literals(scope, scope.graph.inputs, step.scope, layout.shared)
        self._scope(scope)
        self._literals(step.scope, control.flat_results(step.node), scope, scope.graph.outputs)
        if enter:
            self.call(Run.leave, [RUN], step=step)

    def _control(self, step: Step, layout: control.Control) -> None:
        outer, bodies = self.body, []
        own = len(layout.carried) + len(layout.sliced)
        for scope in step.bodies:
            self.body = Body()
            self.body.inputs = [self.operand(scope, ref) for ref in scope.graph.inputs[:own]]
            self._literals(scope, scope.graph.inputs[own:], step.scope, layout.shared)
            self._scope(scope)
            self.body.outputs = [self.operand(scope, value) for value in scope.graph.outputs]
            bodies.append(self.body)
        self.body = outer
        operands = (*layout.settings, *layout.carried, *layout.sliced)
        if step.node.target in (control.MAP, control.SCAN):
            operands += layout.shared  # With no rows to run on, they give the results' sizes.
        reads = [RUN, *(self.operand(step.scope, operand) for operand in operands)]
        function = loops.runner(step, layout, bodies)
        self._results(step, control.flat_results(step.node), function, reads, bodies)

    def _literals(
        self, scope: Scope, names: Sequence[Operand], source: Scope, operands: Sequence[Operand]
    ) -> None:
        """Values that cross into or out of a subgraph share a slot. A literal has to be put in."""
        for ref, operand in zip(names, operands, strict=False):
            if type(ref) is Ref and type(operand) is not Ref:
                self.call(_same, [self.operand(source, operand)], self.operand(scope, ref))


def _narrowing(program: Program, options: Options) -> Narrowing | None:
    if options.cast is None:
        return None
    from pt2kit._runtime.executor.narrowing import Narrowing

    return Narrowing.of(program, options.cast)


def _as_list(*items: object) -> list[object]:
    return list(items)


def _as_dict(keys: tuple[str, ...], *items: object) -> dict[str, object]:
    return dict(zip(keys, items, strict=True))


def _same(value: object) -> object:
    return value


def _call_with_keywords(function: Callable[..., object], *operands: Any) -> object:
    return function(*operands[:-1], **operands[-1])


# Keeps autograd's history short in a run that nobody will differentiate.
#
# Autograd stays on there, because some kernels are chosen by `requires_grad`. Its records are
# small, but they lie between large blocks that the allocator then can't reuse.


_LARGE = 1 << 16


def cuts(flow: Flow) -> set[int]:
    """The steps to cut after: large sums, where a residual network's paths meet.

    The program must write to nothing, since autograd forbids that after a cut.
    """
    targets = {step.node.target for step in flow.steps}
    known = ("aten.", "higher_order.")
    if not all(target.startswith(known) or target in policy.SCALAR_FUNCTIONS for target in targets):
        return set()  # A custom operator may write without saying so, and vmap forbids cuts.
    return {step.index for step in flow.root.steps if _is_large_sum(flow, step)}


def _is_large_sum(flow: Flow, step: Step) -> bool:
    if step.node.target != "aten.add.Tensor" or len(step.reads) != 2 or len(step.defines) != 1:
        return False
    spec = flow.spec(step.name)
    return spec.numel is None or spec.nbytes >= _LARGE


def without_history(value: object) -> object:
    """The same memory, still requiring grad."""
    if type(value) is not torch.Tensor or not value.requires_grad:
        return value
    if value.layout is not torch.strided or unpack_dual(value).tangent is not None:
        return value
    return value.detach().requires_grad_()[...]  # Autocast would keep each cast of a leaf.
