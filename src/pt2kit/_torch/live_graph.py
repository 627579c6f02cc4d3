"""The graph that export is building: its nodes, and the conditions that it will test when run."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from operator import truediv
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import proxy_tensor
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

# Export wraps the model in a module of its own.
_WRAPPERS = re.compile(r"^_export_root(\.|$)")


def tracer() -> Any:
    """The tracer of the export in progress, or None."""
    mode: Any = proxy_tensor.get_proxy_mode()
    return mode.tracer if mode else None


def node_of(tensor: torch.Tensor, tracing: Any) -> torch.fx.Node | None:
    """The node that stands for a traced tensor as it is now."""
    slot = proxy_tensor.get_proxy_slot(tensor, tracing, None)
    return slot.proxy.node if slot else None


def is_traced(value: object) -> bool:
    return isinstance(value, FakeTensor)


def constant_of(value: Any) -> Any:
    """The real tensor behind a traced literal. Anything else as it is."""
    return value.constant if isinstance(value, FakeTensor) else value


def require(condition: torch.Tensor, message: str) -> None:
    """Make the program raise `message` unless this one-element tensor is true."""
    # On a GPU, a failed assertion would leave the device unusable.
    on_host = condition if condition.device.type == "cpu" else condition.cpu()
    torch.ops.aten._assert_async.msg(on_host, message)


def require_of_symbols(condition: Any, message: str) -> None:
    """Let the trace rely on a sympy condition, and make the program test it."""
    mode: Any = torch._guards.detect_fake_mode()
    mode.shape_env.guard_or_defer_runtime_assert(condition, message)


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor under a node of its own, unseen by whatever watches torch's functions."""
    with torch._C.DisableTorchFunction():
        same: torch.Tensor = torch.ops.aten.alias.default(tensor)
    return same


def draws(target: object) -> bool:
    """Whether an operator uses torch's random generator."""
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def overload_of(function: Any) -> Any:
    """A registered operator's overload, if it was called by the name that its overloads share."""
    return function if isinstance(function, torch._ops.OpOverload) else function.default


@contextmanager
def fake_kernel(operator: Any, kernel: Callable[..., Any]) -> Iterator[None]:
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


def traced_truth(condition: Any, numbers: dict[Any, Any]) -> torch.Tensor:
    """A sympy condition as a tensor of the graph, given the traced number for each symbol."""
    truth = sympy_interp(PythonReferenceAnalysis, numbers, condition)
    return torch.scalar_tensor(truth, dtype=torch.bool)
