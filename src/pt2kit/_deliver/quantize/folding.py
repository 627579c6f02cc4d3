"""Changes in float that go with quantising: norms are folded, and half precision is widened."""

import dataclasses
from collections.abc import Iterable

import torch
from msgspec import structs

from pt2kit._edit.rebuild import map_graph, map_operands
from pt2kit._edit.surgery import Surgery, reachable_steps
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Node, Operand, TorchEnum
from pt2kit._ir.program import Program
from pt2kit._ir.spec import Spec
from pt2kit._ir.weights import Role, Weight
from pt2kit._runtime.executor.plan import memory_of
from pt2kit._runtime.tensors import weight_of
from pt2kit._runtime.weights import Weights

_NORMS = ("batch_norm", "_native_batch_norm_legit_no_training")
_PARTS = ("weight", "bias", "running_mean", "running_var")
_LAYERS = ("linear", "conv1d", "conv2d", "conv3d")


def with_weight_norms_folded(program: Program, kept: set[int]) -> Program:
    """A layer under `weight_norm` gets the weight that it would compute in every run."""
    surgery, flow = Surgery(program), program.flow
    weights = Weights.of(program, torch.device("cpu"))
    for step in reachable_steps(program):
        if step.node.op != "_weight_norm" or not are_fixed(program, step.reads):
            continue
        users = flow.users[step.name]
        if not users or any(u.node.op not in _LAYERS or u.index in kept for u in users):
            continue
        direction, length = (weights.mapped(program.weight_inputs[n]).detach() for n in step.reads)
        weight = torch.ops.aten._weight_norm(direction, length, step.node.argument("dim", 0))
        name = f"{program.calls.owners[users[0].index].path}.weight".lstrip(".")
        surgery.drop(step)
        surgery.redirect(step.name, surgery.add_weight(name, weight_of(weight, Role.PARAMETER)))
    return surgery.finish()


def with_batch_norms_folded(program: Program, kept: set[int]) -> Program:
    """The layer's address then gives what the norm's did, and the norm has no node left."""
    surgery = Surgery(program)
    weights = Weights.of(program, torch.device("cpu"))

    def tensor(step: Step, argument: str) -> torch.Tensor | None:
        value = step.value(step.node.argument(argument))
        return None if value is None else weights.mapped(program.weight_inputs[value]).detach()

    for norm in reachable_steps(program):
        layer = _layer_before(program, norm)
        if layer is None or not kept.isdisjoint((layer.index, norm.index)):
            continue
        scale, shift, mean, variance = (tensor(norm, part) for part in _PARTS)
        weight, bias = torch.nn.utils.fusion.fuse_conv_bn_weights(
            tensor(layer, "weight"),  # type: ignore[arg-type]
            tensor(layer, "bias"),
            mean,  # type: ignore[arg-type]
            variance,  # type: ignore[arg-type]
            norm.node.argument("eps"),
            scale,
            shift,
        )
        name = program.weight_inputs[layer.reads[1]]
        surgery.set_weight(
            name, structs.replace(weight_of(weight), role=program.weights[name].role)
        )
        bias_name = name.rpartition(".")[0] + ".bias"
        if old_bias := layer.value(layer.node.argument("bias")):
            surgery.forget_weight(bias_name := program.weight_inputs[old_bias])
        added = surgery.add_weight(bias_name.lstrip("."), weight_of(bias, Role.PARAMETER))
        surgery.change(layer, "bias", added)
        surgery.drop(norm)
        surgery.redirect(norm.name, surgery.read(layer.name))
    return surgery.finish()


def _layer_before(program: Program, norm: Step) -> Step | None:
    """The layer that only this norm reads, if both have weights of their own."""
    flow, node = program.flow, norm.node
    if node.op not in _NORMS or node.argument("training") or node.argument("running_var") is None:
        return None
    layer = flow.values[norm.reads[0]].step
    if layer is None or layer.node.op not in _LAYERS:
        return None
    # The norm scales axis 1, which has the layer's channels only at this rank.
    if len(flow.spec(layer.name).shape) != len(flow.spec(layer.reads[1]).shape):
        return None
    is_private = flow.users[layer.name] == [norm] and layer.name not in flow.outputs
    has_own_weights = all(flow.users[name] == [layer] for name in layer.reads[1:])
    is_fixed = are_fixed(program, (*layer.reads[1:], *norm.reads[1:]))
    has_one_result = not any(flow.users[name] for name in norm.defines[1:])
    return layer if is_private and has_own_weights and is_fixed and has_one_result else None


def are_fixed(program: Program, values: Iterable[str]) -> bool:
    """Whether they are weights that nothing writes to."""
    memory = memory_of(program)
    return all(name in program.weight_inputs and not memory.writers(name) for name in values)


def widened(program: Program, half: str) -> Program:
    """With float32 wherever it had that 16-bit dtype, since integer kernels take no other."""

    def wide_spec(spec: Spec) -> Spec:
        return structs.replace(spec, dtype="float32") if spec.dtype == half else spec

    def wide_operand(operand: Operand) -> Operand:
        return TorchEnum("dtype", "float32") if operand == TorchEnum("dtype", half) else operand

    def wide_node(node: Node) -> Node:
        return map_operands(node, wide_operand)

    def wide_weight(weight: Weight) -> Weight:
        if weight.spec.dtype != half:
            return weight
        new = weight_of(weight.tensor().detach().float())
        spec = structs.replace(
            new.spec, device=weight.spec.device, requires_grad=weight.spec.requires_grad
        )
        return structs.replace(weight, spec=spec, storage=new.storage)

    # A tie must stay one, so each distinct tensor is converted once.
    distinct = {weight.identity: weight for weight in program.weights.values()}
    converted = {identity: wide_weight(weight) for identity, weight in distinct.items()}
    weights = {}
    for name, old in program.weights.items():
        new = converted[old.identity]
        weights[name] = structs.replace(old, spec=new.spec, storage=new.storage)
    samples = program.read_samples()
    if samples is not None:
        samples = tuple(wide_weight(own) if isinstance(own, Weight) else own for own in samples)
    graph = map_graph(program.graph, wide_node, wide_spec)
    return dataclasses.replace(program, graph=graph, weights=weights, read_samples=lambda: samples)
