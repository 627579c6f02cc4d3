"""The module calls at which a program departs from its model."""

import re
from collections import Counter
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from pt2kit._bridge.from_exported import from_exported
from pt2kit._check.subject import Inputs, Subject
from pt2kit._compare.search import compare_sides
from pt2kit._compare.sides.eager import EagerSide
from pt2kit._compare.sides.program import ProgramSide
from pt2kit._eager.places import ROOT, CallId, address
from pt2kit._eager.values import comparable, difference, leaf_difference
from pt2kit._errors import Error
from pt2kit._ir.program import Program
from pt2kit._observe.capture import capture
from pt2kit._observe.metrics import Tolerance
from pt2kit._torch.containers import flatten, unflatten

_PROGRAMS: WeakKeyDictionary[Any, Program] = WeakKeyDictionary()


def _program(exported: Any) -> Program:
    if exported not in _PROGRAMS:
        _PROGRAMS[exported] = from_exported(exported)
    return _PROGRAMS[exported]


def first_culprit(subject: Subject, exported: Any, inputs: Inputs) -> CallId | None:
    """What `pt2kit.compare` blames. It pairs every output of a call, but names only one call."""
    subject.reset()
    try:
        sides = EagerSide(subject.model), ProgramSide(_program(exported), None, False)
        culprit = compare_sides(*sides, [inputs.copied()], Tolerance()).culprit
    except Error:
        return None
    finally:
        subject.reset()
    match = re.fullmatch(r"([^%#]*?)(?:@(\d+))?(?:#\w+)?", culprit or "%")
    return (match[1], int(match[2] or 0)) if match else None


def departures(subject: Subject, exported: Any, inputs: Inputs, visible: Inputs) -> list[CallId]:
    """Every call whose own code makes a difference, in order. Empty if that can't be told.

    Wherever a tensor crosses a module's border and differs, the model gets the program's, so
    that the next difference is again a first one. Only a call's first tensor is followed.
    """
    subject.reset()
    try:
        trace = capture(_program(exported), *visible.copied(), select=["**#*", "**#in*"])
    except Error:
        return []
    borders: dict[tuple[str, bool], list[torch.Tensor]] = {}
    for name, tensor in trace.activations.items():
        call, _, port = name.partition("#")
        if isinstance(tensor, torch.Tensor):
            borders.setdefault((call, port.startswith("in")), []).append(tensor)
    found: list[CallId] = []
    stack: list[CallId] = []
    counts: Counter[str] = Counter()

    def crossing(value: Any, is_input: bool) -> Any:
        leaves, structure = flatten(value)
        index = next((i for i, v in enumerate(leaves) if isinstance(v, torch.Tensor)), None)
        theirs = borders.get((address(stack[-1]), is_input), [])
        if index is None or not theirs:
            return None
        ours = leaves[index].detach()
        alike = [t for t in theirs if t.dtype == ours.dtype and t.shape == ours.shape]
        if not alike and (is_input or len(leaves) > 1):  # The file doesn't say which is which.
            return None
        if any(not leaf_difference(ours, tensor) for tensor in alike):
            return None
        found.append(stack[-2 if is_input else -1])
        leaves[index] = (alike or theirs)[0].clone()
        return unflatten(leaves, structure)

    def before(path: str, _: Any, args: Any) -> Any:
        stack.append((path, counts[path]))
        counts[path] += 1
        return crossing(args, True) if path else None

    def after(_: Any, __: Any, output: Any) -> Any:
        try:
            return crossing(output, False) if stack[-1] != ROOT else None
        finally:
            stack.pop()

    subject.reset()
    for path, module in subject.model.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(partial(before, path), prepend=True)
            module.register_forward_hook(after, always_call=True)
    args, kwargs = inputs.copied()
    try:
        with subject.running():
            output = subject.model(*args, **kwargs)
    except Exception:  # noqa: BLE001
        return list(dict.fromkeys(found))
    finally:
        subject.reset()  # That removes the hooks too.
    if difference(comparable(output), comparable(trace.output)):
        found.append(ROOT)
    return list(dict.fromkeys(found))
