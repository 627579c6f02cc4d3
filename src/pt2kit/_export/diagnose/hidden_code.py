"""Code that eager mode runs and a trace skips, because a test such as `is_exporting()` tells them
apart. Equal results prove nothing here: what is skipped may act only on other inputs.
"""

import ast
from collections.abc import Iterable, Iterator
from types import FrameType

import torch
from msgspec import Struct

from pt2kit._export.check.advice import Fault
from pt2kit._export.check.case import Case
from pt2kit._export.check.subject import Example
from pt2kit._export.check.tracer import Tracer
from pt2kit._export.eager.walker import LineLog
from pt2kit._ir.calls.call_sites import mentions
from pt2kit._runtime.bridge.frames import Place, is_installed, is_plumbing, parsed
from pt2kit._torch.tracing import SYMBOLIC

Branch = ast.If | ast.IfExp | ast.While
_TRACING_TESTS = ("is_exporting", "is_compiling")
_SYMBOLIC_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_KEEP_VALUES = ("clone", "contiguous", "detach")


class _Fork(Struct, eq=False):
    """A branch whose test has a `probe`: a call whose answer may differ in a trace.

    `conditions` are the further branches that the probe decides on, and may include `branch`.
    """

    file: str
    branch: Branch
    probe: ast.Call
    conditions: list[Branch]
    has_one_arm: bool


def hidden_faults(case: Case, passed: Iterable[Example]) -> list[Fault]:
    """The forks in the user's own code at which the program lacks what the model may do.

    One with a single arm is a fault. With two arms, the author has written the same thing twice,
    and that is believed if the `passed` inputs took each further condition both ways.
    """
    places = [step.place for call in case.eager.calls.values() for step in call.steps.values()]
    places += [call.place for call in case.eager.calls.values()]
    files = {p.file for p in places if not is_installed(p.file) and not is_plumbing(p.file)}
    forks = [fork for file in sorted(files) for fork in _forks(file)]
    if not forks:
        return []

    def note(frame: FrameType, _: object) -> list[_Fork]:
        where = frame.f_code.co_filename, frame.f_lineno
        return [f for f in forks if (f.file, f.probe.lineno) == where and _hides(f, frame)]

    log, tracer = LineLog(None, note), Tracer(case)
    log.attach(tracer)
    tracer.export()
    met = {(fork, moment.place.call) for moment in log.in_order for fork in moment.note}
    logs = []
    for inputs in passed if any(not fork.has_one_arm for fork, _ in met) else ():
        logs.append(LineLog())
        case.subject.run(inputs, watch=logs[-1].attach)
    return [
        Fault("hidden-code", Place(call, fork.file, fork.probe.lineno))
        for fork, call in met
        if fork.has_one_arm or not all(_went_both_ways(fork, own, logs) for own in fork.conditions)
    ]


def _forks(file: str) -> Iterator[_Fork]:
    for outer in ast.walk(parsed(file)):
        for _, field in ast.iter_fields(outer):
            block = field if isinstance(field, list) else [field]
            for index, node in enumerate(block):
                if isinstance(node, ast.If | ast.IfExp):
                    yield from _forks_of(file, node, block[index + 1 :])


def _forks_of(file: str, node: ast.If | ast.IfExp, rest: list[ast.AST]) -> Iterator[_Fork]:
    arms: list[ast.AST] = [node.body, node.orelse] if isinstance(node, ast.IfExp) else [*node.body]
    has_one_arm = False
    if isinstance(node, ast.If):
        returns = isinstance(node.body[-1], ast.Return)
        has_one_arm = not node.orelse and not returns
        arms += [*node.orelse, *(rest if returns else ())]
        if not any(map(_has_effect, arms)):
            return
    inner = [own for arm in arms for own in ast.walk(arm) if isinstance(own, Branch)]
    conditions = [own for own in inner if isinstance(own, ast.IfExp) or _has_effect(own)]
    if any(isinstance(own, ast.BoolOp) for own in ast.walk(node.test)):
        conditions.append(node)
    for probe in ast.walk(node.test):
        if isinstance(probe, ast.Call) and (has_one_arm or conditions):
            name = ast.unparse(probe.func)
            if name.endswith(_TRACING_TESTS) or (name in ("isinstance", "type") and probe.args):
                yield _Fork(file, node, probe, conditions, has_one_arm)


def _has_effect(node: ast.AST) -> bool:
    """Whether a statement can change a result, unlike a message, a test that raises, or a copy."""
    match node:
        case ast.If(body=body, orelse=orelse):
            arms = [arm for arm in (body, orelse) if arm and not isinstance(arm[-1], ast.Raise)]
            return any(_has_effect(statement) for arm in arms for statement in arm)
        case ast.For(body=body) | ast.With(body=body):
            return any(map(_has_effect, body))
        case ast.Expr(value=ast.Call(func=ast.Attribute(attr=method))):
            return method.endswith("_")
        case ast.Assign(targets=[target], value=ast.Call(func=ast.Attribute() as method)) if (
            method.attr in _KEEP_VALUES
        ):
            return ast.unparse(target) != ast.unparse(method.value)
        case ast.Assign(targets=[ast.Attribute()]) | ast.AugAssign(target=ast.Attribute()):
            return False  # State has its own test.
    return not isinstance(node, ast.Expr | ast.Assert | ast.Raise | ast.Pass)


def _hides(fork: _Fork, frame: FrameType) -> bool:
    """In a trace that is about to run the test: whether eager mode may do more from here."""
    if not _answers_otherwise(fork, frame):
        return False
    if fork.branch in fork.conditions and not _is_open(fork, frame):
        return False
    return fork.has_one_arm or any(_may_vary(own.test, frame) for own in fork.conditions)


def _answers_otherwise(fork: _Fork, frame: FrameType) -> bool:
    name, operands = ast.unparse(fork.probe.func), fork.probe.args
    if name.endswith(_TRACING_TESTS):
        return True
    value = _value(operands[0], frame)
    if type(value) not in _SYMBOLIC_TYPES:
        return False
    if name == "type":
        return "Sym" not in ast.unparse(fork.branch.test)
    kinds = _value(operands[-1], frame)
    if not isinstance(kinds, type | tuple) and not hasattr(kinds, "__args__"):
        return False
    return isinstance(value, kinds) != issubclass(_SYMBOLIC_TYPES[type(value)], kinds)  # type: ignore[arg-type]


def _is_open(fork: _Fork, frame: FrameType) -> bool:
    """False if a setting decides the test, as in `self.debug and not is_exporting()`."""
    test = fork.branch.test
    if not isinstance(test, ast.BoolOp):
        return True
    decisive = isinstance(test.op, ast.Or)
    settings = [own for own in test.values if fork.probe not in ast.walk(own)]
    return not any(_value(own, frame) is decisive for own in settings if not _may_vary(own, frame))


def _value(node: ast.expr, frame: FrameType) -> object:
    """What an expression of the model's own gives, if evaluating it does nothing else."""
    for call in ast.walk(node):
        if isinstance(call, ast.Call) and not ast.unparse(call.func).endswith((".size", ".numel")):
            return None
    # Python skipped this operand, so only evaluating it can show its value. It is source of the
    # model that is running in this very frame, and never text from an archive.
    try:
        return eval(ast.unparse(node), frame.f_globals, dict(frame.f_locals))
    except Exception:  # noqa: BLE001
        return None


def _may_vary(test: ast.expr, frame: FrameType) -> bool:
    """Whether a test reads a tensor, a dynamic size, or a variable that isn't set yet."""
    code = ast.unparse(test)
    for name in {node.id for node in ast.walk(test) if isinstance(node, ast.Name)}:
        value = frame.f_locals.get(name)
        is_unset = name in frame.f_code.co_varnames and name not in frame.f_locals
        if is_unset or isinstance(value, SYMBOLIC):
            return True
        if isinstance(value, torch.Tensor):
            is_dynamic = any(isinstance(size, SYMBOLIC) for size in value.shape)
            rest = code.replace(f"{name} is not None", "").replace(f"{name} is None", "")
            if mentions(rest, name) or (is_dynamic and name in rest):
                return True
    return False


def _went_both_ways(fork: _Fork, condition: Branch, logs: list[LineLog]) -> bool:
    lines = range(condition.lineno, (condition.test.end_lineno or 0) + 1)
    ways = {
        moment.next
        for log in logs
        for moment in log.in_order
        if moment.place.file == fork.file and moment.place.line in lines
        if moment.next is None or moment.next[1] not in lines
    }
    return len(ways) > 1
