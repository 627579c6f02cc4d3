"""OpenVINO on the CPU. Its model is an .xml file, with the weights in a .bin beside it."""

from pathlib import Path
from typing import Any

import openvino
import torch
from torch.export import ExportedProgram

from pt2kit._backends.adapters import Feed, Names, Runnable, fed_by_name
from pt2kit._backends.adapters.arrays import to_array
from pt2kit._backends.reporting import require_silent_openvino

require_silent_openvino()


def convert(exported: ExportedProgram, names: Names, path: Path) -> None:
    model = openvino.convert_model(exported, input=_input_types(exported))
    for ports, own in ((model.inputs, names.inputs), (model.outputs, names.outputs)):
        if len(ports) == len(own):
            for port, name in zip(ports, own, strict=True):
                port.get_tensor().set_names({name})
    openvino.save_model(model, path, compress_to_fp16=False)


def _input_types(exported: ExportedProgram) -> list[Any] | None:
    """The inputs' shapes. Left to itself, OpenVINO makes every size dynamic."""
    given = exported.graph_signature.user_inputs
    values = [node.meta["val"] for node in exported.graph.nodes if node.name in given]
    if not values or not all(isinstance(value, torch.Tensor) for value in values):
        return None
    shapes = ([size if isinstance(size, int) else -1 for size in value.shape] for value in values)
    return [openvino.PartialShape(shape) for shape in shapes]


def load(path: Path) -> Runnable:
    # By default it computes in bfloat16 or float16 wherever the processor can.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    model = openvino.Core().compile_model(path, "CPU", settings)
    names = [min(port.get_names(), default="") for port in model.inputs]

    def run(feed: Feed) -> Any:
        results = model([to_array(value) for value in fed_by_name(feed, names)])
        return [results[port] for port in model.outputs]

    return run
