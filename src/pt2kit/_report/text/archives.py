"""The text of `pt2 audit` and `pt2 diff`."""

from collections import Counter

from pt2kit._report.results.archives import Audit, Change, Difference
from pt2kit._report.text.terminal import join, number, plural, safe, style, wrapped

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


_SIGNS = {"added": ("+", "green"), "removed": ("-", "red"), "changed": ("~", "yellow")}
_MOST_CHANGES = 200


def _difference_lines(difference: Difference) -> list[str]:
    if difference.ok:
        return [style("No differences.", "green")]
    groups: dict[str, list[Change]] = {}
    for change in difference.changes[:_MOST_CHANGES]:
        title = "signature" if change.what == "signature" else change.module or "(root)"
        if change.what == "program":
            title = "programs"
        elif change.program:
            title = f"{change.program}: {title}"
        groups.setdefault(title, []).append(change)
    counts = Counter(change.what for change in difference.changes)
    text: list[str] = [", ".join(plural(count, f"{what} change") for what, count in counts.items())]
    for title, changes in groups.items():
        text += [
            "",
            style(title, "bold"),
            *(line for change in changes for line in _change_lines(change)),
        ]
    rest = len(difference.changes) - _MOST_CHANGES
    if rest > 0:
        text += ["", f"and {rest} more (--json)"]
    return text


def _change_lines(change: Change) -> list[str]:
    def line(kind: str, text: str) -> str:
        return join("  ", style(*_SIGNS[kind]), " ", text)

    if change.what == "program":
        return [line(change.kind, change.name)]
    if change.what == "node":
        return [
            line(kind, text)
            for kind, text in (("removed", change.before), ("added", change.after))
            if text
        ]
    name = "module" if change.what == "module" else change.name.removeprefix(f"{change.module}.")
    detail = " to ".join(dict.fromkeys(filter(None, (change.before, change.after))))
    if change.max_abs == 0 and change.before == change.after:
        detail += ", only in the signs of zeros"
    elif change.max_abs is not None:
        detail += f", by up to {number(change.max_abs)} ({change.relative:.2%} of its norm)"
    return [line(change.kind, f"{name}: {detail}")]
