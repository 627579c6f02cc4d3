"""The text of `pt2 pack` and `pt2 edit`."""

from pt2kit._errors import listing
from pt2kit._render.terminal import join, plural, safe, size, style, table
from pt2kit._results.written import Edited, Packed

_MOST_PORTS = 12


def lines(report: Packed | Edited) -> list[str]:
    title = join("Wrote ", style(report.path, "bold"), ": ")
    if isinstance(report, Packed):
        change = f"{size(report.bytes_before)} to {size(report.bytes_after)}"
        rows = [
            (f"{'-' if n > 0 else '+'}{size(abs(n))}", why) for why, n in report.savings.items()
        ]
        return [
            join(title, f"{listing(report.programs)}, from {change}"),
            *table((">", ""), rows, "  "),
        ]
    ports = [("input", port) for port in report.inputs] + [
        ("output", port) for port in report.outputs
    ]
    shown = [(style(side, "dim"), port.name, port.spec) for side, port in ports[:_MOST_PORTS]]
    rest = [f"  and {len(ports) - _MOST_PORTS} more"] if len(ports) > _MOST_PORTS else []
    moves = [
        safe(f"{old!r} was taken, so its holder is now {new!r}")
        for old, new in report.moved.items()
    ]
    return [
        join(title, plural(report.nodes, "node")),
        *table(("",) * 3, shown, "  "),
        *rest,
        *moves,
    ]
