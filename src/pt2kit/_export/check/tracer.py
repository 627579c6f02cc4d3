"""An export that doesn't stop at a fault: it notes it, and carries on with what eager mode had.

A failed question about a value gets eager's answer. A failed operator or module gets a stand-in
for eager's result. If nothing of the sort was needed, the program is stock export's own.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from pt2kit._export.check import guard_answers as failures
from pt2kit._export.check.advice import Fault
from pt2kit._export.check.case import Case
from pt2kit._export.check.guard_answers import Questions
from pt2kit._export.check.guards import Guard, SizeSymbols
from pt2kit._export.eager.values import Kept, Sketch
from pt2kit._export.eager.walker import SeenCall, SeenStep, StepKey, StorageCopy, Walker
from pt2kit._runtime.bridge.frames import CallId, frames_of, outward
from pt2kit._torch import tracing
from pt2kit._torch.containers import Args, Kwargs, flatten, unflatten


class Tracer(Walker):
    """`is_faithful` stays true while the trace is exactly what stock export would make."""

    def __init__(self, case: Case) -> None:
        super().__init__(case.subject.model, case.subject.origin)
        self.case = case
        self.faults: list[Fault] = []
        self.is_faithful = not case.opaque
        self.running = ""  # the model's operator that is being traced
        self.repaired: set[CallId] = set()
        self.questions: Questions | None = None
        self._has_leaked = False  # A static size came out of a repaired call.
        self._unrecorded: dict[int, tuple[Any, Fault, Any]] = {}

    @property
    def guards(self) -> list[Guard]:
        return self.questions.guards if self.questions else []

    def export(self) -> torch.export.ExportedProgram | Exception:
        """The program, or the exception that even this export ends in."""
        case = self.case
        self._hidden = case.eager.inputs.copied()  # Export is given None for the opaque ones.
        with self.following():
            return case.subject.export(case.visible(case.eager.inputs), case.shapes)

    def note(self, fault: Fault) -> None:
        self.is_faithful = False
        self.faults.append(fault)

    def repair(self) -> None:
        self.is_faithful = False
        self.repaired.add(self.stack[-1].id)

    def is_blurred(self) -> bool:
        """After a repair, static sizes stand where dynamic ones should, and cause false alarms."""
        return self._has_leaked or self.stack[-1].id in self.repaired

    def module_call(
        self, call: SeenCall, run: Callable[..., object], args: Args, kwargs: Kwargs
    ) -> object:
        case = self.case
        case.on_call(call.id)
        if call.parent:
            return self._surviving(call, run, args, kwargs)
        example = case.eager.inputs
        leaves, structure = flatten((args, {name: kwargs[name] for name in example.kwargs}))
        also = {size: case.given_lengths(size) for size in case.sizes}
        self.questions = self._questions = Questions(self, SizeSymbols(leaves, also))
        if case.opaque:
            pairs = zip(leaves, flatten(self._hidden)[0], strict=True)
            leaves = [own if type(own) in case.opaque else leaf for leaf, own in pairs]
            args, kwargs = unflatten(leaves, structure)
        with tracing.around_guards(self._questions.answer):
            output = self._surviving(call, run, args, kwargs)
            with self.aside():
                return case.without_opaque(self._recorded(output))

    def _surviving(
        self, call: SeenCall, run: Callable[..., object], args: Args, kwargs: Kwargs
    ) -> object:
        """Trace a call. If it raises, note the fault and go on with what it returned in eager mode.

        A stand-in has static sizes. They are made dynamic again where possible, and any that stays
        equal to a dynamic length makes later errors suspect: see `is_blurred`.
        """
        try:
            output = run(*args, **kwargs)
        except Exception as error:
            eager = self.case.eager.calls.get(call.id)
            if eager is None or eager.output is None:
                raise
            place, has_data = self.here(frames_of(error)), self._questions.has_data_symbols
            fault = failures.python_fault(place, error, has_data_symbols=has_data)
            # An error of no known cause after a stand-in is most likely the stand-in's doing.
            if not self.is_blurred() and not (fault.cause == "error" and self.repaired):
                self.note(fault)
            self.repair()
            with self.aside():
                output = eager.output.rebuilt()
        lengths = self._questions.sizes.lengths
        if call.id in self.repaired and lengths:
            with self.aside():
                output = _made_dynamic(output, (args, kwargs))
                shapes = (getattr(leaf, "shape", (leaf,)) for leaf in flatten(output)[0])
                static = {size for shape in shapes for size in shape if type(size) is int}
                self._has_leaked |= not static.isdisjoint(lengths)
        return output

    def operator(
        self,
        step: SeenStep,
        key: StepKey,
        function: Callable[..., object],
        args: Args,
        kwargs: Kwargs,
    ) -> object:
        """Trace one operator. If that fails, note the fault and go on with its eager result.

        If it succeeds, its new nodes are credited to the model's line, for later stages to name.
        """
        call = self.case.eager.calls.get(self.stack[-1].id)
        eager = call.steps.get(key) if call else None
        kept = eager.result if eager else None
        if self._unrecorded:
            args, kwargs = self._recorded((args, kwargs))
        if step.name == ".data =" and kept and not kept.leaves[0]:
            self.note(Fault("data-assignment", step.place))
            return None
        before, self.running = tracing.last_node(), step.name
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            self.running = ""
            if eager and eager.failed:  # The model expects this error, and handles it.
                raise
            fault = failures.operator_fault(step, function, error, _calling_frame())
            if fault.cause != "untraced" or not self.is_blurred():
                self.note(fault)
            if fault.kind != "data-dependent-branch":  # An answer leaves nothing static behind.
                self.repair()
            if kept is None:
                raise
            return self._instead(kept, (args, kwargs))
        self.running = ""
        for node in tracing.nodes_after(before):
            self.case.nodes[node.name] = step.place
            if tracing.thaw(node):
                self.note(failures.operator_fault(step, function, None, None))
                self.repair()
        if kept:
            self._learn(result, kept, step, function, args)
        return result

    def _instead(self, kept: Kept, operands: object) -> object:
        tracing.drop_unfinished_node()
        self._questions.symbols.forget_pending()
        for operand in flatten(operands)[0]:
            tracing.use(operand)  # A comparison can only see a tensor that some node uses.
        if kept.leaves and isinstance(kept.leaves[0], StorageCopy):
            return kept.leaves[0].address
        return _made_dynamic(kept.rebuilt(), operands)

    def _learn(
        self,
        result: object,
        kept: Kept,
        step: SeenStep,
        function: Callable[..., object],
        args: Args,
    ) -> None:
        """Pairs what an operator gave while tracing with what it gave in eager mode."""
        for traced, real in zip(flatten(result)[0], kept.leaves, strict=False):
            if not isinstance(real, Sketch) or not isinstance(traced, torch.Tensor):
                self._questions.bind(traced, real)
                continue
            for size, length in zip(traced.shape, real.shape, strict=False):
                self._questions.bind(size, length, is_length=True)
            if tracing.is_unrecorded(traced) and not any(traced is arg for arg in args):
                fault = failures.operator_fault(step, function, None, None)
                source = args[0] if step.name == ".data" else real
                self._unrecorded[id(traced)] = traced, fault, source
            elif (name := tracing.custom_operator(function)) and not self.is_blurred():
                self._check_fake(name, traced, real, step)

    def _check_fake(self, name: str, traced: torch.Tensor, real: Sketch, step: SeenStep) -> None:
        shape = [tracing.example_value(size) for size in traced.shape]
        pairs = zip(shape, real.shape, strict=False)
        is_same = len(shape) == len(real.shape) and all(a in (b, None) for a, b in pairs)
        if not is_same or traced.dtype != real.dtype:
            texts = {"fake": f"{traced.dtype}{shape}", "real": f"{real.dtype}{list(real.shape)}"}
            self.note(Fault("wrong-fake", step.place, None, {"name": name, **texts}))

    def _recorded(self, value: object) -> Any:
        """Swaps out tensors that the graph doesn't know. One that is never used does no harm."""
        leaves, structure = flatten(value)
        if not any(id(leaf) in self._unrecorded for leaf in leaves):
            return value
        for index, leaf in enumerate(leaves):
            if id(leaf) in self._unrecorded:
                _, fault, source = self._unrecorded[id(leaf)]
                self.note(fault)
                self.repair()
                leaves[index] = source.tensor() if isinstance(source, Sketch) else source.detach()
        return unflatten(leaves, structure)


def _made_dynamic(value: object, inputs: object) -> object:
    """Gives a stand-in the dynamic sizes that the inputs have on the same axes."""
    shapes = [leaf.shape for leaf in flatten(inputs)[0] if isinstance(leaf, torch.Tensor)]
    dynamic = {
        (axis, tracing.example_value(size)): size
        for shape in shapes
        for axis, size in enumerate(shape)
        if isinstance(size, torch.SymInt)
    }
    leaves, structure = flatten(value)
    for index, leaf in enumerate(leaves):
        for axis, size in enumerate(leaf.shape if isinstance(leaf, torch.Tensor) else ()):
            if type(size) is int and size and (axis, size) in dynamic:
                rows = torch.arange(dynamic[axis, size], device=leaf.device) % size
                leaves[index] = leaves[index].index_select(axis, rows)
    return unflatten(leaves, structure) if dynamic else value


def _calling_frame() -> FrameType:
    """The frame that called the running torch function."""
    frames = (frame for frame, _ in outward(sys._getframe()))
    next(frame for frame in frames if frame.f_code.co_name == "__torch_function__")
    return next(frames)
