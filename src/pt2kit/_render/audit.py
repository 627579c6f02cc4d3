"""The text of `pt2 audit`."""

from pt2kit._render.terminal import join, safe, style, wrapped
from pt2kit._results.audit import Audit

_SECTIONS = {
    "danger": ("Stock torch would execute", "red"),
    "damage": ("Damaged", "red"),
    "leak": ("Leaks", "yellow"),
    "need": ("Needs", "cyan"),
    "waste": ("Wastes", "cyan"),
}
_MOST_ITEMS = 5


def lines(report: Audit) -> list[str]:
    kinds = {finding.kind for finding in report.findings}
    verdict = style("no danger and no damage", "green")
    if not report.ok:
        words = "dangerous: don't open it with stock torch" if "danger" in kinds else "damaged"
        verdict = style(words, "red")
    result: list[str] = [join(report.path or "archive", ": ", verdict)]
    for kind, (title, colour) in _SECTIONS.items():
        if kind in kinds:
            result += ["", style(title, colour)]
        for finding in (finding for finding in report.findings if finding.kind == kind):
            result += wrapped(finding.message, "  ")
            result += [f"    {safe(item[:200])}" for item in finding.items[:_MOST_ITEMS]]
            if len(finding.items) > _MOST_ITEMS:
                result.append(f"    and {len(finding.items) - _MOST_ITEMS} more (see --json)")
    return result
