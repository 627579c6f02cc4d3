"""The values that two runtimes can't agree on, since each draws its own random numbers."""

from pt2kit._ir.flow import Step
from pt2kit._ir.program import Program
from pt2kit._runtime.operators import kernels
from pt2kit._runtime.plan import memory_of


def draws(program: Program, step: Step) -> bool:
    """Whether the step draws random numbers. Dropout and attention do only when they drop."""
    node = step.node
    kernel = kernels(program).get(node.target)
    if kernel is None or not kernel.is_random:
        return False
    if "attention" in node.op:
        return bool(node.argument("dropout_p"))
    is_training = node.argument("train", node.argument("training", "rrelu" not in node.op))
    return bool(is_training) and node.argument("dropout", node.argument("p")) != 0


def is_uninitialised(step: Step) -> bool:
    return "empty" in step.node.op


def random_values(program: Program) -> set[str]:
    """Every value that depends on a draw, also through a write to memory that it shares."""

    def find() -> set[str]:
        memory = memory_of(program)
        groups: set[str] = set()
        for step in program.flow.steps:
            if draws(program, step) or not groups.isdisjoint(map(memory.group, step.reads)):
                groups.update(
                    map(memory.group, (*step.defines, *memory.writes.get(step.index, ())))
                )
        return {name for name in program.flow.values if memory.group(name) in groups}

    return program.memo("values that depend on a draw", find)
