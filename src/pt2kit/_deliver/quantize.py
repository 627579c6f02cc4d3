"""A program with its linear layers and convolutions in int8.

The quantiser runs once, on a copy. Its quantise and dequantise nodes are then grafted into our own
graph, layer by layer. So every address survives, and leaving a layer out needs no new calibration.
"""

import operator
from collections.abc import Collection, Iterable, Sequence

import torch
from msgspec import structs
from torch import fx

from pt2kit._edit.surgery import Surgery, reachable_steps
from pt2kit._errors import InputError, listing
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Argument, Node, Operand, Ref, TorchEnum
from pt2kit._ir.program import Program
from pt2kit._ir.spec import Spec
from pt2kit._ir.weights import Role
from pt2kit._judge.trial_inputs import Trial
from pt2kit._notices import advance, notify
from pt2kit._runtime.bridge.to_exported import as_exported
from pt2kit._runtime.containers import unflatten
from pt2kit._runtime.executor.plan import memory_of
from pt2kit._runtime.tensors import copy_with_strides, short_name, weight_of
from pt2kit._runtime.weights import Weights
from pt2kit._torch import pt2e

_LAYERS = ("linear", "conv1d", "conv2d")
_FUSED = ("relu", "relu_", "hardtanh", "hardtanh_")  # These may run as part of the layer.


class Quantizing:
    """`layers` has the steps that the quantiser took."""

    def __init__(
        self,
        program: Program,
        kept: Collection[int],
        batches: Sequence[Trial],
        *,
        dynamic: bool,
    ) -> None:
        self._program = program
        offered = [step for step in program.flow.root.steps if step.index not in kept]
        layers = [step for step in offered if _is_layer(program, step, dynamic)]
        names = {step.name for step in layers}
        names |= {step.name for step in offered if step.node.op in _FUSED}

        self._float_weights: dict[str, torch.Tensor] = {}

        def calibrate(module: torch.nn.Module) -> None:
            self._float_weights = pt2e.float_weights(module, {step.name for step in layers})
            for done, batch in enumerate(batches[:1] if dynamic else batches):
                advance(done, len(batches), "calibrating")
                leaves = [
                    copy_with_strides(leaf) if isinstance(leaf, torch.Tensor) else leaf
                    for leaf in batch.leaves
                ]
                args, kwargs = unflatten(program.in_tree, iter(leaves))
                module(*args, **kwargs)

        is_written = any(map(memory_of(program).writers, program.weight_inputs))
        module = as_exported(program, "cpu", copy=is_written).module(check_guards=False)
        # The quantiser would fold a batch norm that our graph keeps. And it watches a tensor where
        # that is made, so it would miss a later write through a view.
        pt2e.hide_batch_norms(module)
        writers = memory_of(program).writers
        pt2e.copy_inputs_of(module, {step.name for step in layers if writers(step.reads[0])})
        self._module = pt2e.quantized_module(module, names, calibrate, dynamic=dynamic)
        self._nodes: dict[str, fx.Node] = {node.name: node for node in self._module.graph.nodes}
        known = (step for step in layers if step.name in self._nodes)
        self.layers = [step for step in known if _is_quantizing(self._nodes[step.name].args[1])]
        if self.layers and (left := [f"%{s.name}" for s in layers if s not in self.layers]):
            notify(f"the quantiser left {listing(left, 4)} in float")
        if not self.layers:
            raise InputError(
                "the program has no float32 linear layer or convolution left to quantise",
                "A decomposed program has none: quantise first, and then decompose.",
            )

    def unrounded(self) -> Program:
        """Our graph with the weights that the quantiser is about to round, and no rounding."""
        program, surgery = self._program, Surgery(self._program)
        ours = Weights.of(program, torch.device("cpu"))
        for step in self.layers:
            name, theirs = program.weight_inputs[step.reads[1]], self._float_weights[step.name]
            if not torch.equal(theirs, ours.mapped(name)):
                surgery.set_weight(name, weight_of(theirs, program.weights[name].role))
        return surgery.finish()

    def program(self, kept: Collection[int]) -> Program:
        """Its new nodes have rough specs."""
        graft = _Graft(self._program, self._module)
        for step in self.layers:
            if step.index not in kept:
                graft.layer(step, self._nodes)
        return graft.surgery.finish()


def _is_layer(program: Program, step: Step, dynamic: bool) -> bool:
    if step.node.op not in (_LAYERS[:1] if dynamic else _LAYERS):
        return False
    weight = step.reads[1]
    is_fixed = weight in program.weight_inputs and not memory_of(program).writers(weight)
    return is_fixed and program.flow.spec(weight).dtype == "float32"


def _is_quantizing(node: object) -> bool:
    if not isinstance(node, fx.Node):
        return False
    if node.target is operator.getitem:
        return _is_quantizing(node.args[0])
    return str(node.target).startswith("quantized_decomposed.")


class _Graft:
    def __init__(self, program: Program, module: torch.nn.Module) -> None:
        self.surgery = Surgery(program)
        self._program = program
        self._module = module
        self._stored: dict[str, Ref] = {}  # by the quantiser's name for the tensor
        self._rounded: dict[str, fx.Node] = {}  # the node that quantises a layer's result

    def layer(self, step: Step, nodes: dict[str, fx.Node]) -> None:
        flow, surgery = self._program.flow, self.surgery
        source, weight = step.reads[:2]
        given, stored = nodes[step.name].args[:2]
        name = self._program.weight_inputs[weight]
        # The layer before may have rounded it in just this way, for this reader alone.
        is_ready = _is_quantizing(given) and self._rounded.get(source) is given.args[0]  # type: ignore[union-attr]
        if _is_quantizing(given) and not (is_ready and len(flow.users[source]) == 1):
            surgery.change(step, 0, self._before(step, given, source, name))
        surgery.change(step, 1, self._before(step, stored, weight, name))

        last, users = step, flow.users[step.name]
        if len(users) == 1 and users[0].node.op in _FUSED and users[0].name in nodes:
            last = users[0] if nodes[step.name] in nodes[users[0].name].args else step
        rounding = next(
            (
                user
                for user in nodes[last.name].users
                if ".quantize_per_tensor.default" in str(user.target)
            ),
            None,
        )
        if rounding is not None:
            made: list[Node] = []
            result = self._copied(next(iter(rounding.users)), last.name, name, made, {})
            for node in made:
                arguments = {argument.name: argument.value for argument in node.arguments}
                surgery.add(last.index, node.target, arguments, node.results[0], last)
            surgery.redirect(last.name, result)
            self._rounded[last.name] = rounding

    def _before(self, step: Step, node: object, value: str, weight: str) -> Operand:
        made: list[Node] = []
        result = self._copied(node, value, weight, made, {})
        for own in made:
            self.surgery.insert(step, structs.replace(own, metadata=step.node.metadata))
        return result

    def _copied(
        self,
        operand: object,
        value: str,
        weight: str,
        made: list[Node],
        seen: dict[fx.Node, object],
    ) -> Operand:
        """One of the quantiser's operands as ours. Its chain of nodes starts at `value`."""
        if isinstance(operand, torch.dtype):
            return TorchEnum("dtype", short_name(operand))
        if not isinstance(operand, fx.Node):
            return operand
        if operand.op == "get_attr" and value in self._program.weight_inputs:
            return self._tensor(str(operand.target), weight)
        if not _is_quantizing(operand):
            return self.surgery.read(value)
        if operand.target is operator.getitem:
            return self._copied(operand.args[0], value, weight, made, seen)[operand.args[1]]
        if operand not in seen:
            arguments = tuple(
                Argument(name, self._copied(own, value, weight, made, seen), None)
                for name, own in pt2e.named_arguments(operand)
            )
            target = str(operand.target)
            results = self._results(target.split(".")[1], self._program.flow.spec(value))
            name = (
                results[0].name if len(results) == 1 else self.surgery.fresh("qparams", Spec()).name
            )
            made.append(Node(target, arguments, results, {}, name))
            seen[operand] = results if len(results) > 1 else results[0]
        return seen[operand]

    def _results(self, op: str, spec: Spec) -> tuple[Ref, ...]:
        fresh = self.surgery.fresh
        if op.startswith("choose_qparams"):
            number = Spec((1,), "float64", (1,), device=spec.device)
            return fresh("scale", number), fresh(
                "zero_point", structs.replace(number, dtype="int64")
            )
        return (fresh(op, spec if op.startswith("de") else structs.replace(spec, dtype="int8")),)

    def _tensor(self, attribute: str, weight: str) -> Ref:
        if attribute not in self._stored:
            tensor = operator.attrgetter(attribute)(self._module).detach()
            part = (
                "scale" if "scale" in attribute else "zero_point" if "zero" in attribute else "int8"
            )
            stored = weight_of(tensor, Role.BUFFER)
            spec = structs.replace(stored.spec, device=self._program.weights[weight].spec.device)
            self._stored[attribute] = self.surgery.add_weight(
                f"{weight}_{part}", structs.replace(stored, spec=spec)
            )
        return self._stored[attribute]


_NORMS = ("batch_norm", "_native_batch_norm_legit_no_training")
_PARTS = ("weight", "bias", "running_mean", "running_var")


LAYERS = ("linear", "conv1d", "conv2d", "conv3d")


def with_weight_norms_folded(program: Program, kept: set[int]) -> Program:
    """A layer under `weight_norm` gets the weight that it would compute in every run."""
    surgery, flow = Surgery(program), program.flow
    weights = Weights.of(program, torch.device("cpu"))
    for step in reachable_steps(program):
        if step.node.op != "_weight_norm" or not _are_fixed(program, step.reads):
            continue
        users = flow.users[step.name]
        if not users or any(u.node.op not in LAYERS or u.index in kept for u in users):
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
    if layer is None or layer.node.op not in LAYERS:
        return None
    # The norm scales axis 1, which has the layer's channels only at this rank.
    if len(flow.spec(layer.name).shape) != len(flow.spec(layer.reads[1]).shape):
        return None
    is_private = flow.users[layer.name] == [norm] and layer.name not in flow.outputs
    has_own_weights = all(flow.users[name] == [layer] for name in layer.reads[1:])
    are_fixed = _are_fixed(program, (*layer.reads[1:], *norm.reads[1:]))
    has_one_result = not any(flow.users[name] for name in norm.defines[1:])
    return layer if is_private and has_own_weights and are_fixed and has_one_result else None


def _are_fixed(program: Program, values: Iterable[str]) -> bool:
    """Whether they are weights that nothing writes to."""
    memory = memory_of(program)
    return all(name in program.weight_inputs and not memory.writers(name) for name in values)
