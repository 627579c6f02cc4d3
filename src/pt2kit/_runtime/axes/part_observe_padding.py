"""Where an axis of a program's inputs lies in its outputs."""

from collections.abc import Mapping

from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program
from pt2kit._runtime.axes.tracking import track

MASK = "attention_mask"


def output_axes(program: Program, output: str, inputs: Mapping[str, int]) -> list[int]:
    """The axes of an output that are the same as the given axis of each of some inputs."""
    value = program.user_outputs[output]
    if not isinstance(value, Ref):
        return []
    seeds = {program.user_inputs[name].name: axis for name, axis in inputs.items()}
    mark = track(program, seeds).marks.get(program.flow.root.names[value.name])
    return [position.axis for position in mark.positions if position.is_whole] if mark else []
