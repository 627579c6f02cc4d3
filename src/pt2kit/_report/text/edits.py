"""The text of `pt2 pack`, `edit` and `reduce`."""

import math
import os
from collections.abc import Iterator

from pt2kit._errors import listing
from pt2kit._report.results.edits import (
    EditCheck,
    Edited,
    EditedArchive,
    Packed,
    Reduction,
    RemainingNode,
)
from pt2kit._report.text import comparison as verdict
from pt2kit._report.text.terminal import (
    cache_groups,
    group_label,
    join,
    number,
    plural,
    safe,
    size,
    style,
    table,
    wrapped,
)

_MOST_PORTS = 12
_MOST_LAYERS = 24


def lines(report: Packed | Edited | EditCheck) -> list[str]:
    if isinstance(report, Reduction):
        return _reduction_lines(report)
    return _written_lines(report)


def _written_lines(report: Packed | Edited | EditCheck) -> list[str]:
    if isinstance(report, EditCheck):
        return [line for sentence in _sentences(report) for line in wrapped(sentence, hanging="  ")]
    if isinstance(report, Edited) and report.check is not None and not report.path:
        name = f" of {report.program!r}" if isinstance(report, EditedArchive) else ""
        return [
            style(f"Wrote nothing, since the edit{name} misses its target.", "red"),
            *lines(report.check),
            "Set another limit, such as --max-kl or --min-sqnr, or write it anyway with --force.",
        ]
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
    ports = [
        (style(side, "dim"), group_label(group[0].name, len(group)), group[0].spec)
        for side, own in (("input", report.inputs), ("output", report.outputs))
        for group in cache_groups(own, lambda port: port.name, lambda port: str(port.spec))
    ]
    shown = ports[:_MOST_PORTS]
    rest = [f"  and {len(ports) - _MOST_PORTS} more"] if len(ports) > _MOST_PORTS else []
    moves = [
        safe(f"{old!r} was taken, so its holder is now {new!r}")
        for old, new in report.moved.items()
    ]
    name, others = "", []
    if isinstance(report, EditedArchive):
        name = f"{report.program!r}, "
        others = [line for other in report.others for line in lines(other)]
        if report.unchanged:
            others += wrapped(f"Unchanged: {listing(report.unchanged)}.")
    return [
        join(title, name, plural(report.nodes, "node")),
        *table(("",) * 3, shown, "  "),
        *rest,
        *moves,
        *(lines(report.check) if report.check is not None else ()),
        *others,
    ]


def _sentences(check: EditCheck) -> Iterator[str]:
    if check.replaced:
        yield f"Replaced {listing(check.replaced, 4)}."
    if check.overflowed:
        yield f"Kept in float32, or they would overflow: {listing(check.overflowed, _MOST_LAYERS)}."
    if check.kept:
        layers = plural(len(check.kept), "layer")
        yield f"Kept {layers} in float to meet the target: {listing(check.kept, _MOST_LAYERS)}."
    if check.bits:
        yield _widths(check.bits)
    if check.float_activations:
        layers = listing(check.float_activations, _MOST_LAYERS)
        yield f"The activations stay in float, since rounding them does too much harm, in {layers}."
    if not check.ok:
        yield shortfall(check)
    elif check.bits and check.comparison is not None and not check.comparison.ok:
        yield f"At this size, `pt2 compare` fails it. {shortfall(check)}"
    if check.sqnr == math.inf:
        yield f"The outputs are the original's, exactly, on {check.inputs}."
    elif check.sqnr is not None:
        yield (
            f"The outputs are within {number(check.max_abs)} of the original's, on {check.inputs}. "
            f"The worst, {check.output!r}, has {check.sqnr:.1f} dB."
        )
    if check.comparison is not None:
        if check.sqnr != math.inf and (quality := verdict.figures(check.comparison)):
            yield quality
        if check.comparison.ok and check.comparison.uncovered and not check.replaced:
            yield f"Not covered: {'; '.join(check.comparison.uncovered)}."
    if check.reshaped:
        yield f"Not compared, since the shape has changed: {listing(check.reshaped)}."
    if check.bytes_after != check.bytes_before:
        yield f"The weights went from {size(check.bytes_before)} to {size(check.bytes_after)}."


def _widths(bits: dict[str, int]) -> str:
    """How many layers have each width. Those of the rarer one are named."""
    groups = {width: [name for name in bits if bits[name] == width] for width in (4, 8)}
    rare, usual = sorted(groups, key=lambda width: len(groups[width]))
    text = f"In {usual} bits: {plural(len(groups[usual]), 'layer')}."
    if groups[rare]:
        text += f" In {rare} bits, {len(groups[rare])}: {listing(groups[rare], _MOST_LAYERS)}."
    return text


def shortfall(check: EditCheck) -> str:
    """Why an edit misses its target."""
    assert check.comparison is not None
    where = check.comparison.failed_on or f"on {check.inputs}"
    text = f"It falls short {where}: {verdict.reasons(check.comparison)}"
    if check.best is not None and check.best is not check.comparison:
        text += f" So it does with all but one layer in float: {verdict.reasons(check.best)}"
    return text


_MOST_NODES = 12
_CHECKS = {
    True: ", and it fails in the same way.",
    False: ", but it does not fail in the same way. Attach the archive to a report.",
    None: ".",
}


def _reduction_lines(report: Reduction) -> list[str]:
    result = _written_lines(report) if report.path else []
    result += table(("operator", "module", "line"), map(_row, report.remaining[:_MOST_NODES]))
    if len(report.remaining) > _MOST_NODES:
        result.append(f"and {len(report.remaining) - _MOST_NODES} more")
    if report.failure:
        result += wrapped(f"It fails with: {report.failure}", hanging="  ")
    if report.script:
        result.append(join("Wrote ", style(report.script, "bold"), _CHECKS[report.script_fails]))
    return result


def _row(node: RemainingNode) -> tuple[str, str, str]:
    line = f"{os.path.basename(node.file)}:{node.line}: {node.code}" if node.file else ""
    return node.operator, node.module or "the model itself", line.removesuffix(": ")
