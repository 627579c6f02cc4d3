"""Tools for plain `torch.fx` graphs: renaming, retracing and shape propagation."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.fx.passes.shape_prop import TensorMetadata

from pt2kit._edit.rebuild import check_name, displaced, report_moves
from pt2kit._errors import InputError
from pt2kit._ir.graph.nodes import innermost_frame
from pt2kit._runtime.executor.machine import KERNEL_ERRORS
from pt2kit._runtime.executor.runner import describe_failure
from pt2kit._runtime.probes.observed_specs import symbolic_spec
from pt2kit._runtime.tensors import torch_constant
from pt2kit._torch.fake import detect_fake_mode, fake_copy, new_fake_mode
from pt2kit._torch.live_graph import current_tracer_graph, rename_traced_arguments, reserve_name
from pt2kit._torch.pytree import tree_map

__all__ = ["match_input_names", "propagate_shapes", "rename_node", "retrace"]

_MEASURED = ("val", "tensor_meta", "example_value", "unbacked_bindings", "type", "spec")


def rename_node(node: fx.Node, name: str) -> dict[str, str]:
    """Give the node this very name. Its holder moves to the next free numbered one.

    A placeholder's target follows its name, so call `recompile()` afterwards.

    Args:
        node: A node of a `torch.fx` graph.
        name: Its new name.

    Returns:
        The holder's move as `{old: new}`, if there was one.

    Raises:
        InputError: The name isn't valid.

    Example:
        gm = torch.fx.symbolic_trace(torch.nn.Linear(4, 2))
        pt2kit.fx.rename_node(next(iter(gm.graph.nodes)), "features")
    """
    return _rename(node.graph, {node.name: name})


def match_input_names(gm: fx.GraphModule, reference: fx.GraphModule) -> fx.GraphModule:
    """Give the placeholders the names and targets of the reference's, and recompile.

    Args:
        gm: The module to change, in place.
        reference: The module whose names it takes.

    Returns:
        `gm`.

    Raises:
        InputError: They differ in their number of inputs.

    Example:
        gm = torch.fx.symbolic_trace(lambda x: x + 1)
        pt2kit.fx.match_input_names(gm, torch.fx.symbolic_trace(lambda image: image))
    """
    own, theirs = (g.find_nodes(op="placeholder") for g in (gm.graph, reference.graph))
    if len(own) != len(theirs):
        raise InputError(
            f"the graphs have {len(own)} and {len(theirs)} inputs, so their names can't be matched"
        )
    _rename(gm.graph, {a.name: b.name for a, b in zip(own, theirs, strict=True)})
    for node, model in zip(own, theirs, strict=True):
        node.target = model.target
    gm.recompile()
    return gm


def _rename(graph: fx.Graph, wanted: Mapping[str, str]) -> dict[str, str]:
    for old, new in wanted.items():
        if old != new:
            check_name(new)
    moves = displaced((node.name for node in graph.nodes), wanted)
    names = {**wanted, **moves}
    targets = {}
    for node in graph.nodes:
        if node.name in names:
            reserve_name(node, names[node.name])
            if node.op == "placeholder":
                stars = "*" * str(node.target).count("*")
                targets[str(node.target)] = node.target = stars + node.name
    rename_traced_arguments(graph, targets)
    report_moves(moves)
    return moves


def retrace(
    gm: fx.GraphModule,
    *args: object,
    decompositions: Mapping[OpOverload, Callable[..., object]] | None = None,
) -> fx.GraphModule:
    """`make_fx`, with each new node given the metadata of the node that it came from.

    Args:
        gm: The module to trace.
        args: Its inputs. They keep their names, unless nesting changes their number.
        decompositions: A table of decompositions, as `make_fx` takes.

    Returns:
        A new `GraphModule`.

    Raises:
        Exception: Whatever the graph or `make_fx` raises on these inputs.

    Example:
        gm = torch.fx.symbolic_trace(torch.nn.Linear(4, 2))
        traced = pt2kit.fx.retrace(gm, torch.zeros(3, 4))
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    def call(*inputs: object) -> object:
        return _Tagger(gm).run(*inputs)

    traced: fx.GraphModule = make_fx(call, decomposition_table=decompositions)(*args)
    own, theirs = (module.graph.find_nodes(op="placeholder") for module in (traced, gm))
    if len(own) == len(theirs):
        _rename(traced.graph, {a.name: b.name for a, b in zip(own, theirs, strict=True)})
        for node, model in zip(own, theirs, strict=True):
            node.meta = _provenance(model) | node.meta
    traced.meta = gm.meta | traced.meta
    traced.recompile()
    return traced


def _provenance(node: fx.Node) -> dict[str, object]:
    return {key: value for key, value in node.meta.items() if key not in _MEASURED}


class _Tagger(fx.Interpreter):
    """Runs under the tracer, and marks the nodes that each of its own gives rise to."""

    def run_node(self, n: fx.Node) -> object:
        graph = current_tracer_graph()
        last = next(iter(reversed(graph.nodes)), None)
        result = super().run_node(n)
        for node in reversed(graph.nodes):
            if node is last:
                break
            node.meta |= _provenance(n)
        return result


def propagate_shapes(
    gm: fx.GraphModule, *args: object, fake: bool | FakeTensorMode = False
) -> object:
    """Run the graph, and record what each node gave in its `meta`.

    The keys are `tensor_meta` and `type`, as `ShapeProp` writes them, and `spec`.

    Args:
        gm: The module to run.
        args: Its inputs.
        fake: True or a `FakeTensorMode`, for a fake run, which leaves the weights alone. Fake
            inputs imply their own mode.

    Returns:
        The graph's result.

    Raises:
        InputError: `gm` is not a `GraphModule`.

    Example:
        gm = torch.fx.symbolic_trace(torch.nn.Linear(4, 2))
        pt2kit.fx.propagate_shapes(gm, torch.zeros(3, 4), fake=True)
    """
    if not isinstance(gm, fx.GraphModule):
        raise InputError(
            f"expected a torch.fx.GraphModule, not a {type(gm).__name__}", "Trace it first."
        )
    mode = detect_fake_mode(args) if isinstance(fake, bool) else fake
    propagator = _Propagator(gm, mode or (new_fake_mode() if fake else None))
    inputs = tree_map(propagator.prepared, args)
    with propagator.mode or nullcontext():
        return propagator.run(*inputs)


class _Propagator(fx.Interpreter):
    def __init__(self, gm: fx.GraphModule, mode: Any) -> None:
        super().__init__(gm)
        self.extra_traceback = False
        self.mode = mode
        self._copies: dict[int, Any] = {}

    def prepared(self, value: object) -> object:
        holds_tensors = isinstance(value, torch.Tensor | torch.nn.Module)
        return fake_copy(self.mode, value, self._copies) if self.mode and holds_tensors else value

    def fetch_attr(self, target: str) -> object:
        return self.prepared(super().fetch_attr(target))

    def run_node(self, n: fx.Node) -> object:
        """Run the node and describe its result in `meta`. A failure names its module and line."""
        try:
            result = super().run_node(n)
        except KERNEL_ERRORS as error:
            stack = [entry[0] for entry in n.meta.get("nn_module_stack", {}).values()]
            module = stack[-1] if stack else ""
            if n.op == "call_module":
                module = str(n.target)
            inputs = {node.name: self.env.get(node) for node in n.all_input_nodes}
            source = innermost_frame(n.meta.get("stack_trace") or "")
            target = getattr(n.target, "__name__", str(n.target))
            raise describe_failure(n.name, target, module, source, inputs, error) from error
        tensors: list[torch.Tensor] = []

        def describe(value: fx.node.Argument) -> fx.node.Argument:
            if not isinstance(value, torch.Tensor):
                return value
            tensors.append(value)
            return _metadata(value)

        described = fx.node.map_aggregate(result, describe)
        n.meta.pop("tensor_meta", None)
        n.meta |= {"tensor_meta": described} if tensors else {}
        n.meta["type"] = type(result)
        is_size = isinstance(result, torch.Size)
        n.meta["spec"] = tree_map(symbolic_spec, tuple(result) if is_size else result)
        return result


def _metadata(tensor: torch.Tensor) -> TensorMetadata:
    spec = symbolic_spec(tensor)
    parameters: dict[str, Any] = {}
    if quantization := spec.quantization:
        values = {"scale": quantization.scale, "zero_point": quantization.zero_point}
        parameters = {"qscheme": tensor.qscheme()}
        parameters |= {key: list(v) if isinstance(v, tuple) else v for key, v in values.items()}
        parameters |= {} if quantization.axis is None else {"axis": quantization.axis}
    name = "contiguous_format" if spec.memory_format == "contiguous" else spec.memory_format
    return TensorMetadata(
        tensor.shape,
        tensor.dtype,
        tensor.requires_grad,
        tensor.stride() if spec.layout == "strided" else (),
        torch_constant(name) if name else None,
        tensor.is_quantized,
        parameters,
    )
