"""Puts integer weights into an OpenVINO model, as constants that its CPU kernels read packed."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import openvino
import torch
from openvino import opset13 as ops

from pt2kit._judge.backends.integer_layers import IntegerLayer, IntegerWeight
from pt2kit._judge.backends.sessions.open_vino import core

_KERNELS = ("FullyConnected", "Convolution", "MatMul")


def add_integer_weights(model: Any, layers: Mapping[str, IntegerLayer]) -> None:
    """Replaces the inputs of these names."""
    constants: dict[str, Any] = {}
    for parameter in model.get_parameters():
        output = parameter.output(0)
        for name in output.get_names() & layers.keys():
            ports = output.get_target_inputs()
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


def integer_kernels(model: Any, layers: Mapping[str, IntegerLayer]) -> frozenset[str]:
    """The layers whose kernel takes the integers, as the runtime's own graph shows.

    Fusing loses some names, so a kernel goes with a layer of its size, and first with one it names.
    """
    if not layers:
        return frozenset()
    compiled = core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    sizes, named = Counter[int](), set[str]()
    for node in compiled.get_runtime_model().get_ordered_ops():
        facts = node.get_rt_info()
        if (
            facts["layerType"].astype(str) in _KERNELS
            and node.get_input_element_type(1).is_integral()
        ):
            sizes[math.prod(node.get_input_partial_shape(1).get_max_shape())] += 1
            fused = facts["originalLayersNames"].astype(str).split(",")
            named.update(name.partition("/")[0] for name in fused)
    found = set()
    for own in sorted(layers.values(), key=lambda own: own.layer.step.name not in named):
        size = own.weight.stored.numel() * 8 // own.weight.bits
        if own.layer.kind != "embedding" and sizes[size]:
            sizes[size] -= 1
            found.add(own.layer.step.name)
    return frozenset(found)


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
