"""What a line of the model's source says about the numbers that its operations were given.

The line is the copy that export stored with a node. It is parsed, and never run. Export stores only
the lines of `forward` methods, so for a node made in a helper function the line is just the call.
"""

import ast
import math
import operator
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from enum import IntEnum

from msgspec import Struct

ARITHMETIC = "arithmetic"  # the `operation` of what stands beside an operator, such as `+` or `<`
INDEX = "index"  # and of what stands in square brackets

_LONGEST_LINE = 400
_OPERATORS: dict[type[ast.operator], Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
}
_FUNCTIONS: dict[str, Callable[..., float]] = {
    "int": math.trunc,
    "float": float,
    "round": round,
    "min": min,
    "max": max,
    "sqrt": math.sqrt,
    "log": math.log,
    "log2": math.log2,
    "exp": math.exp,
    "pow": math.pow,
    "ceil": math.ceil,
    "floor": math.floor,
}


class Basis(IntEnum):
    """What an expression's value rests on. A compound one has the highest of its parts'."""

    NUMBER = 0
    SETTING = 1  # an attribute of the module, or the size of another axis
    SIZE = 2  # a size that may be the followed one
    VARIABLE = 3  # anything else, which may be a tensor


class Term(Struct, frozen=True):
    """`value` is None where the line doesn't settle it."""

    basis: Basis
    value: float | None = None


class LineTerms(Struct, frozen=True):
    """`operands` has what each operation is given, by ARITHMETIC, INDEX or the function's name.

    `operators` counts those that may have run on tensors, and `bounded_axes` are the axes that an
    index of several parts slices up to a bound of its own.
    """

    operands: dict[str, list[Term]]
    operators: int
    bounded_axes: set[int]
    tests_size: bool


class LineReader:
    """`axes` has those on which a tensor at hand has the followed one, each with its size.

    That is None where it is merged with others. `tensors` are the attributes that hold weights.
    """

    def __init__(self, axes: Mapping[int, int | None], tensors: Collection[str] = ()) -> None:
        self._axes = axes
        self._tensors = tensors

    def read(self, code: str) -> LineTerms:
        operands: dict[str, list[Term]] = {}
        operators, tests_size = 0, False
        bounded_axes: set[int] = set()
        for node in _nodes_of(code):
            if isinstance(node, ast.BinOp | ast.Compare | ast.AugAssign):
                if isinstance(node, ast.BinOp) and self._term(node).basis < Basis.VARIABLE:
                    continue  # Python has worked it out, and only the whole is an operand.
                operators += 1
            for operation, expression in _operands_of(node):
                operands.setdefault(operation, []).append(self._term(expression))
            if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Tuple):
                bounded_axes.update(self._bounded_axes(node.slice.elts))
            tests_size = tests_size or self._tests_size(node)
        return LineTerms(operands, operators, bounded_axes, tests_size)

    def _term(self, node: ast.expr) -> Term:
        match node:
            case ast.Constant(value=int() | float() as number) if abs(number) < 1e300:
                return Term(Basis.NUMBER, float(number))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return self._applied(operator.neg, [operand])
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return self._applied(_OPERATORS[type(op)], [left, right])
            case ast.Call(func=ast.Name(id="len"), args=[tensor]):
                return self._size_of(tensor, 0)
            case ast.Call(func=ast.Attribute(value=tensor, attr="numel" | "nelement")):
                return Term(Basis.SETTING if _is_attribute(tensor) else Basis.SIZE)
            case (
                ast.Call(func=ast.Attribute(value=tensor, attr="size"), args=[axis])
                | ast.Subscript(value=ast.Attribute(value=tensor, attr="shape"), slice=axis)
                | ast.Subscript(ast.Call(func=ast.Attribute(value=tensor, attr="size")), axis)
            ) if not isinstance(axis, ast.Slice):
                return self._size_of(tensor, self._term(axis).value)
            case ast.Call(
                func=ast.Name(id=name) | ast.Attribute(ast.Name(id="math" | "np"), name)
            ) if name in _FUNCTIONS:
                return self._applied(_FUNCTIONS[name], node.args)
            case ast.Attribute(attr=name) if _is_attribute(node) and name not in self._tensors:
                return Term(Basis.SETTING)
        return Term(Basis.VARIABLE)

    def _applied(self, function: Callable[..., float], arguments: list[ast.expr]) -> Term:
        terms = [self._term(argument) for argument in arguments]
        basis = max((term.basis for term in terms), default=Basis.VARIABLE)
        try:
            return Term(basis, float(function(*(term.value for term in terms))))
        except (TypeError, ValueError, ArithmeticError):  # An unknown value is a TypeError.
            return Term(basis)

    def _size_of(self, tensor: ast.expr, axis: float | None) -> Term:
        if axis is None:
            return Term(Basis.VARIABLE)
        if _is_attribute(tensor) or axis not in self._axes:
            return Term(Basis.SETTING)
        return Term(Basis.SIZE, self._axes[int(axis)])

    def _bounded_axes(self, items: list[ast.expr]) -> Iterator[int]:
        """Counted from the end after an ellipsis."""
        axes = [i for i in items if not (isinstance(i, ast.Constant) and i.value is None)]
        shift = 0
        for place, item in enumerate(axes):
            if isinstance(item, ast.Constant) and item.value is ...:
                shift = len(axes)
            elif isinstance(item, ast.Slice) and item.upper is not None:
                whole = Term(Basis.SIZE, self._axes.get(place - shift))
                if self._term(item.upper) != whole:
                    yield place - shift

    def _tests_size(self, node: ast.AST) -> bool:
        """Whether it chooses by the size, of which export kept only the outcome."""
        match node:
            case ast.IfExp(test=test) | ast.Call(ast.Attribute(attr="cond"), [test, *_]):
                sides = [test.left, *test.comparators] if isinstance(test, ast.Compare) else [test]
                terms = [self._term(side) for side in sides]
                return any(term.basis is Basis.SIZE and term.value is not None for term in terms)
        return False


def _nodes_of(code: str) -> list[ast.AST]:
    """A line may be the start of a longer statement, or the middle, so its brackets are closed."""
    if len(code) > _LONGEST_LINE:
        return []
    closers: list[str] = []
    for char in code.partition("#")[0]:
        if char in "([{":
            closers.append(")]}"["([{".index(char)])
        elif char in ")]}" and closers:
            closers.pop()
    closed = code + "\n" + "".join(reversed(closers))
    for text in (closed, f"{code} pass", f"_{closed}", f"_({closed}"):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return list(ast.walk(ast.parse(text)))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
    return []


def _operands_of(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    given: list[ast.expr] = []
    operation = ARITHMETIC
    match node:
        case ast.BinOp():
            given = [node.left, node.right]
        case ast.Compare():
            given = [node.left, *node.comparators]
        case ast.AugAssign() | ast.Assign(targets=[ast.Subscript()]):
            given = [node.value]
        case ast.Subscript(value=value) if getattr(value, "attr", "") != "shape":
            operation, given = INDEX, [node.slice]
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            operation = name.removesuffix("_")
            given = [*node.args, *(keyword.value for keyword in node.keywords)]
    while given:
        item = given.pop()
        if isinstance(item, ast.Tuple | ast.List):
            given += item.elts
        elif isinstance(item, ast.Slice):
            given += filter(None, (item.lower, item.upper, item.step))
        else:
            yield operation, item


def _is_attribute(node: ast.expr) -> bool:
    """Whether it is `self.name`, or lies below that."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name) and node.id == "self"
