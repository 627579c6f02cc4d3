"""Part of a program as a program of its own."""

import dataclasses
from collections.abc import Sequence

from msgspec import Struct, structs

from pt2kit._edit.rebuild import Rebuild
from pt2kit._errors import InputError, listing
from pt2kit._ir.allocation import paused_collection
from pt2kit._ir.calls.boundary import inputs_of, outputs_of, weight_derived
from pt2kit._ir.calls.call_tree import Call
from pt2kit._ir.graph import policy
from pt2kit._ir.graph.aliasing import needed_steps
from pt2kit._ir.graph.flow import Scope, Step
from pt2kit._ir.graph.nodes import Graph, Ref
from pt2kit._ir.graph.validate import validate_edit
from pt2kit._ir.program import Binding, Origin, Program
from pt2kit._ir.select.addresses import value_address
from pt2kit._ir.select.selection import Target, defined_at
from pt2kit._ir.sizes import expressions
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.sizes.symbolic import InputProperty, Symbol, Term, substitute, symbols, to_python
from pt2kit._ir.tree import LEAF, dict_of, tuple_of
from pt2kit._ir.weights import MUTATION_ROLES, WEIGHT_ROLES, Role


class Part(Struct):
    """A program without sample inputs, and where its inputs lie in the parent."""

    program: Program
    inputs: tuple[Target, ...]


def extract_call(program: Program, call: Call) -> Part:
    returned = outputs_of(program, call).values
    if not returned:
        raise InputError(f"the module {call.address!r} returns no tensor")
    entry = call.entry.index - 1
    taken = dict.fromkeys(inputs_of(program, call).values)
    given = [Target(value_address(value), value, entry, "input", call) for value in taken]
    given = [target for target in given if target.value not in weight_derived(program)]
    return cut(program, {step.index for step in call.steps}, given, returned, call)


@paused_collection()
def extract_between(program: Program, starts: Sequence[Target], ends: Sequence[Target]) -> Part:
    for target in (*starts, *ends):
        if target.kind == "fused":
            raise InputError(f"{target.address!r} is not a value of the graph", "Expose it first.")
    given = {target.value: target for target in starts}
    wanted = [(target.value, target.time) for target in ends]
    times = {value: target.time for value, target in given.items()}
    steps = needed_steps(program.flow, program.calls.memory, wanted, times, scalars=False)
    read = {name for index in steps for name in program.flow.steps[index].reads}
    if idle := [t.address for value, t in given.items() if value not in read]:
        raise InputError(
            f"nothing between the addresses reads {listing(idle)}", "Check their order."
        )
    return cut(program, steps, list(given.values()), [target.value for target in ends])


@paused_collection()
def cut(
    program: Program,
    steps: set[int],
    given: Sequence[Target],
    returned: Sequence[str],
    call: Call | None = None,
) -> Part:
    """The steps as a program. What they read becomes an input, after those that are given."""
    flow = program.flow
    root = _outermost([flow.steps[index] for index in steps]) if steps else flow.root
    rebuild, steps = Rebuild(program, root), set(steps)
    inputs = {target.value: target for target in given}
    weights: dict[str, None] = {}
    own = [
        flow.steps[index] for index in sorted(steps) if _runs_in(flow.steps[index].scope) is root
    ]
    made = {name for step in own for name in step.defines}
    outside = [
        name for name in (*(n for step in own for n in _reads(step)), *returned) if name not in made
    ]
    for value in (
        value for value in outside if flow.is_tensor(value) and value not in weight_derived(program)
    ):
        inputs.setdefault(value, _as_seen(program, value, call, min(steps, default=0)))
    sizes = _sizes(program, inputs)
    pending = [value for value in reversed(outside) if value not in inputs]
    while pending:
        value = pending.pop()
        maker, spec = flow.values[value].step, flow.spec(value)
        if value in made or value in inputs:
            continue
        made.add(value)
        if value in program.weight_inputs:
            weights[value] = None
        elif spec.kind == "int" and spec.value in sizes:
            tensor, axis = sizes[spec.value]
            rebuild.add(
                -1,
                "aten.sym_size.int",
                {"self": rebuild.ref(tensor), "dim": axis},
                rebuild.ref(value),
            )
        elif (
            maker
            and _runs_in(maker.scope) is root
            and (value in weight_derived(program) or maker.node.target in policy.SCALAR_FUNCTIONS)
        ):
            steps.add(maker.index)
            pending += _reads(maker)
        else:
            inputs[value] = _as_seen(program, value, call, min(steps, default=0))
    return Part(
        _assembled(program, rebuild, steps, list(weights), list(inputs), returned, call),
        tuple(inputs.values()),
    )


def _reads(step: Step) -> tuple[str, ...]:
    """All that a node is handed, also what its subgraphs ignore. A block is opened up instead."""
    is_block = step.control and step.control.kind == "block"
    return () if is_block else step.scope.resolve(step.node.operands)


def _runs_in(scope: Scope) -> Scope:
    return next(outer for outer in scope.lineage() if outer.kind != "block")


def _outermost(steps: list[Step]) -> Scope:
    return _runs_in(max(steps, key=lambda step: step.index).scope)


def _as_seen(program: Program, value: str, call: Call | None, first: int) -> Target:
    if call:
        return Target(value_address(value), value, call.entry.index - 1, "input", call)
    earlier = [index for index in program.calls.memory.writers(value) if index < first]
    return Target(value_address(value), value, max([defined_at(program, value), *earlier]))


def _sizes(
    program: Program, inputs: Sequence[str] | dict[str, Target]
) -> dict[Term, tuple[str, int]]:
    shapes = ((value, program.flow.spec(value).shape) for value in reversed(list(inputs)))
    return {size: (value, axis) for value, shape in shapes for axis, size in enumerate(shape)}


def _assembled(
    program: Program,
    rebuild: Rebuild,
    steps: set[int],
    weights: list[str],
    inputs: list[str],
    returned: Sequence[str],
    call: Call | None,
) -> Program:
    """A program of the given steps, with only the weights, mutations and guards that they need.

    `weights`, `inputs` and `returned` name values of the flow. Its inputs are all positional.
    """
    flow = program.flow
    names = _weight_names(program, weights, call)
    # Stock torch wants parameters first, then buffers, then constants.
    weights.sort(
        key=lambda value: (
            WEIGHT_ROLES.index((w := program.weights[names[value]]).role),
            not w.persistent,
        )
    )
    mutations = [
        (binding, flow.root.names[value.name])
        for binding, value in zip(program.output_bindings, program.graph.outputs, strict=True)
        if binding.role in MUTATION_ROLES and binding.target in names.values()
        if defined_at(program, flow.root.names[value.name]) in steps
    ]
    arguments = [rebuild.ref(value) for value in inputs]
    results = [rebuild.ref(value) for value in (*(value for _, value in mutations), *returned)]
    graph = rebuild.graph([*map(rebuild.ref, weights), *arguments], results, steps)
    paths = {c.path for index in steps for c in program.calls.owners[index].lineage()}
    return validate_edit(
        dataclasses.replace(
            program,
            graph=graph,
            input_bindings=(
                *(Binding(program.weights[names[value]].role, names[value]) for value in weights),
                *(Binding(Role.USER_INPUT, ref.name) for ref in arguments),
            ),
            output_bindings=(
                *(b for b, _ in mutations),
                *[Binding(Role.USER_OUTPUT)] * len(returned),
            ),
            weights={name: program.weights[name] for name in names.values()},
            in_tree=tuple_of(tuple_of(*[LEAF] * len(inputs)), dict_of({})),
            out_tree=LEAF if len(returned) == 1 else tuple_of(*[LEAF] * len(returned)),
            argument_names=tuple(ref.name for ref in arguments),
            output_names={},
            ranges=_ranges(program, graph),
            guards=_guards(program, {rebuild.ref(value): value for value in inputs}),
            modules={path: None for path in program.modules if path in paths},
            read_samples=lambda: None,
            origin=_undescribed(program.origin),
        )
    )


def _undescribed(origin: Origin) -> Origin:
    """The model's description doesn't fit a part of it. The user's own extra files stay."""
    ours = {name for name in origin.extras if name.startswith("extra/pt2kit-")}
    return structs.replace(
        origin,
        extras={name: data for name, data in origin.extras.items() if name not in ours},
        metadata={key: value for key, value in origin.metadata.items() if value not in ours},
    )


def _weight_names(program: Program, values: Sequence[str], call: Call | None) -> dict[str, str]:
    """Each value's weight. Of a tied weight's names, the one that belongs to the module."""
    inside = {
        weight.identity: name
        for name, weight in reversed(list(program.weights.items()))
        if call and name.startswith(call.path + ".")
    }
    names = {value: program.weight_inputs[value] for value in values}
    return {v: inside.get(program.weights[name].identity, name) for v, name in names.items()}


def _ranges(program: Program, graph: Graph) -> dict[str, tuple[int | None, int | None]]:
    specs = (spec for inner in graph.walk() for spec in inner.specs.values())
    used = {
        name for spec in set(specs) for term in (*spec.shape, spec.value) for name in symbols(term)
    }
    return {
        key: bounds
        for key, bounds in program.ranges.items()
        if symbols(expressions.parse(key)) <= used
    }


def _guards(program: Program, inputs: dict[Ref, str]) -> tuple[str, ...]:
    """The parent's guards, as far as the new inputs have the sizes that they speak of."""
    constraints = Constraints.of(program)
    names = {value: ref.name for ref, value in inputs.items()}
    axes = {
        size.name: InputProperty((names[value],), "size", axis)
        for size, (value, axis) in _sizes(program, list(names)).items()
        if isinstance(size, Symbol)
    }
    terms = (constraints.over_symbols(guard) for guard in constraints.guards)
    return tuple(
        to_python(substitute(term, lambda leaf: axes[leaf.name]))
        for term in terms
        if symbols(term) and symbols(term) <= axes.keys()
    )
