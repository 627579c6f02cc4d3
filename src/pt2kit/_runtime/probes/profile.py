"""Time and memory for each step of a run."""

import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby

import torch
from msgspec import Struct

from pt2kit._archive.source import DeviceLike
from pt2kit._ir.calls.call_tree import Call
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.program import Program
from pt2kit._ir.select.addresses import value_address
from pt2kit._report.results.runs import Cost, Profile, Span
from pt2kit._runtime.executor.machine import RUN, Run
from pt2kit._runtime.executor.plan import Builder, Options, Probes, compile_plan
from pt2kit._runtime.executor.runner import Runner
from pt2kit._runtime.inputs import checked_inputs
from pt2kit._runtime.tensors import choose_device
from pt2kit._torch.memory import storage_id

RUNS = 5


class _Event(Struct):
    step: Step
    nanoseconds: int
    nbytes: int
    live_bytes: int


class _Clock:
    def __init__(self, device: torch.device) -> None:
        self.events: list[_Event] = []
        self._device = device
        self._live: dict[int, int] = {}
        self._live_bytes = 0
        self._started = 0

    def now(self) -> int:
        if self._device.type not in ("cpu", "meta"):
            torch.accelerator.synchronize(self._device)
        return time.perf_counter_ns()

    def start(self) -> None:
        self._started = self.now()

    def stop(self, step: Step, reads: tuple[object, ...], results: tuple[object, ...]) -> None:
        elapsed = self.now() - self._started
        known, made = {0, *map(storage_id, reads)}, 0
        for value in results:
            key = storage_id(value)
            if isinstance(value, torch.Tensor) and key not in known and key not in self._live:
                storage = value.untyped_storage()
                made += self._live.setdefault(key, storage.nbytes())
                weakref.finalize(storage, self._freed, key)
        self._live_bytes += made
        self.events.append(_Event(step, elapsed, made, self._live_bytes))

    def _freed(self, key: int) -> None:
        self._live_bytes -= self._live.pop(key)


def profile(program: Program, leaves: list[object], source: str, device: DeviceLike) -> Profile:
    """After one run to warm up, the run with the median time."""
    options = Options(choose_device(program, device))
    inputs = checked_inputs(program, leaves, options.device)
    probes = Probes()
    for step in program.flow.steps:
        if step.control is None:
            probes.before[step.index].append(_start)
            probes.after[step.index].append(partial(_stop, step))
    runner = Runner(program, compile_plan(program, options, probes), options)
    runs = []
    for _ in range(1 + RUNS):
        clock = runner.observed(inputs, lambda: _Clock(options.device))[1]
        runs.append(clock.events)
    events = sorted(runs[1:], key=lambda own: sum(event.nanoseconds for event in own))[RUNS // 2]
    calls = program.calls
    lineages = [calls.owners[event.step.index].lineage()[-2::-1] for event in events]
    by_module = (
        (call.path, event) for event, own in zip(events, lineages, strict=True) for call in own
    )

    def class_and_count(path: str) -> tuple[str, int]:
        return calls.by_path[path][0].short_class, len(calls.by_path[path])

    return Profile(
        inputs=source,
        runs=RUNS,
        milliseconds=sum(event.nanoseconds for event in events) / 1e6,
        peak_bytes=max((event.live_bytes for event in events), default=0),
        modules=_costs(by_module, class_and_count),
        operators=_costs((event.step.node.target, event) for event in events),
        nodes=_costs((value_address(event.step.name), event) for event in events),
        timeline=tuple(_timeline(list(zip(events, lineages, strict=True)), 0, 0)),
    )


def _start(builder: Builder) -> None:
    builder.call(lambda run: run.observer.start(), [RUN])


def _stop(step: Step, builder: Builder) -> None:
    def stop(run: Run, *values: object) -> None:
        run.observer.stop(step, values[: len(step.reads)], values[len(step.reads) :])

    builder.call(stop, [RUN, *map(builder.slot, (*step.reads, *step.defines))])


def _costs(
    events: Iterable[tuple[str, _Event]], describe: Callable[[str], tuple[str, int]] | None = None
) -> tuple[Cost, ...]:
    groups: dict[str, list[_Event]] = defaultdict(list)
    for name, event in events:
        groups[name].append(event)
    costs = []
    for name, own in groups.items():
        class_name, count = describe(name) if describe else ("", len(own))
        milliseconds = sum(event.nanoseconds for event in own) / 1e6
        costs.append(
            Cost(name, class_name, count, milliseconds, sum(event.nbytes for event in own))
        )
    return tuple(sorted(costs, key=lambda cost: -cost.milliseconds))


def _timeline(events: list[tuple[_Event, list[Call]]], depth: int, start: int) -> list[Span]:
    """Operators laid end to end, without the profiler's own time, inside their modules' spans."""
    spans = []
    for call, group in groupby(
        events, lambda pair: pair[1][depth] if depth < len(pair[1]) else None
    ):
        own = list(group)
        if call:
            duration = sum(event.nanoseconds for event, _ in own)
            spans.append(Span(call.address, "module", start / 1e3, duration / 1e3))
            spans += _timeline(own, depth + 1, start)
            start += duration
            continue
        for event, _ in own:
            name = f"{event.step.node.op} %{event.step.name}"
            spans.append(
                Span(name, "operator", start / 1e3, event.nanoseconds / 1e3, event.live_bytes)
            )
            start += event.nanoseconds
    return spans
