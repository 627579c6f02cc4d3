import math

import pytest
import sympy
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._sympy import functions

import pt2kit
from pt2kit._ir.sizes.expressions import parse
from pt2kit._ir.sizes.symbolic import evaluate

SYMBOLS = sympy.symbols("s0 s1", positive=True, integer=True)
POSITIVE = st.recursive(
    st.sampled_from(SYMBOLS) | st.integers(1, 9).map(sympy.Integer),
    lambda inner: st.builds(
        lambda combine, a, b: combine(a, b),
        st.sampled_from(
            [
                sympy.Add,
                sympy.Mul,
                functions.Max,
                functions.Min,
                lambda a, b: functions.FloorDiv(a, b) + 1,
                lambda a, b: functions.PythonMod(a - b, b) + 1,
                lambda a, b: functions.CeilToInt(functions.IntTrueDiv(a, b)) + a**2,
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=5,
)


@pytest.mark.slow
@given(POSITIVE, st.integers(1, 50), st.integers(1, 50))
def test_values_agree_with_sympy_in_every_spelling(expression, s0, s1):
    expected = int(
        expression.xreplace(dict(zip(SYMBOLS, map(sympy.Integer, (s0, s1)), strict=True)))
    )
    term = parse(sympy.srepr(expression))
    for spelling in (term, parse(str(expression)), parse(str(term))):
        assert evaluate(spelling, {"s0": s0, "s1": s1}) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("math.trunc(1.5*torch.sym_float(s0)) == 10", True),
        ("not (s0 > 3 and s0 % 2 == 0)", True),
        ("Piecewise(ExprCondPair(1, Equality(s0, 2)), ExprCondPair(5, true))", 5),
        ("Mul(Float('1.5', precision=53), OpaqueUnaryFn_sqrt(ToFloat(s0)))", 1.5 * math.sqrt(7)),
        ("(-2)**s0 - (s0 - 3)", -132),
    ],
)
def test_guards_and_rare_functions(text, expected):
    assert (
        evaluate(parse(text), {"s0": 7}) == evaluate(parse(str(parse(text))), {"s0": 7}) == expected
    )


@pytest.mark.parametrize(
    "text",
    [
        "open('x')",
        "s0.__class__",
        "Symbol('a b')",
        "'a' * 9",
        "[1][0]",
        "9**9**9**9",
        "1 << 10**9",
        "s0 // 0",
        "-" * 500 + "1",
        "(" * 9000,
        "1+" * 9000 + "1",
        "Max()",
        "\0",
    ],
    ids=lambda text: repr(text[:12]),
)
def test_anything_else_is_refused(text):
    with pytest.raises(pt2kit.Error):
        evaluate(parse(text), {"s0": 7})


def test_every_function_that_torch_defines_is_known():
    bases = ("MinMaxBase", "Application")
    for name, kind in vars(functions).items():
        is_function = isinstance(kind, type) and issubclass(kind, sympy.core.function.Application)
        if is_function and name not in bases:
            assert parse(f"{name}(s0)").op == name


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ITE(StrictGreaterThan(s0, 5), false, true)", False),
        ("Xor(s0 > 1, s0 > 2, s0 > 3)", True),
        ("torch._sym_log2(s0 + 1)", 3),
        ("s0 == 7 or 1 // (s0 - 7) > 0", True),
        ("(1 // (s0 - 7) if s0 != 7 else 4)", 4),
        (" + ".join(["s0"] * 500) + " - s0", 499 * 7),
        ("torch.sym_max(" * 150 + "1" + ", s0)" * 150, 7),
    ],
    ids=lambda text: str(text)[:12],
)
def test_what_torch_prints_for_logic_and_for_many_sizes(text, expected):
    assert evaluate(parse(text), {"s0": 7}) == expected


def test_an_unknown_function_is_unsupported_unless_it_could_be_code():
    with pytest.raises(pt2kit.Error, match="doesn't support the function 'OpaqueUnaryFn_erf'"):
        parse("OpaqueUnaryFn_erf(s0)")
    for text in ("exit(1)", "Erf(s0) + open('x')", "L['x'][open('x')].size()[0]"):
        with pytest.raises(pt2kit.Error, match="refused the expression"):
            parse(text)


def test_a_guard_may_quote_a_line_and_no_other_string():
    assert parse("'net.py:12' and (s0 <= 4)") == parse("s0 <= 4")
    for text in ("'net.py' and s0 <= 4", "'a\"b.py:1' and s0 <= 4", "'net.py:12' or s0 <= 4"):
        with pytest.raises(pt2kit.errors.UnsafeError):
            parse(text)
