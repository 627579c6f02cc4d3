"""The module tree, with each module's share of the parameters, bytes and FLOPs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from pt2kit._ir.calls.boundary import outputs_of
from pt2kit._ir.program import Program
from pt2kit._ir.weights import Role, Weight, bytes_in_use
from pt2kit._report.results.summary import ModuleSummary

_MOST_LEVELS = 100


def count_parameters(weights: Iterable[Weight]) -> int:
    """Tied parameters count once."""
    counts = {w.identity: w.spec.numel or 0 for w in weights if w.role is Role.PARAMETER}
    return sum(counts.values())


def prefixes(path: str) -> list[str]:
    """The path and those of the modules that hold it, innermost first, without the root."""
    parts = path.split(".")[:_MOST_LEVELS] if path else []
    return [".".join(parts[:length]) for length in range(len(parts), 0, -1)]


def module_tree(program: Program, flops: Sequence[int | None]) -> dict[str, ModuleSummary]:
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
            parameters=count_parameters(weights),
            bytes=bytes_in_use(weights),
            flops=total_flops[path] if path else own_flops.total(),
            children=tuple(tree[child] for child in children[path]),
        )
    return tree
