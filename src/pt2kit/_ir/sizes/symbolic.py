"""Symbolic numbers: sizes, ranges and guards, as trees that we evaluate ourselves."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import reduce
from typing import Any, TypeAlias

from msgspec import Struct

from pt2kit._errors import Error

Number: TypeAlias = int | float | bool
Term: TypeAlias = "Number | Expr | Symbol | InputProperty"
_MAX_BITS = 4096


class Symbol(Struct, frozen=True):
    """An unknown: `s3` is an input's size, `u0` and `zuf0` depend on data."""

    name: str
    assumptions: tuple[tuple[str, bool], ...] = ()

    def __str__(self) -> str:
        return self.name


class InputProperty(Struct, frozen=True):
    """A guard's reference to an input: its `size`, `stride`, `storage_offset` or `value`."""

    path: tuple[Hashable, ...]
    kind: str
    axis: int | None = None

    def __str__(self) -> str:
        call = "" if self.kind == "value" else f".{self.kind}()"
        axis = "" if self.axis is None else f"[{self.axis}]"
        return "L" + "".join(f"[{key!r}]" for key in self.path) + call + axis


class Expr(Struct, frozen=True):
    """A function of terms. `op` is a key of FUNCTIONS."""

    op: str
    args: tuple[Term, ...]

    def __str__(self) -> str:
        return to_python(self)


def _power(base: float, exponent: float) -> object:
    if isinstance(base, int) and isinstance(exponent, int):
        bits = base.bit_length() * exponent if abs(base) > 1 else 0
        if bits > _MAX_BITS:
            raise OverflowError("the power is too large")
    return base**exponent


def _is_dense(*sizes_and_strides: int) -> int:
    rank = len(sizes_and_strides) // 2
    expected = 1
    for stride, size in sorted(zip(sizes_and_strides[rank:], sizes_and_strides, strict=False)):
        if size != 1 and stride != expected:
            return 0
        expected *= size
    return 1


MATH = "sqrt cos cosh acos sin sinh asin asinh tan tanh atan exp log log2".split()

# By sympy's and torch's class names: the function, and how Python source spells it.
FUNCTIONS: dict[str, tuple[Callable[..., Any], str]] = {
    "Add": (lambda *terms: sum(terms), "+"),
    "Mul": (lambda *terms: math.prod(terms), "*"),
    "Div": (operator.truediv, "/"),
    "IntTrueDiv": (operator.truediv, "/"),
    "FloatTrueDiv": (operator.truediv, "/"),
    "Rational": (operator.truediv, "/"),
    "FloorDiv": (operator.floordiv, "//"),
    "CleanDiv": (operator.floordiv, "//"),
    "CeilDiv": (lambda a, b: -(-a // b), "CeilDiv"),
    "Mod": (operator.mod, "%"),
    "PythonMod": (operator.mod, "%"),
    "ModularIndexing": (lambda a, b, c: a // b % c, "ModularIndexing"),
    "Pow": (_power, "**"),
    "FloatPow": (_power, "**"),
    "PowByNatural": (_power, "**"),
    "LShift": (lambda a, b: a * _power(2, b), "<<"),
    "RShift": (operator.rshift, ">>"),
    "BitwiseFn_bitwise_and": (operator.and_, "&"),
    "BitwiseFn_bitwise_or": (operator.or_, "|"),
    "BitwiseFn_bitwise_xor": (operator.xor, "^"),
    "Equality": (operator.eq, "=="),
    "Unequality": (operator.ne, "!="),
    "GreaterThan": (operator.ge, ">="),
    "LessThan": (operator.le, "<="),
    "StrictGreaterThan": (operator.gt, ">"),
    "StrictLessThan": (operator.lt, "<"),
    "And": (lambda *terms: all(terms), "and"),
    "Or": (lambda *terms: any(terms), "or"),
    "Not": (operator.not_, "not "),
    "Xor": (lambda *terms: sum(map(bool, terms)) % 2 == 1, "^"),
    "ITE": (lambda test, a, b: a if test else b, "torch.sym_ite"),
    "Max": (lambda *terms: reduce(max, terms), "max"),
    "Min": (lambda *terms: reduce(min, terms), "min"),
    "Abs": (abs, "abs"),
    "Where": (lambda test, a, b: a if test else b, "torch.sym_ite"),
    "ExprCondPair": (lambda value, test: (value, test), "ExprCondPair"),
    "Piecewise": (lambda *pairs: next(value for value, test in pairs if test), "Piecewise"),
    "Identity": (lambda term: term, ""),
    "ToFloat": (float, "torch.sym_float"),
    "TruncToFloat": (lambda term: float(math.trunc(term)), "TruncToFloat"),
    "TruncToInt": (math.trunc, "math.trunc"),
    "FloorToInt": (math.floor, "math.floor"),
    "floor": (math.floor, "math.floor"),
    "CeilToInt": (math.ceil, "math.ceil"),
    "ceiling": (math.ceil, "math.ceil"),
    "RoundToInt": (round, "round"),
    "RoundDecimal": (lambda term, digits: round(float(term), digits), "round"),
    "IsNonOverlappingAndDenseIndicator": (_is_dense, "IsNonOverlappingAndDenseIndicator"),
    "IsNan": (math.isnan, "math.isnan"),
    "IsInf": (math.isinf, "math.isinf"),
    "IsFinite": (math.isfinite, "math.isfinite"),
    **{f"OpaqueUnaryFn_{name}": (getattr(math, name), f"math.{name}") for name in MATH},
}
_LEVELS = ("or", "and", "== != >= <= > <", "|", "^", "&", "<< >>", "+", "* / // %", "**")
_PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs.split()}


def leaves(term: Term) -> Iterator[Symbol | InputProperty]:
    if isinstance(term, Expr):
        for arg in term.args:
            yield from leaves(arg)
    elif isinstance(term, Symbol | InputProperty):
        yield term


def symbols(term: Term) -> set[str]:
    return {leaf.name for leaf in leaves(term) if isinstance(leaf, Symbol)}


def substitute(term: Term, lookup: Callable[[Any], Term]) -> Term:
    """Replace each leaf by `lookup(leaf)`, and compute whatever no longer has an unknown."""
    if isinstance(term, Symbol | InputProperty):
        return lookup(term)
    if not isinstance(term, Expr):
        return term
    args = _substituted_args(term, lookup)
    if any(isinstance(arg, Expr | Symbol | InputProperty) for arg in args):
        return Expr(term.op, args)
    try:
        if any(isinstance(arg, tuple) for arg in args) and term.op != "Piecewise":
            raise TypeError("a pair is not a number")
        result = FUNCTIONS[term.op][0](*args)
        if isinstance(result, complex) or (type(result) is int and result.bit_length() > _MAX_BITS):
            raise OverflowError("the result is out of range")
    except (ArithmeticError, TypeError, ValueError, StopIteration) as error:
        raise Error(
            f"the formula {to_python(term)[:200]} has no value here ({error})",
            "The program can't take inputs of these sizes.",
        ) from None
    return result  # type: ignore[no-any-return]


def _substituted_args(term: Expr, lookup: Callable[[Any], Term]) -> tuple[Term, ...]:
    """As in Python, what a known condition skips is not computed: it may divide by zero."""
    if term.op in ("Where", "ITE") and len(term.args) == 3:
        test = substitute(term.args[0], lookup)
        if isinstance(test, int | float):
            taken = substitute(term.args[1 if test else 2], lookup)
            return test, taken, taken
        return test, *(substitute(arg, lookup) for arg in term.args[1:])
    args = []
    for arg in term.args:
        args.append(value := substitute(arg, lookup))
        if (term.op == "And" and value is False) or (term.op == "Or" and value is True):
            return (value,)
    return tuple(args)


def evaluate(term: Term, sizes: Mapping[str, Number]) -> Term:
    """The term with the known symbols filled in: a number, if all are known."""
    if type(term) is int:
        return term
    return substitute(term, lambda leaf: sizes.get(str(leaf), leaf))


def to_python(term: Term, outer: int = -1) -> str:
    """Infix text. For a guard, it is source that stock torch can evaluate."""
    if isinstance(term, float) and not math.isfinite(term):
        return f"-math.{abs(term)}" if term < 0 else f"math.{abs(term)}"
    if not isinstance(term, Expr):
        return f"({term})" if outer == _PRECEDENCE["**"] and str(term)[0] == "-" else str(term)
    sign = FUNCTIONS[term.op][1]
    if sign not in _PRECEDENCE:
        text = f"{sign}({', '.join(to_python(arg) for arg in term.args)})"
        return f"({text})" if term.op == "Not" and outer >= 0 else text
    level = _PRECEDENCE[sign]
    gap = "" if sign in ("*", "**") else " "
    text = f"{gap}{sign}{gap}".join(to_python(arg, level) for arg in term.args)
    if sign == "+":
        text = text.replace("+ -1*", "- ").replace("+ -", "- ")
    return f"({text})" if level <= outer else text
