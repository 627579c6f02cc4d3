"""The text of `pt2 lower`: each finding, each fix, and then the artefact."""

import os
from collections import defaultdict

from pt2kit._report.results.lowering import BackendFinding, LowerReport, Rewrite, RuntimeTable
from pt2kit._report.text.comparison import figures
from pt2kit._report.text.terminal import join, plural, size, style, table, wrapped

_MOST_PLACES = 4


def lines(report: LowerReport | RuntimeTable) -> list[str]:
    if isinstance(report, LowerReport):
        return _one(report)
    result: list[str] = []
    for own in report.reports:
        result += [style(own.backend, "bold"), *_one(own), ""]
    header = ("back end", "verdict", ">size", ">latency", ">pt2kit", ">partitions")
    return result + table(header, map(_row, report.reports))


def _row(report: LowerReport) -> tuple[str, ...]:
    return (
        report.backend,
        style("passes", "green") if report.ok else style(_count(report), "red"),
        "" if report.size is None else size(report.size),
        _time(report.milliseconds),
        _time(report.reference_milliseconds),
        "" if report.partitions is None else str(report.partitions),
    )


def _one(report: LowerReport) -> list[str]:
    result: list[str] = []
    for own in (*report.others, report) if report.others else ():
        result += [style(f"The program {own.program.name!r}", "bold")]
        result += [*_body(own), ""] if own is not report else []
    result += _body(report)
    if report.files:
        result.append(join("Wrote ", " and ".join(report.files), "."))
    if report.ok:
        return [*result, style(f"No findings on {report.backend}.", "green")]
    return [*result, style(f"{_count(report)} on {report.backend}.", "red")]


def _count(report: LowerReport) -> str:
    count = sum(len(own.findings) for own in (report, *report.others))
    return plural(count, "finding") if count else "No verdict"


def _body(report: LowerReport) -> list[str]:
    result: list[str] = []
    for number, finding in enumerate(report.findings, 1):
        result += [*_finding(number, finding), ""]
    for fix in report.fixes:
        result += [*_fix(fix), ""]
    if report.verified:
        result += ["The artefact matches the program:", *(join("  ", v) for v in report.verified)]
    result += wrapped(figures(report.comparison)) + _artefact(report)
    for note in report.notes:
        result += wrapped(f"Note: {note}", hanging="  ")
    return result


def _finding(number: int, finding: BackendFinding) -> list[str]:
    title = [f"{number}. ", style(finding.kind, "red")]
    if finding.operator:
        place = finding.places[0] or "the model itself"
        title += [": ", finding.operator, " in ", style(place, "bold")]
    result: list[str] = [join(*title)]
    if finding.file:
        file = finding.file.removeprefix(os.getcwd() + os.sep)
        result.append(join("   ", style(f"{file}:{finding.line}", "cyan")))
    if finding.code:
        result.append(join("       ", finding.code))
    result += wrapped(finding.message, "   ")
    if len(finding.places) > 1:
        result += wrapped(f"Also in {_some(finding.places[1:])}.", "   ")
    return result + wrapped(f"Fix: {finding.hint}", "   ")


def _fix(fix: Rewrite) -> list[str]:
    finding = fix.finding
    text = f"{fix.operator} in {_some(finding.places)} is now {fix.form}."
    return [
        *wrapped(f"Fixed: {text}", hanging="   "),
        *wrapped(f"Before: {finding.message}", "   "),
    ]


def _artefact(report: LowerReport) -> list[str]:
    result: list[str] = []
    if report.size is not None:
        result.append(f"Size: {size(report.size)}")
    if report.milliseconds is not None:
        ours = _time(report.reference_milliseconds)
        result.append(f"Latency: {_time(report.milliseconds)}, against {ours} on pt2kit's executor")
    if report.integer_layers is not None:
        total = plural(report.integer_layers + len(report.float_layers), "layer")
        rest = f" In float: {_some(report.float_layers)}." if report.float_layers else ""
        result += wrapped(f"In integers: {report.integer_layers} of {total}.{rest}", hanging="  ")
    if report.partitions is None:
        return result
    delegates = plural(report.partitions, "partition")
    if not report.undelegated:
        return [*result, f"All of it is delegated, in {delegates}."]
    modules: dict[str, list[str]] = defaultdict(list)
    for entry in report.undelegated:
        for operator in entry.operators:
            modules[operator].append(entry.module)
    result.append(f"Delegated in {delegates}. These stay outside, on the portable kernels:")
    for operator, paths in sorted(modules.items(), key=lambda item: -len(item[1])):
        result += wrapped(f"{operator} in {_some(tuple(paths), 2)}", "  ", "      ")
    return result


def _some(places: tuple[str, ...], most: int = _MOST_PLACES) -> str:
    named = ", ".join(place or "the model itself" for place in places[:most])
    return f"{named} and {len(places) - most} more" if len(places) > most else named


def _time(milliseconds: float | None) -> str:
    if milliseconds is None:
        return ""
    return f"{milliseconds:,.0f} ms" if milliseconds >= 100 else f"{milliseconds:.3g} ms"
