"""Which module calls each step was made in."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from pt2kit._ir.graph.flow import Scope, Step
from pt2kit._ir.graph.nodes import Node
from pt2kit._ir.program import Program

MAX_DEPTH = 200
_PLACEHOLDER = "_empty_nn_module_stack_from_metadata_hook"
_TRACER_ROOT = re.compile(r"^_export_root(\.|$)")
_STRING = r"'(?:[^'\\]|\\.)+'" + r'|"(?:[^"\\]|\\.)+"'
_SUBSCRIPT = re.compile(rf", ({_STRING})\)|\[({_STRING}|[^]'\"]+)\]")
_MODULES_SUBSCRIPT = re.compile(rf"(?:^|\.)_modules\[({_STRING})\]")


class Frame(NamedTuple):
    """A module call. `number` is the file's own number for it, and `tag` also tells calls apart."""

    path: str
    class_name: str
    number: int = 0
    tag: object = None
    guessed: bool = False


Stack = tuple[Frame, ...]


def step_stacks(program: Program) -> list[Stack | None]:
    """Each step's calls, outermost first and without the root. None where nothing is recorded."""
    numbered = program.origin.schema >= (8, 0)
    guesser = _Guesser(program)
    stacks: list[Stack | None] = []
    for step in program.flow.steps:
        stack = node_stack(step.node)
        if stack and "\\" in stack[-1].path:
            stack = tuple(_as_listed(program, frame) for frame in stack)
        if step.control and step.control.kind == "block":
            stack = None  # A block carries the stack of its first node or of its caller.
        elif stack == () and "quantize_per_" in step.node.target:
            stack = None  # A quantiser puts its nodes in the root, wherever they lie.
        elif step.scope.parent:
            stack = _within(step.scope, stack) if stack is not None else guesser.stack(step)
        if stack and not numbered:
            stack = _tagged(stack, step.node)
        stacks.append(stack)
    return stacks


def stack_down_to(text: str, depth: int) -> str:
    """A node's recorded stack, less the calls that are deeper than `depth`."""
    kept = []
    for entry in _entries(text):
        depth -= _frame(entry) is not None
        if depth >= 0:
            kept.append(entry)
    return ";".join(kept)


def node_stack(node: Node) -> Stack | None:
    return _parse(node.metadata.get("nn_module_stack", ""))


@lru_cache(maxsize=8192)
def _parse(text: str) -> Stack | None:
    if not text or text.startswith(_PLACEHOLDER):
        return None
    frames = map(_frame, _entries(text))
    return tuple(frame for frame in frames if frame is not None)


def _entries(text: str) -> list[str]:
    """The `key,path,class` entries. A path may hold the semicolon that parts them."""
    entries, pending = [], ""
    for piece in text.split(";")[:MAX_DEPTH]:
        pending += piece
        if pending.count(",") >= 2:
            entries.append(pending)
            pending = ""
        else:
            pending += ";"
    return entries


@lru_cache(maxsize=8192)
def _frame(entry: str) -> Frame | None:
    fields = entry.split(",")
    if len(fields) > 3:
        # The path has commas, and so has the key if it repeats the path.
        half = (len(fields) - 1) // 2
        repeats = len(fields) % 2 and fields[0].endswith(fields[half])
        size = half if repeats else 1
        fields = [",".join(fields[:size]), ",".join(fields[size:-1]), fields[-1]]
    if len(fields) != 3:
        return None
    key, path, class_name = fields
    path = _plain_path(path)
    if not path or path == _PLACEHOLDER:
        return None
    _, at, count = key.rpartition("@")
    repeated = at and count.isdecimal() and len(count) < 9 and not path.endswith(f"@{count}")
    return Frame(path, class_name, int(count) if repeated else 0)


def _plain_path(path: str) -> str:
    """Strict export may leave a path as the source that reached it: `getattr(L['fn'], '0').a`.

    It does so too for a key with quotes or brackets: `heads._modules["it's"]`.
    """
    if path.startswith(("L['", "getattr(")):
        path = _SUBSCRIPT.sub(_as_segment, re.sub(r"^(getattr\()+", "", path))
        path = re.sub(r"^L\.(self|fn)", "_export_root", path).replace("._modules.", ".")
    else:
        path = _MODULES_SUBSCRIPT.sub(_as_segment, path).removeprefix(".")
    return _TRACER_ROOT.sub("", path)


def _as_segment(found: re.Match[str]) -> str:
    key = next(group for group in found.groups() if group)
    return "." + (_unescaped(key[1:-1]) if key[0] in "'\"" else key)


def _unescaped(text: str) -> str:
    """The string that `repr` spelt so."""
    try:
        return text.encode("latin-1", "backslashreplace").decode("unicode_escape")
    except (UnicodeDecodeError, DeprecationWarning):
        return text


def _as_listed(program: Program, frame: Frame) -> Frame:
    """Strict export leaves the escapes of `repr` in a key that has a backslash or a newline."""
    path = _unescaped(frame.path)
    is_escaped = frame.path not in program.modules and path in program.modules
    return frame._replace(path=path) if is_escaped else frame


def _outer_stack(scope: Scope) -> Stack:
    """The calls around the nearest branch or loop that records any."""
    for outer in scope.lineage():
        if outer.node and outer.kind != "block" and (stack := node_stack(outer.node)):
            return stack
    return ()


def _within(scope: Scope, stack: Stack) -> Stack:
    outer = _outer_stack(scope)
    around = {frame.path for frame in outer}
    return outer + tuple(frame for frame in stack if frame.path not in around)


def _tagged(stack: Stack, node: Node) -> Stack:
    """Before calls were numbered, only a torch.nn module's source name set them apart."""
    name, _, class_name = node.metadata.get("source_fn_stack", "").split(";")[-1].partition(",")
    last = stack[-1]
    return (*stack[:-1], last._replace(tag=name)) if class_name == last.class_name else stack


class _Guesser:
    """Non-strict export records no modules inside `cond` and loops, but weights reveal some.

    A step that reads a module's weights is put in a call of that module.
    """

    def __init__(self, program: Program) -> None:
        self._owners = {
            value: name.rpartition(".")[0] for value, name in program.weight_inputs.items()
        }
        self._previous: tuple[Scope, str, set[str], int] | None = None

    def stack(self, step: Step) -> Stack | None:
        if step.scope.runs_once:
            return None
        outer = _outer_stack(step.scope)
        weights = {name for name in step.reads if name in self._owners}
        owners = {self._owners[name] for name in weights}
        path = owners.pop() if len(owners) == 1 else ""
        if not path or any(frame.path == path for frame in outer):
            self._previous = None
            return outer
        if weights == set(step.reads):
            self._owners.update(dict.fromkeys(step.defines, path))
        scope, last_path, seen, start = self._previous or (None, "", set(), 0)
        if scope is not step.scope or last_path != path or seen & weights:
            seen, start = set(), step.index
        self._previous = (step.scope, path, seen | weights, start)
        return (*outer, Frame(path, "", tag=start, guessed=True))
