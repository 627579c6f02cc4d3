"""FX graphs: the one that export is building, their private parts, and decompositions."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from operator import truediv
from typing import Any, TypeGuard

import torch
from torch import fx
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.proxy_tensor import PythonKeyTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

# Export wraps the model in a module of its own.
_WRAPPERS = re.compile(r"^_export_root(\.|$)")


def tracer() -> Any:
    """The tracer of the export in progress, or None."""
    mode: Any = proxy_tensor.get_proxy_mode()
    return mode.tracer if mode else None


def node_of(tensor: torch.Tensor, tracing: PythonKeyTracer) -> torch.fx.Node | None:
    """The node that stands for a traced tensor as it is now."""
    slot = proxy_tensor.get_proxy_slot(tensor, tracing, None)
    return slot.proxy.node if slot else None


def is_traced(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, FakeTensor)


def constant_of(value: object) -> Any:
    """The real tensor behind a traced literal. Anything else as it is."""
    return value.constant if isinstance(value, FakeTensor) else value


def require(condition: torch.Tensor, message: str) -> None:
    """Make the program raise `message` unless this one-element tensor is true."""
    # On a GPU, a failed assertion would leave the device unusable.
    on_host = condition if condition.device.type == "cpu" else condition.cpu()
    torch.ops.aten._assert_async.msg(on_host, message)


def require_of_symbols(condition: object, message: str) -> None:
    """Let the trace rely on a sympy condition, and make the program test it."""
    mode: Any = torch._guards.detect_fake_mode()
    mode.shape_env.guard_or_defer_runtime_assert(condition, message)


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor under a node of its own, unseen by whatever watches torch's functions."""
    with torch._C.DisableTorchFunction():
        same: torch.Tensor = torch.ops.aten.alias.default(tensor)
    return same


def distances(x1: torch.Tensor, x2: torch.Tensor, p: float) -> torch.Tensor:
    """`torch.cdist`, by the kernel that tests the sizes itself."""
    result: torch.Tensor = torch.ops.aten._cdist_forward.default(x1, x2, float(p), None)
    return result


def draws(target: object) -> bool:
    """Whether an operator uses torch's random generator."""
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def draws_at(node: fx.Node) -> bool:
    """The same for a node, which may be a dropout that is switched off."""
    is_off = "dropout" in str(node.target) and node.args[-1] is False
    return draws(node.target) and not is_off


def overload_of(function: Any) -> Any:
    """A registered operator's overload, if it was called by the name that its overloads share."""
    return function if isinstance(function, torch._ops.OpOverload) else function.default


@contextmanager
def fake_kernel(operator: OpOverload, kernel: Callable[..., object]) -> Iterator[None]:
    """Give an operator a fake implementation, and then take it back."""
    library = torch.library.Library(operator.namespace, "FRAGMENT")
    try:
        torch.library.register_fake(operator, kernel, lib=library, allow_override=True)
        yield
    finally:
        library._destroy()


def running_call(tracing: Any, module: torch.nn.Module) -> tuple[str, int] | None:
    """The path and number that the graph has for this call. None for the root, or a stranger."""
    stack = getattr(tracing, "module_stack", None)
    if not stack:
        return None
    key, (path, _) = next(reversed(stack.items()))
    try:
        is_own = vars(tracing.scope_root.get_submodule(path)) is vars(module)
    except AttributeError:
        return None
    own_path = _WRAPPERS.sub("", path)
    count = key.rpartition("@")[2] if not key.endswith(path) else ""
    return (own_path, int(count) if count.isdecimal() else 0) if is_own and own_path else None


@contextmanager
def dividing_symbols() -> Iterator[None]:
    """Export fails at its end on `n / 10` if `n` comes from data, for want of this one rule."""
    rules: Any = PythonReferenceAnalysis
    with ExitStack() as undo:
        if "int_truediv" not in vars(rules):
            rules.int_truediv = staticmethod(truediv)
            undo.callback(delattr, rules, "int_truediv")
        yield


def traced_truth(condition: object, numbers: dict[Any, Any]) -> torch.Tensor:
    """A sympy condition as a tensor of the graph, given the traced number for each symbol."""
    truth = sympy_interp(PythonReferenceAnalysis, numbers, condition)
    return torch.scalar_tensor(truth, dtype=torch.bool)


def reserve_name(node: fx.Node, name: str) -> None:
    """Name a node, so that code generation uses the name and no later node is given it."""
    namespace = node.graph._graph_namespace
    node.name = namespace._obj_to_name[node] = name
    namespace._used_names.add(name)


def rename_traced_arguments(graph: Any, names: Mapping[str, str]) -> None:
    """A graph that flattens nested inputs keeps `forward`'s argument names apart."""
    info = getattr(graph._codegen, "pytree_info", None)
    if info is not None:
        arguments = [names.get(name, name) for name in info.orig_args]
        graph._codegen.pytree_info = info._replace(orig_args=arguments)


def current_tracer_graph() -> fx.Graph:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode: Any = get_proxy_mode()
    graph: fx.Graph = mode.tracer.graph
    return graph


def operator_named(namespace: str, name: str, overload: str) -> Any:
    """The registered operator, or None."""
    return getattr(getattr(getattr(torch.ops, namespace), name, None), overload, None)


def named_arguments(
    operator: Any, args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, object]:
    """The arguments that a call gives, by their names in the operator's schema."""
    names = (argument.name for argument in operator._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def decompositions_of(namespace: str, name: str, overload: str) -> list[Callable[..., object]]:
    """The registered decomposition, and then the composite kernel, as far as it has them."""
    from torch._decomp import decomposition_table

    operator = operator_named(namespace, name, overload)
    found = [decomposition_table[operator]] if operator in decomposition_table else []
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    if operator.has_kernel_for_dispatch_key(composite):
        found.append(operator.decompose)
    return found


def trace_in_place_of(
    node: fx.Node, function: Callable[..., object], *, decomposes: bool
) -> fx.GraphModule:
    """The function on the node's arguments, as a graph of the node's inputs, with their sizes.

    Unless it `decomposes`, composite operators stay whole, as export leaves them.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    sources = node.all_input_nodes

    def call(*values: fx.node.Argument) -> object:
        by_source = dict(zip(sources, values, strict=True))
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), by_source.__getitem__)
        return _laid_out_as(node.meta.get("val"), function(*args, **kwargs))

    # Decompositions end in prims, which few back ends know. Each has its meaning in ATen.
    prims = (operator_named("prims", name, "default") for name in torch.ops.prims)
    table = {prim: prim.impl_aten for prim in prims if hasattr(prim, "impl_aten")}
    table[torch.ops.prims.convert_element_type.default] = lambda tensor, dtype: tensor.to(dtype)
    values = [source.meta["val"] for source in sources]
    trace = make_fx(call, table, tracing_mode="symbolic", pre_dispatch=not decomposes)
    traced: fx.GraphModule = trace(*values)
    traced.graph.eliminate_dead_code()
    return traced


def _laid_out_as(old: Any, new: Any) -> Any:
    """A later view may count on the order of a result's axes in memory."""
    if isinstance(old, list | tuple):
        return [_laid_out_as(*pair) for pair in zip(old, new, strict=True)]
    if not isinstance(old, torch.Tensor) or old.is_complex():
        return new
    if old.is_contiguous():
        return new.contiguous()
    order = list(old.dim_order())
    if order == list(new.dim_order()):
        return new
    return new.permute(order).contiguous().permute([order.index(axis) for axis in sorted(order)])
