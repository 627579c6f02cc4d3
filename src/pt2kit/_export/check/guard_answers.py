"""Answers a trace's questions about sizes and values, where torch's answer would stop it."""

import sys
from collections.abc import Callable
from typing import Any, Protocol

import sympy  # type: ignore[import-untyped]

from pt2kit._export.check.advice import Fault
from pt2kit._export.check.part_check_tracing_failures import about_length
from pt2kit._export.check.part_check_tracing_failures import branch_fault
from pt2kit._export.check.part_check_tracing_failures import number_fault
from pt2kit._export.check.guards import Cut
from pt2kit._export.check.guards import Guard
from pt2kit._export.check.guards import SizeSymbols
from pt2kit._runtime.bridge.frames import CallId
from pt2kit._runtime.bridge.frames import Place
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
        return bool(self._data)

    def bind(self, traced: Any, real: Any, *, is_length: bool = False) -> None:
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

    def answer(self, ask: Callable[[], Any], expression: Any) -> Any:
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

    def _about_sizes(self, ask: Callable[[], Any], expression: Any) -> Any:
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

    def _about_data(self, ask: Callable[[], Any], expression: Any) -> Any:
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

    def _asked(self, ask: Callable[[], Any]) -> Any:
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
