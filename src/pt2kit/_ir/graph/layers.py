"""The layers that hold a model's weights: linear layers, convolutions and embeddings.

They are found in every form that export leaves them in, decomposed or quantised.
"""

from typing import Literal, TypeAlias

from msgspec import Struct

from pt2kit._ir.graph.flow import Flow, Step
from pt2kit._ir.graph.nodes import Operand
from pt2kit._ir.program import Program

Kind: TypeAlias = Literal["linear", "convolution", "embedding"]
# How a layer's input is scaled to int8: by calibration, anew in each run, or not at all.
Activations: TypeAlias = Literal["static", "per tensor", "per token", "float"]
_CONVOLUTIONS = ("conv1d", "conv2d", "convolution")
# The places of the input and of the matrix that it is multiplied by.
_PRODUCTS = {"addmm": (1, 2), "mm": (0, 1), "bmm": (0, 1), "matmul": (0, 1)}
_REPEATS = ("expand", "view", "reshape", "clone")


class Layer(Struct, frozen=True, kw_only=True):
    """`weight` is a weight's value, or that of the node which dequantises one.

    Its first axis has the output channels, or its second if it `is_transposed`. `views` are the
    steps between it and the layer. `source` is the value that the layer works on.
    """

    step: Step
    kind: Kind
    source: str
    weight: str
    bias: Operand = None
    is_transposed: bool = False
    views: tuple[Step, ...] = ()


def layers_of(program: Program) -> list[Layer]:
    """In order of execution. Those in a branch or a loop are among them."""

    def find() -> list[Layer]:
        found = (_layer(program.flow, step) for step in program.flow.steps)
        return [layer for layer in found if layer and _is_stored(program, layer.weight)]

    return program.memo("layers", find)


def _is_stored(program: Program, value: str) -> bool:
    maker = program.flow.values[value].step
    return value in program.weight_inputs if maker is None else "dequantize" in maker.node.op


def _layer(flow: Flow, step: Step) -> Layer | None:
    node = step.node
    if not node.target.startswith("aten."):
        return None
    if node.op in _PRODUCTS:
        return _product(flow, step)
    if node.op == "embedding":
        return Layer(step=step, kind="embedding", source=step.reads[1], weight=step.reads[0])
    is_linear = node.op == "linear" and len(flow.spec(step.reads[1]).shape) == 2
    if not is_linear and (node.op not in _CONVOLUTIONS or node.argument("transposed")):
        return None
    return Layer(
        step=step,
        kind="linear" if is_linear else "convolution",
        source=step.reads[0],
        weight=step.reads[1],
        bias=node.argument("bias"),
    )


def _product(flow: Flow, step: Step) -> Layer | None:
    """A matrix product is a linear layer if its right side is one matrix, however it is viewed."""
    node = step.node
    source, matrix = (step.scope.names[node.operands[at].name] for at in _PRODUCTS[node.op])
    is_transposed, views = True, []
    while (maker := flow.values[matrix].step) and maker.reads:
        before, after = flow.spec(maker.reads[0]).shape, flow.spec(matrix).shape
        if _transposes(maker) and len(before) == 2:
            is_transposed = not is_transposed
        elif maker.node.op not in _REPEATS or before[-2:] != after[-2:]:
            break
        views.append(maker)
        matrix = maker.reads[0]

    shape, result = flow.spec(matrix).shape, flow.spec(step.name).shape
    if len(shape) != 2 or result[:-1] != flow.spec(source).shape[:-1]:
        return None
    bias = node.operands[0] if node.op == "addmm" else None
    if bias is not None and step.scope.graph.spec_of(bias).shape != result[-1:]:
        return None
    if (node.argument("alpha", 1), node.argument("beta", 1)) != (1, 1):
        return None
    return Layer(
        step=step,
        kind="linear",
        source=source,
        weight=matrix,
        bias=bias,
        is_transposed=is_transposed,
        views=tuple(views),
    )


def _transposes(step: Step) -> bool:
    """Whether it would swap the two axes of a matrix."""
    node = step.node
    if node.op == "permute":
        return bool(node.operands[1][0] % 2)
    if node.op == "transpose":
        return bool((node.operands[1] - node.operands[2]) % 2)
    return node.op in ("t", "numpy_T", "mT")


def layer_name(program: Program, layer: Layer) -> str:
    """The address of its module, or of its node where it is the root's own."""
    return program.calls.owners[layer.step.index].address or f"%{layer.step.name}"
