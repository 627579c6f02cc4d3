"""Puts integer weights into an OpenVINO model, as constants that its CPU kernels read packed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import openvino
import torch
from openvino import opset13 as ops

from pt2kit._judge.backends.integer_layers import IntegerLayer, IntegerWeight


def add_integer_weights(model: Any, layers: Mapping[str, IntegerLayer]) -> dict[str, set[str]]:
    """Replaces the inputs of these names. Gives, for each layer, the names of its nodes."""
    readers, constants = {}, dict[str, Any]()
    for parameter in model.get_parameters():
        output = parameter.output(0)
        for name in output.get_names() & layers.keys():
            ports = output.get_target_inputs()
            nodes = {_origin(port.get_node().get_friendly_name()) for port in ports}
            readers[layers[name].layer.step.name] = nodes
            weight = layers[name].weight
            if weight.name not in constants:
                constants[weight.name] = _levels(weight)
            floats = _decompressed(constants[weight.name], weight)
            for port in ports:
                port.replace_source_output(floats.output(0))
                # With a second reader, the runtime would unpack the weight for good.
                if (reader := port.get_node()).get_type_name() == "ShapeOf":
                    shape = ops.constant(list(output.get_shape()), reader.get_element_type())
                    reader.output(0).replace(shape.output(0))
            model.remove_parameter(parameter)
    model.validate_nodes_and_infer_types()
    return readers


def integer_kernels(model: Any, readers: Mapping[str, set[str]]) -> frozenset[str]:
    """The layers whose kernel takes the integers, as the runtime's own graph shows."""
    if not readers:
        return frozenset()
    compiled = openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    found: set[str] = set()
    for node in compiled.get_runtime_model().get_ordered_ops():
        if node.get_input_size() > 1 and node.get_input_element_type(1).is_integral():
            fused = node.get_rt_info()["originalLayersNames"].astype(str)
            found.update(map(_origin, fused.split(",")))
    return frozenset(name for name, own in readers.items() if own & found)


def _origin(name: str) -> str:
    """The program's node that one such as `linear_1/aten.linear.default/Add` was made from."""
    return name.partition("/")[0]


def _levels(weight: IntegerWeight) -> Any:
    if weight.bits == 8:
        return ops.constant(weight.stored.numpy())
    levels = weight.unsigned()
    packed = (levels[:, ::2] | levels[:, 1::2] << 4).flatten().numpy()
    shape = openvino.Shape([*weight.scales.shape, levels.shape[1] // weight.scales.shape[1]])
    return openvino.op.Constant(openvino.Tensor(packed, shape, openvino.Type.u4), False)


def _decompressed(levels: Any, weight: IntegerWeight) -> Any:
    """The very nodes that OpenVINO's own compression leaves, since its kernels match no others."""
    floats = ops.convert(levels, "f32")
    if weight.bits == 8:
        shape = (-1, *[1] * (weight.stored.dim() - 1))
        return ops.multiply(floats, ops.constant(weight.scales.view(shape).numpy()))
    middle = ops.convert(ops.constant(8, openvino.Type.u4), "f32")
    bits = weight.scales[..., None].view(torch.float16).numpy()  # NumPy has no bfloat16.
    scales = openvino.op.Constant(openvino.Tensor(bits, bits.shape, openvino.Type.bf16), False)
    groups = ops.multiply(ops.subtract(floats, middle), ops.convert(scales, "f32"))
    return ops.reshape(groups, np.array([len(weight.stored), 2 * weight.stored.shape[1]]), False)
