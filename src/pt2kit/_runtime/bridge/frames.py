"""Whose code is running: which of an eager model's module calls, and the user's own line, seen
through torch's and other libraries' frames.
"""

import ast
import inspect
import linecache
import os
import sys
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType

import torch
from msgspec import Struct
from torch import nn

import pt2kit
from pt2kit._ir.select.addresses import Address
from pt2kit._torch.containers import Args, Kwargs
from pt2kit._torch.tracing import around_module_calls

CallId = tuple[str, int]  # A module's path, and how many calls of it came before.
Frame = tuple[FrameType, int]
ROOT: CallId = ("", 0)

_OURS = os.path.dirname(pt2kit.__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_GENERATED = (
    "<frozen",
    "<generated>",
    "<eval_with_key>",
    "<lambdifygenerated",
    "<__array_function",
)


class Place(Struct, frozen=True):
    call: CallId
    file: str
    line: int

    def at(self, call: CallId) -> "Place":
        return Place(call, self.file, self.line)


def address(call: CallId) -> str:
    return str(Address("module", *call))


@cache
def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


@cache
def is_plumbing(file: str) -> bool:
    """Whether the file is Python's, torch's or ours, and so never holds the line to change."""
    if file == "<string>":  # That is `python -c`, or else a dataclass's generated methods.
        return sys.argv[:1] != ["-c"]
    if is_installed(file) and not file.startswith((_OURS, _TORCH)):
        return any(f"{os.sep}{name}{os.sep}" in file for name in ("numpy", "sympy", "click"))
    return file.startswith((_OURS, _TORCH, _STANDARD, *_GENERATED))


def file_of(frame: FrameType) -> str:
    """Generated code has the same file name as `python -c`, but isn't in the main module."""
    file = frame.f_code.co_filename
    if file == "<string>" and frame.f_globals.get("__name__") != "__main__":
        return "<generated>"
    return file


def outward(frame: FrameType | None, stop: FrameType | None = None) -> Iterator[Frame]:
    while frame is not None and frame is not stop:
        yield frame, frame.f_lineno
        frame = frame.f_back


def frames_of(error: BaseException) -> list[Frame]:
    """The frames that the error passed through, innermost first."""
    frames, entry = [], error.__traceback__
    while entry is not None:
        frames.append((entry.tb_frame, entry.tb_lineno))
        entry = entry.tb_next
    return frames[::-1]


def causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def is_own(frame: FrameType, module: object) -> bool:
    """Whether the frame is the user's, or from the same package as the module's class."""
    file = file_of(frame)
    if is_plumbing(file) or not is_installed(file):
        return not is_plumbing(file)
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package == type(module).__module__.partition(".")[0]


def own_frame(frames: Iterable[Frame], module: object) -> Frame | None:
    """The innermost frame that the module's author wrote, or else the outermost of a library."""
    library = None
    for frame, line in frames:
        if is_own(frame, module):
            return frame, line
        if not is_plumbing(file_of(frame)):
            library = frame, line
    return library


def definition(function: object, call: CallId) -> Place | None:
    """The `def` line of a function that the user can edit."""
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    if code is None or is_plumbing(code.co_filename):
        return None
    try:
        lines, first = inspect.getsourcelines(code)
    except OSError:
        return Place(call, code.co_filename, code.co_firstlineno)
    decorators = next((i for i, text in enumerate(lines) if text.lstrip().startswith("def ")), 0)
    return Place(call, code.co_filename, first + decorators)


def caller() -> Place:
    """The user's line that called into pt2kit."""
    files = ((file_of(frame), line) for frame, line in outward(sys._getframe()))
    return Place(ROOT, *next((pair for pair in files if not is_plumbing(pair[0])), ("", 0)))


def parsed(file: str) -> ast.Module:
    """A new tree of the file's source. It is empty if there is no source to read."""
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return ast.Module([], [])


class CallFollower:
    """Sends each call of the model and of its submodules through `around`, hooks and all.

    Nothing is attached to the model, so a failure or an interrupt leaves nothing on it.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.reached: set[str] = set()
        self.open_calls: list[CallId] = []
        self.in_operator = False  # A module that an operator calls is part of that operator.
        self._counts: Counter[str] = Counter()
        # Export wraps a shared module in a proxy, which has the same __dict__.
        self._modules: dict[int, tuple[str, nn.Module]] = {
            id(vars(module)): (path, module) for path, module in model.named_modules()
        }

    def around(
        self,
        call: CallId,
        module: nn.Module,
        run: Callable[..., object],
        args: Args,
        kwargs: Kwargs,
    ) -> object:
        """Make one call, by `run(*args, **kwargs)`, and return its result."""
        return run(*args, **kwargs)

    @contextmanager
    def following(self) -> Iterator[None]:
        with around_module_calls(self._follow):
            yield

    def path_of(self, module: object) -> str | None:
        """The module's path, if it is part of the model."""
        if not isinstance(module, nn.Module) or id(vars(module)) not in self._modules:
            return None
        return self._modules[id(vars(module))][0]

    def _follow(
        self, original: Callable[..., object], module: torch.nn.Module, args: Args, kwargs: Kwargs
    ) -> object:
        path, own = self._modules.get(id(vars(module)), (None, module))
        if path is not None:
            self.reached.add(path)
        if path is None or self.in_operator or (path and not self.open_calls):
            return original(module, *args, **kwargs)
        call = (path, self._counts[path])
        self._counts[path] += 1
        self.open_calls.append(call)
        try:
            return self.around(call, own, lambda *a, **k: original(module, *a, **k), args, kwargs)
        finally:
            self.open_calls.pop()
