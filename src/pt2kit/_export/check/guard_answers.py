"""Answers a trace's questions about sizes and values, where torch's answer would stop it."""

import ast
import linecache
import re
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Protocol

import sympy  # type: ignore[import-untyped]

from pt2kit._export.check.advice import Fault
from pt2kit._export.check.guards import Cut, Guard, SizeSymbols
from pt2kit._export.eager.walker import SeenStep
from pt2kit._runtime.bridge.frames import (
    CallId,
    Place,
    causes,
    file_of,
    frames_of,
    is_plumbing,
    parsed,
)
from pt2kit._torch import tracing


class Asker(Protocol):
    """The trace that asks: where it is, and how to tell it that an answer was made up."""

    in_operator: bool
    is_faithful: bool
    running: str
    repaired: set[CallId]

    def here(self) -> Place: ...

    def note(self, fault: Fault) -> None: ...

    def repair(self) -> None: ...

    def is_blurred(self) -> bool: ...


class Questions:
    """`guards` are those that cut into a declared range. `other_guards` has the rest, by text."""

    def __init__(self, tracer: Asker, sizes: SizeSymbols) -> None:
        self.guards: list[Guard] = []
        self.other_guards: list[tuple[str, Place]] = []
        self.symbols = tracing.Symbols()
        self.sizes = sizes
        self._tracer = tracer
        self._data: dict[Any, Any] = {}  # eager's value for each symbol that stands for data
        self._lengths: set[Any] = set()  # those of them that are a size of a tensor
        self._cuts: dict[Any, Cut | None] = {}
        self._is_asking = False

    @property
    def has_data_symbols(self) -> bool:
        return bool(self._data) or self.symbols.has_data()

    def bind(self, traced: object, real: object, *, is_length: bool = False) -> None:
        """Notes that eager mode had `real` where the trace has this number."""
        expression = tracing.expression_of(traced)
        if expression is None or not isinstance(real, int | float):
            return
        symbol = expression.lhs if isinstance(expression, sympy.Eq) else expression  # u0 == 1
        if symbol.is_Symbol and tracing.example_value(traced) is None:
            if is_length and symbol not in self._data:
                self._lengths.add(symbol)
            is_float = isinstance(real, float)
            self._data[symbol] = sympy.Float(real) if is_float else sympy.Integer(int(real))

    def answer(self, ask: Callable[[], object], expression: sympy.Basic) -> object:
        if self._is_asking or not getattr(expression, "free_symbols", None):
            return ask()
        self._is_asking = True
        try:
            if self.symbols.is_ignoring_guards():
                return ask()
            if expression.free_symbols <= self.sizes.example.keys():
                return self._about_sizes(ask, expression)
            return self._about_data(ask, expression)
        finally:
            self._is_asking = False

    def _about_sizes(self, ask: Callable[[], object], expression: sympy.Basic) -> object:
        if expression not in self._cuts:
            cut = self.sizes.cut(expression)
            is_open = cut and not self.symbols.is_settled(expression)
            self._cuts[expression] = cut if is_open else None
        cut = self._cuts[expression]
        if cut is None:
            ties = isinstance(expression, sympy.Eq) and all(a.is_Symbol for a in expression.args)
            if self._tracer.repaired and not ties:  # It may follow from a stand-in's sizes.
                return expression.xreplace(self.sizes.example)
            return self._asked(ask)
        self._note(cut)
        if not cut.stops_export:
            return ask()
        self._tracer.is_faithful = False
        self.symbols.stop_caching()
        if cut.pins:
            self._tracer.repair()
        return cut.answer

    def _about_data(self, ask: Callable[[], object], expression: sympy.Basic) -> object:
        tracer = self._tracer
        try:
            return self._asked(ask)
        except tracing.NEEDS_DATA as error:
            answer = expression.xreplace(self._data | self.sizes.example)
            if tracer.in_operator or answer.free_symbols:  # The whole operator gets a stand-in.
                raise
            diagnose = number_fault if answer.is_Number else branch_fault
            fault = diagnose(tracer.here(), error, sys._getframe())
            is_length = expression.free_symbols & self._data.keys() <= self._lengths
            tracer.note(about_length(fault) if is_length else fault)
            if answer.is_Number:
                tracer.repair()
            return answer

    def _asked(self, ask: Callable[[], object]) -> object:
        before = self.symbols.guard_count()
        answer = ask()
        if self.symbols.guard_count() > before:
            self.other_guards.append((self.symbols.last_guard(), self._tracer.here()))
        return answer

    def _note(self, cut: Cut) -> None:
        tracer = self._tracer
        if tracer.in_operator and not tracer.running:  # It is our own doing.
            return
        guard = Guard(cut, tracer.here(), tracer.running)
        may_be_echo = guard.operator or (cut.pins and not cut.answer.is_Number)
        is_known = any(each.place.at(guard.place.call) == guard.place for each in self.guards)
        if is_known or not (may_be_echo and tracer.is_blurred()):
            self.guards.append(guard)


_BY_FUNCTION = {
    name: cause
    for cause, names in {
        "branch": "__bool__ is_nonzero equal allclose __contains__",
        "number": "__int__ __float__ __index__ __complex__ item tolist",
        "format": "__format__",
        "numpy": "numpy __array__",
        "pointer": "data_ptr const_data_ptr __dlpack__ untyped_storage storage __reduce_ex__",
        "data": ".data",
        "autograd": "grad backward .grad",
    }.items()
    for name in names.split()
}


def operator_fault(
    step: SeenStep,
    function: Callable[..., object],
    error: Exception | None,
    caller: FrameType | None,
) -> Fault:
    """`error` is None for an operator that ran, but left no node. `caller` is a frame."""
    custom = tracing.custom_operator(function)
    cause = _BY_FUNCTION.get(step.name, "untraced")
    details = {"name": custom or step.name}
    if cause == "branch":
        return branch_fault(step.place, error, caller)
    if cause == "number":
        return number_fault(step.place, error, caller)
    if error is not None and (fault := _control_flow_fault(step.place, error)):
        return fault
    if cause == "untraced" and error is not None:
        if _is(error, tracing.NEEDS_DATA) and not custom:
            cause = "loop" if caller and caller.f_code.co_name == "__iter__" else "size"
        elif custom or _is(error, tracing.NO_FAKE_KERNEL):
            cause = "no-fake"
        elif _mentions_symbol(error):
            cause = "symbolic-size"
        elif isinstance(error, TypeError) and "FakeTensor" in str(error):
            cause = "size"
        elif step.name in ("tensor", "as_tensor", "new_tensor"):
            cause = "tensor-list"
    return Fault(cause, step.place, error, details)


def number_fault(place: Place, error: Exception | None, frame: FrameType | None) -> Fault:
    """A library's function that counts for itself can often be told the number."""
    entry = None
    while frame is not None and frame.f_code.co_filename != place.file:
        entry = entry if is_plumbing(file_of(frame)) else frame
        frame = frame.f_back
    if entry is not None and frame is not None:
        code = entry.f_code
        names = _int_parameters(code)
        if unset := [f"{name}=" for name in names if entry.f_locals.get(name, 0) is None]:
            details = {"function": code.co_name, "unset": " or ".join(unset)}
            return Fault("library-number", place, error, details)
    return Fault("number", place, error)


def _int_parameters(code: CodeType) -> list[str]:
    """Those that may take an int, as far as the function's annotations say."""
    for node in ast.walk(parsed(code.co_filename)):
        if not isinstance(node, ast.FunctionDef):
            continue
        if min([node.lineno, *(own.lineno for own in node.decorator_list)]) == code.co_firstlineno:
            return [
                own.arg
                for own in (*node.args.args, *node.args.kwonlyargs)
                if own.annotation is None or re.search(r"\bint\b", ast.unparse(own.annotation))
            ]
    return []


def about_length(fault: Fault) -> Fault:
    """The same fault, where the number in question is a tensor's size and none of its values."""
    if fault.cause == "branch":
        return Fault("size-test", fault.place, fault.exception)
    has_len = re.search(r"\blen\(", linecache.getline(fault.place.file, fault.place.line))
    return Fault("length", fault.place, fault.exception) if has_len else fault


def branch_fault(place: Place, error: Exception | None, frame: FrameType | None) -> Fault:
    """A test inside one of torch's own modules or classes can't be rewritten, only avoided."""
    while frame is not None and is_plumbing(file_of(frame)):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(("torch.distributions", "torch.nn.modules.", "torch.nn.utils")):
            name = f"{module}.{frame.f_code.co_name}"
            return Fault("library-branch", place, error, {"function": name})
        frame = frame.f_back
    return Fault("branch", place, error)


def python_fault(place: Place, error: Exception, *, has_data_symbols: bool) -> Fault:
    """For an error that no operator raised, or that eager mode has no step to match."""
    if fault := _control_flow_fault(place, error):
        return fault
    if any(frame.f_code is tracing.CONVERTS_MODULE for frame, _ in frames_of(error)):
        return Fault("module-conversion", place, error)
    if _is(error, tracing.NEEDS_DATA):
        is_truth = any(frame.f_code.co_name == "guard_bool" for frame, _ in frames_of(error))
        return Fault("branch" if is_truth else "number", place, error)
    if _mentions_symbol(error):
        is_data = has_data_symbols or "SymFloat" in str(error)
        if is_data and "unhashable" in str(error):
            return Fault("key", place, error)
        return Fault("number" if is_data else "symbolic-size", place, error)
    return Fault("error", place, error)


def _control_flow_fault(place: Place, error: Exception) -> Fault | None:
    """Dynamo traces the functions of a torch.cond or a loop, and quotes the line inside them."""
    files = (frame.f_code.co_filename for frame, _ in frames_of(error))
    if not any("_higher_order_ops" in file for file in files):
        return None
    text = " ".join(map(str, causes(error)))
    # An error may also come later, when the graph that dynamo made of them is traced again.
    inner = next(filter(None, (tracing.source_of(*frame) for frame in frames_of(error))), "")
    for file, line in re.findall(r'File "([^"]+)", line (\d+)', f"{text} {inner}"):
        if not is_plumbing(file):
            place = Place(place.call, file, int(line))
    if "aliasing" in text:
        return Fault("aliased-result", place, error)
    if _is(error, tracing.NEEDS_DATA) or "data-dependent" in text or "unbacked" in text:
        return Fault("in-control-flow", place, error)
    return Fault("error", place, error)


def _is(error: BaseException, kinds: tuple[type[BaseException], ...]) -> bool:
    return any(isinstance(cause, kinds) for cause in causes(error))


def _mentions_symbol(error: BaseException) -> bool:
    return any(word in str(error) for word in ("SymInt", "SymFloat", "symbolic sizes"))
