"""An estimate of the most memory that activations take at once, in a run without gradients."""

from pt2kit._ir.graph.aliasing import alias_sources
from pt2kit._ir.graph.flow import Flow
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.sizes.constraints import Sizes


def peak_activation_bytes(flow: Flow, sizes: Sizes) -> int:
    """Values live from their node to their last use. Views are free, and scratch space unknown."""
    owners: dict[str, str] = {}
    last_use: dict[str, int] = {}
    for step in flow.steps:
        source = _shared_with(flow, step)
        for name in step.defines:
            owners[name] = owners.get(source, source) if source else name
        for name in (*step.reads, *step.defines):
            last_use[owners.get(name, name)] = step.index
    for name in flow.outputs:
        last_use[owners.get(name, name)] = len(flow.steps)
    changes = [0] * (len(flow.steps) + 2)
    for name, end in last_use.items():
        if maker := flow.values[name].step:
            nbytes = flow.spec(name).at(sizes).nbytes
            changes[maker.index] += nbytes
            changes[end + 1] -= nbytes
    peak = live = 0
    for change in changes:
        live += change
        peak = max(peak, live)
    return peak


def _shared_with(flow: Flow, step: Step) -> str | None:
    sources = alias_sources(step)
    if not sources or not step.defines:
        return None
    before, after = flow.spec(sources[0]), flow.spec(step.defines[0])
    is_copy = step.node.op == "contiguous" and before.stride != after.stride
    return (
        None
        if is_copy or (before.dtype != after.dtype and "view" not in step.node.op)
        else sources[0]
    )
