"""The steps that some values depend on."""

from collections.abc import Iterable, Mapping

from pt2kit._ir.graph import policy
from pt2kit._ir.graph.aliasing import Memory
from pt2kit._ir.graph.flow import Flow, Step


def needed_steps(
    flow: Flow,
    memory: Memory,
    wanted: Iterable[tuple[str, int]],
    given: Mapping[str, int] | None = None,
    *,
    scalars: bool = True,
) -> set[int]:
    """`wanted` has each value with the step after which it is read, and `given` those at hand.

    Without `scalars`, the steps that only read sizes or check things are left to the caller.
    """
    given = given or {}
    by_time: dict[int, list[str]] = {}
    for name, time in wanted:
        by_time.setdefault(time, []).append(name)
    values: set[str] = set()
    groups: dict[str, int] = {}  # each with the step up to which its writes are already in it
    needed: set[int] = set()

    def need(names: Iterable[str]) -> None:
        for name in names:
            if name not in given:
                values.add(name)
            group = memory.group(name)
            groups[group] = max(groups.get(group, -1), given.get(name, -1))

    # A branch or loop runs whole, and comes after its own steps, so it is settled first.
    for step in (flow.steps[time] for time in by_time if time >= 0):
        needed.update(
            scope.step.index for scope in (*step.scope.lineage(), *step.bodies) if scope.step
        )
    started = False
    for step in reversed(flow.steps):
        started = started or step.index in by_time or step.index in needed
        need(by_time.get(step.index, ()))
        around = [scope for scope in step.scope.lineage() if scope.step]
        loops = [scope.step.index for scope in around if scope.step and scope.kind != "block"]
        if loops:
            runs = loops[-1] in needed
        else:
            written = memory.writes.get(step.index, ())
            runs = (
                step.index in needed
                or not values.isdisjoint(step.defines)
                or any(groups.get(memory.group(name), step.index) < step.index for name in written)
                or (started and _has_effect(step, scalars))
            ) and (scalars or step.node.op != "sym_size")
        if runs:
            needed.add(step.index)
            needed.update(scope.step.index for scope in around if scope.step)
            need(step.reads)
    return needed


def _has_effect(step: Step, checks: bool) -> bool:
    """Runtime checks guard what follows them, and vmap and jvp change what it means."""
    node = step.node
    is_check = node.op.startswith(("_assert_scalar", "_assert_async", "sym_constrain_range"))
    return (checks and is_check) or node.target in policy.TRANSFORM_FUNCTIONS
