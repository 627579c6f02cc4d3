"""Operators that come in two forms, one of which writes its result over its first operand."""

from pt2kit._ir.graph.nodes import Node
from pt2kit._torch.dispatcher import Kernel, find_kernel

# Both forms of each run the same kernel, so they give the same bits.
_IN_PLACE = {
    **{f"{op}.Tensor": f"{op}_.Tensor" for op in ("add", "sub", "mul", "div")},
    **{
        f"{op}.default": f"{op}_.default"
        for op in ("neg", "relu", "tanh", "sigmoid", "exp", "rsqrt", "silu", "gelu", "hardtanh")
    },
    "hardswish.default": "hardswish_.default",
    "leaky_relu.default": "leaky_relu_.default",
    "pow.Tensor_Scalar": "pow_.Scalar",
}
_OUT_OF_PLACE = {writing: plain for plain, writing in _IN_PLACE.items()}


def in_place(node: Node) -> Kernel | None:
    return _twin(_IN_PLACE, node)


def out_of_place(node: Node) -> Kernel | None:
    return _twin(_OUT_OF_PLACE, node)


def _twin(table: dict[str, str], node: Node) -> Kernel | None:
    twin = table.get(node.target.removeprefix("aten."))
    if twin is None:
        return None
    name, overload = twin.split(".")
    return find_kernel("aten", name, overload)
