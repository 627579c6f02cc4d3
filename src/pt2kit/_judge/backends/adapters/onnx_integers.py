"""Puts integer weights into an ONNX graph, with the operators that ONNX Runtime is fast on.

A linear layer whose input has one scale becomes `MatMulIntegerToFloat`. Any other becomes
`MatMulNBits`, which scales each block of its input by itself. A convolution keeps its quantise and
dequantise nodes, which the runtime fuses with it.
"""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime
import torch
from onnx_ir.tensor_adapters import TorchTensor

from pt2kit._edit.rounding_nodes import UNSATURATED
from pt2kit._judge.backends.integer_layers import IntegerLayer, IntegerWeight

_MICROSOFT = "com.microsoft"
_BULKY = ("stack_trace", "fx_node", "class_hierarchy")
_FLOAT = int(ir.DataType.FLOAT)


def add_integer_weights(model: ir.Model, layers: Mapping[str, IntegerLayer]) -> set[str]:
    """Replaces the inputs of these names. Gives the linear layers that now run in integers."""
    if not layers:
        return set()
    graph, products = model.graph, set()
    tables = {own.weight.name for own in layers.values() if own.layer.kind == "embedding"}
    builder = _Builder(graph)
    for value in [value for value in graph.inputs if value.name in layers]:
        own = layers[value.name]
        for node, is_transposed in _readers(value):
            if source := _product_source(node, value, is_transposed):
                builder.product(node, source, own, is_table=own.weight.name in tables)
                products.add(own.layer.step.name)
            elif (
                node.op_type == "Gather" and node.inputs[0] is value and _setting(node, "axis") == 0
            ):
                builder.lookup(node, own.weight)
        for node in value.consumers():
            if node.op_type == "Transpose" and not node.outputs[0].uses():
                graph.remove(node, safe=True)
        if value.uses():
            builder.dequantize(value, own.weight)
        graph.inputs.remove(value)
    for node in graph.all_nodes():  # Beside 4-bit weights, these texts are a few percent.
        for key in _BULKY:
            node.metadata_props.pop(f"pkg.torch.onnx.{key}", None)
    _keep_sums_from_norms(graph)
    graph.opset_imports[_MICROSOFT] = 1
    ir.passes.common.RemoveUnusedNodesPass()(model)
    return products


def _keep_sums_from_norms(graph: ir.Graph) -> None:
    """The runtime would fuse an `Add` and a layer norm, and on a CPU that is slower than the two.

    Beside integer products it costs a twentieth of a text encoder's time. `Sum` isn't fused.
    """
    for node in graph:
        maker = node.inputs[0].producer() if node.op_type == "LayerNormalization" else None
        if maker is not None and maker.op_type == "Add":
            maker.op_type = "Sum"


def fused_convolutions(path: Path, layers: Mapping[str, IntegerLayer]) -> set[str]:
    """Those that ONNX Runtime runs in integers, as its own optimised graph shows."""
    wanted = [own for own in layers.values() if own.layer.kind == "convolution"]
    if not wanted:
        return set()
    with tempfile.TemporaryDirectory(prefix="pt2-") as folder:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        options.log_severity_level = 3
        onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        nodes = onnx.load(options.optimized_model_filepath).graph.node
    fused = {node.input[3] for node in nodes if node.op_type == "QLinearConv"}
    return {own.layer.step.name for own in wanted if f"{own.weight.name}.levels" in fused}


def _readers(weight: ir.Value) -> list[tuple[ir.Node, bool]]:
    """Each node that reads it, and whether through a transposition."""
    found = []
    for node in weight.consumers():
        if node.op_type == "Transpose" and tuple(_setting(node, "perm", (1, 0))) == (1, 0):
            found += [(reader, True) for reader in node.outputs[0].consumers()]
        else:
            found.append((node, False))
    return found


def _product_source(node: ir.Node, weight: ir.Value, is_transposed: bool) -> ir.Value | None:
    """What the node multiplies by the weight's transposition, if that is what it does."""
    if node.op_type not in ("MatMul", "Gemm"):
        return None
    right = node.inputs[1].producer().inputs[0] if is_transposed else node.inputs[1]
    is_plain = _setting(node, "alpha", 1) == _setting(node, "beta", 1) == 1
    is_plain = is_plain and not _setting(node, "transA") and right is weight
    return node.inputs[0] if is_plain and is_transposed != _setting(node, "transB") else None


def _setting(node: ir.Node, name: str, default: Any = 0) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def _block_size(weight: IntegerWeight) -> int:
    """Larger blocks are faster, and smaller ones confine an input's outlier."""
    return 64 if weight.bits == 8 and weight.stored.shape[1] % 64 == 0 else 32


def _blocks(weight: IntegerWeight) -> torch.Tensor:
    """As `MatMulNBits` has them: unsigned, in whole blocks, and the low four bits first."""
    levels, size = weight.unsigned(), _block_size(weight)
    levels = torch.nn.functional.pad(levels, (0, -levels.shape[1] % size), value=128)
    levels = levels.view(len(levels), -1, size)
    return levels if weight.bits == 8 else levels[..., ::2] | levels[..., 1::2] << 4


def _saturates(weight: IntegerWeight) -> bool:
    """Such a weight goes in as uint8, for which there is a slower kernel that can't overflow."""
    low, high = weight.stored.aminmax()
    return bool(low < -UNSATURATED or high > UNSATURATED)


class _Builder:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._nodes: list[ir.Node] = []
        self._rounded: dict[ir.Value, tuple[ir.Value, ...]] = {}

    def _op(self, op_type: str, *inputs: ir.Value | None, **settings: Any) -> ir.Value:
        domain = _MICROSOFT if op_type.startswith("MatMul") else ""
        self._nodes.append(ir.node(op_type, inputs, settings, domain=domain))
        return self._nodes[-1].outputs[0]

    def _stored(self, name: str, make: Callable[[], torch.Tensor]) -> ir.Value:
        """Tied layers ask for the same name, and get one tensor."""
        if name not in self._graph.initializers:
            tensor = TorchTensor(make().contiguous(), name)
            kind = ir.TensorType(tensor.dtype)
            value = ir.Value(name=name, shape=tensor.shape, type=kind, const_value=tensor)
            self._graph.register_initializer(value)
        return self._graph.initializers[name]

    def _constant(self, values: object, dtype: torch.dtype = torch.int64) -> ir.Value:
        return self._stored(f"pt2kit.{dtype}{values}", lambda: torch.tensor(values, dtype=dtype))

    def _scales(self, weight: IntegerWeight) -> ir.Value:
        return self._stored(f"{weight.name}.scales", lambda: weight.scales.squeeze(1))

    def _replace(self, old: list[ir.Node], result: ir.Value) -> None:
        """The new nodes take the place of the old, the last of which gives its name to `result`."""
        value, nodes, self._nodes = old[-1].outputs[0], self._nodes, []
        name, result.shape, result.type = value.name, value.shape, value.type
        value.name = f"{name}.replaced"
        result.name = name
        for number, node in enumerate(nodes):
            node.name = f"{old[0].name}.{number}"
            node.metadata_props.update(old[0].metadata_props)
            for place, output in enumerate(node.outputs):
                output.name = output.name or f"{name}.{number}.{place}"
        self._graph.insert_before(old[0], nodes)
        value.replace_all_uses_with(result, replace_graph_outputs=True)
        self._graph.remove(old, safe=True)

    def product(self, node: ir.Node, source: ir.Value, own: IntegerLayer, is_table: bool) -> None:
        old, bias = [node], node.inputs[2] if len(node.inputs) > 2 else None
        has_one_scale = own.activations in ("static", "per tensor") and own.weight.bits == 8
        # A table's rows are looked up, so the layer that is tied to it keeps them as rows too.
        if is_table or not has_one_scale:
            result = self._in_blocks(source, own.weight)
        else:
            if bias is None and (added := _added_bias(node)):
                old, bias = [node, added[0]], added[1]
            if bias is not None and bias.shape == (len(own.weight.stored),):
                result, bias = self._in_columns(source, own.weight, bias), None
            else:
                result = self._in_columns(source, own.weight, None)
        self._replace(old, result if bias is None else self._op("Add", result, bias))

    def _in_blocks(self, source: ir.Value, weight: IntegerWeight) -> ir.Value:
        levels = self._stored(f"{weight.name}.blocks", lambda: _blocks(weight))
        rows, count, _ = levels.shape
        # The runtime widens and repeats the scales once, as it loads the file.
        scales = self._op("Cast", self._scales(weight), to=_FLOAT)
        scales = self._op("Reshape", scales, self._constant([rows, -1]))
        scales = self._op("Expand", scales, self._constant([rows, count]))
        return self._op(
            "MatMulNBits",
            source,
            levels,
            scales,
            K=weight.stored.shape[1] * 8 // weight.bits,
            N=rows,
            bits=weight.bits,
            block_size=_block_size(weight),
            accuracy_level=4,  # that is, in int8
        )

    def _in_columns(
        self, source: ir.Value, weight: IntegerWeight, bias: ir.Value | None
    ) -> ir.Value:
        maker = source.producer()
        if maker is not None and maker.op_type == "DequantizeLinear":
            self._rounded[source] = maker.inputs
        elif source not in self._rounded:
            self._nodes.append(ir.node("DynamicQuantizeLinear", [source], num_outputs=3))
            self._rounded[source] = tuple(self._nodes[-1].outputs)
        levels, scale, zero = self._rounded[source]
        is_unsigned = _saturates(weight)
        columns = weight.unsigned().T if is_unsigned else weight.stored.T
        return self._op(
            "MatMulIntegerToFloat",
            levels,
            self._stored(f"{weight.name}.columns", lambda: columns),
            scale,
            self._scales(weight),
            zero,
            self._constant(128, torch.uint8) if is_unsigned else None,
            bias,
        )

    def lookup(self, node: ir.Node, weight: IntegerWeight) -> None:
        """Only the rows that are picked are unpacked."""
        op, indices = self._op, node.inputs[1]
        table = self._stored(f"{weight.name}.blocks", lambda: _blocks(weight))
        count, size = table.shape[1], _block_size(weight)
        leading, last = [0] * len(indices.shape), self._constant([-1])
        levels = op("Cast", op("Gather", table, indices), to=_FLOAT)
        if weight.bits == 4:
            sixteen = self._constant(16, torch.float32)
            high = op("Floor", op("Div", levels, sixteen))
            low = op("Sub", levels, op("Mul", high, sixteen))
            pairs = op("Concat", op("Unsqueeze", low, last), op("Unsqueeze", high, last), axis=-1)
            levels = op("Reshape", pairs, self._constant([*leading, count, size]))
        levels = op("Sub", levels, self._constant(1 << weight.bits - 1, torch.float32))
        scales = op("Cast", op("Gather", self._scales(weight), indices), to=_FLOAT)
        scales = op("Reshape", scales, self._constant([*leading, weight.scales.shape[1], 1]))
        rows = op("Reshape", op("Mul", levels, scales), self._constant([*leading, count * size]))
        width = weight.stored.shape[1] * 8 // weight.bits
        if width != count * size:
            rows = op("Slice", rows, self._constant([0]), self._constant([width]), last)
        self._replace([node], rows)

    def dequantize(self, value: ir.Value, weight: IntegerWeight) -> None:
        """For a convolution, or for any reader that has no form of its own."""
        if weight.bits == 4:
            value.replace_all_uses_with(self._stored(f"{weight.name}.floats", weight.floats))
            return
        is_unsigned = _saturates(weight)
        levels = weight.unsigned() if is_unsigned else weight.stored
        zeros = torch.full((len(levels),), 128 * is_unsigned, dtype=levels.dtype)
        result = self._op(
            "DequantizeLinear",
            self._stored(f"{weight.name}.levels", lambda: levels),
            self._scales(weight),
            self._stored(f"{weight.name}.zeros", lambda: zeros),
            axis=0,
        )
        result.name, result.shape, result.type = f"{value.name}.floats", value.shape, value.type
        self._graph.insert_before(self._graph[0], self._nodes.pop())
        value.replace_all_uses_with(result)


def _added_bias(node: ir.Node) -> tuple[ir.Node, ir.Value] | None:
    """The node that alone reads a product and adds a weight to it, and that weight."""
    result = node.outputs[0]
    readers = result.consumers()
    if len(readers) != 1 or readers[0].op_type != "Add" or result.is_graph_output():
        return None
    bias = readers[0].inputs[1]
    return (readers[0], bias) if bias.is_initializer() else None
