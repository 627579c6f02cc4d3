"""Lays what `lower` found over a program's outline."""

from pt2kit._ir.select.addresses import escape
from pt2kit._report.page.data import Note
from pt2kit._report.page.outline import Outline
from pt2kit._report.page.outline import source_of
from pt2kit._report.page.overlays import located
from pt2kit._report.text.terminal import plural
from pt2kit._report.text.terminal import size
from pt2kit._report.results.lowering import BackendFinding
from pt2kit._report.results.lowering import LowerReport
from pt2kit._report.results.lowering import RuntimeTable


def add_lowering(outline: Outline, result: LowerReport | RuntimeTable) -> None:
    reports = result.reports if isinstance(result, RuntimeTable) else (result,)
    page = outline.page
    page.kind, page.ok = "lower", result.ok
    page.verdict = "; ".join(map(_verdict, reports))
    for report in reports:
        page.facts += [(report.backend, fact) for fact in _facts(report)]
        for finding in report.findings:
            page.notes.append(_marked(outline, finding, finding.kind, finding.hint))
        for fix in report.fixes:
            page.notes.append(_marked(outline, fix.finding, "fixed", f"It is now {fix.form}."))
    page.focus = page.notes[0].items[0] if page.notes else None
    for report in reports:
        for entry in report.undelegated:
            item = outline.find(escape(entry.module)) or outline.root
            text = f"{report.backend} leaves {', '.join(entry.operators)}"
            page.notes.append(Note([item.key], "not delegated", item.key or item.label, text))


def _verdict(report: LowerReport) -> str:
    if report.ok:
        return f"It lowers to {report.backend}"
    return f"{plural(len(report.findings), 'finding')} on {report.backend}"


def _facts(report: LowerReport) -> list[str]:
    facts = [f"matches {run}" for run in report.verified]
    if report.size is not None:
        facts.append(size(report.size))
    if report.milliseconds is not None and report.reference_milliseconds is not None:
        ours = report.reference_milliseconds
        facts.append(f"{report.milliseconds:,.2f} ms, against {ours:,.2f} on pt2kit's executor")
    if report.partitions is not None:
        facts.append(plural(report.partitions, "partition"))
    return [*facts, *report.notes]


def _marked(outline: Outline, finding: BackendFinding, mark: str, hint: str) -> Note:
    """Mark the finding's modules and nodes, and give its line in the list."""
    nodes = ("%" + escape(node[1:]) for node in finding.nodes)
    items = list(filter(None, map(outline.find, (*finding.places, *nodes))))
    if not items:
        items = located(outline, list(filter(None, finding.places)), "report") or [outline.root]
    for item in items:
        if item.mark in ("", "fixed"):
            item.mark = mark
    module = finding.module or outline.root.label
    return Note(
        items=list(dict.fromkeys(item.key for item in items)),
        mark=mark,
        title=f"{finding.operator} in {module}" if finding.operator else module,
        text=finding.message,
        hint=hint,
        error=finding.error,
        source=source_of(finding.file, finding.line, finding.code) if finding.file else None,
    )
