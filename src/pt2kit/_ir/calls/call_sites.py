"""What the line of source that made a module call shows of its arguments and its result.

A node's stack trace quotes one line of each `forward` around it. The lines are parsed, never run.
They may be missing or cut short, and then there is no site.
"""

import ast
import re
import warnings
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from pt2kit._ir.calls.call_tree import Call
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.program import Program

_FRAME = re.compile(r'File "([^"\n]*)", line (\d{1,9}), in ([^\n]*)(?:\n +(?!File ")(\S[^\n]*))?')
_FRAMEWORK = re.compile(r"[/\\]torch[/\\](?:nn|ao|fx|export|utils|autograd|amp|overrides|_\w+)\b")
_TRACER = re.compile(r"[/\\]torch[/\\](?:export|_dynamo|_export)[/\\]")
_LONGEST_LINE = 300


class Line(NamedTuple):
    file: str
    function: str
    number: int
    code: str


class ResultUse(Enum):
    """What the caller does with the result."""

    UNKNOWN = auto()
    TENSOR = auto()  # x + self.f(x)
    FIRST = auto()  # self.f(x)[0], or y, _ = self.f(x)
    PART = auto()  # self.f(x)[1], self.f(x).pooled, or a, b = self.f(x)
    DROPPED = auto()  # self.f(x), alone on its line


class CallSite(Struct, frozen=True):
    """`arguments` has those that aren't literals, or is None if the line doesn't show them all.

    Each is spelt as in the source if it is a variable or an attribute, and is '' otherwise.
    `targets` has the variables that the line assigns to.
    """

    line: Line
    arguments: tuple[str, ...] | None
    has_keywords: bool
    use: ResultUse
    targets: tuple[str, ...]


def site_of(program: Program, call: Call) -> CallSite | None:
    if call.parent is None or call.frame.guessed:
        return None
    line = line_in(program, call.parent, call.entry)
    if line is None:
        return None
    own_path = call.path.removeprefix(call.parent.path + ".") if call.parent.path else call.path
    return _site(line, tuple(own_path.split(".")))


def line_in(program: Program, call: Call, step: Step) -> Line | None:
    """The line of the call's own code that was running when the step was made."""
    lines = _lines(step.node.metadata.get("stack_trace", ""))
    around = program.calls.owners[step.index].lineage()[::-1]
    if len(lines) != len(around):  # Strict export leaves out the `forward` of torch's own modules.
        lines = tuple(line for line in lines if not _FRAMEWORK.search(line.file))
        around = [outer for outer in around if not outer.class_name.startswith("torch.")]
    if len(lines) != len(around) or call not in around:
        return None
    line = lines[around.index(call)]
    return line if line.code else None


def mentions(code: str, variable: str) -> bool:
    """Whether the line reads the variable for more than its shape or type."""
    metadata = r"\.(?:dtype|device|shape|size|ndim|dim|numel)\b"
    pattern = rf"(?<![\w.])(?<!len\(){re.escape(variable)}\b(?!{metadata}|\s*=[^=])"
    return re.search(pattern, code) is not None


@lru_cache(maxsize=1024)
def _lines(stack_trace: str) -> tuple[Line, ...]:
    """One line for each `forward`: its own, or that of the last helper that it called."""
    lines: list[Line] = []
    for file, number, function, code in _FRAME.findall(stack_trace):
        line = Line(file, function, int(number), code)
        if function == "forward" and not _TRACER.search(file):
            lines.append(line)
        elif lines and not _FRAMEWORK.search(file):
            lines[-1] = line
    return tuple(lines)


@lru_cache(maxsize=1024)
def _site(line: Line, path: tuple[str, ...]) -> CallSite | None:
    """The call of the module at `path` on this line, or None if the line doesn't settle it.

    The line may be only the first of its statement. Then the arguments are not known.
    """
    is_whole = line.code.count("(") == line.code.count(")")
    statement = _parsed(line.code if is_whole else line.code + ")")
    if statement is None:
        return None
    calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
    found = [node for node in calls if _names_module(node.func, path)]
    if not found and len(path) > 1:  # `for layer in self.layers: x = layer(x)`
        found = [node for node in calls if isinstance(node.func, ast.Name)]
    if not found:
        return None
    targets = _targets(statement)
    sites = {
        CallSite(
            line=line,
            arguments=_arguments(node) if is_whole else None,
            has_keywords=any(not isinstance(k.value, ast.Constant) for k in node.keywords),
            use=_use(statement, node, is_whole),
            targets=targets,
        )
        for node in found
    }
    return sites.pop() if len(sites) == 1 else None


def _parsed(code: str) -> ast.stmt | None:
    if len(code) > _LONGEST_LINE:
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            statements = ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return statements[0] if len(statements) == 1 else None


def _names_module(callee: ast.expr, path: tuple[str, ...]) -> bool:
    """Whether it is `self.name`, or `self.names[...]`, for the module at that relative path."""
    while isinstance(callee, ast.Subscript) and len(path) > 1:
        callee, path = callee.value, path[:-1]
    return isinstance(callee, ast.Attribute) and callee.attr == path[-1]


def _arguments(node: ast.Call) -> tuple[str, ...] | None:
    if any(isinstance(a, ast.Starred) for a in node.args) or any(not k.arg for k in node.keywords):
        return None
    given = (*node.args, *(keyword.value for keyword in node.keywords))
    return tuple(_spelling(value) for value in given if not _is_literal(value))


def _is_literal(node: ast.expr) -> bool:
    if isinstance(node, ast.Tuple | ast.List):
        return all(map(_is_literal, node.elts))
    return isinstance(node.operand if isinstance(node, ast.UnaryOp) else node, ast.Constant)


def _spelling(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute) and (owner := _spelling(node.value)):
        return f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _targets(statement: ast.stmt) -> tuple[str, ...]:
    if not isinstance(statement, ast.Assign):
        return ()
    target = statement.targets[0]
    return tuple(map(_spelling, target.elts if isinstance(target, ast.Tuple) else [target]))


def _use(statement: ast.stmt, node: ast.Call, is_whole: bool) -> ResultUse:
    """What the statement does with the call's result, judged by the syntax around the call."""
    parents = {
        child: outer for outer in ast.walk(statement) for child in ast.iter_child_nodes(outer)
    }
    match parents[node]:
        case ast.Assign(targets=[ast.Tuple()]):
            first, *others = _targets(statement) or ("",)
            return ResultUse.FIRST if first != "_" and set(others) <= {"_"} else ResultUse.PART
        case _ if not is_whole:
            return ResultUse.UNKNOWN
        case ast.BinOp() | ast.UnaryOp() | ast.AugAssign():
            return ResultUse.TENSOR
        case ast.Subscript(value=value, slice=index) if value is node:
            if isinstance(index, ast.Tuple):
                return ResultUse.TENSOR
            return (
                ResultUse.FIRST
                if isinstance(index, ast.Constant) and index.value == 0
                else ResultUse.PART
            )
        case ast.Attribute() as attribute:
            user = parents[attribute]
            is_method = isinstance(user, ast.Call) and user.func is attribute
            return ResultUse.TENSOR if is_method else ResultUse.PART
        case ast.Expr():
            return ResultUse.DROPPED
    return ResultUse.UNKNOWN
