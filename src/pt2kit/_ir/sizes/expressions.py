"""Text to symbolic terms. It reads sympy's `srepr`, infix sizes, and guards.

Python's parser supplies a syntax tree, which is never compiled: each node is matched against
the few forms below, and anything else is refused.
"""

import ast
import math
import re
import warnings
from collections.abc import Hashable
from functools import lru_cache

from pt2kit._errors import UnsafeError, listing, unsupported
from pt2kit._ir.sizes.symbolic import FUNCTIONS, MATH, Expr, InputProperty, Symbol, Term

MAX_LENGTH = 200_000
MAX_SIGNS = 8_000
MAX_DEPTH = 100

_SYMBOL = re.compile(r"[a-z]{1,16}[0-9]{1,18}")
_SIGN = re.compile(r"[-+*/%&|^~.\[<>]|\)\s*\(")  # Each can nest the syntax tree one level deeper.
# The `repr` of an enum member, which is how a guard spells such a key. It is never valid Python.
ENUM_MEMBER = re.compile(
    r"<(?P<kind>\w+)\.(?P<name>[\w|]+): (?P<value>(?:[\w .,()+-]|'[\w .,:/+-]*')+)>"
)
_STRING_OR_MEMBER = re.compile(rf"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|{ENUM_MEMBER.pattern}""")
# A repair puts the model's line before a guard, as in `'net.py:12' and ...`, so that stock torch's
# error quotes it. It is always true, and has no character that could end a string in torch's code.
SOURCE_LINE = re.compile(r"[\w.-]{1,100}:\d{1,9}", re.ASCII)
# How sympy, torch and `math` name their functions. Python's own, such as `exec`, don't fit.
_MATHEMATICAL = re.compile(r"(OpaqueUnaryFn|BitwiseFn)_\w+|(math\.|torch\._?sym_)[a-z]\w*|[A-Z]\w+")
_CHAINS = ("Add", "Mul", "Max", "Min")
_OPERATORS: dict[type, str] = {
    ast.Add: "Add",
    ast.Mult: "Mul",
    ast.Div: "Div",
    ast.FloorDiv: "FloorDiv",
    ast.Mod: "PythonMod",
    ast.Pow: "Pow",
    ast.LShift: "LShift",
    ast.RShift: "RShift",
    ast.BitAnd: "BitwiseFn_bitwise_and",
    ast.BitOr: "BitwiseFn_bitwise_or",
    ast.BitXor: "BitwiseFn_bitwise_xor",
    ast.Eq: "Equality",
    ast.NotEq: "Unequality",
    ast.GtE: "GreaterThan",
    ast.LtE: "LessThan",
    ast.Gt: "StrictGreaterThan",
    ast.Lt: "StrictLessThan",
    ast.And: "And",
    ast.Or: "Or",
}
_CALLS = {
    **{spelling: name for name, (_, spelling) in reversed(FUNCTIONS.items())},
    **{name: name for name in FUNCTIONS},
    "Eq": "Equality",
    "Ne": "Unequality",
    **{prefix + name: f"OpaqueUnaryFn_{name}" for name in MATH for prefix in ("", "torch._sym_")},
    "Ge": "GreaterThan",
    "Le": "LessThan",
    "Gt": "StrictGreaterThan",
    "Lt": "StrictLessThan",
    "pow": "Pow",
    "math.pow": "FloatPow",
    "float": "ToFloat",
    "int": "TruncToInt",
    "torch.sym_ite": "Where",
    "torch.sym_max": "Max",
    "torch.sym_min": "Min",
    "torch.sym_not": "Not",
    "torch.sym_int": "TruncToInt",
    "cast_symbool_to_symint_guardless": "TruncToInt",
}
_CONSTANTS: dict[str, Term] = {
    "true": True,
    "false": False,
    "oo": math.inf,
    "int_oo": math.inf,
    "inf": math.inf,
    "math.inf": math.inf,
    "nan": math.nan,
    "math.nan": math.nan,
}


@lru_cache(maxsize=4096)
def parse(text: str) -> Term:
    """The term that the text spells. Raises UnsafeError for anything but arithmetic."""
    try:
        if len(text) > MAX_LENGTH or len(_SIGN.findall(text)) > MAX_SIGNS:
            raise ValueError(
                f"it is over the limit of {MAX_LENGTH} characters or {MAX_SIGNS} signs"
            )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(_with_quoted_members(text.strip()), mode="eval")
        term = _term(tree.body, 0)
    except (ValueError, SyntaxError, RecursionError, MemoryError, OverflowError) as error:
        raise UnsafeError(
            f"refused the expression {text[:100]!r}: {error or 'it is nested too deeply'}",
            "Sizes and guards may only hold arithmetic. Don't open this file with stock torch.",
        ) from None
    if unknown := _functions(term) - FUNCTIONS.keys():
        raise unsupported(f"the function {listing(sorted(unknown))} in a size or a guard")
    return term


def _with_quoted_members(text: str) -> str:
    if "<" not in text or ": " not in text:
        return text
    return _STRING_OR_MEMBER.sub(lambda found: repr(found[0]) if found["kind"] else found[0], text)


def _functions(term: Term) -> set[str]:
    return {term.op}.union(*map(_functions, term.args)) if isinstance(term, Expr) else set()


def _term(node: ast.expr, depth: int) -> Term:
    """The term for a syntax tree, in sympy's spelling or Python's. Nothing in it is evaluated."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested over the limit of {MAX_DEPTH} levels")

    def apply(op: str, *args: ast.expr) -> Expr:
        return Expr(op, tuple(_term(arg, depth + 1) for arg in args))

    if chain := _chain(node):
        op, links = chain
        terms = ((_term(link, depth + 1), is_subtracted) for link, is_subtracted in links)
        return Expr(op, tuple(_negated(term) if minus else term for term, minus in terms))
    match node:
        case ast.Constant(int() | float() as number):
            if isinstance(number, int) and number.bit_length() > 256:
                raise ValueError("a number is too large")
            return number
        case ast.Name(name) if _SYMBOL.fullmatch(name):
            return Symbol(name)
        case ast.Name() | ast.Attribute() if _dotted(node) in _CONSTANTS:
            return _CONSTANTS[_dotted(node)]
        case ast.UnaryOp(ast.USub(), operand):
            return _negated(_term(operand, depth + 1))
        case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
            return apply("Not", operand)
        case ast.UnaryOp(ast.UAdd(), operand):
            return _term(operand, depth + 1)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return apply(_OPERATORS[type(sign)], left, right)
        case ast.BoolOp(ast.And(), [ast.Constant(str(at)), test]) if SOURCE_LINE.fullmatch(at):
            return _term(test, depth + 1)
        case ast.BoolOp(logic, values):
            return apply(_OPERATORS[type(logic)], *values)
        case ast.Compare(left, [comparison], [right]) if type(comparison) in _OPERATORS:
            return apply(_OPERATORS[type(comparison)], left, right)
        case ast.IfExp(test, body, orelse):
            return apply("Where", test, body, orelse)
        case ast.Tuple([value, test]):
            return apply("ExprCondPair", value, test)
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))], keywords):
            return _symbol(name, keywords)
        case ast.Call(ast.Name("Integer"), [value], []):
            return _term(value, depth + 1)
        case ast.Call(ast.Name("Float"), [ast.Constant(str() | float() as digits)], keywords):
            if all(isinstance(keyword.value, ast.Constant) for keyword in keywords):
                return float(digits)
        case ast.Call(ast.Name("round"), [value, places], []):
            return apply("RoundDecimal", value, places)
        case ast.Call(function, args, []) if args and _dotted(function) in _CALLS:
            return apply(_CALLS[_dotted(function)], *args)
        case ast.Call(function, args, []) if args and _MATHEMATICAL.fullmatch(_dotted(function)):
            return apply(_dotted(function), *args)
    return _input_property(node)


def _chain(node: ast.expr) -> tuple[str, list[tuple[ast.expr, bool]]] | None:
    """`a + b - c` or `max(max(a, b), c)` as one list, with whether each term is subtracted.

    Python nests them to the left, so a sum of many sizes would otherwise be too deep.
    """
    op, links = None, []
    while (link := _link(node)) and op in (None, link[0]):
        op, node, right, is_subtracted = link
        links.append((right, is_subtracted))
    return None if op is None else (op, [(node, False), *reversed(links)])


def _link(node: ast.expr) -> tuple[str, ast.expr, ast.expr, bool] | None:
    match node:
        case ast.BinOp(left, ast.Add() | ast.Sub() as sign, right):
            return "Add", left, right, isinstance(sign, ast.Sub)
        case ast.BinOp(left, ast.Mult(), right):
            return "Mul", left, right, False
        case ast.Call(function, [left, right], []) if _CALLS.get(_dotted(function)) in _CHAINS:
            return _CALLS[_dotted(function)], left, right, False
    return None


def _negated(term: Term) -> Term:
    return -term if isinstance(term, int | float) else Expr("Mul", (-1, term))


def _dotted(node: ast.expr) -> str:
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(ast.Name(module), name):
            return f"{module}.{name}"
    return "?"


def _symbol(name: str, keywords: list[ast.keyword]) -> Symbol:
    assumptions = []
    for keyword in keywords:
        match keyword:
            case ast.keyword(str(key), ast.Constant(bool(flag))) if key.isascii():
                assumptions.append((key, flag))
            case _:
                raise ValueError("a symbol has an odd assumption")
    if not _SYMBOL.fullmatch(name):
        raise ValueError("a symbol has an odd name")
    return Symbol(name, tuple(assumptions))


def _input_property(node: ast.expr) -> InputProperty:
    match node:
        case ast.Subscript(
            ast.Call(ast.Attribute(owner, "size" | "stride" as kind), [], []),
            ast.Constant(int(axis)),
        ):
            return InputProperty(_path(owner), kind, axis)
        case ast.Call(ast.Attribute(owner, "storage_offset"), [], []):
            return InputProperty(_path(owner), "storage_offset")
    return InputProperty(_path(node), "value")


def _path(node: ast.expr) -> tuple[Hashable, ...]:
    keys: list[Hashable] = []
    while True:
        match node:
            case ast.Name("L") if keys:
                return tuple(reversed(keys))
            case ast.Subscript(owner, key):
                keys.append(_key(key))
            case ast.Attribute(owner, name) if not name.startswith("__"):
                keys.append(name)
            case _:
                raise ValueError("it is not arithmetic on sizes")
        node = owner


def _key(node: ast.expr) -> Hashable:
    match node:
        case ast.Constant(str() | int() | float() | None as key):
            return key
        case ast.UnaryOp(ast.USub(), operand) if isinstance(number := _key(operand), int | float):
            return -number
        case ast.Name("inf"):
            return math.inf
        case ast.Tuple(parts):
            return tuple(map(_key, parts))
    raise ValueError("a key is computed")
