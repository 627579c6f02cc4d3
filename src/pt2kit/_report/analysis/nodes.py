"""The steps that selectors pick, described for the user's own analyses."""

from pt2kit._errors import NotFoundError
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import (
    Device,
    Operand,
    Operator,
    Ref,
    Subgraph,
    TorchEnum,
    map_leaves,
    refs,
)
from pt2kit._ir.graph.source import source_line
from pt2kit._ir.program import Program
from pt2kit._ir.select import selection
from pt2kit._ir.select.addresses import value_address
from pt2kit._ir.select.selection import Selectors
from pt2kit._ir.select.selector import Selector, parse_selector
from pt2kit._report.results.summary import NodeInfo, NodeValue


def selected_nodes(
    program: Program, select: Selectors | None, skip: Selectors
) -> tuple[NodeInfo, ...]:
    steps = program.flow.steps
    picked = set(range(len(steps))) if select is None else _indices(program, select)
    kept = sorted(picked - _indices(program, skip))
    return tuple(_described(program, steps[index]) for index in kept)


def _indices(program: Program, selectors: Selectors) -> set[int]:
    texts = selection.as_tuple(selectors)
    return {step.index for text in texts for step in _steps(program, parse_selector(text))}


def _steps(program: Program, selector: Selector) -> list[Step]:
    """All inside a call, all that read an input or a weight, or else those that make a value."""
    flow = program.flow
    if selector.kind == "op":
        return _operator_steps(program, selector)
    if selector.kind in selection.CALL_KINDS and "#" not in selector.text.replace("\\#", ""):
        return [step for call in selection.select_calls(program, selector) for step in call.steps]
    values = [target.value for target in selection.select(program, selector.text)]
    if selector.kind in ("input", "weight"):
        return [step for value in values for step in flow.users[value]]
    return [step for value in values if (step := flow.values[value].step)]


def _operator_steps(program: Program, selector: Selector) -> list[Step]:
    """Selectors pick values, so nodes that define none, such as assertions, are matched here."""
    flow = program.flow
    found = []
    for step in flow.steps:
        op, target = step.node.op, step.node.target
        spellings = (op, op.strip("_"), target, f"{target.partition('.')[0]}.{op}")
        if not step.defines and any(map(selector.matches, spellings)):
            found.append(step)
    try:
        return found + [flow.steps[t.time] for t in selection.select(program, selector.text)]
    except NotFoundError:
        if not found:
            raise
        return found


def _described(program: Program, step: Step) -> NodeInfo:
    node, call = step.node, program.calls.owners[step.index]

    def public(operand: Operand) -> object:
        match operand:
            case Ref():
                return _value(program, step, operand)
            case TorchEnum(_, name) | Device(name) | Operator(name) | Subgraph(name):
                return name
        return operand

    place = source_line(node)
    return NodeInfo(
        name=step.scope.prefix + node.name if node.name else step.name,
        operator=node.target,
        module=call.path,
        call=call.address,
        inputs=tuple(_value(program, step, ref) for ref in refs(node.operands)),
        outputs=tuple(_value(program, step, ref) for ref in refs(node.results)),
        arguments={
            argument.name or str(position): map_leaves(argument.value, public)
            for position, argument in enumerate(node.arguments)
        },
        source=str(place or ""),
        file=place.file if place else "",
        line=place.line if place else 0,
    )


def _value(program: Program, step: Step, ref: Ref) -> NodeValue:
    """It has the flow's name, so a value is named alike inside and outside a subgraph."""
    name = step.scope.names.get(ref.name, step.scope.prefix + ref.name)
    # The flow has one name for tied weights, but the node's own says which of them it reads.
    weights = program.weight_inputs
    weight = weights.get(step.scope.prefix + ref.name) or weights.get(name)
    spec = step.scope.graph.spec_of(ref)
    return NodeValue(name=name, address=value_address(name), spec=spec, weight=weight)
