"""The model under check. Each run starts from the state in which the user handed it over."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from msgspec import Struct
from torch.autograd.graph import saved_tensors_hooks

from pt2kit._export.eager.process_state import ProcessState, shifted_clock
from pt2kit._export.eager.snapshot import Snapshot, StateChange, TensorCell
from pt2kit._export.eager.values import comparable, copy_inputs
from pt2kit._export.eager.walker import Recorder, SeenCall, Walker
from pt2kit._runtime.bridge.frames import CallId, Place
from pt2kit._runtime.bridge.module_records import recorded_export
from pt2kit._runtime.containers import Inputs
from pt2kit._torch.containers import Args, Kwargs, flatten
from pt2kit._torch.modes import GeneratorStates, seed_generators
from pt2kit._torch.tracing import without_leftover_hooks

SEED = 0x5EED
Outcome = torch.export.ExportedProgram | Exception  # of an export


class Example(Struct, frozen=True):
    """`when` names these inputs in a sentence."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    when: str = "on the example"

    def leaves(self) -> list[Any]:
        return flatten((self.args, self.kwargs))[0]

    @property
    def call(self) -> Inputs:
        return Inputs(self.args, self.kwargs)

    def copied(self) -> tuple[Args, Kwargs]:
        """A plain pair, so that its tree is the one that export sees."""
        args, kwargs = copy_inputs((self.args, self.kwargs))
        return args, kwargs


class EagerRun(Struct):
    """One eager run. `result` is the output, then the inputs as the run left them."""

    inputs: Example
    calls: dict[CallId, SeenCall]
    reached: set[str]
    output: Any = None
    result: list[Any] = []
    error: Exception | None = None
    failure: Place | None = None
    changes: list[StateChange] = []
    written: list[TensorCell] = []
    used_chance: bool = False  # It drew from Python's or NumPy's generator, or read a clock.
    reseeded: bool = False
    altered_containers: bool = False  # It changed a list or dict among its inputs.
    drew_in_torch: bool = False
    from_data: Container[torch.Tensor] = ()  # See `Recorder`.
    data_reads: list[Place] = []

    def generators(self) -> list[Place]:
        """Where an operator was given a torch.Generator."""
        steps = (step for call in self.calls.values() for step in call.steps.values())
        return [step.place for step in steps if step.has_generator]


class Subject:
    def __init__(
        self, model: torch.nn.Module, origin: Place, *, records_calls: bool = False
    ) -> None:
        self.model, self.origin = model, origin
        self._records_calls = records_calls
        self._process = ProcessState()
        self._snapshot = Snapshot(model)
        self.cells = self._snapshot.cells
        self._has_run = False
        self._first_calls: dict[CallId, SeenCall] = {}
        self._is_lean = True

    def close(self) -> None:
        self._snapshot.restore(thorough=True)
        self._process.restore()

    def reset(self) -> None:
        self._snapshot.restore()
        self._process.restore()
        seed_generators(SEED)

    @contextmanager
    def running(self) -> Iterator[None]:
        """For any run: torch.compile builds no kernels, and autograd keeps no activations.

        A model that needs more gets it: one that calls backward, or whose torch.cond needs dynamo.
        """
        if not self._is_lean:
            with torch.compiler.set_stance(force_backend="eager"):
                yield
            return
        with torch.compiler.set_stance("force_eager"), saved_tensors_hooks(_forget, _forget):
            yield

    def run(
        self,
        inputs: Example,
        *,
        prepare: Callable[[], object] = lambda: None,
        watch: Callable[[Walker], object] = lambda _: None,
        clock: float = 0,
        fresh: bool = True,
    ) -> EagerRun:
        """`prepare` may alter the state first, and `watch` gets the walker before it starts."""
        if fresh:
            self.reset()
        prepare()
        args, kwargs = inputs.copied()
        given = flatten((args, kwargs))[0]
        recorder = Recorder(self.model, self.origin)
        watch(recorder)
        run, dice = EagerRun(inputs, recorder.calls, recorder.reached), GeneratorStates()
        try:
            with (
                self.running(),
                shifted_clock(clock) as clocks,
                recorder.following(),
            ):
                run.output = self.model(*args, **kwargs)
        except Exception as error:  # noqa: BLE001
            if self._is_lean and not self._has_run:
                self._is_lean = False
                return self.run(inputs, prepare=prepare, watch=watch, clock=clock)
            run.error, run.failure = error, recorder.failure
            return run
        run.result = comparable((run.output, args, kwargs))
        run.changes = self._snapshot.changes()
        run.written = self._snapshot.written(thorough=not self._has_run)
        run.used_chance = bool(clocks) or self._process.drew_in_python()
        run.altered_containers = [*map(id, given)] != [*map(id, flatten((args, kwargs))[0])]
        run.from_data, run.data_reads = recorder.from_data, list(recorder.data_reads)
        run.reseeded = torch.initial_seed() != SEED
        run.drew_in_torch = dice.have_moved()
        self._has_run, self._first_calls = True, self._first_calls or run.calls
        return run

    def takes(self, inputs: Example) -> bool:
        """Whether the model runs on these inputs, which we made up."""
        self.reset()
        args, kwargs = inputs.copied()
        try:
            with self.running():
                self.model(*args, **kwargs)
        except Exception:  # noqa: BLE001
            return False
        return True

    def export(self, inputs: Example, shapes: object = None, *, strict: bool = False) -> Outcome:
        """Stock export: its program, or its exception."""
        self.reset()
        return self.export_as_is(*inputs.copied(), shapes, strict=strict)

    def export_as_is(
        self,
        args: Args,
        kwargs: Kwargs,
        shapes: object,
        *,
        strict: bool = False,
    ) -> Outcome:
        """The same, from the state that the model is in now."""
        export = partial(try_export, self.model, args, kwargs, shapes, strict=strict)
        if strict or not self._records_calls:
            return export()
        outcome: Outcome = recorded_export(self.model, export, self._in_eager)
        return outcome

    def _in_eager(self, call: CallId, side: str, count: int) -> object:
        seen = self._first_calls.get(call)
        kept = seen and (seen.inputs if side == "inputs" else seen.output)
        return kept.rebuilt() if kept and len(kept.shapes()) != count else None


def _forget(_: Any) -> Any:
    return None


def try_export(
    model: torch.nn.Module,
    args: Args,
    kwargs: Kwargs,
    shapes: Any = None,
    *,
    strict: bool = False,
) -> Outcome:
    try:
        with without_leftover_hooks():
            return torch.export.export(model, args, kwargs, dynamic_shapes=shapes, strict=strict)
    except Exception as error:  # noqa: BLE001
        return error
