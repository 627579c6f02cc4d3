"""The module behind a value."""

from itertools import takewhile

from pt2kit._ir.graph.control import flat_results
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Operand
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program


def responsible_module(program: Program, output: Operand) -> str | None:
    """The deepest module that computed a graph output: '' for the root, None for no module."""
    if not isinstance(output, Ref):
        return None
    flow, calls = program.flow, program.calls
    pending, seen = [flow.root.names[output.name]], set()
    paths = []
    while pending:
        name = pending.pop()
        step = flow.values[name].step
        if step is None or name in seen or _is_constant(program, step):
            continue
        seen.add(name)
        if step.control:
            pending += _returned_by_bodies(step, name)
        elif calls.recorded[step.index]:
            paths.append(calls.owners[step.index].path.split("."))
        else:
            pending += [read for read in step.reads if flow.is_tensor(read)][:1]
    if paths:
        # Where the branches of a `cond` differ, the module that holds both is responsible.
        shared = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
        return ".".join(names[0] for names in shared)
    computed = any(not (s := flow.values[name].step) or not s.control for name in seen)
    return "" if computed else None


def _returned_by_bodies(step: Step, name: str) -> list[str]:
    position = [step.value(result) for result in flat_results(step.node)].index(name)
    bodies = [body for body in step.bodies if not body.prefix.endswith("/cond/")]
    return [found for body in bodies for found in body.resolve([body.graph.outputs[position]])]


def _is_constant(program: Program, step: Step) -> bool:
    """`torch.tensor(...)` in `forward` becomes a lifted constant and a fresh copy of it."""
    if step.node.op in ("detach_", "detach") and step.reads:
        step = program.flow.values[step.reads[0]].step or step
    return step.node.op == "lift_fresh_copy"
