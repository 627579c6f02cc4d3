"""One watched run, which shows what each step really does at these sizes.

A file's specs may be stale, so no shortcut rests on them.
"""

from functools import partial
from typing import Any

import torch
from msgspec import Struct

from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Node
from pt2kit._ir.program import Program
from pt2kit._ir.sizes.symbolic import symbols
from pt2kit._ir.spec import Spec
from pt2kit._runtime.executor.operators import bind, draws_numbers, is_straight, kernels, writes
from pt2kit._runtime.executor.plan import Builder, Probes, memory_of
from pt2kit._torch.dispatcher import Kernel, find_kernel
from pt2kit._torch.memory import LiveStorage, storage_id
from pt2kit._torch.modes import is_plain_tensor

_SIZE_READERS = ("sym_size", "sym_numel")
_MOST_FOLDED_BYTES = 16 << 20


class Geometry(Struct, frozen=True):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    requires_grad: bool
    storage_bytes: int

    @staticmethod
    def of(tensor: torch.Tensor) -> "Geometry":
        return Geometry(
            shape=tensor.shape,
            strides=tensor.stride(),
            offset=int(tensor.storage_offset()),
            dtype=tensor.dtype,
            requires_grad=tensor.requires_grad,
            storage_bytes=tensor.untyped_storage().nbytes(),
        )


def can_rehearse(program: Program) -> bool:
    """Whether the same steps run for all inputs, on sizes that follow from those of the inputs."""
    if not is_straight(program):
        return False
    flow = program.flow
    known = {name for port in program.inputs for name in _size_symbols(port.spec)}
    return all(_size_symbols(flow.spec(name)) <= known for name in flow.values)


def _size_symbols(spec: Spec) -> set[str]:
    return {name for size in spec.shape for name in symbols(size)}


class Rehearsal:
    """Adds its probes to a plan, and holds what they saw once that has run."""

    def __init__(self, program: Program, probes: Probes) -> None:
        self.is_repeatable = True  # whether all inputs of these sizes would show the same
        self.records_history = False
        self.geometry: dict[str, Geometry] = {}
        self.returned_operand: set[int] = set()  # the steps that gave back their first operand
        self.twin_geometry: dict[int, Geometry] = {}  # what a write would give out of place
        self.constant_steps: set[int] = set()
        self.constants: dict[str, Any] = {}  # what those steps gave
        self._program = program
        self._memory = memory_of(program)
        self._kernels = kernels(program)
        self._folded_bytes = 0
        # Someone may write to a live weight between two calls.
        self.constant_weights = {
            program.flow.root.names[value]
            for value, name in program.weight_inputs.items()
            if not isinstance(program.weights[name].storage, LiveStorage)
            and program.weights[name].is_plain
            and not self._memory.writers(value)
        }
        for step in program.flow.steps:
            if step.control is None:
                probes.before[step.index].append(partial(self._before, step))
                probes.after[step.index].insert(0, partial(self._after, step))

    def _before(self, step: Step, builder: Builder) -> None:
        """Try a write's twin, which leaves its operand alone, to see what that gives."""
        twin = out_of_place(step.node) if step.index in writes(self._program) else None
        if twin is None:
            return
        args, kwargs = bind(step.node, twin)

        def attempt(*operands: Any) -> None:
            self.twin_geometry[step.index] = Geometry.of(twin.call(*operands))

        if not kwargs and all(map(self._program.flow.is_tensor, step.reads)):
            builder.call(attempt, [builder.operand(step.scope, arg) for arg in args], step=step)

    def _after(self, step: Step, builder: Builder) -> None:
        slots = [builder.slot(name) for name in (*step.reads, *step.defines)]
        builder.call(partial(self._see, step), slots)

    def _see(self, step: Step, *values: object) -> None:
        operands, results = values[: len(step.reads)], values[len(step.reads) :]
        for name, value in zip((*step.reads, *step.defines), values, strict=True):
            if is_plain_tensor(value):
                self.geometry[name] = Geometry.of(value)
                self.records_history |= value.grad_fn is not None
            elif not isinstance(value, int | float | None):
                self.is_repeatable = False
        if self._depends_on_data(step, operands, results):
            self.is_repeatable = False
        if not self.is_repeatable:
            return
        if len(results) == 1 and operands and results[0] is operands[0]:
            self.returned_operand.add(step.index)
        fresh_bytes = self._fresh_bytes(step, operands, results)
        if self._is_constant(step) and self._folded_bytes + fresh_bytes <= _MOST_FOLDED_BYTES:
            self._folded_bytes += fresh_bytes
            self.constant_steps.add(step.index)
            self.constants.update(zip(step.defines, results, strict=True))

    def _depends_on_data(
        self, step: Step, operands: tuple[object, ...], results: tuple[object, ...]
    ) -> bool:
        """Whether a tensor's values decide a size or a Python number."""
        tensors = [value for value in operands if isinstance(value, torch.Tensor)]
        if step.node.op == "index":
            return any(index.dtype in (torch.bool, torch.uint8) for index in tensors[1:])
        if self._kernels[step.node.target].reads_data:
            return True
        gives_number = any(isinstance(value, int | float) for value in results)
        return bool(tensors) and gives_number and step.node.op not in _SIZE_READERS

    def _fresh_bytes(
        self, step: Step, operands: tuple[object, ...], results: tuple[object, ...]
    ) -> int:
        """The memory that the step allocated. An unforeseen alias ends the rehearsal."""
        group = self._memory.group
        groups: dict[int, set[str]] = {}
        for name, value in zip(step.reads, operands, strict=True):
            groups.setdefault(storage_id(value), set()).add(group(name))
        fresh = 0
        for name, value in zip(step.defines, results, strict=True):
            if not isinstance(value, torch.Tensor):
                continue
            storage = storage_id(value)
            if storage not in groups:
                groups[storage] = {group(name)}
                fresh += self.geometry[name].storage_bytes
            elif group(name) not in groups[storage]:
                self.is_repeatable = False
        return fresh

    def _is_constant(self, step: Step) -> bool:
        """Whether the step gives the same for all inputs of these sizes."""
        node = step.node
        if node.op in _SIZE_READERS:
            return True
        if draws_numbers(node, self._kernels[node.target]) or step.index in writes(self._program):
            return False
        if any(map(self._memory.writers, step.defines)):
            return False
        return all(name in self.constants or name in self.constant_weights for name in step.reads)


# Both forms of each run the same kernel, so they give the same bits.
_IN_PLACE = {
    **{f"{op}.Tensor": f"{op}_.Tensor" for op in ("add", "sub", "mul", "div")},
    **{
        f"{op}.default": f"{op}_.default"
        for op in ("neg", "relu", "tanh", "sigmoid", "exp", "rsqrt", "silu", "gelu", "hardtanh")
    },
    "hardswish.default": "hardswish_.default",
    "leaky_relu.default": "leaky_relu_.default",
    "pow.Tensor_Scalar": "pow_.Scalar",
}
_OUT_OF_PLACE = {writing: plain for plain, writing in _IN_PLACE.items()}


def in_place(node: Node) -> Kernel | None:
    return _twin(_IN_PLACE, node)


def out_of_place(node: Node) -> Kernel | None:
    return _twin(_OUT_OF_PLACE, node)


def _twin(table: dict[str, str], node: Node) -> Kernel | None:
    twin = table.get(node.target.removeprefix("aten."))
    if twin is None:
        return None
    name, overload = twin.split(".")
    return find_kernel("aten", name, overload)
