"""Any batch size on a program whose own is fixed.

The batch is cut into lanes of the program's size. They run under vmap where that works, and
otherwise one after another. Where something must see the whole batch at once (a hook, a capture),
the lanes wait for each other, and their tensors are joined for it.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

import torch

from pt2kit._errors import InputError
from pt2kit._ir.graph import Ref
from pt2kit._ir.program import Program
from pt2kit._runtime.machine import Body, Instruction, execute


class Batch:
    """How one call's inputs divide into lanes."""

    def __init__(
        self, program: Program, inputs: list[Any], positions: list[int], size: int
    ) -> None:
        self._program = program
        self._inputs = inputs
        self.positions = positions
        self.size = size
        self.rows: int = inputs[positions[0]].shape[0]
        self.count = -(-self.rows // size)
        names = list(program.user_inputs.values())
        varying = {names[position].name for position in positions}
        self._varying = program.memo(("varying", *positions), lambda: _downstream(program, varying))

    @staticmethod
    def of(program: Program, inputs: list[Any]) -> "Batch | None":
        """None if the inputs fit as they are. Those that do fit are shared by every lane."""
        found = {
            position: (port.name, port.spec.shape[0], leaf.shape[0])
            for position, (port, leaf) in enumerate(zip(program.inputs, inputs, strict=True))
            if isinstance(leaf, torch.Tensor) and leaf.dim() == len(port.spec.shape) > 0
            if type(port.spec.shape[0]) is int and leaf.shape[0] != port.spec.shape[0]
        }
        if not found:
            return None
        (_, size, rows), *others = found.values()
        if not rows or not size or any(other[1:] != (size, rows) for other in others):
            sizes = ", ".join(f"{name!r} has {given} rows" for name, _, given in found.values())
            raise InputError(
                f"the inputs are not one batch: {sizes}", "The batch is the first axis."
            )
        return Batch(program, inputs, list(found), size)

    def lanes(self) -> list[list[Any]]:
        pieces = {p: self._padded(self._inputs[p]).split(self.size) for p in self.positions}
        return [
            [pieces[p][lane] if p in pieces else leaf for p, leaf in enumerate(self._inputs)]
            for lane in range(self.count)
        ]

    def stacked(self) -> list[torch.Tensor]:
        """The batched inputs with a leading axis of lanes, for vmap."""
        return [self._padded(self._inputs[p]).unflatten(0, (-1, self.size)) for p in self.positions]

    def join(self, value: str | None, parts: Sequence[Any]) -> Any:
        """One value of every lane as one tensor. Without a batch axis, it gets one of lanes."""
        if value not in self._varying or not isinstance(parts[0], torch.Tensor):
            return parts[0]
        if any(part.shape != parts[0].shape for part in parts):
            raise InputError(
                f"the shape of %{value} differs from row to row, so it can't be batched"
            )
        whole = parts if isinstance(parts, torch.Tensor) else torch.stack(list(parts))
        return whole.flatten(0, 1)[: self.rows] if self._has_rows(parts[0]) else whole

    def part(self, value: str, whole: Any, like: Any) -> list[Any]:
        """The reverse of `join`. The parts are copies, since later operators may write to them."""
        if value not in self._varying or not isinstance(whole, torch.Tensor):
            return [
                whole.clone() if isinstance(whole, torch.Tensor) else whole
                for _ in range(self.count)
            ]
        pieces = self._padded(whole).split(self.size) if self._has_rows(like) else whole.unbind()
        return [torch.empty_like(like).copy_(piece) for piece in pieces]

    def _has_rows(self, tensor: torch.Tensor) -> bool:
        return tensor.dim() > 0 and tensor.shape[0] == self.size

    def _padded(self, tensor: torch.Tensor) -> torch.Tensor:
        missing = self.count * self.size - tensor.shape[0]
        filler = tensor[-1:].detach().expand(max(missing, 0), *tensor.shape[1:])
        return torch.cat([tensor, filler]) if missing else tensor


def _downstream(program: Program, values: set[str]) -> set[str]:
    """The values that may differ from lane to lane."""
    memory = program.calls.memory
    groups = {memory.group(value) for value in values}
    for step in program.flow.steps:
        inside = any(scope.kind == "loop" for scope in step.scope.lineage())
        if inside or any(memory.group(name) in groups for name in step.reads):
            groups.update(map(memory.group, (*step.defines, *memory.writes.get(step.index, ()))))
    return {name for name in program.flow.values if memory.group(name) in groups}


def output_values(program: Program) -> list[str | None]:
    names = program.flow.root.names
    return [
        names[value.name] if isinstance(value, Ref) else None for value in program.graph.outputs
    ]


class Joint:
    """An instruction that sees the whole batch: `function(*inputs, forward)` gives the outputs.

    `forward(*inputs)` runs `body`, if there is one. Each side pairs a value's name with its slot.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        inputs: Sequence[tuple[str, int]],
        outputs: Sequence[tuple[str, int]],
        body: Body | None = None,
    ) -> None:
        self._function = function
        self._inputs = inputs
        self._outputs = outputs
        self._body = body or Body()

    def __call__(self, run: Any, *inputs: Any) -> None:
        results = self._function(run, inputs, lambda *given: self._body(run.slots, *given))
        for (_, slot), result in zip(self._outputs, results, strict=True):
            run.slots[slot] = result

    def on_lanes(self, batch: Batch, runs: Sequence[Any]) -> None:
        body = self._body

        def gather(pairs: Iterable[tuple[str, int]]) -> list[Any]:
            return [batch.join(value, [run.slots[slot] for run in runs]) for value, slot in pairs]

        def scatter(
            pairs: Iterable[tuple[str, int]], wholes: Sequence[Any], likes: Iterable[int]
        ) -> None:
            for (value, slot), whole, like in zip(pairs, wholes, likes, strict=True):
                parts = batch.part(value, whole, runs[0].slots[like])
                for run, part in zip(runs, parts, strict=True):
                    run.slots[slot] = part

        def forward(*given: Any) -> list[Any]:
            names, slots = [value for value, _ in self._inputs], [slot for _, slot in self._inputs]
            scatter(zip(names, body.inputs, strict=True), given, slots)
            in_step(body.instructions, batch, runs)
            return gather(zip((value for value, _ in self._outputs), body.outputs, strict=True))

        results = self._function(runs[0], gather(self._inputs), forward)
        scatter(self._outputs, results, body.outputs or [slot for _, slot in self._outputs])


def in_step(instructions: Sequence[Instruction], batch: Batch, runs: Sequence[Any]) -> None:
    """Run every lane up to the next joint instruction, then that on all of them, and so on."""
    for is_joint, group in groupby(instructions, lambda item: isinstance(item[0], Joint)):
        own = list(group)
        if not is_joint:
            _each_lane(own, runs)
            continue
        for function, _, _, dead, _ in own:
            assert isinstance(function, Joint)
            function.on_lanes(batch, runs)
            for run, slot in ((run, slot) for run in runs for slot in dead):
                run.slots[slot] = None


def _each_lane(instructions: list[Instruction], runs: Sequence[Any]) -> None:
    """Blocks change modes for every lane, so the lanes enter and leave them together."""
    for _, group in groupby(instructions, lambda item: item[4] and item[4].control and id(item)):
        own = list(group)
        for run in runs:
            execute(own, run.slots)
