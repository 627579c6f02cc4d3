"""Fixes a dynamic size, or narrows its range."""

import dataclasses
from collections.abc import Mapping

from msgspec import structs

from pt2kit._edit.rebuild import map_graph
from pt2kit._edit.surgery import Surgery, reachable_steps
from pt2kit._errors import InputError
from pt2kit._ir.graph import policy
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.program import Program
from pt2kit._ir.sizes import expressions
from pt2kit._ir.sizes.constraints import Constraints, Sizes
from pt2kit._ir.sizes.symbolic import Expr, Symbol, Term, evaluate, symbols
from pt2kit._ir.spec import Spec

_CHECKS = ("_assert_scalar", "sym_constrain_range", "sym_constrain_range_for_size")
Bounds = tuple[int, int | None]


def tied_symbols(constraints: Constraints, start: set[str]) -> set[str]:
    """The symbols that are settled once these are, since a guard equates them."""
    equations = [
        symbols(guard)
        for guard in map(constraints.over_symbols, constraints.guards)
        if isinstance(guard, Expr) and guard.op == "Equality"
    ]
    known = set(start)
    while more := [own for own in equations if len(own - known) == 1 and own & known]:
        known.update(*more)
    return known


def with_examples(program: Program, sizes: Sizes, pinned: Sizes) -> Program:
    """Every spec with the `pinned` symbols filled in, and with `sizes` as its example."""

    def respecified(spec: Spec) -> Spec:
        spec = spec.at(pinned)
        terms = spec.shape if spec.kind == "tensor" else [spec.value]
        known = (evaluate(term, sizes) for term in terms)
        return structs.replace(spec, example=tuple(None if symbols(n) else n for n in known))

    return dataclasses.replace(program, graph=map_graph(program.graph, lambda n: n, respecified))


def pinned(program: Program, dims: Mapping[tuple[str, int], int]) -> Program:
    constraints = Constraints.of(program)
    sizes = constraints.solve(dims)
    named = {name for key in dims for name in symbols(constraints.term(key))}
    fixed = {name: sizes[name] for name in tied_symbols(constraints, named)}
    ranges = {
        key: bounds
        for key, bounds in program.ranges.items()
        if symbols(expressions.parse(key)).isdisjoint(fixed)
    }
    guards = tuple(
        text
        for text, guard in zip(program.guards, constraints.guards, strict=True)
        if symbols(evaluate(constraints.over_symbols(guard), fixed))
    )
    program = dataclasses.replace(program, ranges=ranges, guards=guards)
    return _folded(with_examples(program, sizes, fixed))


def _folded(program: Program) -> Program:
    """Without the steps that compute or check what is now a known number."""
    flow, surgery = program.flow, Surgery(program)
    steps = list(reachable_steps(program))
    # A branch or loop takes values, and not literals.
    needed = {
        name for step in steps if step.control for name in step.scope.resolve(step.node.operands)
    }

    def is_known(name: str) -> bool:
        return not flow.is_tensor(name) and type(flow.spec(name).value) in (int, float, bool)

    def is_foldable(step: Step) -> bool:
        if step.node.op in _CHECKS:
            return all(map(is_known, step.reads))
        is_arithmetic = step.node.target in policy.SCALAR_FUNCTIONS or step.node.op.startswith(
            "sym_"
        )
        return (
            is_arithmetic and all(map(is_known, step.defines)) and needed.isdisjoint(step.defines)
        )

    for step in reversed(steps):
        if is_foldable(step):
            surgery.drop(step)
            for name in step.defines:
                surgery.redirect(name, flow.spec(name).value)
        elif not needed.isdisjoint(step.defines):
            needed.update(name for name in step.reads if is_known(name))
    return surgery.finish()


def narrowed(program: Program, key: tuple[str, int], bounds: Bounds) -> Program:
    constraints, (low, high) = Constraints.of(program), bounds
    term, place = constraints.term(key), f"{key[0]}:{key[1]}"
    if not isinstance(term, Symbol):
        raise InputError(
            f"can't narrow {place}: it is {term}, which follows from another size",
            "Narrow that one, or give this a fixed size.",
        )
    old_low, old_high = next(
        ((a, b) for own, a, b in constraints.ranges if str(own) == term.name), (None, None)
    )
    is_too_low = old_low is not None and low < old_low > 2
    if is_too_low or (old_high is not None and (high is None or high > old_high)):
        raise InputError(
            f"can't widen {place} beyond {old_low}..{old_high or ''}",
            "The graph holds only what the model does in that range. Export it again.",
        )
    twins = {
        name
        for name in tied_symbols(constraints, {term.name})
        if constraints.example_sizes()[name] == constraints.example_sizes()[term.name]
    }

    def within(text: str, old: tuple[int | None, int | None]) -> tuple[int | None, int | None]:
        own: Term = expressions.parse(text)
        if not symbols(own) or not symbols(own) <= twins:
            return old
        least = evaluate(own, dict.fromkeys(twins, low))
        return least, high and evaluate(own, dict.fromkeys(twins, high))  # type: ignore[return-value]

    ranges = dict.fromkeys(twins, (low, high)) | {
        text: within(text, old) for text, old in program.ranges.items()
    }
    example = int(constraints.example_sizes()[term.name])
    nearest = min(max(example, low, 2), high or max(example, low, 2))
    sizes = constraints.solve({key: nearest})
    return with_examples(dataclasses.replace(program, ranges=ranges), sizes, {})
