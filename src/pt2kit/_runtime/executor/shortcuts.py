"""What a plan may leave out or do more cheaply, given a rehearsal. No bit of a result changes."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program
from pt2kit._runtime.executor.operators import writes
from pt2kit._runtime.executor.plan import Shortcuts, memory_of
from pt2kit._runtime.executor.rehearsal import Rehearsal, in_place, out_of_place

# Whether these give back their operand depends on dtypes and literals, and never on strides.
_CAN_RETURN_OPERAND = ("to", "type_as", "dropout", "feature_dropout", "alpha_dropout")
# These change nothing if they leave the shape as it was.
_RESHAPING_VIEWS = ("alias", "slice", "expand", "view", "reshape", "_unsafe_view", "flatten")
_ARITHMETIC = {f"aten.{op}.Tensor" for op in "add sub mul div add_ sub_ mul_ div_".split()}


def find_shortcuts(
    program: Program, rehearsal: Rehearsal, wanted: Sequence[tuple[str, int]]
) -> Shortcuts:
    """`wanted` has each value that a probe reads, with the step at which it does."""
    return _Finder(program, rehearsal, wanted).find()


class _Finder:
    """Reasons about groups of values that may share memory, so that no alias is overlooked."""

    def __init__(
        self, program: Program, rehearsal: Rehearsal, wanted: Sequence[tuple[str, int]]
    ) -> None:
        self._program = program
        self._rehearsal = rehearsal
        self._memory = memory_of(program)
        self._found = Shortcuts(skips_autograd=not rehearsal.records_history)
        flow, group = program.flow, self._memory.group
        self._returned = set(map(group, flow.outputs))
        self._watched = {group(name) for name, _ in wanted}
        # The memory that outlasts a run: inputs, weights, and later what is folded.
        self._lasting = {group(name) for name, value in flow.values.items() if not value.step}
        # The last step that reads each value. A probe counts as the step after its own.
        self._last_use = {name: step.index for step in flow.steps for name in step.reads}
        self._last_use |= dict.fromkeys(flow.outputs, len(flow.steps))
        for name, time in wanted:
            self._last_use[name] = max(self._last_use.get(name, -1), time + 1)
        # The same for each group, counting only the values that are defined so far.
        self._needed_until: dict[str, int] = defaultdict(int)

    def find(self) -> Shortcuts:
        for step in self._program.flow.steps:
            if step.control is None:
                self._shorten(step)
            for name in step.defines:
                group = self._memory.group(name)
                last_use = self._last_use.get(name, 0)
                self._needed_until[group] = max(self._needed_until[group], last_use)
        return self._found

    def _shorten(self, step: Step) -> None:
        found = self._found
        if self._can_fold(step):
            found.folded.add(step.index)
            found.values.update({name: self._rehearsal.constants[name] for name in step.defines})
            self._lasting.update(map(self._memory.group, step.defines))
            return
        first = step.node.operands[0] if step.node.arguments else None
        if type(first) is not Ref or first.kind != "tensor" or len(step.defines) != 1:
            return
        if step.name not in self._rehearsal.geometry:
            return
        if self._does_nothing(step):
            found.passed_on.add(step.index)
            return
        if (number := self._as_tensor(step)) is not None:
            found.numbers[step.index] = number
        if (writing := in_place(step.node)) and self._can_overwrite(step):
            found.kernels[step.index] = writing
        if (plain := out_of_place(step.node)) and self._can_spare_a_copy(step):
            found.kernels[step.index] = plain

    def _can_fold(self, step: Step) -> bool:
        """A result that leaves the run is made anew each time, since its owner may write to it."""
        if step.index not in self._rehearsal.constant_steps:
            return False
        tensors = [name for name in step.defines if name in self._rehearsal.geometry]
        groups = set(map(self._memory.group, tensors))
        return groups.isdisjoint(self._returned) and groups.isdisjoint(self._watched)

    def _does_nothing(self, step: Step) -> bool:
        node, geometry = step.node, self._rehearsal.geometry
        if node.op in _CAN_RETURN_OPERAND and node.argument("memory_format") is None:
            return step.index in self._rehearsal.returned_operand
        if node.op not in _RESHAPING_VIEWS or self._memory.writers(step.name):
            return False
        is_returned = self._memory.group(step.name) in self._returned
        return not is_returned and geometry[step.name] == geometry[step.reads[0]]

    def _as_tensor(self, step: Step) -> torch.Tensor | None:
        """The step's literal number, as the tensor that torch would make of it on every call.

        In half precision a kernel reads the number itself, so there it stays one.
        """
        if step.node.target not in _ARITHMETIC:
            return None
        number, operand = step.node.argument("other"), self._rehearsal.geometry[step.reads[0]]
        if type(number) not in (int, float) or operand.dtype not in (torch.float32, torch.float64):
            return None
        if type(number) is int and abs(number) >= 2**63:
            return None
        exact = torch.float64 if type(number) is float else torch.int64
        return torch.tensor(number, dtype=exact).to(operand.dtype)

    def _can_overwrite(self, step: Step) -> bool:
        """Whether the result fits exactly into the first operand, which nobody needs any more."""
        geometry, group = self._rehearsal.geometry, self._memory.group(step.reads[0])
        result = geometry[step.name]
        return (
            result == geometry[step.reads[0]]
            and result.dtype.is_floating_point
            and not result.requires_grad
            and group not in self._watched
            and self._is_last_use(step)
        )

    def _can_spare_a_copy(self, step: Step) -> bool:
        """Whether a write to a captured tensor can make a new one, and so need no copy first."""
        result = self._rehearsal.geometry[step.name]
        return (
            writes(self._program).get(step.index) == step.reads[:1]
            and self._rehearsal.twin_geometry.get(step.index) == result
            and self._memory.group(step.reads[0]) in self._watched
            and self._is_last_use(step)
        )

    def _is_last_use(self, step: Step) -> bool:
        """Whether the first operand's memory is the run's own, and only this operand reads it."""
        group, *others = map(self._memory.group, step.reads)
        is_own = group not in self._lasting and group not in others
        return is_own and self._needed_until[group] <= step.index
