"""The values that two runtimes can't agree on: random numbers, and memory that was never set."""

from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program
from pt2kit._runtime.executor.operators import draws_numbers
from pt2kit._runtime.executor.operators import kernels
from pt2kit._runtime.executor.operators import random_sources
from pt2kit._runtime.executor.plan import memory_of


def draws(program: Program, step: Step) -> bool:
    """Whether the step draws random numbers, or is a branch or loop in which one does."""
    inner = (own for body in step.bodies for own in body.steps)
    kernel = kernels(program).get(step.node.target)
    return draws_numbers(step.node, kernel) or any(draws(program, own) for own in inner)


def is_uninitialised(step: Step) -> bool:
    return "empty" in step.node.op


def incomparable_outputs(program: Program) -> list[str]:
    """The outputs whose values are random, or were never set."""
    flow, random = program.flow, random_sources(program)
    names = []
    for name, operand in program.user_outputs.items():
        if isinstance(operand, Ref):
            value = flow.root.names[operand.name]
            maker = flow.values[value].step
            is_unset = maker and is_uninitialised(maker) and not memory_of(program).writers(value)
            if value in random or is_unset:
                names.append(name)
    return names
