"""The text of `pt2 inspect`."""

from collections.abc import Iterator

from pt2kit._errors import listing
from pt2kit._ir.graph.nodes import op_name
from pt2kit._ir.program import Port
from pt2kit._ir.weights import Role
from pt2kit._report.text.part_render_module_tree import tree_lines
from pt2kit._report.text.terminal import count
from pt2kit._report.text.terminal import join
from pt2kit._report.text.terminal import plural
from pt2kit._report.text.terminal import safe
from pt2kit._report.text.terminal import size
from pt2kit._report.text.terminal import style
from pt2kit._report.text.terminal import table
from pt2kit._report.text.terminal import wrapped
from pt2kit._report.results.summary import SizeRange
from pt2kit._report.results.summary import Summary
from pt2kit._report.results.summary import WeightSummary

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
        shown = (
            ports
            if summary.depth is not None or len(ports) <= _MOST_PORTS
            else ports[: _MOST_PORTS - 1]
        )
        rows += [_port(side, port) for port in shown]
        if len(shown) < len(ports):
            rows.append(
                [style(side, "dim"), f"and {len(ports) - len(shown)} more (--json)", "", ""]
            )
    rows += [_range(item) for item in summary.sizes]
    yield from table(("", "", "", "~"), rows)
    for guard in summary.guards[:_MOST_PORTS]:
        yield join(style("guard", "dim"), "   ", guard)


def _port(side: str, port: Port) -> list[str]:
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
