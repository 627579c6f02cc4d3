"""A graph's nodes, as data for the user's own analyses and as readable code."""

from collections.abc import Callable, Collection, Iterator

from pt2kit._errors import NotFoundError
from pt2kit._ir.graph.flow import Scope, Step
from pt2kit._ir.graph.nodes import (
    Device,
    Node,
    Operand,
    Operator,
    Ref,
    Subgraph,
    TorchEnum,
    map_leaves,
    refs,
    source_line,
)
from pt2kit._ir.program import Program
from pt2kit._ir.select import selection
from pt2kit._ir.select.addresses import Selector, parse_selector, value_address
from pt2kit._ir.select.selection import Selectors
from pt2kit._report.results.summary import CodeLine, NodeInfo, NodeValue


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


_TO_THE_END = 2**63 - 1


def operand_text(operand: Operand, name_of: Callable[[str], str] = str) -> str:
    match operand:
        case Ref(name):
            return name_of(name)
        case TorchEnum(_, name) | Device(name) | Operator(name):
            return name
        case Subgraph():
            return "..."
        case tuple():
            return f"[{', '.join(operand_text(item, name_of) for item in operand)}]"
        case dict():
            return (
                f"{{{', '.join(f'{k!r}: {operand_text(v, name_of)}' for k, v in operand.items())}}}"
            )
    return "END" if operand == _TO_THE_END else repr(operand)


def call_text(node: Node, name_of: Callable[[str], str] = str) -> str:
    """Literals after the first two arguments go by name, since their place says little."""
    arguments = [
        (f"{argument.name}=" if named else "") + operand_text(argument.value, name_of)
        for position, argument in enumerate(node.arguments)
        for named in [argument.name and position > 1 and not refs([argument.value])]
    ]
    target = (
        node.target.removeprefix("aten.").removeprefix("higher_order.").removesuffix(".default")
    )
    return f"{target}({', '.join(arguments)})"


def code_lines(program: Program, steps: Collection[int] | None) -> list[CodeLine]:
    """The given steps, or all. Weights go by their own names."""

    def lines(scope: Scope, depth: int) -> Iterator[CodeLine]:
        def name_of(name: str) -> str:
            value = scope.names[name]
            return program.weight_inputs.get(value) or value.rpartition("/")[2]

        for step in scope.steps:
            inner = []
            for body in step.bodies:
                if own := list(lines(body, depth + 1)):
                    label = body.prefix.split("/")[-2]
                    inner += [CodeLine(f"{label}:", own[0].module, "", depth), *own]
            if inner or steps is None or step.index in steps:
                yield _line(program, step, name_of, depth)
                yield from inner

    return list(lines(program.flow.root, 0))


def _line(program: Program, step: Step, name_of: Callable[[str], str], depth: int) -> CodeLine:
    graph = step.scope.graph
    results = ", ".join(f"{ref.name}: {graph.spec_of(ref)}" for ref in refs(step.node.results))
    code = call_text(step.node, name_of)
    if results:
        code = f"{results} = {code}"
    return CodeLine(
        code, program.calls.owners[step.index].address, str(source_line(step.node) or ""), depth
    )
