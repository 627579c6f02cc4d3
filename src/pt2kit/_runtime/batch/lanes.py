"""Any batch size on a program whose own is fixed.

The batch is cut into lanes of the program's size. They run under vmap where that works, and
otherwise one after another. Where something must see the whole batch at once (a hook, a capture),
the lanes wait for each other, and their tensors are joined for it. `batch_axes` says on which axis,
and whether the rows are independent, as all of this needs.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import Any, TypeVar

import torch

from pt2kit._errors import Error, InputError
from pt2kit._ir.graph import policy
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program
from pt2kit._ir.weights import MUTATION_ROLES
from pt2kit._runtime.executor.machine import KERNEL_ERRORS, Body, Instruction, Run, execute
from pt2kit._runtime.executor.operators import kernels
from pt2kit._runtime.executor.plan import memory_of
from pt2kit._runtime.executor.runner import Runner
from pt2kit._runtime.inputs import checked_inputs
from pt2kit._runtime.tensors import overlaps
from pt2kit._torch.modes import quiet_vmap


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
        # Imported here, so that a run with no lanes doesn't wait for it.
        from pt2kit._runtime.batch.batch_axes import BatchAxes

        values = list(program.user_inputs.values())
        self._axes = BatchAxes(program, [values[position].name for position in positions], size)

    @staticmethod
    def of(program: Program, inputs: list[object]) -> "Batch | None":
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

    def lanes(self) -> list[list[object]]:
        pieces = {p: self._padded(self._inputs[p]).split(self.size) for p in self.positions}
        return [
            [pieces[p][lane] if p in pieces else leaf for p, leaf in enumerate(self._inputs)]
            for lane in range(self.count)
        ]

    def stacked(self) -> list[torch.Tensor]:
        """The batched inputs with a leading axis of lanes, for vmap."""
        return [self._padded(self._inputs[p]).unflatten(0, (-1, self.size)) for p in self.positions]

    def vet(self, value: str | None) -> None:
        """Refuse a value that lanes might get wrong."""
        self._axes.vet(value if value in self._program.flow.values else None)

    def join(self, value: str | None, parts: Sequence[Any]) -> Any:
        """One value of every lane as one tensor. A row with no axis for the batch gets a first."""
        if value is None or not self._axes.varies(value):
            return parts[0]
        if not isinstance(parts[0], torch.Tensor):
            if any(part != parts[0] for part in parts):
                raise InputError(f"the number %{value} differs from row to row")
            return parts[0]
        if any(part.shape != parts[0].shape for part in parts):
            raise InputError(
                f"the shape of %{value} differs from row to row, so it can't be batched"
            )
        lanes = parts if isinstance(parts, torch.Tensor) else torch.stack(list(parts))
        position = self._axes.position(value, parts[0].shape)
        if position is None:
            return lanes
        axis = position.axis
        split = lanes.unflatten(axis + 1, (position.outer, self.size, position.inner))
        rows = split.movedim(0, axis + 1).flatten(axis + 1, axis + 2)
        return rows.narrow(axis + 1, 0, self.rows).flatten(axis, axis + 2).contiguous()

    def split(self, value: str, whole: object, old: Sequence[Any]) -> list[object]:
        """The reverse of `join`, as views. The rows that fill the last lane come from `old`."""
        if not self._axes.varies(value) or not isinstance(whole, torch.Tensor):
            return [whole] * self.count
        position = self._axes.position(value, old[0].shape)
        if position is None:
            return list(whole.unbind())
        axis, sizes = position.axis, (position.outer, -1, position.inner)
        *pieces, last = whole.unflatten(axis, sizes).split(self.size, axis + 1)
        if missing := self.size - last.shape[axis + 1]:
            filler = old[-1].detach().unflatten(axis, sizes).narrow(axis + 1, -missing, missing)
            last = torch.cat([last, filler], axis + 1)
        return [piece.flatten(axis, axis + 2) for piece in (*pieces, last)]

    def is_written(self, value: str) -> bool:
        return value in self._program.flow.values and bool(memory_of(self._program).writers(value))

    def _padded(self, tensor: torch.Tensor) -> torch.Tensor:
        missing = self.count * self.size - tensor.shape[0]
        filler = tensor[-1:].detach().expand(max(missing, 0), *tensor.shape[1:])
        return torch.cat([tensor, filler]) if missing else tensor


def output_values(program: Program) -> list[str | None]:
    """The value of each graph output that the caller gets. A mutation's has None."""
    names = program.flow.root.names
    return [
        names[value.name] if isinstance(value, Ref) and binding.role not in MUTATION_ROLES else None
        for binding, value in zip(program.output_bindings, program.graph.outputs, strict=True)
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

    def __call__(self, run: Run, *inputs: object) -> None:
        results = self._function(run, inputs, lambda *given: self._body(run.slots, *given))
        for (_, slot), result in zip(self._outputs, results, strict=True):
            run.slots[slot] = result

    def on_lanes(self, batch: Batch, runs: Sequence[Run]) -> None:
        """Show the function the whole batch, while the body still runs on each lane.

        Tensors are joined on their way to the function, and split on their way back to the lanes.
        """
        body = self._body
        gathered: list[Any] = []

        def gather(pairs: Iterable[tuple[str, int]]) -> list[object]:
            wholes = []
            for value, slot in pairs:
                batch.vet(value)
                wholes.append(batch.join(value, [run.slots[slot] for run in runs]))
            gathered.extend(wholes)
            return wholes

        def scatter(
            pairs: Iterable[tuple[str, int]], wholes: Sequence[object], sources: Iterable[int]
        ) -> None:
            for (value, slot), whole, source in zip(pairs, wholes, sources, strict=True):
                old = [run.slots[source] for run in runs]
                # A tensor that wasn't replaced must go on sharing writes with its aliases.
                in_place = batch.is_written(value) and any(whole is own for own in gathered)
                for run, own, piece in zip(runs, old, batch.split(value, whole, old), strict=True):
                    run.slots[slot] = _taken_back(run, own, piece, in_place)

        def forward(*given: object) -> list[object]:
            names, slots = [value for value, _ in self._inputs], [slot for _, slot in self._inputs]
            scatter(zip(names, body.inputs, strict=True), given, slots)
            in_step(body.instructions, batch, runs)
            return gather(zip((value for value, _ in self._outputs), body.outputs, strict=True))

        results = self._function(runs[0], gather(self._inputs), forward)
        scatter(self._outputs, results, body.outputs or [slot for _, slot in self._outputs])


def _taken_back(run: Run, old: torch.Tensor, piece: object, in_place: bool) -> object:
    """A lane's share of a joined tensor, laid out as the one that it replaces."""
    if not isinstance(piece, torch.Tensor) or piece is old:
        return piece
    if overlaps(old) or piece.shape != old.shape:
        return piece.clone()
    if in_place and run.owns(old):
        run.before_write(old)
        return old.copy_(piece)
    return old.new_empty_strided(old.shape, old.stride()).copy_(piece)


def in_step(instructions: Sequence[Instruction], batch: Batch, runs: Sequence[Run]) -> None:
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


def _each_lane(instructions: list[Instruction], runs: Sequence[Run]) -> None:
    """Blocks change modes for every lane, so the lanes enter and leave them together."""
    for _, group in groupby(instructions, lambda item: item[4] and item[4].control and id(item)):
        own = list(group)
        for run in runs:
            execute(own, run.slots)


T = TypeVar("T")


def run_any(
    runner: Runner, leaves: list[object], make_observer: Callable[[], T]
) -> tuple[list[object], T]:
    if batch := Batch.of(runner.program, leaves):
        return run_batch(runner, batch, make_observer)
    inputs = checked_inputs(runner.program, leaves, runner.options.device)
    return runner.observed(inputs, make_observer)


def run_batch(
    runner: Runner, batch: Batch, make_observer: Callable[[], T]
) -> tuple[list[object], T]:
    """The graph's outputs for the whole batch, and the observer that saw it."""
    program, plan, options = runner.program, runner.plan, runner.options
    any_float = options.cast is not None
    lanes = [
        checked_inputs(program, lane, options.device, any_float=any_float) for lane in batch.lanes()
    ]
    values = output_values(program) if options.outputs else []
    for value in values:
        batch.vet(value)
    has_joints = any(isinstance(item[0], Joint) for item in plan.body.instructions)
    # A graph's own vmap and jvp name their levels by number, which one more would shift.
    has_levels = not policy.TRANSFORM_FUNCTIONS.isdisjoint(kernels(program))
    failures: set[object] = program.memo("vmap failures", set)
    needs_loop = has_joints or has_levels or plan.written or options.device.type == "meta"
    if not needs_loop and options not in failures:
        try:
            stacked = _under_vmap(runner, batch, lanes[0])
            return [batch.join(v, s) for v, s in zip(values, stacked, strict=True)], make_observer()
        except (Error, *KERNEL_ERRORS):
            failures.add(options)  # A real fault shows again below.

    def attempt(_: list[object]) -> tuple[list[object], T]:
        observer = make_observer()
        with ExitStack() as stack:
            runs = [stack.enter_context(runner.started(lane, observer)) for lane in lanes]
            for run in runs[1:]:
                run.share(runs[0])
            with runner.autograd(runs[0]):
                in_step(plan.body.instructions, batch, runs)
                outputs = [
                    runner.finished(run, [run.slots[s] for s in plan.body.outputs]) for run in runs
                ]
                parts = zip(values, zip(*outputs, strict=True), strict=True)
                return [batch.join(value, own) for value, own in parts], observer

    return runner.retrying(attempt, lanes[0])


def _under_vmap(runner: Runner, batch: Batch, first: list[Any]) -> list[Any]:
    outputs: list[Any] = []

    def lane(*batched: torch.Tensor) -> list[torch.Tensor]:
        given = dict(zip(batch.positions, batched, strict=True))
        outputs[:] = runner.run([given.get(position, leaf) for position, leaf in enumerate(first)])
        return [value for value in outputs if isinstance(value, torch.Tensor)]

    inputs = [
        tensor.to(first[p].device)
        for p, tensor in zip(batch.positions, batch.stacked(), strict=True)
    ]
    with quiet_vmap():
        tensors = iter(torch.vmap(lane, randomness="different")(*inputs))
    return [next(tensors) if isinstance(value, torch.Tensor) else [value] for value in outputs]
