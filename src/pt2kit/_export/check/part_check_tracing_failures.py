"""Names the cause of something that went wrong while tracing."""

import linecache
import re
from typing import Any

from pt2kit._export.check.advice import Fault
from pt2kit._runtime.bridge.frames import Place
from pt2kit._runtime.bridge.frames import causes
from pt2kit._runtime.bridge.frames import file_of
from pt2kit._runtime.bridge.frames import frames_of
from pt2kit._runtime.bridge.frames import is_plumbing
from pt2kit._export.eager.walker import SeenStep
from pt2kit._torch import tracing

_BY_FUNCTION = {
    name: cause
    for cause, names in {
        "branch": "__bool__ is_nonzero equal allclose __contains__",
        "number": "__int__ __float__ __index__ __complex__ item tolist",
        "format": "__format__",
        "numpy": "numpy __array__",
        "pointer": "data_ptr const_data_ptr __dlpack__ untyped_storage storage __reduce_ex__",
        "data": ".data",
        "autograd": "grad backward .grad",
    }.items()
    for name in names.split()
}


def operator_fault(step: SeenStep, function: Any, error: Exception | None, caller: Any) -> Fault:
    """`error` is None for an operator that ran, but left no node. `caller` is a frame."""
    custom = tracing.custom_operator(function)
    cause = _BY_FUNCTION.get(step.name, "untraced")
    details = {"name": custom or step.name}
    if cause == "branch":
        return branch_fault(step.place, error, caller)
    if cause == "number":
        return number_fault(step.place, error, caller)
    if cause == "untraced" and error is not None:
        if _is(error, tracing.NEEDS_DATA) and not custom:
            cause = "loop" if caller.f_code.co_name == "__iter__" else "size"
        elif custom or _is(error, tracing.NO_FAKE_KERNEL):
            cause = "no-fake"
        elif _mentions_symbol(error):
            cause = "symbolic-size"
        elif isinstance(error, TypeError) and "FakeTensor" in str(error):
            cause = "size"
        elif step.name in ("tensor", "as_tensor", "new_tensor"):
            cause = "tensor-list"
    return Fault(cause, step.place, error, details)


def number_fault(place: Place, error: Exception | None, frame: Any) -> Fault:
    """A library's function that counts for itself can often be told the number."""
    entry = None
    while frame is not None and frame.f_code.co_filename != place.file:
        entry = entry if is_plumbing(file_of(frame)) else frame
        frame = frame.f_back
    if entry is not None and frame is not None:
        code = entry.f_code
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if unset := [f"{name}=" for name in names if entry.f_locals.get(name, 0) is None]:
            details = {"function": code.co_name, "unset": " or ".join(unset)}
            return Fault("library-number", place, error, details)
    return Fault("number", place, error)


def about_length(fault: Fault) -> Fault:
    """The same fault, where the number in question is a tensor's size and none of its values."""
    if fault.cause == "branch":
        return Fault("size-test", fault.place, fault.exception)
    has_len = re.search(r"\blen\(", linecache.getline(fault.place.file, fault.place.line))
    return Fault("length", fault.place, fault.exception) if has_len else fault


def branch_fault(place: Place, error: Exception | None, frame: Any) -> Fault:
    """A test inside one of torch's own modules or classes can't be rewritten, only avoided."""
    while frame is not None and is_plumbing(file_of(frame)):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(("torch.distributions", "torch.nn.modules.", "torch.nn.utils")):
            name = f"{module}.{frame.f_code.co_name}"
            return Fault("library-branch", place, error, {"function": name})
        frame = frame.f_back
    return Fault("branch", place, error)


def python_fault(place: Place, error: Exception, *, has_data_symbols: bool) -> Fault:
    """For an error that no operator raised, or that eager mode has no step to match."""
    if _is(error, tracing.NEEDS_DATA):
        is_truth = any(frame.f_code.co_name == "guard_bool" for frame, _ in frames_of(error))
        return Fault("branch" if is_truth else "number", place, error)
    if _mentions_symbol(error):
        is_data = has_data_symbols or "SymFloat" in str(error)
        return Fault("number" if is_data else "symbolic-size", place, error)
    return Fault("error", place, error)


def _is(error: BaseException, kinds: tuple[type[BaseException], ...]) -> bool:
    return any(isinstance(cause, kinds) for cause in causes(error))


def _mentions_symbol(error: BaseException) -> bool:
    return any(word in str(error) for word in ("SymInt", "SymFloat", "symbolic sizes"))
