"""The real tensors that reach a part of a program."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from pt2kit._edit.extract import Part
from pt2kit._ir.program import Program
from pt2kit._ir.select.selection import Target
from pt2kit._runtime.containers import SAMPLES, Inputs
from pt2kit._runtime.devices import DeviceLike, choose_device
from pt2kit._runtime.executor.plan import Options, Probes, compile_plan
from pt2kit._runtime.executor.runner import Runner
from pt2kit._runtime.inputs import checked_inputs, flat_inputs
from pt2kit._runtime.probes.capture import Collector
from pt2kit._runtime.probes.taps import add_taps
from pt2kit._runtime.tensors import sample_of


def values_at(
    program: Program,
    targets: Sequence[Target],
    leaves: list[object],
    device: DeviceLike = None,
) -> dict[str, Any]:
    """The values at some targets, running only what they need."""
    options, probes = Options(choose_device(program, device), outputs=False), Probes()
    add_taps(program, probes, targets)
    runner = Runner(program, compile_plan(program, options, probes), options)
    with torch.no_grad():
        inputs = checked_inputs(program, leaves, options.device)
        records = runner.observed(inputs, lambda: Collector(False))[1].records
    return {address: record.held.tensor for address, record in records.items()}


def with_samples(parent: Program, part: Part, inputs: Inputs = SAMPLES) -> Program:
    seen = values_at(parent, part.inputs, flat_inputs(parent, inputs))
    if any(target.address not in seen for target in part.inputs):
        return part.program  # It lies in a branch that these inputs don't take.
    samples = tuple(sample_of(seen[target.address]) for target in part.inputs)
    return dataclasses.replace(part.program, read_samples=lambda: samples)
