"""What to say when a node fails."""

from collections.abc import Callable
from typing import Any

from pt2kit._errors import RunError, first_line
from pt2kit._ir.flow import Step
from pt2kit._ir.program import Program
from pt2kit._ir.source import source_line
from pt2kit._runtime.tensors import spec_of


def node_error(
    program: Program, step: Step, error: BaseException, value_of: Callable[[str], Any]
) -> RunError:
    call = program.calls.owners[step.index]
    module = f"module {call.address!r}" if call.path else "the root module"
    reads = ((name, value_of(name)) for name in dict.fromkeys(step.reads))
    inputs = ", ".join(f"{name}: {spec_of(value)}" for name, value in reads if value is not None)
    lines = [f"Its inputs: {inputs or 'none'}"]
    if source := source_line(step.node):
        lines.insert(0, f"At {source}")
    return RunError(
        f"node %{step.name} ({step.node.target}) failed in {module}: {first_line(error)}",
        "\n  ".join(lines),
    )
