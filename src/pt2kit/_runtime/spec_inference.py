"""Infers every spec of an edited program again, in one fake run with symbolic sizes."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from msgspec import structs

from pt2kit._edit.rebuild import map_operands
from pt2kit._errors import RunError
from pt2kit._ir.graph.flow import Scope, Step
from pt2kit._ir.graph.nodes import Graph, Node, Subgraph
from pt2kit._ir.program import Program
from pt2kit._ir.sizes import expressions
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.sizes.symbolic import Symbol, Term, evaluate, leaves, substitute, symbols
from pt2kit._ir.spec import Spec, is_inexact
from pt2kit._runtime.batch.batch_axes import step_text
from pt2kit._runtime.executor.plan import Builder, Options, Probes, compile_plan
from pt2kit._runtime.executor.runner import Runner
from pt2kit._runtime.probes.observed_specs import SYMBOLIC_KINDS, fake_weights
from pt2kit._runtime.tensors import choose_device, retarget, spec_of, torch_constant
from pt2kit._torch import fake as torch_symbols


def with_inferred_specs(program: Program) -> Program:
    """Only the inputs' and the weights' specs are believed.

    Raises RunError at the first node that doesn't fit its operands, or that fixes a dynamic size.
    """
    found = _Inference(program).run()
    return dataclasses.replace(program, graph=_with_specs(program.flow.root, found))


def _with_specs(scope: Scope, found: dict[str, Spec]) -> Graph:
    def with_bodies(step: Step) -> Node:
        bodies = iter(step.bodies)
        return map_operands(
            step.node,
            lambda leaf: (
                Subgraph(leaf.name, _with_specs(next(bodies), found))
                if type(leaf) is Subgraph
                else leaf
            ),
        )

    nodes = tuple(with_bodies(step) if step.bodies else step.node for step in scope.steps)
    specs = {name: found[value] for name, value in scope.names.items() if value in found}
    return structs.replace(scope.graph, nodes=nodes, specs={**scope.graph.specs, **specs})


def _terms(spec: Spec) -> list[Term]:
    return [*spec.shape, *spec.stride, spec.storage_offset, spec.value]


class _Inference:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._constraints = Constraints.of(program)
        self._examples = self._constraints.example_sizes()
        self._device = choose_device(program, None)
        self._sizes: dict[str, Any] = {}  # torch's, by our names for them
        self._ours: dict[str, Term] = {}  # the reverse, with the sizes that depend on data too
        self._found: dict[str, Spec] = {}

    def run(self) -> dict[str, Spec]:
        program, probes = self._program, Probes()
        for step in program.flow.steps:
            probes.after[step.index].append(partial(self._watch, step, step.defines))
        for name, scope in program.flow.parameters.items():
            if scope.step and name in program.flow.values:
                probes.entering[scope].append(partial(self._watch, scope.step, [name]))
        options = Options(self._device, fake=True)
        plan = compile_plan(program, options, probes)
        with torch.inference_mode(False), torch_symbols.symbolic_run() as mode:
            self._make_sizes(mode)
            state = fake_weights(program, self._device)
            inputs = [self._stand_in(spec) for spec in self._constraints.specs]
            Runner(program, plan, options, state=state).run(inputs)
        inputs_specs = {
            name: program.flow.spec(name)
            for name, value in program.flow.values.items()
            if value.step is None and value.scope.parent is None
        }
        return inputs_specs | self._found

    def _make_sizes(self, mode: object) -> None:
        ranges = {str(term): (low, high) for term, low, high in self._constraints.ranges}
        for _, _, term in self._constraints.dims:
            for symbol in leaves(term):
                if (name := str(symbol)) not in self._sizes:
                    low, high = ranges.get(name, (None, None))
                    size = torch_symbols.new_size(mode, name, int(self._examples[name]), low, high)
                    self._sizes[name], self._ours[str(size)] = size, symbol

    def _stand_in(self, spec: Spec) -> object:
        if spec.kind != "tensor":
            return evaluate(spec.value, self._sizes)
        tensor = torch.empty_strided(
            [evaluate(size, self._sizes) for size in spec.shape],  # type: ignore[misc]
            [evaluate(step, self._sizes) for step in spec.stride],  # type: ignore[misc]
            dtype=torch_constant(spec.dtype),
            device=retarget(spec.device, self._program.home_device, self._device),
        )
        return tensor.requires_grad_(spec.requires_grad and is_inexact(spec.dtype))

    def _watch(self, step: Step, names: Sequence[str], builder: Builder) -> None:
        builder.call(partial(self._see, step, names), [builder.slot(name) for name in names])

    def _see(self, step: Step, names: Sequence[str], *values: object) -> None:
        for name, size in self._sizes.items():
            if torch_symbols.is_settled(size):
                raise RunError(
                    f"{step_text(self._program, step)} works only if {self._place(name)} is {size}"
                )
        for name, value in zip(names, values, strict=True):
            if isinstance(value, torch.Tensor | int | float) or type(value) in SYMBOLIC_KINDS:
                self._found.setdefault(name, self._spec(self._program.flow.spec(name), value))

    def _place(self, symbol: str) -> str:
        constraints = self._constraints
        position, axis, _ = next(dim for dim in constraints.dims if symbol in symbols(dim[2]))
        return f"{constraints.names[position]}:{axis}"

    def _spec(self, old: Spec, value: object) -> Spec:
        if isinstance(value, torch.Tensor):
            new = spec_of(value)
            is_home = value.device.type == self._device.type and old.dtype == ""
            new = structs.replace(new, device=self._program.home_device if is_home else old.device)
        else:
            new = Spec(kind=SYMBOLIC_KINDS.get(type(value), type(value).__name__), value=value)
        from_data = {name for term in _terms(old) for name in symbols(term)} - self._sizes.keys()
        if from_data and len(old.shape) == len(new.shape):
            # The file's ranges and checks know such a size by its old name.
            for before, now in zip(_terms(old), _terms(new), strict=False):
                if type(now) in SYMBOLIC_KINDS and str(now).isidentifier():
                    self._ours.setdefault(str(now), before)
            return structs.replace(old, dtype=new.dtype, requires_grad=new.requires_grad)
        if new.kind != "tensor":
            term = self._term(value)
            return structs.replace(new, value=term, example=(self._example(term),))
        shape = tuple(map(self._term, new.shape))
        return structs.replace(
            new,
            shape=shape,
            stride=tuple(map(self._term, new.stride)),
            storage_offset=self._term(new.storage_offset),
            example=tuple(map(self._example, shape)),
        )

    def _term(self, number: object) -> Any:
        if type(number) not in SYMBOLIC_KINDS:
            return number
        return substitute(expressions.parse(torch_symbols.formula(number)), self._our_symbol)

    def _our_symbol(self, symbol: Symbol) -> Term:
        if symbol.name not in self._ours:
            taken = self._program.memo("symbols", self._old_symbols) | set(
                map(str, self._ours.values())
            )
            stem = symbol.name.rstrip("0123456789")
            name = next(f"{stem}{n}" for n in range(len(taken) + 1) if f"{stem}{n}" not in taken)
            self._ours[symbol.name] = Symbol(name, symbol.assumptions)
        return self._ours[symbol.name]

    def _old_symbols(self) -> set[str]:
        specs = (spec for graph in self._program.graph.walk() for spec in graph.specs.values())
        return {name for spec in specs for term in _terms(spec) for name in symbols(term)}

    def _example(self, term: Term) -> "Term | None":
        known = evaluate(term, self._examples)
        return None if symbols(known) else known
