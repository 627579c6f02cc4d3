"""Where the padding of a program's inputs lies in its outputs."""

from collections.abc import Mapping
from typing import Any

import torch
from msgspec import Struct

from pt2kit._ir.graph import Ref
from pt2kit._ir.program import Program
from pt2kit._runtime.axes.tracking import track

MASK = "attention_mask"


class Padding(Struct, frozen=True):
    """`real` is `[rows, tokens]`, and False at padding. The others are axes of an output."""

    real: torch.Tensor
    batch: int
    tokens: int


def output_axes(program: Program, output: str, inputs: Mapping[str, int]) -> list[int]:
    """The axes of an output that are the same as the given axis of each of some inputs."""
    value = program.user_outputs[output]
    if not isinstance(value, Ref):
        return []
    seeds = {program.user_inputs[name].name: axis for name, axis in inputs.items()}
    mark = track(program, seeds).marks.get(program.flow.root.names[value.name])
    return [position.axis for position in mark.positions if position.is_whole] if mark else []


def paddings(program: Program, output: str, columns: Mapping[Any, Any]) -> list[Padding]:
    """Each mask among the `columns` that lies along an axis of the output.

    `decoder_attention_mask` belongs to the first input whose name starts with `decoder_`.
    The program needn't take the mask itself.
    """
    found = []
    for name, mask in columns.items():
        if not (str(name).endswith(MASK) and isinstance(mask, torch.Tensor) and mask.dim() == 2):
            continue
        prefix = name.removesuffix(MASK)
        owners = (
            port.name
            for port in program.inputs
            if port.name.startswith(prefix) and port.name != name and len(port.spec.shape) >= 2
            if prefix or not port.name.startswith("decoder_")
        )
        if owner := next(owners, None):
            batch = output_axes(program, output, {owner: 0})
            for axis in output_axes(program, output, {owner: 1}) if len(batch) == 1 else ():
                found.append(Padding(real=mask != 0, batch=batch[0], tokens=axis))
    return found
