"""A program's structure, module tree and cost, from its graph alone."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from pt2kit._errors import InputError
from pt2kit._ir.calls.boundary import outputs_of
from pt2kit._ir.graph import policy
from pt2kit._ir.graph.aliasing import alias_sources
from pt2kit._ir.graph.flow import Flow, Step
from pt2kit._ir.graph.state import unused_weights
from pt2kit._ir.program import Program
from pt2kit._ir.select.selection import Selectors, select
from pt2kit._ir.sizes.constraints import Constraints, Dims, Sizes
from pt2kit._ir.sizes.symbolic import evaluate
from pt2kit._ir.weights import Role, Storage, Weight, bytes_in_use
from pt2kit._report.analysis.flops import step_flops
from pt2kit._report.results.summary import (
    ModuleSummary,
    OperatorSummary,
    SizeRange,
    Summary,
    WeightSummary,
)


def summarize_program(
    program: Program,
    picks: Selectors,
    skip: Selectors,
    depth: int | None,
    dims: Dims | None,
    sections: tuple[str, ...],
) -> Summary:
    """The totals are the whole program's. A selection narrows only the lists."""
    flow, origin, constraints = program.flow, program.origin, Constraints.of(program)
    sizes = constraints.solve(dims) if dims else constraints.example_sizes()
    flops = step_flops(flow, sizes)
    tree = _module_tree(program, flops)
    modules, steps, weights = tree[""].children, None, None
    if picks or skip:
        paths, steps, weights = _selected(program, picks or "**", skip)
        modules = tuple(tree[path] for path in paths if paths.keys().isdisjoint(prefixes(path)[1:]))
    if depth is not None and depth < 0:
        raise InputError(f"the depth must be 0 or more, not {depth}")
    operators = _operators([s for s in flow.steps if steps is None or s.index in steps], flops)
    code = []
    if "graph" in sections:
        from pt2kit._report.analysis.nodes import code_lines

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


CORE_ATEN = frozenset(
    f"aten.{name}" if "." in name else f"aten.{name}.default"
    for name in """
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d _cdist_forward
    _embedding_bag _fft_c2r _fft_r2c _local_scalar_dense _log_softmax _native_batch_norm_legit
    _native_batch_norm_legit.no_stats _native_batch_norm_legit_no_training _pdist_forward _softmax
    _to_copy abs acos acosh adaptive_avg_pool1d add.Scalar add.Tensor addmm alias amax amin any
    any.dim any.dims arange.start_step argmax argmin as_strided asin asinh atan atan2 atan2.out
    atanh avg_pool1d avg_pool2d avg_pool2d_backward avg_pool3d bitwise_and.Scalar
    bitwise_and.Tensor bitwise_not bitwise_or.Scalar bitwise_or.Tensor bitwise_xor.Scalar
    bitwise_xor.Tensor bmm cat ceil clamp clamp.Tensor clone col2im constant_pad_nd convolution
    convolution_backward copy cos cosh cumsum diagonal div.Scalar div.Scalar_mode div.Tensor
    div.Tensor_mode elu embedding embedding_dense_backward empty.memory_format empty_strided
    eq.Scalar eq.Tensor erf exp expand expm1 fill.Scalar flip floor fmod.Scalar fmod.Tensor full
    full_like gather ge.Scalar ge.Tensor gelu grid_sampler_2d gt.Scalar gt.Tensor hardtanh
    index.Tensor index_put index_select isinf isnan le.Scalar le.Tensor leaky_relu log log10 log1p
    log2 logical_and logical_not logical_or logical_xor lt.Scalar lt.Tensor masked_scatter max.dim
    max_pool2d_with_indices max_pool2d_with_indices_backward max_pool3d_with_indices maximum mean
    mean.dim min.dim minimum mm mul.Scalar mul.Tensor native_dropout native_group_norm
    native_group_norm_backward native_layer_norm native_layer_norm_backward ne.Scalar ne.Tensor
    neg nonzero permute pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor prod prod.dim_int rand
    randn randperm reciprocal reflection_pad1d reflection_pad2d reflection_pad3d relu
    remainder.Scalar remainder.Tensor repeat replication_pad2d replication_pad3d resize_ round
    rsqrt scalar_tensor scatter.src scatter.value scatter_add scatter_reduce.two select.int
    select_scatter sigmoid sign sin sinh slice.Tensor slice_scatter sort split_with_sizes sqrt
    squeeze.dim squeeze.dims sub.Scalar sub.Tensor sum.dim_IntList sym_is_contiguous sym_numel
    sym_size.int sym_storage_offset sym_stride.int tan tanh topk trunc unsqueeze
    upsample_bilinear2d.vec upsample_nearest2d.vec var.correction var.dim view where.self
    """.split()
)


_MOST_LEVELS = 100


def _count_parameters(weights: Iterable[Weight]) -> int:
    """Tied parameters count once."""
    counts = {w.identity: w.spec.numel or 0 for w in weights if w.role is Role.PARAMETER}
    return sum(counts.values())


def prefixes(path: str) -> list[str]:
    """The path and those of the modules that hold it, innermost first, without the root."""
    parts = path.split(".")[:_MOST_LEVELS] if path else []
    return [".".join(parts[:length]) for length in range(len(parts), 0, -1)]


def _module_tree(program: Program, flops: Sequence[int | None]) -> dict[str, ModuleSummary]:
    """Every module that was called or owns a weight, by path. A bare container is passed over."""
    calls = program.calls
    own_flops: Counter[str] = Counter()
    for call, count in zip(calls.owners, flops, strict=True):
        own_flops[call.path] += count or 0
    total_flops: Counter[str] = Counter()
    for path, count in own_flops.items():
        for prefix in prefixes(path):
            total_flops[prefix] += count
    held: dict[str, list[Weight]] = defaultdict(list)
    for name, weight in program.weights.items():
        for prefix in prefixes(name)[1:]:
            held[prefix].append(weight)
    owners = (name.rpartition(".")[0] for name in program.weights)
    children: dict[str, list[str]] = {path: [] for path in ("", *calls.by_path, *owners)}
    for path in filter(None, children):
        children[next((p for p in prefixes(path)[1:] if p in children), "")].append(path)
    tree: dict[str, ModuleSummary] = {}
    for path in sorted(children, key=len, reverse=True):
        own = calls.by_path.get(path, [])
        returned = outputs_of(program, own[0]).values if own else ()
        weights = held[path] if path else list(program.weights.values())
        tree[path] = ModuleSummary(
            path=path,
            class_name=own[0].short_class if own else "",
            calls=len(own),
            output=program.flow.spec(returned[0]) if returned else None,
            parameters=_count_parameters(weights),
            bytes=bytes_in_use(weights),
            flops=total_flops[path] if path else own_flops.total(),
            children=tuple(tree[child] for child in children[path]),
        )
    return tree
