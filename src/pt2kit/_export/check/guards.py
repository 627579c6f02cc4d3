"""The conditions that tracing puts on dynamic sizes, and whether they cut into a declared range."""

import re
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from msgspec import Struct
from sympy.printing.precedence import PRECEDENCE  # type: ignore[import-untyped]

from pt2kit._export.check.advice import Fault
from pt2kit._export.check.sizes import Axis, Size
from pt2kit._runtime.bridge.frames import Place
from pt2kit._torch.tracing import expression_of

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_OPERATORS = {
    "Mod": "%",
    "PythonMod": "%",
    "FloorDiv": "//",
    "IntTrueDiv": "/",
    "FloatTrueDiv": "/",
}
_FUNCTIONS = {
    "TruncToInt": "int",
    "ToFloat": "float",
    "CeilToInt": "ceil",
    "FloorToInt": "floor",
    "Max": "max",
    "Min": "min",
}


class Cut(Struct):
    """A question about sizes whose `answer` changes when `size` is one of `witnesses`.

    It `excludes_one` if all that the answer says is that some length is more than 1.
    """

    answer: sympy.Basic
    condition: str
    size: Size
    witnesses: list[int]
    pins: bool
    excludes_one: bool = False

    @property
    def stops_export(self) -> bool:
        """Torch holds a named size to its whole range, and an unnamed one only to not be fixed."""
        return self.pins or self.size.mode == "named"


class Guard(Struct):
    """A cut, and where it was made. `operator` is '' if Python itself asked."""

    cut: Cut
    place: Place
    operator: str

    def fault(self, witness: int | None = None, error: BaseException | None = None) -> Fault:
        cut = self.cut
        cause = "narrowed"
        if cut.answer.is_Number and not self.operator:
            cause = "pinned"
        elif cut.pins and self.operator in _RECURRENT:
            cause = "recurrent"
        elif cut.pins and self.operator == "unbind":
            cause = "iterated"
        elif cut.pins and self.operator:
            cause = "pinned-by-operator"
        details = {
            "size": cut.size.name,
            "value": cut.answer,
            "condition": cut.condition,
            "witness": witness or cut.witnesses[0],
            "witnesses": cut.witnesses,
            "name": self.operator,
        }
        return Fault(cause, self.place, error, details)


class SizeSymbols:
    """Ties the symbols of one trace to the declared sizes."""

    def __init__(self, traced_leaves: list[torch.Tensor], sizes: dict[Size, list[int]]) -> None:
        """`sizes` gives for each size some further lengths that the program must take."""
        self._sizes = sizes
        self._axes: dict[Any, tuple[Size, Axis]] = {}
        for size in sizes:
            for axis in size.axes:
                symbol = expression_of(traced_leaves[axis.leaf].shape[axis.axis])
                if symbol is not None and symbol.is_Symbol:
                    self._axes[symbol] = size, axis
        self.example = self._values(None, 0)
        self.lengths = {int(value) for value in self.example.values()}

    def cut(self, expression: sympy.Basic) -> Cut | None:
        """How answering this for the example would narrow a declared size, if it would."""
        symbols = expression.free_symbols
        if not symbols or not symbols <= self._axes.keys():
            return None
        answer = expression.xreplace(self.example)
        near = [abs(int(number)) for number in expression.atoms(sympy.Integer)]
        involved = {self._axes[symbol][0] for symbol in symbols}
        for size in (size for size in self._sizes if size in involved and size.mode != "AUTO"):
            others = size.others([*near, *self._sizes[size]])
            witnesses = [
                n for n in others if self._answer(expression, size, n) not in (answer, None)
            ]
            if witnesses:
                is_equation = isinstance(expression, sympy.Eq | sympy.Ne)
                pins = answer.is_Number or (is_equation and witnesses == others)
                return Cut(
                    answer=answer,
                    condition=self._text(expression, answer),
                    size=size,
                    witnesses=witnesses,
                    pins=pins,
                    excludes_one=_excludes_one(expression, answer),
                )
        return None

    def _answer(self, expression: sympy.Basic, size: Size, value: int) -> sympy.Basic | None:
        try:
            return expression.xreplace(self._values(size, value))
        except (ArithmeticError, TypeError, ValueError, AssertionError):
            return None

    def _values(self, changed: Size | None, value: int) -> dict[sympy.Symbol, sympy.Integer]:
        return {
            symbol: sympy.Integer(axis.length(value if size is changed else size.example))
            for symbol, (size, axis) in self._axes.items()
        }

    def _text(self, expression: sympy.Basic, answer: sympy.Basic) -> str:
        if answer.is_Number:
            expression = sympy.Eq(expression, answer, evaluate=False)
        elif not answer:
            expression = sympy.Not(expression)
        if expression.is_Relational:
            text = f"{_python(expression.lhs)} {expression.rel_op} {_python(expression.rhs)}"
        else:
            text = _python(expression)
        names = {
            symbol.name: str(axis.length(sympy.Symbol(size.name)))
            for symbol, (size, axis) in self._axes.items()
        }
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)


def _excludes_one(expression: sympy.Basic, answer: sympy.Basic) -> bool:
    if not expression.is_Relational:
        return False
    fact = expression if answer else expression.negated
    fact = fact.reversed if fact.lhs.is_Number else fact
    return (fact.rel_op, fact.rhs) in (("!=", 1), (">", 1), (">=", 2))


def _python(expression: sympy.Basic) -> str:
    """As the model would write it, without the names that torch gives to arithmetic."""
    return str(_Printer().doprint(expression))


class _Printer(sympy.StrPrinter):  # type: ignore[misc]
    def _print(self, part: sympy.Basic, **settings: object) -> str:
        name = type(part).__name__
        if name in _FUNCTIONS:
            return f"{_FUNCTIONS[name]}({', '.join(map(self._print, part.args))})"
        if name in _OPERATORS:
            operands = (self.parenthesize(own, PRECEDENCE["Mul"]) for own in part.args)
            return f" {_OPERATORS[name]} ".join(operands)
        return str(super()._print(part, **settings))

    def parenthesize(self, part: sympy.Basic, level: int, strict: bool = False) -> str:
        if type(part).__name__ in _OPERATORS and level >= PRECEDENCE["Mul"]:
            return f"({self._print(part)})"
        return str(super().parenthesize(part, level, strict))
