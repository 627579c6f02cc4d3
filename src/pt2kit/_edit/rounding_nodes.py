"""Adds PT2E's nodes that round a value to int8 and back, and drops those that are idle."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from msgspec import structs

from pt2kit._edit.surgery import Surgery, reachable_steps
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Argument, Node, Operand, Ref, TorchEnum
from pt2kit._ir.program import Program
from pt2kit._ir.spec import Spec

# Adds a call, by its target, its arguments and its result, and gives that result.
Emit: TypeAlias = Callable[[str, Mapping[str, Operand], Ref], Ref]

PT2E = "quantized_decomposed"
INT8, FLOAT32 = TorchEnum("dtype", "int8"), TorchEnum("dtype", "float32")
LEAST_SCALE = 2.0**-12  # as in XNNPACK's own quantiser
# Without VNNI, x86 adds two products of a uint8 and an int8 in 16 bits, which 255 * 127 * 2
# overflows. Weights that meet such a kernel, in ONNX Runtime or OpenVINO, stay within this.
UNSATURATED = 64
OUTLIER_COLUMNS = "outlier_columns"  # in the name of a layer's few weights that stay in float
UNPACKING = ("cat", "bitwise_left_shift", "bitwise_right_shift", "_to_copy")
_LEVELS = {"quant_min": -128, "quant_max": 127, "dtype": INT8}


def statically_rounded(
    surgery: Surgery, value: Ref, scale: float, zero_point: int, emit: Emit
) -> Ref:
    numbers = {"scale": scale, "zero_point": zero_point}
    return _round_trip(surgery, value, "per_tensor.default", numbers, emit)


def dynamically_rounded(surgery: Surgery, step: Step, value: Ref, *, by_token: bool) -> Ref:
    """Just before the step, with scales from the value itself. The new specs are rough."""
    number = Spec((1,), "float64", (1,), device=surgery.specs[value.name].device)
    scale = surgery.fresh("scale", number)
    zero = surgery.fresh("zero_point", structs.replace(number, dtype="int64"))
    if by_token:
        chooser, variant = "choose_qparams_per_token_asymmetric.default", "per_token.default"
        settings, numbers = {}, {"scales": scale, "zero_points": zero}
    else:
        chooser, variant = "choose_qparams.tensor", "per_tensor.tensor"
        settings = {"quant_min": -128, "quant_max": 127, "eps": LEAST_SCALE}
        numbers = {"scale": scale, "zero_point": zero}
    given = {"input": value, **settings, "dtype": INT8}
    arguments = tuple(Argument(name, own, None) for name, own in given.items())
    name = surgery.fresh("qparams", Spec()).name
    choice = Node(f"{PT2E}.{chooser}", arguments, (scale, zero), step.node.metadata, name)
    surgery.insert(step, choice)

    def emit(target: str, arguments: Mapping[str, Operand], result: Ref) -> Ref:
        return surgery.call_before(step, target, arguments, result)

    return _round_trip(surgery, value, variant, numbers, emit)


def _round_trip(
    surgery: Surgery, value: Ref, variant: str, numbers: Mapping[str, Operand], emit: Emit
) -> Ref:
    spec = surgery.specs[value.name]
    levels = surgery.fresh("quantize", structs.replace(spec, dtype="int8"))
    emit(f"{PT2E}.quantize_{variant}", {"input": value, **numbers, **_LEVELS}, levels)
    arguments = {"input": levels, **numbers, **_LEVELS}
    if variant.startswith("per_token"):
        arguments["output_dtype"] = FLOAT32
    return emit(f"{PT2E}.dequantize_{variant}", arguments, surgery.fresh("dequantize", spec))


def without_idle_nodes(program: Program) -> Program:
    """Less the nodes that rounded or unpacked for a layer which now does without them."""
    surgery, flow, idle = Surgery(program), program.flow, set[Step]()
    for step in reversed(list(reachable_steps(program))):
        is_pure = step.node.target.startswith(PT2E) or step.node.op in UNPACKING
        is_read = any(v in flow.outputs or not idle.issuperset(flow.users[v]) for v in step.defines)
        if is_pure and not is_read:
            idle.add(step)
            surgery.drop(step)
    return surgery.finish()
