"""What to say when a node fails."""

from collections.abc import Callable, Mapping
from typing import Any

from pt2kit._errors import RunError, first_line
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.program import Program
from pt2kit._ir.graph.source import SourceLine
from pt2kit._ir.graph.source import source_line
from pt2kit._runtime.tensors import spec_of


def node_error(
    program: Program, step: Step, error: BaseException, value_of: Callable[[str], Any]
) -> RunError:
    module = program.calls.owners[step.index].address
    inputs = {program.weight_inputs.get(name, name): value_of(name) for name in step.reads}
    return describe_failure(
        step.name, step.node.target, module, source_line(step.node), inputs, error
    )


def describe_failure(
    name: str,
    target: str,
    module: str,
    source: SourceLine | None,
    inputs: Mapping[str, Any],
    error: BaseException,
) -> RunError:
    specs = ", ".join(
        f"{key}: {spec_of(value)}" for key, value in inputs.items() if value is not None
    )
    place = f"module {module!r}" if module else "the root module"
    hint = f"Its inputs: {specs or 'none'}"
    if source:
        hint = f"At {source}\n  {hint}"
    return RunError(f"node %{name} ({target}) failed in {place}: {first_line(error)}", hint)
