"""A graph as readable code."""

from collections.abc import Callable, Collection, Iterator

from pt2kit._ir.graph.flow import Scope, Step
from pt2kit._ir.graph.nodes import Device, Node, Operand, Operator, Ref, Subgraph, TorchEnum, refs
from pt2kit._ir.graph.source import source_line
from pt2kit._ir.program import Program
from pt2kit._report.results.summary import CodeLine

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
