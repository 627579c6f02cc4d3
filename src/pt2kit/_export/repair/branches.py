"""An `if`, as source that calls torch.cond."""

import ast
import copy
from collections.abc import Iterable

from msgspec import Struct

Function = ast.FunctionDef


class Style(Struct, frozen=True):
    """How to write a branch. The plainest is tried first.

    With `thorough`, every operand of `and` and `or` is a tensor, the `if`s inside the arms are
    rewritten too, and results are made contiguous. With `on_sizes`, sizes are tested as tensors,
    since tracing answers `n == 1` itself. `negated` takes the other arm, to verify it.
    """

    thorough: bool = False
    on_sizes: bool = False
    negated: bool = False


def expression(template: str, **parts: ast.expr) -> ast.expr:
    """The template's tree, with each name in `parts` replaced."""

    class Fill(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return parts.get(node.id, node)

    filled: ast.expr = Fill().visit(_unplaced(ast.parse(template, mode="eval").body))
    return filled


def _unplaced(tree: ast.AST) -> ast.AST:
    for node in ast.walk(tree):
        for name in ("lineno", "col_offset", "end_lineno", "end_col_offset"):
            vars(node).pop(name, None)
    return tree


def conditional(node: ast.IfExp, style: Style) -> ast.expr:
    test, is_swapped = _test(node.test, style)
    arms = [node.orelse, node.body] if is_swapped else [node.body, node.orelse]
    if all(isinstance(arm, ast.Constant) and type(arm.value) in (int, float) for arm in arms):
        is_float = any(type(ast.literal_eval(arm)) is float for arm in arms)
        dtype = "torch.float64" if is_float else "torch.int64"
        template = f"torch.where(torch.as_tensor(TEST).bool(), torch.tensor(A, dtype={dtype}), B)"
        return expression(template + ".item()", TEST=test, A=arms[0], B=arms[1])
    return expression(
        "torch.cond(TEST, lambda: A, lambda: B)",
        TEST=test,
        A=_fresh(arms[0], style),
        B=_fresh(arms[1], style),
    )


def returns(node: ast.stmt) -> bool:
    return any(isinstance(inner, ast.Return) for inner in ast.walk(node))


def statements(
    node: ast.If, rest: list[ast.stmt], function: Function, bound: set[str], style: Style
) -> list[ast.stmt]:
    """Two local functions, and the torch.cond that picks one.

    If an arm returns, `rest` is what follows the `if`, and goes into each arm that doesn't.
    Otherwise the arms return the variables that they set and that other code reads. One that is
    `bound` already comes in as a default argument, so that the other arm can hand it on.
    """
    is_final = returns(node)
    arms = [list(node.body), list(node.orelse)]
    if is_final:
        arms = [
            arm if arm and isinstance(arm[-1], ast.Return) else arm + copy.deepcopy(rest)
            for arm in arms
        ]
    stored = names_in([*arms[0], *arms[1]], ast.Store)
    inside = set(ast.walk(node))
    outside = [n for n in ast.walk(function) if isinstance(n, ast.Name) and n not in inside]
    read = {n.id for n in outside if isinstance(n.ctx, ast.Load)}
    results = ", ".join(name for name in stored if name in read or name in bound)
    parameters = ", ".join(f"{name}={name}" for name in stored if name in bound)

    written: list[ast.stmt] = []
    for name, arm in zip(("if_true", "if_false"), arms, strict=True):
        definition = statement(f"def {name}({parameters}): pass")
        assert isinstance(definition, Function)
        definition.body = arm if is_final else [*arm, statement(f"return {results}")]
        for inner in ast.walk(definition):
            if isinstance(inner, ast.Return) and inner.value:
                inner.value = _fresh(inner.value, style)
        ast.fix_missing_locations(ast.copy_location(definition, node))
        if style.thorough:
            inner_style = Style(thorough=True, on_sizes=style.on_sizes)
            _rewrite_inner(definition, function, bound, inner_style)
        written.append(definition)
    ending = statement("return 0" if is_final else f"{results or '_'} = 0")
    assert isinstance(ending, ast.Return | ast.Assign)
    test, is_swapped = _test(node.test, style)
    order = "if_false, if_true" if is_swapped else "if_true, if_false"
    ending.value = expression(f"torch.cond(TEST, {order})", TEST=test)
    return [*written, ending]


def bound_before(node: ast.stmt, outer: ast.AST) -> set[str]:
    """The variables that are set on the way from the start of `outer` to the node."""
    bound = set()
    if isinstance(outer, Function):
        bound = {inner.arg for inner in ast.walk(outer.args) if isinstance(inner, ast.arg)}
    if isinstance(outer, ast.For | ast.With):
        heads = [outer.target] if isinstance(outer, ast.For) else outer.items
        bound.update(names_in(heads, ast.Store))
    for _, block in ast.iter_fields(outer):
        for index, inner in enumerate(block if isinstance(block, list) else ()):
            if isinstance(inner, ast.AST) and node in ast.walk(inner):
                bound.update(names_in(block[:index], ast.Store))
                return bound if inner is node else bound | bound_before(node, inner)
    return bound


def _rewrite_inner(arm: Function, function: Function, bound: set[str], style: Style) -> None:
    for index, inner in enumerate(arm.body):
        if isinstance(inner, ast.If):
            end = len(arm.body) if returns(inner) else index + 1
            known = bound.union(names_in(arm.body[:index], ast.Store))
            new = statements(inner, arm.body[index + 1 :], function, known, style)
            arm.body[index:end] = [ast.copy_location(each, inner) for each in new]
            return


def statement(source: str) -> ast.stmt:
    node = ast.parse(source).body[0]
    _unplaced(node)
    return node


def names_in(body: Iterable[ast.AST], use: type[ast.expr_context]) -> list[str]:
    nodes = (node for outer in body for node in ast.walk(outer))
    return sorted({n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, use)})


def _fresh(value: ast.expr, style: Style) -> ast.expr:
    """An arm of torch.cond may not return one of its operands, nor a view of one."""
    if isinstance(value, ast.Tuple):
        return ast.Tuple([_fresh(item, style) for item in value.elts], ast.Load())
    layout = "memory_format=torch.contiguous_format" if style.thorough else ""
    return expression(f"VALUE.clone({layout})", VALUE=value)


def _test(test: ast.expr, style: Style) -> tuple[ast.expr, bool]:
    """The predicate without a leading `not`, and whether the arms must then change places."""
    is_swapped = style.negated
    while isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        test, is_swapped = test.operand, not is_swapped
    return _predicate(test, style), is_swapped


def _predicate(test: ast.expr, style: Style) -> ast.expr:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return expression(
            "torch.as_tensor(TEST).logical_not()", TEST=_predicate(test.operand, style)
        )
    if isinstance(test, ast.BoolOp):
        if not style.thorough:  # Python decides all operands but the last.
            return ast.BoolOp(test.op, [*test.values[:-1], _predicate(test.values[-1], style)])
        joined, *others = (_predicate(value, style) for value in test.values)
        name = "logical_and" if isinstance(test.op, ast.And) else "logical_or"
        for other in others:
            template = f"torch.{name}(torch.as_tensor(A), torch.as_tensor(B))"
            joined = expression(template, A=joined, B=other)
        return joined
    if not style.on_sizes:
        return test
    if isinstance(test, ast.Compare):
        return ast.Compare(expression("torch.full((), N)", N=test.left), test.ops, test.comparators)
    return expression("torch.full((), N) != 0", N=test)


def can_be_cond(node: ast.If | ast.IfExp) -> bool:
    """An arm of torch.cond can only compute: it can't jump, raise or write to what lies outside."""
    jumps = (ast.Continue, ast.Break, ast.Raise, ast.Delete, ast.Yield, ast.Global, ast.Nonlocal)
    return not any(
        isinstance(inner, jumps)
        or (isinstance(inner, ast.Attribute) and isinstance(inner.ctx, ast.Store))
        for inner in ast.walk(node)
    )
