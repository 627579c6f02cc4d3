"""A quantised program's layers, and the program as each kind of runtime needs it.

A program dequantises a weight and then computes in float. A runtime that followed it node by node
would be slower than float, so it must see the whole layer in the form that its own kernels have.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import torch
from msgspec import Struct, structs

from pt2kit._edit.rounding_nodes import PT2E, dynamically_rounded, without_idle_nodes
from pt2kit._edit.surgery import Surgery, is_in_reach, reachable_steps
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.layers import Activations, Layer, layers_of
from pt2kit._ir.graph.nodes import Operand, Ref, TorchEnum
from pt2kit._ir.program import Binding, Program
from pt2kit._ir.tree import LEAF, dict_of, tuple_of
from pt2kit._ir.weights import BytesStorage, Role, Weight
from pt2kit._runtime.executor.plan import memory_of
from pt2kit._runtime.seeded_inputs import example_inputs
from pt2kit._runtime.spec_inference import with_inferred_specs
from pt2kit._runtime.tensors import sample_of, spec_of, weight_of
from pt2kit._runtime.weights import Weights

_ACTIVATIONS: dict[str, Activations] = {
    f"{PT2E}.dequantize_per_tensor.default": "static",
    f"{PT2E}.dequantize_per_tensor.tensor": "per tensor",
    f"{PT2E}.dequantize_per_token.default": "per token",
}
_HEAD_RATIO = 16
_OUTLIER = 8.0  # times the mean magnitude of its row


class IntegerWeight(Struct, frozen=True, kw_only=True):
    """`stored` is the program's tensor of that `name`. `scales` has a column for each group."""

    name: str
    bits: int
    stored: torch.Tensor
    scales: torch.Tensor

    def levels(self) -> torch.Tensor:
        """One int8 for each weight."""
        if self.bits == 8:
            return self.stored
        return torch.cat([self.stored << 4 >> 4, self.stored >> 4], 1)

    def floats(self) -> torch.Tensor:
        levels = self.levels()
        groups = levels.reshape(*self.scales.shape, -1)
        return (groups * self.scales.float()[..., None]).view(levels.shape)

    def unsigned(self) -> torch.Tensor:
        """The levels, counted from the lowest that their width has."""
        if self.bits == 8:
            return self.stored.view(torch.uint8) ^ 128
        return (self.levels() + 8).view(torch.uint8)


class IntegerLayer(Struct, frozen=True, kw_only=True):
    """`unrounded` is the value that the layer's input is a rounding of, or else that input."""

    layer: Layer
    weight: IntegerWeight
    activations: Activations
    unrounded: str
    module: str


def integer_layers(program: Program) -> list[IntegerLayer]:
    """Those with symmetric weights by channel, or with 4-bit weights as `quantize` packs them."""
    found = []
    for layer in layers_of(program):
        maker = program.flow.values[layer.weight].step
        if maker is None or layer.is_transposed or not is_in_reach(layer.step):
            continue
        if weight := _integer_weight(program, maker):
            activations, unrounded = _rounding_of(program, layer.source)
            found.append(
                IntegerLayer(
                    layer=layer,
                    weight=weight,
                    activations=activations,
                    unrounded=unrounded,
                    module=program.calls.owners[layer.step.index].path,
                )
            )
    return found


def _integer_weight(program: Program, step: Step) -> IntegerWeight | None:
    node, weights = step.node, Weights.of(program, torch.device("cpu"))
    if node.target == f"{PT2E}.dequantize_per_channel.default" and node.argument("axis") == 0:
        bits, values = 8, step.reads
    elif node.target == f"{PT2E}.dequantize_per_channel_group.default":
        bits, values = 4, _packed_parts(program, step)
    else:
        return None
    names = [program.weight_inputs.get(value, "") for value in values]
    if not (names and all(names)) or any(map(memory_of(program).writers, values)):
        return None
    stored, scales, *zero_points = (weights.mapped(name).detach() for name in names)
    if stored.dtype is not torch.int8 or any(own.any() for own in zero_points):
        return None
    if program.flow.spec(step.name).dtype != "float32":
        return None
    scales = scales.float()[:, None] if bits == 8 else scales
    return IntegerWeight(name=names[0], bits=bits, stored=stored, scales=scales)


def _packed_parts(program: Program, step: Step) -> tuple[str, ...]:
    """The packed levels and the scales, if the step reads them as `quantize` has it do."""

    def operands(value: str, op: str) -> tuple[str, ...]:
        maker = program.flow.values[value].step if value else None
        if maker is None or maker.node.op != op:
            return ("", "")
        is_by_half = maker.node.argument("other", 4) == 4 and maker.node.argument("dim", 1) == 1
        return maker.reads if is_by_half else ("", "")

    halves = operands(step.reads[0], "cat")
    if len(step.reads) != 2 or len(halves) != 2 or step.node.argument("group_size") != 32:
        return ()
    low, high = (operands(half, "bitwise_right_shift")[0] for half in halves)
    if operands(low, "bitwise_left_shift")[0] != high:
        return ()
    return high, operands(step.reads[1], "_to_copy")[0]


def _rounding_of(program: Program, value: str) -> tuple[Activations, str]:
    values = program.flow.values
    last = values[value].step
    if last is None or last.node.target not in _ACTIVATIONS:
        return "float", value
    first = values[last.reads[0]].step
    if first is None or not first.node.op.startswith("quantize_"):
        return "float", value
    return _ACTIVATIONS[last.node.target], first.reads[0]


def for_runtime(program: Program, backend: str) -> tuple[Program, dict[str, IntegerLayer]]:
    """What a built-in back end is given, and the quantised layers. The inputs must be flat."""
    layers = integer_layers(program)
    if not layers:
        return program, {}
    if backend != "executorch":
        program = _with_outliers_split_off(program, layers, has_blocks=backend != "xnnpack")
        layers = integer_layers(program)
    if backend in ("onnxruntime", "openvino"):
        return _with_weights_as_inputs(program, layers, in_one_node=backend == "openvino")
    edited = _for_executorch(program, layers, has_delegate=backend == "xnnpack")
    return edited, {own.layer.step.name: own for own in layers}


def _with_weights_as_inputs(
    program: Program, layers: Sequence[IntegerLayer], *, in_one_node: bool
) -> tuple[Program, dict[str, IntegerLayer]]:
    """For a runtime whose graph we edit: each layer's weight is a further input, by that name.

    So the converter handles a plain float program, and never holds the weights. The runtime scales
    activations by itself, so only calibrated roundings stay.
    """
    surgery, lifted = Surgery(program), {}
    _round_in_uint8(surgery, layers, in_one_node)
    for own in layers:
        layer = own.layer
        spec = program.flow.spec(layer.weight)
        # One element stands for all, in the sample.
        sample = torch.zeros(()).expand(spec.sizes)
        dense = spec_of(torch.empty(spec.sizes, device="meta"))
        blank = Weight(structs.replace(dense, device="cpu"), BytesStorage(), Role.BUFFER)
        ref = surgery.add_weight(f"{layer.step.name}_integers", blank)
        surgery.redirect(layer.weight, ref)
        if own.activations in ("per tensor", "per token"):
            surgery.redirect(layer.source, surgery.read(own.unrounded))
        lifted[ref.name] = own, sample
    edited = without_idle_nodes(surgery.finish())

    pairs = list(zip(edited.input_bindings, edited.graph.inputs, strict=True))
    old = [pair for pair in pairs if pair[1].name not in lifted]
    new = {ref.name: binding.target for binding, ref in pairs if ref.name in lifted}
    leaves = list(example_inputs(program))
    leaves += [lifted[name][1] for name in new]
    samples = tuple(map(sample_of, leaves))
    inputs = [*old, *((Binding(Role.USER_INPUT, name), Ref(name)) for name in new)]
    gone = set(new.values())
    edited = dataclasses.replace(
        edited,
        graph=structs.replace(edited.graph, inputs=tuple(ref for _, ref in inputs)),
        input_bindings=tuple(binding for binding, _ in inputs),
        weights={name: own for name, own in edited.weights.items() if name not in gone},
        in_tree=tuple_of(tuple_of(*[LEAF] * len(samples)), dict_of({})),
        argument_names=(*program.user_inputs, *new),
        read_samples=lambda: samples,
    )
    return edited, {name: lifted[name][0] for name in new}


def _round_in_uint8(surgery: Surgery, layers: Sequence[IntegerLayer], in_one_node: bool) -> None:
    """That is what x86's kernels take. OpenVINO knows a calibrated rounding only `in_one_node`.

    These kernels give a linear layer's result in float, so it is rounded only for another layer.
    """
    program = surgery.program
    flow, sources = program.flow, {own.layer.source for own in layers}
    products = {own.layer.step.name for own in layers if own.layer.kind == "linear"}
    for last in reachable_steps(program):
        activations, value = _rounding_of(program, last.name) if last.defines else ("float", "")
        limits = (last.node.argument("quant_min"), last.node.argument("quant_max"))
        if activations != "static" or limits != (-128, 127):
            continue
        first, maker = flow.values[last.reads[0]].step, flow.values[value].step
        assert first is not None
        is_product = value in products or (maker and products.intersection(maker.reads[:1]))
        if is_product and last.name not in sources and len(flow.users[value]) == 1:
            surgery.redirect(last.name, surgery.read(value))
            continue
        numbers = {
            "scale": last.node.argument("scale"),
            "zero_point": last.node.argument("zero_point") + 128,
            "quant_min": 0,
            "quant_max": 255,
        }
        if in_one_node:
            target = "aten.fake_quantize_per_tensor_affine.default"
            result = surgery.fresh("rounded", flow.spec(last.name))
            surgery.call_before(first, target, {"self": surgery.read(value), **numbers}, result)
            surgery.redirect(last.name, result)
            continue
        for step in (first, last):
            for name, number in (numbers | {"dtype": TorchEnum("dtype", "uint8")}).items():
                surgery.change(step, name, number)
        levels = surgery.ref(first.name).name
        surgery.specs[levels] = structs.replace(surgery.specs[levels], dtype="uint8")


def _for_executorch(
    program: Program, layers: Sequence[IntegerLayer], *, has_delegate: bool
) -> Program:
    """With embeddings as ExecuTorch's own operators, and other weights as its kernels take them.

    XNNPACK wants 4-bit levels unpacked, and packs them itself. It has no convolution with integer
    weights and float activations, so such a weight becomes floats. The portable kernels dequantise
    a weight in each run.
    """
    surgery, stored = Surgery(program), dict[tuple[str, str], Ref]()

    def tensor(weight: IntegerWeight, part: str, values: torch.Tensor) -> Ref:
        if (weight.name, part) not in stored:
            own = weight_of(values.contiguous(), Role.BUFFER)
            stored[weight.name, part] = surgery.add_weight(f"{weight.name}_{part}", own)
        return stored[weight.name, part]

    def call(layer: Layer, target: str, arguments: Mapping[str, Operand], like: str) -> Ref:
        result = surgery.fresh(like, program.flow.spec(like))
        return surgery.call_before(layer.step, target, arguments, result)

    def rows(own: IntegerLayer, indices: Operand, like: str) -> Ref:
        weight, levels = own.weight, own.weight.stored
        scales = weight.scales.float()
        if weight.bits == 4:
            pairs = weight.unsigned()
            levels = pairs[:, ::2] << 4 | pairs[:, 1::2]
        arguments = {
            "weight": tensor(weight, "table", levels),
            "weight_scales": tensor(weight, "table_scales", scales.squeeze(1)),
            "weight_zero_points": None,
            "weight_quant_min": -(1 << weight.bits - 1),
            "weight_quant_max": (1 << weight.bits - 1) - 1,
            "indices": indices,
        }
        operator = "embedding_byte" if weight.bits == 8 else "embedding_4bit"
        return call(own.layer, f"{PT2E}.{operator}.default", arguments, like)

    for own in layers:
        layer, weight = own.layer, own.weight
        maker = program.flow.values[layer.weight].step
        assert maker is not None
        count = len(weight.stored)
        if layer.kind == "embedding":
            surgery.drop(layer.step)
            looked_up = rows(own, surgery.read(layer.source), layer.step.name)
            surgery.redirect(layer.step.name, looked_up)
        elif has_delegate and own.activations == "float":
            surgery.redirect(layer.weight, tensor(weight, "floats", weight.floats()))
        elif has_delegate and weight.bits == 4:
            zeros = torch.zeros_like(weight.scales, dtype=torch.int8)
            surgery.change(maker, "input", tensor(weight, "levels", weight.levels()))
            surgery.change(maker, "scales", tensor(weight, "scales", weight.scales.float()))
            surgery.change(maker, "zero_points", tensor(weight, "zeros", zeros))
        elif weight.bits == 4 and not layer.views:  # Only the embedding's kernel unpacks 4 bits.
            every_row = tensor(weight, "rows", torch.arange(count))
            surgery.redirect(layer.weight, rows(own, every_row, layer.weight))
        elif not has_delegate and weight.bits == 8:  # Its kernel takes no narrow zero points.
            surgery.change(maker, "zero_points", None)
    return with_inferred_specs(without_idle_nodes(surgery.finish()))


def _with_outliers_split_off(
    program: Program, layers: Sequence[IntegerLayer], *, has_blocks: bool
) -> Program:
    """Integer kernels round every input, even that of a layer whose activations are in float.

    So each row goes in as two, whose results are added: its ordinary values, and what its outliers
    have beyond those. Each then gets a scale of its own, and the weights are still read only once.

    A runtime that `has_blocks` scales 32 or 64 inputs at a time. That is enough for a vocabulary's
    head, which would cost the most to repeat.
    """
    surgery, is_changed = Surgery(program), False
    for own in layers:
        rows, columns = program.flow.spec(own.layer.weight).sizes[:2]
        is_exempt = has_blocks and rows >= _HEAD_RATIO * columns
        if own.activations == "float" and own.layer.step.node.op == "linear" and not is_exempt:
            _split(surgery, own.layer)
            is_changed = True
    return with_inferred_specs(surgery.finish()) if is_changed else program


def _split(surgery: Surgery, layer: Layer) -> None:
    step, source = layer.step, surgery.read(layer.source)

    def call(target: str, given: Operand, **others: Operand) -> Ref:
        first = "tensors" if target == "stack.default" else "self"
        result = surgery.fresh(target.partition(".")[0], surgery.specs[source.name])
        return surgery.call_before(step, f"aten.{target}", {first: given, **others}, result)

    usual = call("mean.dim", call("abs.default", source), dim=(-1,), keepdim=True)
    most = call("mul.Tensor", usual, other=_OUTLIER)
    capped = call("minimum.default", source, other=most)
    ordinary = call("maximum.default", capped, other=call("neg.default", most))
    both = call("stack.default", (ordinary, call("sub.Tensor", source, other=ordinary)))
    rounded = dynamically_rounded(surgery, step, both, by_token=True)
    operands = {"input": rounded, "weight": surgery.read(layer.weight)}
    products = surgery.call_before(step, "aten.linear.default", operands, surgery.ref(step.name))
    first, second = (call("select.int", products, dim=0, index=index) for index in (0, 1))
    result = call("add.Tensor", first, other=second)
    if layer.bias is not None:
        result = call("add.Tensor", result, other=surgery.operand(step, layer.bias))
    surgery.drop(step)
    surgery.redirect(step.name, result)
