"""Follows one run of a model, eager or traced: which call is running, and at which line."""

import copy
import sys
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from msgspec import Struct
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from pt2kit._export.eager.values import Kept, fingerprint, is_dense, keep
from pt2kit._runtime.bridge import frames as places
from pt2kit._runtime.bridge.frames import CallFollower, CallId, Frame, Place, frames_of
from pt2kit._torch.containers import Args, Kwargs, flatten

if TYPE_CHECKING:
    from _typeshed import TraceFunction

StepKey = tuple[str, int, str, int]  # file, line, operator, and how often that came before
# These read a tensor's layout, and never its values.
_QUERIES = frozenset(
    "__get__ __len__ __hash__ size dim ndimension numel nelement stride is_contiguous "
    "is_floating_point is_complex element_size storage_offset get_device".split()
)
_SMALL = 1 << 16  # elements
_TO_PYTHON = ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__")
_FIRST_OPERAND_ONLY = ("to", "type_as", "expand_as", "view_as", "reshape_as")


class SeenStep:
    """One torch function that a call ran. `given` is the Python data that went into it."""

    def __init__(self, place: Place, name: str) -> None:
        self.place, self.name = place, name
        self.given: Any = None
        self.result: Kept | None = None
        self.failed = self.has_generator = False


class SeenCall:
    """One call of a module. `site` is the user's line that made it."""

    def __init__(
        self, id: CallId, module: torch.nn.Module, parent: "SeenCall | None", site: Place
    ) -> None:
        self.id, self.module, self.parent, self.site = id, module, parent, site
        self.steps: dict[StepKey, SeenStep] = {}
        self.children: list[SeenCall] = []
        self.inputs: Kept | None = None
        self.output: Kept | None = None
        self.frame: FrameType | None = None
        self._counts: Counter[tuple[str, int, str]] = Counter()

    def add(self, step: SeenStep) -> StepKey:
        key = (step.place.file, step.place.line, step.name)
        numbered = (*key, self._counts[key])
        self._counts[key] += 1
        self.steps[numbered] = step
        return numbered

    @property
    def place(self) -> Place:
        """Where to point when no single line is known."""
        return places.definition(self.module.forward, self.id) or self.site


class Walker(CallFollower, TorchFunctionMode, ABC):
    """Subclasses say what happens around a module call, and around a torch function."""

    def __init__(self, model: torch.nn.Module, origin: Place) -> None:
        super().__init__(model)
        self.origin = origin
        self.calls: dict[CallId, SeenCall] = {}
        self.stack: list[SeenCall] = []
        self.arguments: Any = None  # the model's own, as they are now
        self.around_call: Callable[[SeenCall], Any] | None = None

    @abstractmethod
    def module_call(
        self, call: SeenCall, run: Callable[..., object], args: Args, kwargs: Kwargs
    ) -> object: ...

    @abstractmethod
    def operator(
        self,
        step: SeenStep,
        key: StepKey,
        function: Callable[..., object],
        args: Args,
        kwargs: Kwargs,
    ) -> object: ...

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Torch functions that we call ourselves are not the model's steps."""
        before, self.in_operator = self.in_operator, True
        try:
            yield
        finally:
            self.in_operator = before

    def here(self, frames: Iterable[Frame] | None = None) -> Place:
        """The user's line that is running, or the one among `frames`."""
        call = self.stack[-1]
        frames = places.outward(sys._getframe(1), call.frame) if frames is None else frames
        found = places.own_frame(frames, call.module)
        if found is None:
            return call.site
        return Place(self._owner(found[0], call), found[0].f_code.co_filename, found[1])

    def _owner(self, start: FrameType, call: SeenCall) -> CallId:
        """A method of a submodule that is called directly, with no hook, is still its own."""
        for frame, _ in places.outward(start, call.frame):
            if frame.f_code.co_varnames[:1] == ("self",):
                path = self.path_of(frame.f_locals.get("self"))
                if path is not None:
                    self.reached.add(path)
                    return call.id if path == call.id[0] else (path, 0)
        return call.id

    def around(
        self,
        call: CallId,
        module: torch.nn.Module,
        run: Callable[..., object],
        args: Args,
        kwargs: Kwargs,
    ) -> object:
        parent = self.stack[-1] if self.stack else None
        site = self.here().at(call) if parent else self.origin
        seen = self.calls[call] = SeenCall(call, module, parent, site)
        if parent:
            parent.children.append(seen)

        def framed(*args: object, **kwargs: object) -> object:
            seen.frame = sys._getframe()
            with self.around_call(seen) if self.around_call else nullcontext():
                return run(*args, **kwargs)

        self.stack.append(seen)
        try:
            if parent:
                return self.module_call(seen, framed, args, kwargs)
            self.arguments = args, kwargs
            with self:  # Entered here, it lies above export's own modes and sees their failures.
                return self.module_call(seen, framed, args, kwargs)
        finally:
            self.stack.pop()
            seen.frame = None

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        name = _name(func)
        if self.in_operator or name in _QUERIES:
            return func(*args, **(kwargs or {}))
        step = SeenStep(self.here(), name)
        with self.aside():
            return self.operator(step, self.stack[-1].add(step), func, args, kwargs or {})


def _name(function: object) -> str:
    name: str = getattr(function, "__name__", type(function).__name__)
    if name in ("__get__", "__set__"):
        attribute = getattr(getattr(function, "__self__", None), "__name__", "")
        if name == "__set__":
            return f".{attribute} ="
        return f".{attribute}" if attribute in ("data", "grad") else name
    return name


Note = Callable[[FrameType, Any], Any]


class Moment(Struct):
    """Just after the line at `place`: which line comes `next`, and what was noted."""

    place: Place
    next: tuple[str, int] | None
    note: Any


class LineLog:
    """Give `attach` a walker. `note(frame, returned)` is called after every line."""

    def __init__(self, wanted: Collection[CallId] | None = None, note: Note | None = None) -> None:
        self.moments: dict[CallId, list[Moment]] = defaultdict(list)
        self.in_order: list[Moment] = []
        self._wanted, self._note = wanted, note

    def attach(self, walker: Walker) -> None:
        self.walker = walker
        walker.around_call = self._during

    def changes(self) -> list[Moment]:
        """The moments whose note differs from the one before."""
        pairs = zip(self.in_order, self.in_order[1:], strict=False)
        return [after for before, after in pairs if before.note != after.note]

    @contextmanager
    def _during(self, call: SeenCall) -> Iterator[None]:
        before = sys.gettrace()
        sys.settrace(self._enter if self._wanted is None or call.id in self._wanted else None)
        try:
            yield
        finally:
            sys.settrace(before)

    def _enter(self, frame: FrameType, *_: object) -> "TraceFunction | None":
        """A trace function: in the model's own frames, log a moment as each line finishes."""
        walker = self.walker
        call = walker.stack[-1]
        if walker.in_operator or not places.is_own(frame, call.module):
            return None
        last = frame.f_lineno

        def follow(frame: FrameType, event: str, returned: object) -> "TraceFunction":
            nonlocal last
            if event in ("line", "return"):
                place = walker.here(
                    chain([(frame, last)], places.outward(frame.f_back, call.frame))
                )
                with walker.aside():
                    note = self._note(frame, returned) if self._note else None
                last = frame.f_lineno
                after = (frame.f_code.co_filename, last) if event == "line" else None
                self.moments[call.id].append(Moment(place, after, note))
                self.in_order.append(self.moments[call.id][-1])
            return follow

        return follow


def parting(one: LineLog, other: LineLog, call: CallId) -> Place | None:
    """The line after which two runs of a call first went different ways, or noted other things."""
    for a, b in zip(one.moments[call], other.moments[call], strict=False):
        if a.place != b.place:  # One of them entered a function that the other didn't.
            return None
        if (a.next, a.note) != (b.next, b.note):
            return a.place
    return None


def parting_step(one: SeenCall, other: SeenCall | None, *, by_data: bool = False) -> Place | None:
    """The first operator or child call that only one of two runs of a call made.

    With `by_data`, also the first operator that was given other Python values.
    """
    if other is None:
        return None
    for key, step in one.steps.items():
        if key not in other.steps or (by_data and step.given != other.steps[key].given):
            return step.place
    extra = [step.place for key, step in other.steps.items() if key not in one.steps]
    if extra:
        return extra[0]
    ours, theirs = ([(c.id[0], c.site.line) for c in call.children] for call in (one, other))
    return one.place if ours != theirs else None


class Recorder(Walker):
    """`failure` is the deepest place at which the run raised, if it did.

    `from_data` has the tensors that the inputs' values flowed into, and `data_reads` the places at
    which Python read one.
    """

    def __init__(self, model: torch.nn.Module, origin: Place) -> None:
        super().__init__(model, origin)
        self.failure: Place | None = None
        self.from_data = WeakIdKeyDictionary()
        self.data_reads: dict[Place, None] = {}
        self._error: BaseException | None = None
        self._known = WeakIdKeyDictionary()
        self._made([*model.parameters(), *model.buffers()])

    def module_call(
        self, call: SeenCall, run: Callable[..., object], args: Args, kwargs: Kwargs
    ) -> object:
        with self.aside():
            call.inputs = keep((args, kwargs))
            if call.parent is None:
                self._made((args, kwargs), is_data=True)
        try:
            output = run(*args, **kwargs)
        except Exception as error:
            if error is not self._error:
                self._error, self.failure = error, self.here(frames_of(error))
            raise
        with self.aside():
            call.output = keep(output)
        return output

    def operator(
        self,
        step: SeenStep,
        key: StepKey,
        function: Callable[..., object],
        args: Any,
        kwargs: Kwargs,
    ) -> object:
        operands = flatten((args, kwargs))[0]
        outside = [_content(v) for v in operands if self._is_from_outside(v)]
        step.has_generator = any(isinstance(v, torch.Generator) for v in operands)
        step.given = (fingerprint((args, kwargs), 5), outside)
        is_idle = step.name == ".data =" and _is_equal(*args)
        step.failed = True
        result = function(*args, **kwargs)
        step.failed = False
        if step.name == "data_ptr":  # The address will be stale, so keep the memory behind it.
            step.result = keep(StorageCopy(args[0]))
        else:
            step.result = keep(is_idle if step.name == ".data =" else result)
        is_data = any(is_dense(v) and v in self.from_data for v in _read(step.name, operands))
        if is_data and step.name in _TO_PYTHON:
            self.data_reads[step.place] = None
        self._made(result, is_data=is_data)
        return result

    def _made(self, value: object, *, is_data: bool = False) -> None:
        for leaf in filter(is_dense, flatten(value)[0]):
            self._known[leaf] = True
            if is_data:
                self.from_data[leaf] = True

    def _is_from_outside(self, value: object) -> bool:
        return is_dense(value) and value not in self._known


class StorageCopy:
    """A copy of a tensor's storage, for foreign code to work on."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = copy.deepcopy(tensor.detach())
        self.address = self._tensor.data_ptr()


def _read(name: str, operands: list[object]) -> list[object]:
    """The operands whose values a function reads, and not just their shape or dtype."""
    if name.endswith("_like") or name.startswith("new_"):
        return []
    return operands[:1] if name in _FIRST_OPERAND_ONLY else operands


def _content(tensor: torch.Tensor) -> object:
    if tensor.is_meta:
        return None
    return fingerprint(tensor.detach().flatten()[:_SMALL].cpu().to(torch.complex128).numpy())


def _is_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dtype == b.dtype and a.device == b.device and torch.equal(a, b)
