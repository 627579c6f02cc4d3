"""An export that doesn't stop at a fault: it notes it, and carries on with what eager mode had.

A failed question about a value gets eager's answer. A failed operator or module gets a stand-in
for eager's result. If nothing of the sort was needed, the program is stock export's own.
"""

import sys
from collections.abc import Callable
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch

from pt2kit._check import failures
from pt2kit._check.advice import Fault
from pt2kit._check.guards import Cut, Guard, SizeSymbols
from pt2kit._check.places import CallId, Place, frames_of, outward
from pt2kit._check.sizes import Size
from pt2kit._check.subject import Inputs, Run, Subject
from pt2kit._check.values import Kept, Sketch
from pt2kit._check.walker import Call, Step, StepKey, Walker
from pt2kit._check.watcher import Memory
from pt2kit._torch import tracing
from pt2kit._torch.containers import flatten, unflatten


class Plan:
    """What every trace of one check shares."""

    def __init__(self, subject: Subject, eager: Run, shapes: Any, sizes: list[Size]) -> None:
        self.subject, self.eager, self.shapes, self.sizes = subject, eager, shapes, sizes
        self.also: dict[Size, set[int]] = {}  # the sizes that more_inputs have
        self.opaque: set[type] = set()  # input and output classes that export can't take apart
        self.on_call: Callable[[CallId], Any] = lambda _: None

    def without_opaque(self, value: Any) -> Any:
        leaves, structure = flatten(value)
        if not any(type(leaf) in self.opaque for leaf in leaves):
            return value
        return unflatten([None if type(v) in self.opaque else v for v in leaves], structure)

    def visible(self, inputs: Inputs) -> Inputs:
        return Inputs(*self.without_opaque((inputs.args, inputs.kwargs)), inputs.when)


class Tracer(Walker):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.subject.model, plan.subject.origin)
        self.plan = plan
        self.faults: list[Fault] = []
        self.guards: list[Guard] = []
        self.other_guards: list[Place] = []
        self.is_faithful = not plan.opaque
        self._operator = ""
        self._is_asking = False
        self._values: dict[Any, Any] = {}  # eager's value for each symbol that stands for data
        self._cuts: dict[Any, Cut | None] = {}
        self._unrecorded: dict[int, tuple[Any, Fault, Any]] = {}
        # After a repair, static sizes stand where dynamic ones should, and cause false alarms.
        self._repaired: set[CallId] = set()
        self._has_leaked = False

    def export(self) -> Any:
        """The program, or the exception that even this export ends in."""
        with self.following():
            return self.plan.subject.export(
                self.plan.visible(self.plan.eager.inputs), self.plan.shapes
            )

    def module_call(self, call: Call, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.plan.on_call(call.id)
        if call.parent:
            return self._surviving(call, run, args, kwargs)
        example = self.plan.eager.inputs
        leaves, structure = flatten((args, {name: kwargs[name] for name in example.kwargs}))
        self._symbols = tracing.Symbols()
        self._sizes = SizeSymbols(self.plan.sizes, leaves, self.plan.also)
        self._values |= self._sizes.example
        if self.plan.opaque:
            with self.aside():
                pairs = zip(leaves, flatten((example.args, example.kwargs))[0], strict=True)
                leaves = [own if type(own) in self.plan.opaque else leaf for leaf, own in pairs]
                args, kwargs = unflatten(leaves, structure)
        with tracing.around_guards(self._question):
            output = self._surviving(call, run, args, kwargs)
            with self.aside():
                return self.plan.without_opaque(self._recorded(output))

    def _surviving(self, call: Call, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            output = run(*args, **kwargs)
        except Exception as error:
            eager = self.plan.eager.calls.get(call.id)
            if eager is None or eager.output is None:
                raise
            if call.id not in self._repaired and not self._has_leaked:
                has_data = len(self._values) > len(self._sizes.example)
                place = self.here(frames_of(error))
                self._note(failures.python_fault(place, error, has_data_symbols=has_data))
            self._repair()
            with self.aside():
                output = eager.output.rebuilt()
        if call.id in self._repaired and self._sizes.lengths:
            with self.aside():
                output = self._made_dynamic(output, (args, kwargs))
                shapes = (getattr(leaf, "shape", (leaf,)) for leaf in flatten(output)[0])
                sizes = {size for shape in shapes for size in shape if type(size) is int}
                self._has_leaked |= not sizes.isdisjoint(self._sizes.lengths)
        return output

    def operator(self, step: Step, key: StepKey, function: Any, args: Any, kwargs: Any) -> Any:
        call = self.plan.eager.calls.get(self.stack[-1].id)
        eager = call.steps.get(key) if call else None
        kept = eager.result if eager else None
        self._operator = step.name
        if self._unrecorded:
            args, kwargs = self._recorded((args, kwargs))
        if step.name == ".data =" and kept and not kept.leaves[0]:
            self._note(Fault("data-assignment", step.place))
            return None
        before = tracing.last_node()
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            if eager and eager.failed:  # The model expects this error, and handles it.
                raise
            fault = failures.operator_fault(step, function, error, _calling_frame())
            if fault.cause != "untraced" or not self._is_blurred():
                self._note(fault)
            self._repair()
            if kept is None:
                raise
            return self._instead(function, args, kwargs, kept, fault)
        if tracing.froze_a_traced_tensor(before):
            self._note(failures.operator_fault(step, function, None, None))
        if kept:
            self._learn(result, kept, step, function, args)
        return result

    def _instead(self, function: Any, args: Any, kwargs: Any, kept: Kept, fault: Fault) -> Any:
        tracing.drop_unfinished_node()
        self._symbols.forget_pending()
        if kept.leaves and isinstance(kept.leaves[0], Memory):
            return kept.leaves[0].address
        return self._made_dynamic(kept.rebuilt(), (args, kwargs))

    def _learn(self, result: Any, kept: Kept, step: Step, function: Any, args: Any) -> None:
        """Pairs what an operator gave while tracing with what it gave in eager mode."""
        for traced, real in zip(flatten(result)[0], kept.leaves, strict=False):
            if isinstance(real, Sketch) and isinstance(traced, torch.Tensor):
                for size, length in zip(traced.shape, real.shape, strict=False):
                    self._bind(size, length)
                if tracing.is_unrecorded(traced) and not any(traced is arg for arg in args):
                    fault = failures.operator_fault(step, function, None, None)
                    source = args[0] if step.name == ".data" else real
                    self._unrecorded[id(traced)] = traced, fault, source
                elif (name := tracing.custom_operator(function)) and not self._is_blurred():
                    self._check_fake(name, traced, real, step)
            else:
                self._bind(traced, real)

    def _check_fake(self, name: str, traced: torch.Tensor, real: Sketch, step: Step) -> None:
        shape = [tracing.example_value(size) for size in traced.shape]
        pairs = zip(shape, real.shape, strict=False)
        is_same = len(shape) == len(real.shape) and all(a in (b, None) for a, b in pairs)
        if not is_same or traced.dtype != real.dtype:
            texts = {"fake": f"{traced.dtype}{shape}", "real": f"{real.dtype}{list(real.shape)}"}
            self._note(Fault("wrong-fake", step.place, None, {"name": name, **texts}))

    def _bind(self, traced: Any, real: Any) -> None:
        expression = tracing.expression_of(traced)
        if expression is None or not isinstance(real, int | float):
            return
        symbol = expression.lhs if isinstance(expression, sympy.Eq) else expression  # u0 == 1
        if symbol.is_Symbol and tracing.example_value(traced) is None:
            self._values[symbol] = (
                sympy.Float(real) if isinstance(real, float) else sympy.Integer(int(real))
            )

    def _recorded(self, value: Any) -> Any:
        """Swaps out tensors that the graph doesn't know. One that is never used does no harm."""
        leaves, structure = flatten(value)
        if not any(id(leaf) in self._unrecorded for leaf in leaves):
            return value
        for index, leaf in enumerate(leaves):
            if id(leaf) in self._unrecorded:
                _, fault, source = self._unrecorded[id(leaf)]
                self._note(fault)
                if isinstance(source, Sketch):
                    self._repair()
                leaves[index] = source.tensor() if isinstance(source, Sketch) else source.detach()
        return unflatten(leaves, structure)

    def _question(self, ask: Callable[[], Any], expression: Any) -> Any:
        if self._is_asking or not hasattr(expression, "free_symbols"):
            return ask()
        self._is_asking = True
        try:
            return self._answer(ask, expression)
        finally:
            self._is_asking = False

    def _answer(self, ask: Callable[[], Any], expression: Any) -> Any:
        if not self._symbols.is_ignoring_guards() and (cut := self._cut(expression)):
            self._note_guard(cut)
            if not cut.stops_export:
                return ask()
            self.is_faithful = False
            if cut.pins:
                self._repair()
            return cut.answer
        guards = self._symbols.guard_count()
        try:
            answer = ask()
        except tracing.NEEDS_DATA as error:
            answer = expression.xreplace(self._values)
            if self.in_operator or getattr(answer, "free_symbols", None):
                raise
            if getattr(answer, "is_Number", False):
                self._note(Fault("number", self.here(), error))
                self._repair()
            else:
                self._note(failures.branch_fault(self.here(), error, sys._getframe()))
        if self._symbols.guard_count() > guards:
            self.other_guards.append(self.here())
        return answer

    def _cut(self, expression: Any) -> Cut | None:
        if expression not in self._cuts:
            cut = self._sizes.cut(expression)
            self._cuts[expression] = (
                cut if cut and not self._symbols.is_settled(expression) else None
            )
        return self._cuts[expression]

    def _note_guard(self, cut: Cut) -> None:
        guard = Guard(cut, self.here(), self._operator if self.in_operator else "")
        if self.in_operator and not self._operator:  # It is our own doing.
            return
        may_be_echo = self._is_blurred() and (
            guard.operator or not cut.answer.is_Number and cut.pins
        )
        if not may_be_echo or any(g.place.at(guard.place.call) == guard.place for g in self.guards):
            self.guards.append(guard)

    def _made_dynamic(self, value: Any, inputs: Any) -> Any:
        """Gives a stand-in the dynamic sizes that the inputs have on the same axes."""
        self._operator = ""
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

    def _note(self, fault: Fault) -> None:
        self.is_faithful = False
        self.faults.append(fault)

    def _repair(self) -> None:
        self.is_faithful = False
        self._repaired.add(self.stack[-1].id)

    def _is_blurred(self) -> bool:
        return self._has_leaked or self.stack[-1].id in self._repaired


def _calling_frame() -> Any:
    """The frame that called the running torch function."""
    frames = (frame for frame, _ in outward(sys._getframe()))
    next(frame for frame in frames if frame.f_code.co_name == "__torch_function__")
    return next(frames)
