"""Shape propagation on a plain FX graph."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import fx
from torch.fx.passes.shape_prop import TensorMetadata

from pt2kit._errors import InputError
from pt2kit._ir.graph.source import innermost_frame
from pt2kit._runtime.probes.observed_specs import symbolic_spec
from pt2kit._runtime.executor.part_runtime_failures import describe_failure
from pt2kit._runtime.executor.machine import KERNEL_ERRORS
from pt2kit._runtime.tensors import torch_constant
from pt2kit._torch.fake import detect_fake_mode, fake_copy, new_fake_mode
from pt2kit._torch.pytree import tree_map


def propagate_shapes(gm: fx.GraphModule, *args: Any, fake: Any = False) -> Any:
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

    def prepared(self, value: Any) -> Any:
        holds_tensors = isinstance(value, torch.Tensor | torch.nn.Module)
        return fake_copy(self.mode, value, self._copies) if self.mode and holds_tensors else value

    def fetch_attr(self, target: str) -> Any:
        return self.prepared(super().fetch_attr(target))

    def run_node(self, n: fx.Node) -> Any:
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

        def describe(value: Any) -> Any:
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
