"""The rewrites of source that may answer a site exactly, and what they make of a file's tree."""

import ast
import linecache
import sys
from collections.abc import Sequence
from itertools import islice
from types import FrameType
from typing import Literal

from msgspec import Struct, structs

from pt2kit._export.check.sizes import Size
from pt2kit._export.repair import branches, outlining
from pt2kit._export.repair.branches import Style, expression
from pt2kit._runtime.bridge.frames import file_of, is_installed, is_plumbing, outward, parsed

Span = tuple[int, int, int, int]  # first line, its column, last line, its column
Subject = Literal["tensor", "symbol", "size"]
_TORCH_MODELLING = ("torch.distributions", "torch.nn.modules.", "torch.nn.utils")


class AskingSite(Struct, frozen=True):
    """`asks` is what Python needed of the `subject`. `span` is known from Python 3.11 on."""

    file: str
    line: int
    asks: Literal["truth", "number", "type"]
    subject: Subject
    span: Span | None = None


def asking_site(asks: Literal["truth", "number"], subject: Subject) -> AskingSite:
    """The innermost line of model code that is running, be it the user's or a library's."""
    frame = next(frame for frame, _ in outward(sys._getframe()) if _is_model_code(frame))
    return AskingSite(frame.f_code.co_filename, frame.f_lineno, asks, subject, _span(frame))


def _is_model_code(frame: FrameType) -> bool:
    name = str(frame.f_globals.get("__name__"))
    is_outermost = frame.f_back is None
    is_torchs = name.startswith(_TORCH_MODELLING) and name != "torch.nn.modules.module"
    return is_torchs or is_outermost or not is_plumbing(file_of(frame))


def _span(frame: FrameType) -> Span | None:
    positions = getattr(frame.f_code, "co_positions", None)
    if positions is None:
        return None
    line, last, column, end = next(islice(positions(), frame.f_lasti // 2, None))
    return None if column is None else (line, column, last, end)


def span_of(node: ast.expr | ast.stmt) -> Span:
    return node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0


def tests_at(
    tree: ast.Module, site: AskingSite
) -> list[ast.If | ast.IfExp | ast.While | ast.Assert]:
    """The statements and expressions whose test lies on the site's line."""
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.If | ast.IfExp | ast.While | ast.Assert)
        and min(node.lineno, node.test.lineno) <= site.line <= (node.test.end_lineno or 0)
    ]
    exact = [node for node in found if site.span in (span_of(node), span_of(node.test))]
    return exact or found


def only_validates(tree: ast.Module, site: AskingSite) -> bool:
    """Whether the model itself raises if this test comes out the other way."""
    tests = tests_at(tree, site)
    if site.asks != "truth" or len(tests) != 1 or isinstance(tests[0].test, ast.BoolOp):
        return False
    node = tests[0]
    is_caught = any(
        isinstance(outer, ast.Try) and outer.handlers and node in ast.walk(outer)
        for outer in ast.walk(tree)
    )
    raises = isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise)
    return (raises or isinstance(node, ast.Assert)) and not is_caught


def asked_text(tree: ast.Module, site: AskingSite) -> str:
    """The code whose value was needed, as the user wrote it."""
    if site.asks == "truth" and (tests := tests_at(tree, site)):
        return ast.unparse(tests[0].test)
    for node in ast.walk(tree):
        if isinstance(node, ast.For) and node.lineno == site.line:
            return ast.unparse(node.iter)
        if isinstance(node, ast.expr) and span_of(node) == site.span:
            return ast.unparse(node)
    return linecache.getline(site.file, site.line).strip()


_CONTROL = (ast.If, ast.IfExp, ast.For, ast.ListComp, ast.BoolOp)
_OF_TENSOR = {"int": "torch.sym_int(A.item())", "float": "torch.sym_float(A.item())"}
_OF_SYMBOL = {
    "int": "torch.sym_int(A)",
    "float": "torch.sym_float(A)",
    "len": "A.shape[0]",
    "math.sqrt": "torch.sym_sqrt(A)",
    "np.sqrt": "torch.sym_sqrt(A)",
}
_OF_SEQUENCE = {
    name: f"{outlining.RUNTIME}.extreme(torch.sym_{name}, A)" for name in ("min", "max")
}
_OF_TRUTH = {"bool": "(A != 0)"}
_OF_TWO_SYMBOLS = {"min": "torch.sym_min(A, B)", "max": "torch.sym_max(A, B)"}
_OF_TWO_TENSORS = {name: f"{outlining.RUNTIME}.picked({name!r}, A, B)" for name in ("min", "max")}
_TRACED_TYPES = {"int": "torch.SymInt", "float": "torch.SymFloat", "bool": "torch.SymBool"}


class SourceRewrite(Struct, frozen=True):
    """Of the node at `span`: into a `template` over its operands, or else into a torch.cond.

    One that `is_outlined` makes a branch or a loop that only we can trace, so no patch has it.
    """

    site: AskingSite
    span: Span
    template: str = ""
    style: Style = Style()
    is_outlined: bool = False

    @property
    def is_branch(self) -> bool:
        return not self.template and not self.is_outlined

    def negated(self) -> "SourceRewrite":
        return structs.replace(self, style=structs.replace(self.style, negated=True))


class NewSource(Struct, frozen=True):
    """The nodes that now stand where `span` was."""

    span: Span
    nodes: Sequence[ast.expr | ast.stmt]


def candidates(site: AskingSite) -> list[SourceRewrite]:
    """The rewrites to try, likeliest first. Torch's own code is left as it is."""
    if is_plumbing(site.file):
        return []
    tree = parsed(site.file)
    on_line = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call | ast.Compare) and node.lineno == site.line
    ]
    exact = [node for node in on_line if span_of(node) == site.span and _template(node, site)]
    found = [
        SourceRewrite(site, span_of(node), template, is_outlined=outlining.RUNTIME in template)
        for node in exact or on_line
        if (template := _template(node, site))
    ]
    if site.subject == "symbol":  # What has a length may be a list that a traced loop has filled.
        lengths = [each for each in found if each.template == _OF_SYMBOL["len"]]
        found += [
            structs.replace(each, template="A.length()", is_outlined=True) for each in lengths
        ]
    tests = tests_at(tree, site) if site.asks == "truth" else []
    forks = [node for node in tests if isinstance(node, ast.If | ast.IfExp)]
    outlined = [SourceRewrite(site, span_of(node), is_outlined=True) for node in forks]
    if site.asks == "truth" and not tests:  # as in `is_last = step == 9 and self.flag`
        flags = (node for node in ast.walk(tree) if isinstance(node, ast.BoolOp))
        spans = (span_of(node) for node in flags if node.lineno == site.line)
        outlined = [SourceRewrite(site, span, is_outlined=True) for span in spans]
    if is_installed(site.file):  # A torch.cond is slower to trace, and is only better as a patch.
        found += outlined
    for node in tests:
        if isinstance(node, ast.If | ast.IfExp) and branches.can_be_cond(node):
            is_bare = not isinstance(node.test, ast.Compare | ast.BoolOp)  # as in `if count:`
            styles = [Style(on_sizes=site.subject == "size")]
            styles += [Style(on_sizes=True)] if site.subject == "symbol" and is_bare else []
            styles += [Style(thorough=True, on_sizes=site.subject == "size")]
            found += [SourceRewrite(site, span_of(node), style=style) for style in styles]
    return [*loop_candidates(site), *found, *outlined]


def conversions(site: AskingSite) -> list[SourceRewrite]:
    """For each `int` and `float` on a line that needs a size as a number."""
    if (site.asks, site.subject) != ("number", "size") or is_plumbing(site.file):
        return []
    found = []
    for node in ast.walk(parsed(site.file)):
        match node:
            case ast.Call(func=ast.Name(id="int" | "float" as name), args=[_], keywords=[]):
                if node.lineno == site.line:
                    found.append(SourceRewrite(site, span_of(node), _OF_SYMBOL[name]))
    return found


def loop_candidates(site: AskingSite) -> list[SourceRewrite]:
    """For a loop, a comprehension or a `list()` whose length was asked for at the site."""
    found = []
    for node in ast.walk(parsed(site.file)) if not is_plumbing(site.file) else ():
        match node:
            case ast.For(iter=head) if node.lineno <= site.line <= (head.end_lineno or 0):
                found.append(SourceRewrite(site, span_of(node), is_outlined=True))
            case ast.ListComp(generators=[ast.comprehension(ifs=[], iter=head)]):
                if site.line in (node.lineno, head.lineno) and site.subject != "tensor":
                    found.append(SourceRewrite(site, span_of(node), is_outlined=True))
            case ast.Call(func=ast.Name(id="list"), args=[_]) if node.lineno == site.line:
                template = f"{outlining.RUNTIME}.as_list(A)"
                found.append(SourceRewrite(site, span_of(node), template, is_outlined=True))
    return found


def _template(node: ast.Call | ast.Compare, site: AskingSite) -> str:
    if site.asks == "type":
        return _type_test(node)
    if not isinstance(node, ast.Call) or node.keywords:
        return ""
    name = ast.unparse(node.func)
    if site.asks == "truth":
        tables = {
            1: _OF_TRUTH | ({} if site.subject == "tensor" else _OF_SEQUENCE),
            2: _OF_TWO_TENSORS if site.subject == "tensor" else _OF_TWO_SYMBOLS,
        }
    else:
        tables = {1: _OF_TENSOR if site.subject == "tensor" else _OF_SYMBOL}
    return tables.get(len(node.args), {}).get(name, "")


def _type_test(node: ast.Call | ast.Compare) -> str:
    """A test of a value's type, or of being traced, that gives eager mode's answer in a trace."""
    if isinstance(node, ast.Call):
        if ast.unparse(node.func).endswith(("is_exporting", "is_compiling")):
            return "False"
        if ast.unparse(node.func) != "isinstance" or len(node.args) != 2:
            return ""
        kinds, negation = node.args[1], ""
    else:
        if not (isinstance(node.left, ast.Call) and ast.unparse(node.left.func) == "type"):
            return ""
        kinds = node.comparators[0]
        negation = "not " if isinstance(node.ops[0], ast.IsNot | ast.NotEq | ast.NotIn) else ""
    names = [ast.unparse(kind) for kind in getattr(kinds, "elts", [kinds])]
    traced = [_TRACED_TYPES[name] for name in names if name in _TRACED_TYPES]
    if isinstance(node, ast.Call) and not traced:
        return ""
    return f"{negation}isinstance(A, ({', '.join([*names, *traced])},))"


def rewritten(
    file: str, rewrites: list[SourceRewrite], *, as_eager: bool = False
) -> tuple[ast.Module, dict[SourceRewrite, NewSource]]:
    """The file's tree with the rewrites made. New nodes keep the lines of those that they replace.

    Later and inner nodes go first, since a branch may take them into its arms. With `as_eager`,
    a branch stays Python's, and only its test is negated.
    """
    tree = parsed(file)
    replaced: dict[SourceRewrite, NewSource] = {}
    for rewrite in sorted(rewrites, key=lambda r: (r.span[:2], bool(r.template)), reverse=True):
        kinds = (ast.Call, ast.Compare) if rewrite.template else _CONTROL
        node = next(
            n for n in ast.walk(tree) if isinstance(n, kinds) and span_of(n) == rewrite.span
        )
        parents = {
            child: outer for outer in ast.walk(tree) for child in ast.iter_child_nodes(outer)
        }
        if as_eager:
            assert isinstance(node, ast.If | ast.IfExp)
            node.test = ast.copy_location(ast.UnaryOp(ast.Not(), node.test), node.test)
            replaced[rewrite] = NewSource(rewrite.span, [node.test])
        elif isinstance(node, ast.If | ast.For) and rewrite.is_outlined:
            outlining.outline(_block_of(node, parents), node, _function_of(node, parents))
        elif isinstance(node, ast.If):
            replaced[rewrite] = _replace_statement(node, parents, rewrite.style)
        else:
            assert isinstance(node, ast.expr)
            new = ast.copy_location(_new_expression(node, rewrite), node)
            _Swap(node, new).visit(parents[node])
            replaced[rewrite] = NewSource(rewrite.span, [new])
        ast.fix_missing_locations(tree)
    return tree, replaced


def _new_expression(node: ast.expr, rewrite: SourceRewrite) -> ast.expr:
    if rewrite.is_outlined and not rewrite.template:
        return outlining.outlined_expression(node)
    if isinstance(node, ast.IfExp):
        return branches.conditional(node, rewrite.style)
    call = node.left if isinstance(node, ast.Compare) else node
    assert isinstance(call, ast.Call)
    return expression(rewrite.template, **dict(zip("AB", call.args, strict=False)))


def _block_of(node: ast.stmt, parents: dict[ast.AST, ast.AST]) -> list[ast.stmt]:
    fields = (value for _, value in ast.iter_fields(parents[node]))
    return next(value for value in fields if isinstance(value, list) and node in value)


def _function_of(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> ast.FunctionDef:
    while not isinstance(node, ast.FunctionDef):
        node = parents[node]
    return node


def _replace_statement(node: ast.If, parents: dict[ast.AST, ast.AST], style: Style) -> NewSource:
    block, function = _block_of(node, parents), _function_of(node, parents)
    start = block.index(node)
    end = len(block) if branches.returns(node) else start + 1
    span = (*span_of(node)[:2], *span_of(block[end - 1])[2:])
    bound = branches.bound_before(node, function)
    new = branches.statements(node, block[start + 1 :], function, bound, style)
    for statement in new:
        statement.lineno, statement.col_offset = span[:2]
        statement.end_lineno, statement.end_col_offset = span[2:]
    block[start:end] = new
    return NewSource(span, new)


class _Swap(ast.NodeTransformer):
    def __init__(self, old: ast.AST, new: ast.AST) -> None:
        self._old, self._new = old, new

    def visit(self, node: ast.AST) -> ast.AST:
        return self._new if node is self._old else self.generic_visit(node)


class FixPlan(Struct, frozen=True):
    """`at_least_two` are the sizes for which the program refuses 0 and 1.

    Torch guesses that a size which depends on data isn't 1. With `trusts_no_guess`, each such guess
    that is false for the example gives way to a guard.

    Torch lets a dynamic size be 1 though it traces it as larger, but guards a length that is
    computed from sizes. With `allows_one`, such a length is treated as a size is.

    A module's first call and a later one both run, unless the program `branches_on_first_call`.
    """

    rewrites: tuple[SourceRewrite, ...] = ()
    at_least_two: tuple[Size, ...] = ()
    trusts_no_guess: bool = False
    allows_one: bool = False
    branches_on_first_call: bool = False
