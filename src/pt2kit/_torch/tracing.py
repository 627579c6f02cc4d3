"""Looks into torch.export while it traces: module calls, symbolic sizes and the growing graph."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import permutations, takewhile
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from msgspec import Struct
from torch import fx
from torch._subclasses import fake_tensor
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import (
    ConstraintViolationError,
    GuardOnDataDependentSymNode,
    ShapeGuardPythonPrinter,
    statically_known_true,
)
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges

if TYPE_CHECKING:
    import sympy  # type: ignore[import-untyped]

Ranges = dict["sympy.Symbol", ValueRanges["sympy.Expr"]]
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
NEEDS_DATA = (GuardOnDataDependentSymNode, fake_tensor.DataDependentOutputException)
NO_FAKE_KERNEL = (fake_tensor.UnsupportedOperatorException, fake_tensor.DynamicOutputShapeException)
CONVERTS_MODULE = torch.nn.Module._apply.__code__  # What `to`, `float` and the like run.


@contextmanager
def around_module_calls(around: Callable[..., object]) -> Iterator[None]:
    """Sends this thread's module calls, hooks and all, through `around(call, module, args, kw)`.

    A hook would not do: it can't catch the module's exception and carry on.
    """
    kind: Any = torch.nn.Module
    original, thread = kind._call_impl, threading.get_ident()

    def _call_impl(self: object, /, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling() or threading.get_ident() != thread:
            return original(self, *args, **kwargs)
        return around(original, self, args, kwargs)

    kind._call_impl = _call_impl
    try:
        yield
    finally:
        kind._call_impl = original


@contextmanager
def around_guards(around: Callable[..., object]) -> Iterator[None]:
    """Sends each question about a symbol through `around(ask, expression)`.

    `ask()` is torch's own answer, which may add a guard or raise. `around` may give another.
    """
    mode: Any = torch._guards.detect_fake_mode()
    original = mode.shape_env.evaluate_expr

    def evaluate_expr(expression: object, *args: object, **kwargs: object) -> object:
        return around(lambda: original(expression, *args, **kwargs), expression)

    mode.shape_env.evaluate_expr = evaluate_expr
    try:
        yield
    finally:
        del mode.shape_env.evaluate_expr


class SizeGuard(Struct, frozen=True, eq=False):
    """A guard's `fact`, its `code` in the program, and the ranges `before` and `after` it."""

    fact: "sympy.Basic"
    code: str
    before: "Ranges"
    after: "Ranges"


def cite(
    exported: torch.export.ExportedProgram, guard: SizeGuard, line: str, low: int, high: int | None
) -> None:
    """Make stock torch's error for a guard quote the `line` of the model that made it.

    Torch tests the ranges first, and in its own words. So a bound that this guard set is left to
    the guard alone, and the range goes back to what it was, within `low` and `high`.
    """
    declared = ValueRanges(low, int_oo if high is None else high)
    codes = exported._guards_code
    if guard.code not in codes:
        return
    codes[codes.index(guard.code)] = f"{line!r} and ({guard.code})"
    for symbol in guard.before.keys() & exported.range_constraints.keys():
        before, after = guard.before[symbol], guard.after[symbol]
        now = exported.range_constraints[symbol]
        lower = before.lower if now.lower == after.lower else now.lower
        upper = before.upper if now.upper == after.upper else now.upper
        exported.range_constraints[symbol] = ValueRanges(lower, upper) & declared


class Symbols:
    """The symbolic state of the trace in progress."""

    def __init__(self) -> None:
        mode: Any = torch._guards.detect_fake_mode()
        self._mode, self._env = mode, mode.shape_env

    def stop_caching(self) -> None:
        """An operator whose result is cached doesn't ask its questions again."""
        self._mode.cache_enabled = False

    def guard_count(self) -> int:
        return len(self._env.guards)

    def last_guard(self) -> str:
        return str(PythonPrinter().doprint(self._env.guards[-1].expr))

    def ranges(self, symbols: Iterable["sympy.Symbol"]) -> Ranges:
        return {symbol: self._env.var_to_range[symbol] for symbol in symbols}

    def last_size_guard(self, before: Ranges) -> SizeGuard:
        """`before` are the ranges of the sizes as they were."""

        def name(source: Any) -> object:
            return source.name() if callable(source.name) else source.name  # as in torch 2.9

        sources, fact = self._env.var_to_sources, self._env.guards[-1].expr
        printer: Any = ShapeGuardPythonPrinter
        code = printer(sources, name, sources).doprint(fact)
        before = {symbol: own for symbol, own in before.items() if symbol in fact.free_symbols}
        return SizeGuard(fact, code, before, self.ranges(before))

    def is_ignoring_guards(self) -> bool:
        return bool(self._env._suppress_guards_tls())

    def is_settled(self, expression: object) -> bool:
        """Whether the ranges and the guards so far already decide it."""
        return self._env._maybe_evaluate_static(expression) is not None

    def has_data(self) -> bool:
        """Whether any symbol stands for a number that comes from a tensor's values."""
        return any(map(self._env.is_unbacked_symint, self._env.var_to_range))

    def forget_pending(self) -> None:
        """Symbols that a failed operator made belong to no node."""
        self._env.pending_fresh_unbacked_symbols.clear()


def assume(condition: object) -> None:
    """Lets a trace rely on a fact about sizes, and raises if it is false."""
    torch._check(condition)


def known_truth(test: bool | torch.SymBool) -> bool | None:
    """What a test of sizes gives for every input, or None if that depends. Adds no guard."""
    if statically_known_true(test):
        return True
    return False if statically_known_true(torch.sym_not(test)) else None


def equated(test: object, sizes: list[int]) -> tuple[bool, int, int] | None:
    """If the test is `a == b` or `a != b`, for one of the `sizes` and another or a number: its
    truth when they are equal, and the two. A count that comes from data is no such size.
    """
    relation = expression_of(test)
    if getattr(relation, "rel_op", "") not in ("==", "!=") or example_value(test) is None:
        return None
    gap = (relation.lhs - relation.rhs).expand()
    known = {expression_of(size): size for size in sizes if isinstance(size, torch.SymInt)}
    known |= {side: int(side) for side in relation.args if side.is_Integer and side > 1}
    for (ours, old), (theirs, new) in permutations(known.items(), 2):
        if isinstance(old, torch.SymInt) and (ours - theirs).expand() in (gap, -gap):
            return relation.rel_op == "==", old, new
    return None


def expression_of(value: object) -> "sympy.Basic":
    """The sympy expression of a symbolic number as it was made, before any guard simplified it."""
    return value.node._expr if isinstance(value, SYMBOLIC) else None


def example_value(value: object) -> object:
    """What a size is for the example inputs, or None if it depends on data. Adds no guard."""
    return value.node.hint if isinstance(value, SYMBOLIC) else value


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether it is what a function sees inside vmap or torch.func.grad."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_unrecorded(value: object) -> bool:
    """Whether this is a traced tensor that no node of the graph makes."""
    mode: Any = proxy_tensor.get_proxy_mode()
    return (
        isinstance(value, fake_tensor.FakeTensor)
        and mode is not None
        and not proxy_tensor.has_proxy_slot(value, mode.tracer)
    )


def use(value: object) -> None:
    """Adds a node that reads a traced tensor, if that can be done."""
    # Inside torch.Tensor([...]), an operator would reach a real kernel with no data, and crash.
    is_safe = not torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)
    if is_safe and isinstance(value, fake_tensor.FakeTensor) and value.layout is torch.strided:
        value.ne(0)


def last_node() -> fx.Node | None:
    mode: Any = proxy_tensor.get_proxy_mode()
    return next(iter(reversed(mode.tracer.graph.nodes)), None) if mode else None


def nodes_after(since: fx.Node | None) -> list[fx.Node]:
    nodes = reversed(since.graph.nodes) if since is not None else ()
    return list(takewhile(lambda node: node is not since, nodes))


def thaw(node: fx.Node) -> bool:
    """Whether the tracer took a traced tensor that it didn't know for a constant.

    Export would fail on that at its very end, so zeros take its place.
    """
    mode: Any = proxy_tensor.get_proxy_mode()
    value = getattr(mode.tracer.root, str(node.target), None) if node.op == "get_attr" else None
    if not isinstance(value, fake_tensor.FakeTensor) or value.constant is not None:
        return False
    shape: list[Any] = [example_value(size) or 0 for size in value.shape]
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        zeros = torch.zeros(shape, dtype=value.dtype, requires_grad=value.requires_grad)
    setattr(mode.tracer.root, str(node.target), zeros)
    return True


def drop_unfinished_node() -> None:
    """The tracer adds a node before it runs the operator, and leaves it there if that fails."""
    node = last_node()
    if node is not None and node.op == "call_function" and "val" not in node.meta:
        node.graph.erase_node(node)


def custom_operator(function: object) -> str | None:
    """The qualified name of a registered operator that is not one of ATen's."""
    if isinstance(function, torch._ops.OpOverload):
        function = function.overloadpacket
    if not isinstance(function, torch._ops.OpOverloadPacket):
        return None
    name: str = function._qualified_op_name
    return None if name.startswith(("aten::", "prims::", "profiler::")) else name


def load_cause(path: str) -> Exception | None:
    """Why an archive won't load. `torch.export.load` only logs that, and raises another error."""
    from torch.export.pt2_archive._package import load_pt2

    try:
        load_pt2(path)
    except Exception as error:  # noqa: BLE001
        return error
    return None


@contextmanager
def without_leftover_hooks() -> Iterator[None]:
    """After a failed export, torch 2.9 leaves a hook that breaks the model's `register_buffer`."""
    hooks = torch.nn.modules.module._global_buffer_registration_hooks
    before = set(hooks)
    try:
        yield
    finally:
        for key in hooks.keys() - before:
            del hooks[key]


def source_of(frame: FrameType, line: int) -> str:
    """The stack trace of the node behind a line of a graph's generated code, or else ''."""
    module: Any = frame.f_locals.get("self")
    if not frame.f_code.co_filename.startswith("<eval_with_key>") or module is None:
        return ""
    index = module._lineno_map.get(line - module._prologue_start)
    return "" if index is None else list(module.graph.nodes)[index].stack_trace or ""


def is_about_new_attributes(error: object) -> bool:
    """Torch 2.9 refuses a `forward` that adds an attribute."""
    return isinstance(error, ValueError) and "following attrs were created" in str(error)


def is_about_sizes(error: BaseException | None) -> bool:
    """Whether export failed because the traced sizes don't fit the declared ones."""
    while error is not None:
        if isinstance(error, ConstraintViolationError) or "user-specified" in str(error)[:200]:
            return True
        error = error.__cause__ or error.__context__
    return False


def names_guard(error: BaseException, guard: str) -> bool:
    """Whether the error quotes the guard. It spells the symbols as sizes of inputs."""
    size = r"L\[\S*?\.size\(\)\[\d+\]|\bs\d+"
    return f"guard {re.sub(size, 'n', guard)}" in re.sub(size, "n", str(error))


def written_buffers(exported: torch.export.ExportedProgram | None) -> set[str]:
    """The buffers that a program copies a new value into."""
    if exported is None:
        return set()
    signature = exported.graph_signature
    copies = exported.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    written = {signature.inputs_to_buffers.get(node.args[0].name) for node in copies}
    return {*filter(None, written), *signature.buffers_to_mutate.values()}
