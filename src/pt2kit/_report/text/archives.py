"""The text of `pt2 audit`."""

from pt2kit._report.text.terminal import join
from pt2kit._report.text.terminal import safe
from pt2kit._report.text.terminal import style
from pt2kit._report.text.terminal import wrapped
from pt2kit._report.results.archives import Audit

_SECTIONS = {
    "danger": ("Dangers", "red"),
    "damage": ("Damaged", "red"),
    "leak": ("Leaks", "yellow"),
    "need": ("Needs", "cyan"),
    "waste": ("Wastes", "cyan"),
}
_MOST_ITEMS = 5


def lines(report: Audit | Difference) -> list[str]:
    if isinstance(report, Audit):
        return _audit_lines(report)
    return _difference_lines(report)


def _audit_lines(report: Audit) -> list[str]:
    kinds = {finding.kind for finding in report.findings}
    verdict = style("no danger and no damage", "green")
    if report.unvouched:
        verdict = style("no known danger and no damage, but it calls unknown operators", "yellow")
    if not report.ok:
        words = "dangerous: don't open it with stock torch" if "danger" in kinds else "damaged"
        verdict = style(words, "red")
    result: list[str] = [join(report.path or "archive", ": ", verdict)]
    for kind, (title, colour) in _SECTIONS.items():
        if kind in kinds:
            result += ["", style(title, colour)]
        for finding in (finding for finding in report.findings if finding.kind == kind):
            result += wrapped(finding.message, "  ")
            # A file mustn't be able to hide an operator behind five others.
            shown = (
                finding.items if finding.items == report.unvouched else finding.items[:_MOST_ITEMS]
            )
            result += [f"    {safe(item[:200])}" for item in shown]
            if len(shown) < len(finding.items):
                result.append(f"    and {len(finding.items) - len(shown)} more (see --json)")
    return result
