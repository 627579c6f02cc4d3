"""Traces the user's function on the operands of what it replaces."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from msgspec import Struct, structs

from pt2kit._errors import Error, InputError, first_line
from pt2kit._ir.graph.nodes import Device, Operand, Ref, TorchEnum, map_leaves, refs
from pt2kit._ir.graph.state import is_training
from pt2kit._ir.program import Program
from pt2kit._ir.select.selection import Target
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.sizes.symbolic import Expr, Symbol, Term, substitute, symbols
from pt2kit._ir.weights import Weight
from pt2kit._judge.judge import Judge
from pt2kit._judge.sides.eager import EagerSide
from pt2kit._judge.sides.program import ProgramSide
from pt2kit._judge.trial_sets import trial_set
from pt2kit._notices import quiet_logs
from pt2kit._report.text.comparison import reasons
from pt2kit._runtime.axes.links import Links
from pt2kit._runtime.bridge.from_exported import from_exported
from pt2kit._runtime.containers import Inputs
from pt2kit._runtime.probes.capture import values_at
from pt2kit._runtime.seeded_inputs import example_inputs
from pt2kit._runtime.tensors import torch_constant, weight_of
from pt2kit._torch.pytree import tree_leaves

Order = list[int]  # a tensor's axes, from the outermost in memory to the innermost
Operands = Mapping[str | int, Operand]  # by position or by keyword


class TracedFunction(Struct):
    """The function as a program, and the values that its inputs stand for."""

    program: Program
    values: list[str]


class _Caller(torch.nn.Module):
    """Takes the values flat, and calls the function with them in their places among literals."""

    def __init__(
        self, function: Callable[..., object], operands: Operands, orders: Sequence[Order]
    ) -> None:
        super().__init__()
        self.function = function
        self._operands = operands
        self._orders = orders

    def forward(self, *values: object) -> tuple[object, ...]:
        given = iter(values)

        def real(leaf: Operand) -> object:
            if type(leaf) is Ref:
                return next(given)
            if type(leaf) is TorchEnum:
                return torch_constant(leaf.name)
            return torch.device(leaf.name) if type(leaf) is Device else leaf

        filled = {key: map_leaves(operand, real) for key, operand in self._operands.items()}
        args, kwargs = _split(filled)
        results = [leaf for leaf in tree_leaves(self.function(*args, **kwargs)) if leaf is not None]
        return (*map(_laid_out, results, self._orders), *results[len(self._orders) :])


def _laid_out(result: object, order: Order) -> object:
    """As the tensor that it replaces was, since later views count on that."""
    if not isinstance(result, torch.Tensor) or result.dim() != len(order):
        return result
    if order == sorted(order):
        return result.contiguous()
    return result.permute(order).contiguous().permute([order.index(axis) for axis in sorted(order)])


def _split(operands: Operands) -> tuple[list[object], dict[str, object]]:
    args = [value for key, value in operands.items() if isinstance(key, int)]
    return args, {key: value for key, value in operands.items() if isinstance(key, str)}


class Replacement:
    """Sites whose operands have equal specs share one trace."""

    def __init__(self, program: Program, function: Callable[..., object]) -> None:
        if not callable(function):
            raise InputError(
                f"the replacement must be a function or a module, not {function!r:.60}"
            )
        self._program = program
        self._function = function
        self._links = Links(program)
        self._known: dict[str, Program] = {}
        self._copies: dict[object, Any] = {}

    def traced(
        self, address: str, operands: Operands, results: Sequence[str], time: int
    ) -> TracedFunction:
        """`results` are the values that the function's results take the place of.

        It is called after the step `time`.
        """
        strides = (self._links.spec(name).strides for name in results)
        orders = [sorted(range(len(own)), key=lambda axis, own=own: -own[axis]) for own in strides]  # type: ignore[misc]
        operands = self._taken(address, operands)
        values = [ref.name for ref in refs(operands.values())]
        spec = self._program.flow.spec
        key = repr(map_leaves(dict(operands), lambda v: spec(v.name) if type(v) is Ref else v))
        if (key := f"{key}{orders}") not in self._known:
            caller = _Caller(self._function, operands, orders)
            with self._in_programs_mode():
                self._known[key] = traced = self._trace(address, caller, values)
                if traced.user_outputs:
                    self._require_same(address, caller, traced, values, time)
        return TracedFunction(self._known[key], values)

    def _taken(self, address: str, operands: Operands) -> Operands:
        """All the operands if the function takes them, and else just those that are no literals."""
        function = self._function
        try:
            signature = inspect.signature(getattr(function, "forward", function))
        except ValueError:  # One of torch's own functions.
            return operands
        args, kwargs = _split(operands)
        for own in (operands, {key: v for key, v in operands.items() if refs([v])}):
            args, kwargs = _split(own)
            try:
                signature.bind(*args, **kwargs)
            except TypeError:
                continue
            return own
        parts = []
        for key, value in operands.items():
            shown = self._program.flow.spec(value.name) if type(value) is Ref else value
            parts.append(f"{key}={shown}" if isinstance(key, str) else str(shown))
        described = ", ".join(parts)
        raise InputError(
            f"the replacement can't be called as {address!r} is", f"It must take ({described})."
        )

    def _trace(self, address: str, caller: _Caller, values: list[str]) -> Program:
        examples: list[Any] = []
        dynamic: list[Any] = []
        for value in values:
            spec, example = self._program.flow.spec(value), self._links.spec(value)
            if spec.kind == "tensor":
                examples.append(torch.empty(example.sizes, dtype=torch_constant(spec.dtype)))
                free = (axis for axis, size in enumerate(spec.shape) if symbols(size))
                dynamic.append(dict.fromkeys(free, torch.export.Dim.AUTO) or None)
            else:
                examples.append(2 if symbols(example.value) else example.value)
                dynamic.append(torch.export.Dim.AUTO if symbols(spec.value) else None)
        try:
            with quiet_logs():
                exported = torch.export.export(
                    caller, tuple(examples), dynamic_shapes=(tuple(dynamic),) if values else None
                )
        except Error:
            raise
        except Exception as error:
            raise InputError(
                f"the replacement for {address!r} can't be traced: {first_line(error)}",
                "`pt2 check` says why a module won't export.",
            ) from error
        traced = from_exported(exported)
        self._require_any_size(address, traced, values)
        return dataclasses.replace(
            traced, weights={name: self._copy(weight) for name, weight in traced.weights.items()}
        )

    def _require_same(
        self, address: str, caller: _Caller, traced: Program, values: list[str], time: int
    ) -> None:
        """The function itself is the reference, on the operands that the samples give it.

        Export takes a dynamic size to be at least 2, and bakes in whatever Python decides.
        """
        program = self._program
        makers = {value: program.flow.values[value].step for value in values}
        targets = [
            Target(v, v, max(time, step.index if step else -1)) for v, step in makers.items()
        ]
        seen = values_at(program, targets, example_inputs(program))
        ranges = {str(term): (low, high) for term, low, high in Constraints.of(program).ranges}
        allowed = dict(traced.ranges)
        for position, axis, own in Constraints.of(traced).dims:
            spec = program.flow.spec(values[position])
            size = spec.shape[axis] if spec.kind == "tensor" else spec.value
            if isinstance(own, Symbol) and str(size) in ranges:
                allowed[own.name] = ranges[str(size)]
        judge = Judge(EagerSide(caller), ProgramSide(dataclasses.replace(traced, ranges=allowed)))
        verdict = judge.verdict(
            trial_set(judge, Inputs(tuple(seen[value] for value in values), {}))
        )
        if verdict.comparable and not verdict.ok:
            where = f" {verdict.failed_on}" if verdict.failed_on else ""
            raise InputError(
                f"the replacement for {address!r} and its trace differ{where}. {reasons(verdict)}",
                "A trace can't follow a branch on a size of 1, or state that is kept in Python. "
                "`pt2 check` names the line.",
            )

    @contextmanager
    def _in_programs_mode(self) -> Iterator[None]:
        """A new module starts in training mode, which a program in eval mode must not bake in.

        The hook also reaches the modules that a plain function calls.
        """
        training: set[torch.nn.Module] = set()

        def switch(module: object, *_: object) -> None:
            if isinstance(module, torch.nn.Module) and not is_training(self._program):
                for part in module.modules():
                    if part.training:
                        training.add(part)
                        part.training = False

        switch(getattr(self._function, "__self__", self._function))
        hook = torch.nn.modules.module.register_module_forward_pre_hook(switch)
        try:
            yield
        finally:
            hook.remove()
            for module in training:
                module.training = True

    def _copy(self, weight: Weight) -> Weight:
        """A program never changes, though the user's module may."""
        if not weight.is_plain:
            return weight
        if weight.identity not in self._copies:
            self._copies[weight.identity] = weight_of(weight.tensor())
        copy = self._copies[weight.identity]
        spec = structs.replace(
            copy.spec, requires_grad=weight.spec.requires_grad, device=self._program.home_device
        )
        return structs.replace(weight, spec=spec, storage=copy.storage)

    def _require_any_size(self, address: str, traced: Program, values: list[str]) -> None:
        """The trace must hold for every size that the program allows."""
        constraints, ours = Constraints.of(traced), Constraints.of(self._program)
        specs = [self._program.flow.spec(value) for value in values]
        terms: dict[str, Term] = {}
        limits = []
        for position, axis, own in constraints.dims:
            spec = specs[position]
            size = spec.shape[axis] if spec.kind == "tensor" else spec.value
            if isinstance(own, Symbol):
                terms.setdefault(own.name, size)
            if symbols(size) and not symbols(own):
                limits.append(f"{size} == {own}")
        allowed = {str(term): (low or 0, high) for term, low, high in ours.ranges}
        for term, low, high in constraints.ranges:
            if str(term) in terms:
                least, most = allowed.get(str(terms[str(term)]), (0, None))
                if max(least, 2) < (low or 0) or (
                    high is not None and (most is None or most > high)
                ):
                    limits.append(f"{terms[str(term)]} in {low}..{high or ''}")
        for guard in map(constraints.over_symbols, constraints.guards):
            guard = substitute(guard, lambda leaf: terms.get(str(leaf), leaf))
            if guard is not True and not _goes_without_saying(guard):
                limits.append(str(guard))
        if limits:
            raise InputError(
                f"the replacement for {address!r} holds only if {' and '.join(limits)}, but the "
                "program's sizes are dynamic",
                "Don't branch on a size or turn it into an int, or pin it first with resize.",
            )


def _goes_without_saying(guard: Term) -> bool:
    """That a size equals itself, or isn't 1, as export assumes of every dynamic size."""
    if not isinstance(guard, Expr):
        return False
    if guard.op == "Equality":
        return str(guard.args[0]) == str(guard.args[1])
    return guard.op == "Unequality" and guard.args[1] in (0, 1)
