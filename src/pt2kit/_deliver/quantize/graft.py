"""Puts PT2E's quantise and dequantise nodes into the program's own graph, layer by layer.

Nothing is traced again, so every address survives, and another recipe needs no new calibration.
"""

from collections.abc import Collection, Mapping, Sequence

import torch
from msgspec import Struct, structs

from pt2kit._deliver.quantize.calibration import Range, ValueAt
from pt2kit._deliver.quantize.rounding import GROUP, Rounded
from pt2kit._edit.rounding_nodes import (
    FLOAT32,
    INT8,
    OUTLIER_COLUMNS,
    PT2E,
    Emit,
    dynamically_rounded,
    statically_rounded,
)
from pt2kit._edit.surgery import Surgery, is_in_reach
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.layers import Activations, Layer
from pt2kit._ir.graph.nodes import Operand, Ref
from pt2kit._ir.program import Program
from pt2kit._ir.weights import Role
from pt2kit._runtime.executor.plan import memory_of
from pt2kit._runtime.tensors import weight_of

_FUSED = ("relu", "relu_", "hardtanh", "hardtanh_")  # These run as part of the step before.
_SUMS = ("aten.add.Tensor", "aten.add_.Tensor")
_POOLS = ("max_pool2d", "max_pool2d_with_indices")


class FloatChannels(Struct, frozen=True, kw_only=True):
    """A linear layer's few inputs that go round its integer kernel, as in LLM.int8().

    `weight` has their columns. `others` is 0 at their `places`, and 1 elsewhere.
    """

    places: torch.Tensor
    weight: torch.Tensor
    others: torch.Tensor


class Quantized(Struct, frozen=True, kw_only=True):
    """What becomes of one layer."""

    layer: Layer
    weight: Rounded
    activations: Activations
    float_channels: FloatChannels | None


def integer_results(program: Program, static: Collection[Layer]) -> dict[str, ValueAt]:
    """The values that are made in int8, each with the moment whose range it takes.

    They are the static layers' results. Between convolutions, they are also sums and poolings, so
    that a residual network stays in integers from end to end.
    """
    flow, layers = program.flow, {layer.step: layer for layer in static}
    found: dict[str, ValueAt] = {}
    images: set[str] = set()  # those that come from convolutions
    for step in filter(is_in_reach, flow.steps):
        if step in layers or _adds_images(program, step, images):
            last = _with_fused_activation(program, step)
            found[last.name] = ValueAt(last.name, last)
            if step not in layers or layers[step].kind == "convolution":
                images.add(last.name)
        elif step.node.op in _POOLS and _reads_images(program, step, images):
            # A maximum is one of the same levels.
            found[step.name] = found[_unaliased(program, step.reads[0])]
            images.add(step.name)
    return found


def _adds_images(program: Program, step: Step, images: set[str]) -> bool:
    if step.node.target not in _SUMS or len(step.reads) != 2 or step.node.argument("alpha", 1) != 1:
        return False
    # A sum in place is rounded into a new tensor, which no other reader of the old one would see.
    target = _unaliased(program, step.reads[0])
    if step.node.op == "add_" and _only_user(program, target) is not step:
        return False
    return _reads_images(program, step, images)


def _reads_images(program: Program, step: Step, images: set[str]) -> bool:
    sources = [_unaliased(program, value) for value in step.reads]
    return all(value in images and _is_as_made(program, value, step) for value in sources)


def _unaliased(program: Program, value: str) -> str:
    """An `nn.Identity`, such as a block's shortcut, leaves an alias in the graph."""
    while (maker := program.flow.values[value].step) and maker.node.op == "alias":
        value = maker.reads[0]
    return value


def _with_fused_activation(program: Program, step: Step) -> Step:
    user = _only_user(program, step.name)
    return user if user and user.node.op in _FUSED and is_in_reach(user) else step


def _only_user(program: Program, value: str) -> Step | None:
    """The one step that computes with the value, or with an alias of it."""
    users = program.flow.users[value]
    if len(users) != 1 or value in program.flow.outputs:
        return None
    return _only_user(program, users[0].name) if users[0].node.op == "alias" else users[0]


def _is_as_made(program: Program, value: str, reader: Step) -> bool:
    """Whether nothing has written to the value between its maker and this reader."""
    maker = program.flow.values[value].step
    assert maker is not None
    return not any(maker.index < at < reader.index for at in memory_of(program).writers(value))


def grafted(
    program: Program, layers: Sequence[Quantized], ranges: Mapping[ValueAt, Range]
) -> Program:
    """The new nodes have rough specs."""
    graft = _Graft(program, ranges)
    static = [own.layer for own in layers if own.activations == "static"]
    results = integer_results(program, static)
    for value, moment in results.items():
        graft.round_result(value, moment)
    for own in layers:
        source = _unaliased(program, own.layer.source)
        is_rounded = source in results and _is_as_made(program, source, own.layer.step)
        is_ready = is_rounded and own.activations == "static"
        graft.replace(own, "float" if is_ready else own.activations)
    graft.drop_idle_views([own.layer for own in layers])
    return graft.surgery.finish()


class _Graft:
    def __init__(self, program: Program, ranges: Mapping[ValueAt, Range]) -> None:
        self.surgery = Surgery(program)
        self._program = program
        self._flow = program.flow
        self._ranges = ranges
        self._stored: dict[int, Ref] = {}

    def round_result(self, value: str, moment: ValueAt) -> None:
        maker = self._flow.values[value].step
        assert maker is not None

        def emit(target: str, arguments: Mapping[str, Operand], result: Ref) -> Ref:
            return self.surgery.add(maker.index, target, arguments, result, maker)

        rounded = statically_rounded(
            self.surgery, self.surgery.ref(value), *self._ranges[moment], emit
        )
        self.surgery.redirect(value, rounded)

    def replace(self, quantized: Quantized, activations: Activations) -> None:
        layer, surgery = quantized.layer, self.surgery
        step = layer.step

        def emit(target: str, arguments: Mapping[str, Operand], result: Ref) -> Ref:
            return surgery.call_before(step, target, arguments, result)

        source, in_float = surgery.read(layer.source), None
        if quantized.float_channels:
            source, in_float = self._parted(layer, quantized.float_channels, emit)
        if activations == "static":
            limits = self._ranges[ValueAt(layer.source, step)]
            source = statically_rounded(surgery, source, *limits, emit)
        elif activations != "float":
            source = dynamically_rounded(surgery, step, source, by_token=activations == "per token")
        weight = self._dequantized(layer, quantized.weight, emit)
        if layer.kind == "linear":  # Runtimes know it best under this name, and not decomposed.
            arguments = {"input": source, "weight": weight}
            if layer.bias is not None:
                arguments["bias"] = surgery.operand(step, layer.bias)
            surgery.drop(step)
            if in_float is None:
                emit("aten.linear.default", arguments, surgery.ref(step.name))
            else:
                product = surgery.fresh("linear", self._flow.spec(step.name))
                emit("aten.linear.default", arguments, product)
                terms = {"self": product, "other": in_float}
                emit("aten.add.Tensor", terms, surgery.ref(step.name))
        else:
            surgery.change(step, "weight", weight)
            if layer.kind == "convolution":
                surgery.change(step, 0, source)

    def _parted(self, layer: Layer, channels: FloatChannels, emit: Emit) -> tuple[Ref, Ref]:
        """The layer's input with zeros for those channels, and their share of its result."""
        fresh, source = self.surgery.fresh, self.surgery.read(layer.source)
        spec, result = self._flow.spec(layer.source), self._flow.spec(layer.step.name)
        places = self._weight(layer, "outlier_places", channels.places)
        columns = self._weight(layer, OUTLIER_COLUMNS, channels.weight)
        others = self._weight(layer, "ordinary", channels.others)

        picking = {"self": source, "dim": len(spec.shape) - 1, "index": places}
        outliers = emit("aten.index_select.default", picking, fresh("outliers", spec))
        operands = {"input": outliers, "weight": columns}
        share = emit("aten.linear.default", operands, fresh("outliers_share", result))
        rest = emit("aten.mul.Tensor", {"self": source, "other": others}, fresh("ordinary", spec))
        return rest, share

    def drop_idle_views(self, layers: Collection[Layer]) -> None:
        """The float weight goes once nothing reads it, not even the transposition of a layer."""
        idle = {layer.step for layer in layers}
        views = {view for layer in layers for view in layer.views}
        for view in sorted(views, key=lambda step: -step.index):
            if idle.issuperset(self._flow.users[view.name]) and view.name not in self._flow.outputs:
                idle.add(view)
                self.surgery.drop(view)

    def _dequantized(self, layer: Layer, rounded: Rounded, emit: Emit) -> Ref:
        fresh = self.surgery.fresh
        levels = self._weight(layer, f"int{rounded.bits}", rounded.levels)
        scales = self._weight(layer, "scale", rounded.scales)
        narrow = self.surgery.specs[levels.name]
        wide = structs.replace(narrow, dtype="float32")
        if rounded.zero_points is not None:
            arguments = {
                "input": levels,
                "scales": scales,
                "zero_points": self._weight(layer, "zero_point", rounded.zero_points),
                "axis": 0,
                "quant_min": -127,
                "quant_max": 127,
                "dtype": INT8,
            }
            return emit(f"{PT2E}.dequantize_per_channel.default", arguments, fresh("weight", wide))

        def shifted(side: str, value: Ref) -> Ref:
            target = f"aten.bitwise_{side}_shift.Tensor_Scalar"
            return emit(target, {"self": value, "other": 4}, fresh(f"{side}_shift", narrow))

        # A shift to the right fills with the sign, so each half comes out from -8 to 7.
        halves = shifted("right", shifted("left", levels)), shifted("right", levels)
        unpacked = emit("aten.cat.default", {"tensors": halves, "dim": 1}, fresh("levels", narrow))
        widening = {"self": scales, "dtype": FLOAT32}
        arguments = {
            "input": unpacked,
            "scales": emit("aten._to_copy.default", widening, fresh("scales", wide)),
            "zero_points": None,
            "quant_min": -8,
            "quant_max": 7,
            "dtype": INT8,
            "group_size": GROUP,
            "output_dtype": FLOAT32,
        }
        target = f"{PT2E}.dequantize_per_channel_group.default"
        return emit(target, arguments, fresh("weight", wide))

    def _weight(self, layer: Layer, part: str, tensor: torch.Tensor) -> Ref:
        """Layers that are tied bring the same tensors, and so share them."""
        key = id(tensor)
        if key not in self._stored:
            name = self._program.weight_inputs[layer.weight]
            weight = weight_of(tensor, Role.BUFFER)
            spec = structs.replace(weight.spec, device=self._program.weights[name].spec.device)
            weight = structs.replace(weight, spec=spec)
            self._stored[key] = self.surgery.add_weight(f"{name}_{part}", weight)
        return self._stored[key]
