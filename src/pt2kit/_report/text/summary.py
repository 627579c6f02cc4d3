"""The text of `pt2 inspect`."""

import heapq
import re
from collections.abc import Iterator, Sequence

from pt2kit._errors import listing
from pt2kit._ir.graph.nodes import op_name
from pt2kit._ir.program import Port
from pt2kit._ir.spec import shape_text
from pt2kit._ir.weights import Role
from pt2kit._report.results.summary import ModuleSummary, SizeRange, Summary, WeightSummary
from pt2kit._report.text.terminal import (
    cache_groups,
    count,
    group_label,
    join,
    plural,
    safe,
    size,
    style,
    table,
    wrapped,
)

_SETS = {"core": "", "aten": "not core", "custom": "custom", "other": ""}
_MOST_PORTS = 8


def lines(summary: Summary) -> list[str]:
    result = list(_heading(summary))
    if not summary.has_graph:
        return result
    for section in summary.sections or ("signature", "modules"):
        if own := list(_SECTIONS[section](summary)):
            result += ["", *own]
    # Every batch norm leaves a counter, which isn't worth a line unless weights are asked for.
    is_notable = summary.unused_bytes * 1000 > summary.weight_bytes and not summary.sections
    if summary.unused_weights and (is_notable or "weights" in summary.sections):
        unused = f"{listing(summary.unused_weights, 2)} ({size(summary.unused_bytes)})"
        result += ["", *wrapped(f"No node reads {unused}: see pack --drop-unused.", hanging="  ")]
    if summary.uncounted and not summary.sections:
        names = list(dict.fromkeys(map(op_name, summary.uncounted)))
        rest = f" and {len(names) - 6} more (--ops)" if len(names) > 6 else ""
        result += ["", *wrapped(f"No FLOP formula: {', '.join(names[:6])}{rest}.", hanging="  ")]
    for other in summary.others:
        result += ["", *lines(other)]
    return result


def _heading(summary: Summary) -> Iterator[str]:
    title = style(summary.path or summary.name, "bold")
    if not summary.has_graph:
        yield join(title, ": a compiled AOTInductor package, with no graph")
    else:
        release = f"torch {summary.torch_version}" if summary.torch_version else "torch"
        yield join(title, f": {summary.class_name or 'a program'}, exported by {release}")
        yield from wrapped(
            f"{plural(summary.nodes, 'node')}, {count(summary.parameters)} parameters "
            f"({size(summary.weight_bytes)}), {count(summary.flops)} FLOPs, "
            f"{size(summary.peak_activation_bytes)} peak activations"
        )
    if len(summary.programs) > 1:
        others = listing(name for name in summary.programs if name != summary.name)
        yield from wrapped(
            f"This is {summary.name!r}. The archive also holds {others} (--program)."
        )
    if missing := sum(not weight.has_data for weight in summary.weights):
        yield style(
            f"The data of {plural(missing, 'weight')} is missing, so it can't run.", "yellow"
        )
    for name, fields in summary.compiled.items():
        yield join(f"Compiled library {name!r}, which pt2kit never loads")
        yield from table(("", ""), fields.items(), "  ")


def _signature(summary: Summary) -> Iterator[str]:
    rows = []
    for side, ports in (("input", summary.inputs), ("output", summary.outputs)):
        groups = cache_groups(ports, lambda port: port.name, lambda port: str(port.spec))
        is_short = summary.depth is not None or len(groups) <= _MOST_PORTS
        shown = groups if is_short else groups[: _MOST_PORTS - 1]
        rows += [_ports(side, group) for group in shown]
        if hidden := len(ports) - sum(map(len, shown)):
            rows.append([style(side, "dim"), f"and {hidden} more (--json)", "", ""])
    rows += [_range(item) for item in summary.sizes]
    yield from table(("", "", "", "~"), rows)
    for guard in summary.guards[:_MOST_PORTS]:
        yield join(style("guard", "dim"), "   ", guard)


def _ports(side: str, group: list[Port]) -> list[str]:
    port = group[0]
    if len(group) > 1:
        return [style(side, "dim"), group_label(port.name, len(group)), str(port.spec), ""]
    if port.role not in (Role.USER_INPUT, Role.USER_OUTPUT):
        remark = str(port.role).replace("_", " ")
    else:
        remark = "" if port.module is None else f"from {port.module or 'the root'}"
    return [style(side, "dim"), port.name, str(port.spec), remark]


def _range(item: SizeRange) -> list[str]:
    bounds = (
        f"{item.min or 0} to {item.max}" if item.max is not None else f"{item.min or 0} or more"
    )
    return [
        style("size", "dim"),
        f"{item.symbol} ({item.axes[0]})",
        bounds,
        f"figures are for {item.value}",
    ]


def _modules(summary: Summary) -> list[str]:
    return (
        tree_lines(summary.modules, summary.depth) if summary.modules and summary.depth != 0 else []
    )


def _operators(summary: Summary) -> list[str]:
    rows = (
        (
            op.target,
            op.count,
            "no formula" if op.flops is None else count(op.flops),
            style(_SETS[op.set], "yellow"),
        )
        for op in summary.operators
    )
    return table(("operator", ">count", ">FLOPs", ""), rows)


def _weights(summary: Summary) -> list[str]:
    rows = ((w.name, w.role, w.spec, size(w.bytes), _remark(w)) for w in summary.weights)
    return table(("weight", "role", "spec", ">bytes", ""), rows)


def _remark(weight: WeightSummary) -> str:
    remarks = [weight.class_name, "" if weight.has_data else "no data"]
    for verb, names in (
        ("tied to", weight.tied_to),
        ("shares storage with", weight.shares_storage_with),
    ):
        if names:
            more = " and more" if len(names) > 1 else ""
            remarks.append(f"{verb} {names[0]}{more}")
    return ", ".join(filter(None, remarks))


def _code(summary: Summary) -> Iterator[str]:
    module, source = None, ""
    for line in summary.code:
        indent = "  " + "    " * line.depth
        if line.module != module:
            module, source = line.module, ""
            yield style(module or "(root)", "bold")
        if line.source and line.source != source:
            source = line.source
            yield join(indent, style(f"# {source}", "dim"))
        yield safe(indent + line.code)


_SECTIONS = {
    "signature": _signature,
    "modules": _modules,
    "ops": _operators,
    "weights": _weights,
    "graph": _code,
}


ROWS_ON_A_SCREEN = 13
_NUMBERED = re.compile(r"(.*?)(\d{1,9})")
Fold = list[ModuleSummary]


def tree_lines(modules: Sequence[ModuleSummary], depth: int | None) -> list[str]:
    opened = _fitting(modules) if depth is None else None

    def rows(siblings: Sequence[ModuleSummary], parent: str, level: int) -> Iterator[list[str]]:
        for fold in folded(siblings):
            module = fold[0]
            is_open = level < (depth or 0) if opened is None else module.path in opened
            yield _row(fold, parent, level - 1, closed=bool(module.children) and not is_open)
            if is_open:
                yield from rows(module.children, module.path + ".", level + 1)

    header = ("module", "~class", "output", ">params", ">bytes", ">FLOPs")
    return table(header, rows(modules, "", 1))


def folded(siblings: Sequence[ModuleSummary]) -> list[Fold]:
    """Runs of modules that are numbered in order, and alike inside and out."""
    folds: list[Fold] = []
    for module in siblings:
        if folds and _follows(folds[-1][-1], module):
            folds[-1].append(module)
        else:
            folds.append([module])
    return folds


def _follows(last: ModuleSummary, module: ModuleSummary) -> bool:
    before, after = _NUMBERED.fullmatch(last.path), _NUMBERED.fullmatch(module.path)
    in_order = before and after and before[1] == after[1] and int(before[2]) + 1 == int(after[2])
    return bool(in_order) and _form(last) == _form(module)


def _form(module: ModuleSummary) -> tuple[object, ...]:
    inside = [(child.path.removeprefix(module.path), _form(child)) for child in module.children]
    return (module.class_name, module.calls, str(module.output), module.bytes, module.flops, inside)


def _fitting(modules: Sequence[ModuleSummary]) -> set[str]:
    opened: set[str] = set()
    waiting: list[tuple[int, int, str, ModuleSummary]] = []
    room = ROWS_ON_A_SCREEN
    folds = folded(modules)
    while True:
        room -= len(folds)
        for fold in folds:
            first = fold[0]
            heapq.heappush(waiting, (-first.flops * len(fold), -first.bytes, first.path, first))
        while waiting:
            module = heapq.heappop(waiting)[-1]
            if 0 < len(folds := folded(module.children)) <= room:
                opened.add(module.path)
                break
        else:
            return opened


def _row(fold: Fold, parent: str, level: int, closed: bool) -> list[str]:
    module = fold[0]
    label = module.path.removeprefix(parent)
    if len(fold) > 1 and (last := _NUMBERED.fullmatch(fold[-1].path)):
        label += f"-{last[2]}"
    notes = f" x{len(fold)}" if len(fold) > 1 else ""
    if module.calls > 1:
        notes += f" ({module.calls} calls)"
    return [
        join("  " * level, label, style(notes, "cyan"), style(" +" * closed, "dim")),
        module.class_name,
        shape_text(module.output.shape) if module.output else "",
        count(module.parameters) if module.parameters else "",
        size(module.bytes) if module.bytes else "",
        count(module.flops) if module.flops else "",
    ]
