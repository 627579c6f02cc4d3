"""The text of `pt2 compare`."""

import math

from pt2kit._errors import listing
from pt2kit._report.text.terminal import join
from pt2kit._report.text.terminal import number
from pt2kit._report.text.terminal import style
from pt2kit._report.text.terminal import table
from pt2kit._report.text.terminal import wrapped
from pt2kit._report.text.part_render_verdict import verdict
from pt2kit._report.results.comparison import Comparison
from pt2kit._report.results.comparison import Errors
from pt2kit._report.results.comparison import Row
from pt2kit._report.results.comparison import SampleError

_MOST_ROWS = 16
_BAR = 12
_DECIBELS_PER_MARK = 10


def lines(result: Comparison) -> list[str]:
    colour = "green" if result.ok else "red"
    text: list[str] = [style(line, colour) for line in wrapped(verdict(result))]
    text += wrapped(f"Ran on {result.inputs}.") if result.inputs else []
    if result.ranking:
        own = {row.address: row for row in result.rows if row.own is not None}
        ranked = [own[address] for address in result.ranking if address in own][:5]
        text += ["", *table(("worst own error", "~class", ">SQNR", ""), map(_ranked, ranked))]
    if result.sensitivity:
        effects = ([e.address, e.class_name, f"{e.sqnr:.1f} dB"] for e in result.sensitivity[:10])
        text += ["", *table(("largest effect on the outputs", "~class", ">SQNR"), effects)]
    if result.worst_samples and result.worst_samples[0].sqnr < math.inf:
        header: tuple[str, ...] = (">worst samples", ">max abs", ">SQNR", "top class", "")
        text += ["", *table(header, map(_sample, result.worst_samples))]
    shown = _shown(result)
    header = ("address", ">step", ">max abs", ">cosine", ">SQNR", ">own", ">NaN", ">off", "error")
    has_steps = any(row.step for row in result.rows)
    if shown:
        text += ["", *table(header, (_cells(row, result.culprit, has_steps) for row in shown))]
    if len(shown) < len(result.rows):
        text += wrapped(f"{len(shown)} of {len(result.rows)} rows are shown. --json has all.")
    for side, names in (
        ("reference", result.unpaired_reference),
        ("candidate", result.unpaired_candidate),
    ):
        text += wrapped(f"Only in the {side}: {listing(names, 4)}.", hanging="  ") if names else []
    if not result.ok and result.uncovered:  # A passing verdict has said this already.
        text += wrapped(f"Not covered: {'; '.join(result.uncovered)}.", hanging="  ")
    for other in result.others:
        text += [
            "",
            *(style(line, "green" if other else "red") for line in wrapped(verdict(other))),
        ]
    return text


def _shown(result: Comparison) -> list[Row]:
    """The culprit with its neighbours, the outputs, and the outermost modules that fit."""
    rows = list(result.rows)
    if len(rows) <= _MOST_ROWS:
        return rows
    centre = next(
        (i for i, row in enumerate(rows) if row.address == result.culprit and not row.ok), None
    )
    picked = set() if centre is None else set(range(centre - 1, centre + 2))
    picked |= set(
        [
            i
            for i, row in enumerate(rows)
            if row.kind == "output" or (row.kind == "state" and not row.ok)
        ][:4]
    )
    for depth in sorted({row.depth for row in rows if row.depth}):
        level = [index for index, row in enumerate(rows) if row.depth == depth]
        room = _MOST_ROWS - len(picked)
        picked.update(level[:: math.ceil(len(level) / room)] if room > 0 else ())
    return [row for index, row in enumerate(rows) if index in picked]


def _cells(row: Row, culprit: str | None, has_steps: bool) -> list[str]:
    name = ("grad/" if row.kind == "gradient" else "") + row.address
    is_guilty = row.address == culprit and not _own(row).ok
    return [
        style(name, "red") if is_guilty else name,
        str(row.step) if has_steps else "",
        number(row.max_abs),
        f"{row.cosine:.4f}",
        _decibels(row),
        _decibels(row.own) if row.own is not None else "",
        str(row.nan_count or ""),
        str(row.mismatched or ""),
        join(_bar(row), style(" <", "red") if is_guilty else ""),
    ]


def _own(row: Row) -> Errors:
    return row if row.own is None else row.own


def _sample(sample: SampleError) -> list[str]:
    top_class = {None: "", True: "same", False: "changed"}[sample.same_top_class]
    return [str(sample.index), number(sample.max_abs), _decibels(sample), top_class, _bar(sample)]


def _ranked(row: Row) -> list[str]:
    own = _own(row)
    return [row.address, row.class_name, _decibels(own), _bar(own)]


def _decibels(errors: Errors | SampleError) -> str:
    return "exact" if errors.sqnr == math.inf else f"{errors.sqnr:.0f} dB"


def _bar(errors: Errors | SampleError) -> str:
    marks = _BAR - min(max(errors.sqnr, 0), _BAR * _DECIBELS_PER_MARK) / _DECIBELS_PER_MARK
    return style("█" * round(marks), "dim" if errors.ok else "yellow")
