"""A program's structure and cost, from its graph alone."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pt2kit._report.analysis.flops import step_flops
from pt2kit._report.analysis.module_tree import module_tree
from pt2kit._report.analysis.module_tree import prefixes
from pt2kit._report.analysis.part_analysis_peak_memory import peak_activation_bytes
from pt2kit._errors import InputError
from pt2kit._ir.graph import policy
from pt2kit._report.analysis.part_ir_core_aten import CORE_ATEN
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.program import Program
from pt2kit._ir.select.selection import Selectors
from pt2kit._ir.select.selection import select
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.sizes.constraints import Sizes
from pt2kit._ir.graph.state import unused_weights
from pt2kit._ir.sizes.symbolic import evaluate
from pt2kit._ir.weights import Storage, bytes_in_use
from pt2kit._report.results.summary import OperatorSummary
from pt2kit._report.results.summary import SizeRange
from pt2kit._report.results.summary import Summary
from pt2kit._report.results.summary import WeightSummary


def summarize_program(
    program: Program,
    picks: Selectors,
    skip: Selectors,
    depth: int | None,
    dims: Mapping[Any, int] | None,
    sections: tuple[str, ...],
) -> Summary:
    """The totals are the whole program's. A selection narrows only the lists."""
    flow, origin, constraints = program.flow, program.origin, Constraints.of(program)
    sizes = constraints.solve(dims) if dims else constraints.example_sizes()
    flops = step_flops(flow, sizes)
    tree = module_tree(program, flops)
    modules, steps, weights = tree[""].children, None, None
    if picks or skip:
        paths, steps, weights = _selected(program, picks or "**", skip)
        modules = tuple(tree[path] for path in paths if paths.keys().isdisjoint(prefixes(path)[1:]))
    if depth is not None and depth < 0:
        raise InputError(f"the depth must be 0 or more, not {depth}")
    operators = _operators([s for s in flow.steps if steps is None or s.index in steps], flops)
    code = []
    if "graph" in sections:
        from pt2kit._report.analysis.listing import code_lines

        code = code_lines(program, steps)
    return Summary(
        path=origin.path,
        name=program.name,
        has_graph=True,
        class_name=program.calls.root.short_class,
        torch_version=origin.torch_version,
        schema="{}.{}".format(*origin.schema),
        dialect=", ".join(origin.verifiers),
        nodes=len(flow.steps),
        parameters=tree[""].parameters,
        weight_bytes=tree[""].bytes,
        flops=tree[""].flops,
        uncounted=tuple(op.target for op in operators if op.flops is None),
        peak_activation_bytes=peak_activation_bytes(flow, sizes),
        inputs=program.inputs,
        outputs=program.signature.outputs,
        sizes=_ranges(constraints, sizes),
        guards=tuple(map(constraints.readable, constraints.guards)),
        modules=modules,
        operators=operators,
        weights=_weights(program, weights),
        unused_weights=tuple(unused := unused_weights(program)),
        unused_bytes=bytes_in_use(program.weights[name] for name in unused),
        code=tuple(code),
        sections=sections,
        depth=depth,
    )


def _selected(
    program: Program, picks: Selectors, skip: Selectors
) -> tuple[dict[str, None], set[int], set[str]]:
    """The modules, steps and weights that the selectors cover."""
    targets = select(program, picks, skip)
    calls = sorted({t.call for t in targets if t.call}, key=lambda call: call.steps[0].index)
    makers = (program.flow.values[t.value].step for t in targets if not t.call)
    steps = {step.index for call in calls for step in call.steps} | {s.index for s in makers if s}
    paths = dict.fromkeys(call.path for call in calls)
    weights = {name for name in program.weights if not paths.keys().isdisjoint(prefixes(name))}
    named = (t.address.removeprefix("weight:") for t in targets if t.address.startswith("weight:"))
    return paths, steps, weights.union(named)


def _operators(steps: list[Step], flops: Sequence[int | None]) -> tuple[OperatorSummary, ...]:
    counts: dict[str, list[int | None]] = defaultdict(list)
    for step in steps:
        counts[step.node.target].append(flops[step.index])
    rows = (
        OperatorSummary(
            target,
            len(each),
            _operator_set(target),
            None if None in each else sum(filter(None, each)),
        )
        for target, each in counts.items()
    )
    return tuple(sorted(rows, key=lambda row: (-row.count, row.target)))


def _operator_set(target: str) -> str:
    if target.startswith("aten."):
        return "core" if target in CORE_ATEN else "aten"
    return "custom" if policy.is_custom(target) else "other"


def _weights(program: Program, names: Collection[str] | None) -> tuple[WeightSummary, ...]:
    neighbours: dict[Storage, list[str]] = defaultdict(list)
    for name, weight in program.weights.items():
        neighbours[weight.storage].append(name)
    rows = []
    for name, weight in program.weights.items():
        if names is None or name in names:
            others = [
                other for other in neighbours[weight.storage][:_MOST_NEIGHBOURS] if other != name
            ]
            tied = tuple(o for o in others if program.weights[o].identity == weight.identity)
            rows.append(
                WeightSummary(
                    name=name,
                    role=weight.role.value,
                    spec=weight.spec,
                    bytes=bytes_in_use([weight]),
                    has_data=weight.has_data,
                    tied_to=tied,
                    shares_storage_with=tuple(other for other in others if other not in tied),
                    class_name=weight.pickled.class_name if weight.pickled else "",
                )
            )
    return tuple(rows)


_MOST_NEIGHBOURS = 32


def _ranges(constraints: Constraints, sizes: Sizes) -> tuple[SizeRange, ...]:
    bounds = {str(term): (low, high) for term, low, high in constraints.ranges}
    axes: dict[Any, list[str]] = defaultdict(list)
    for position, axis, term in constraints.dims:
        if not isinstance(term, int):
            axes[term].append(f"{constraints.names[position]}:{axis}")
    rows = []
    for term, places in axes.items():
        low, high = bounds.get(str(term), (None, None))
        value = evaluate(term, sizes)
        rows.append(
            SizeRange(str(term), tuple(places), low, high, value if type(value) is int else None)
        )
    return tuple(rows)
