"""The text of `pt2 compare`."""

import math

from msgspec import structs

from pt2kit._errors import listing
from pt2kit._report.results.comparison import (
    Comparison,
    Diagnosis,
    Discrepancy,
    Errors,
    Row,
    SampleError,
)
from pt2kit._report.text.terminal import (
    cache_groups,
    group_name,
    join,
    number,
    plural,
    style,
    table,
    wrapped,
)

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
    for row in shown:
        if row.address == result.culprit and row.inside is not None:
            text += wrapped(f"The own error of {row.address!r} shows in {row.inside_at!r}.")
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
    groups = cache_groups(result.rows, lambda row: row.address, lambda row: (row.kind, row.step))
    rows = list(map(_worst, groups))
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


def _worst(group: list[Row]) -> Row:
    worst = min(group, key=lambda row: (row.ok, row.sqnr))
    if len(group) == 1:
        return worst
    name = worst.address.rpartition(":")[2]
    label = f"{group_name(worst.address)} (worst of {len(group)}: {name})"
    return structs.replace(worst, address=label)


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
    """The worst that the module's own code does."""
    if row.inside is not None:
        return row.inside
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


_MOST_REASONS = 4
_SHORTFALLS = {
    "agreement": "The agreement is {value:.2%}, below the {limit:.2%} that was asked for.",
    "kl": "The KL divergence of {address!r} is {value:.3g}, above the limit of {limit:.3g}.",
    "accuracy": "The accuracy falls by {value:.1%}, more than the limit of {limit:.1%}.",
    "expected accuracy": "By the reference's own probabilities, the candidate loses {value:.1%} "
    "of its answers, more than the limit of {limit:.1%}.",
    "perplexity": "The perplexity is {value:.3g} times as high, above the limit of {limit:.3g}.",
    "cosine": "The mean cosine of {address!r} is {value:.4f}, below the limit of {limit:g}.",
    "sqnr": "{address!r} has a signal-to-noise ratio of {value:.1f} dB, below {limit:g} dB.",
    "equal elements": "Only {value:.1%} of {address!r} is the same, less than {limit:.1%}.",
}


def verdict(result: Comparison) -> str:
    sentences = [f"In the program {result.program!r}:"] if result.program else []
    if not result.comparable:
        reasons = (own.detail for own in result.discrepancies if own.kind == "incomparable")
        return " ".join([*sentences, "The two are not comparable:", *reasons])
    sentences += _passing(result) if result.ok else _failing(result)
    return " ".join(filter(None, sentences))


def _passing(result: Comparison) -> list[str]:
    """Two sides that give another answer are never just said to agree."""
    extent = f"in {plural(len(result.rows), 'compared tensor')}"
    if result.samples is not None:
        extent = f"over {plural(result.samples, 'sample')}"
    sentences = [f"The two agree, {extent}."]
    if changed := _changed_classes(result):
        sentences = [f"The two are within tolerance, {extent}.", f"But {changed}."]
    sentences.append(figures(result))
    if tried := {name: values for name, values in result.sizes.items() if len(values) > 1}:
        sizes = (f"{name} = {', '.join(map(str, values))}" for name, values in tried.items())
        sentences.append(f"Sizes tried: {'; '.join(sizes)}.")
    if result.uncovered:
        sentences.append(f"Not covered: {'; '.join(result.uncovered)}.")
    return sentences


def _failing(result: Comparison) -> list[str]:
    sentences = []
    if result.failed_on:
        sentences.append(f"The two differ {result.failed_on}.")
    elif result.samples is not None:
        sentences.append(f"The two differ, over {plural(result.samples, 'sample')}.")
    diagnosis = result.diagnosis
    is_by_sample = result.worst_sample is not None and not result.failed_on
    if diagnosis and result.culprit is not None:
        sentences.append(f"On sample {result.worst_sample}:" if is_by_sample else "")
        sentences += [_blame(result, diagnosis), *_reasons(result, is_explained=True)]
    else:
        sentences += _reasons(result, is_explained=False)
        sentences.append(_no_blame(diagnosis) if diagnosis else "")
        sentences.append(f"The worst sample is {result.worst_sample}." if is_by_sample else "")
    if result.step is not None and any(row.step for row in result.rows):
        sentences.append(f"It shows from step {result.step}, counting from 0.")
    if result.buffer:
        step = next(row.step for row in result.rows if row.kind == "state" and not row.ok)
        sentences.append(f"The state {result.buffer!r} is the first to differ, after step {step}.")
    if len(result.culprits) > 1:
        sentences.append(f"Also wrong by itself: {listing(result.culprits[1:], 3)}.")
    if not result.failed_on:
        changed = _changed_classes(result)
        sentences += [f"In the end, {changed}." if changed else "", figures(result)]
    return [sentence for sentence in sentences if sentence]


def reasons(result: Comparison) -> str:
    """Why it fails, without the search's findings, for a verb that reports it in its own words."""
    return " ".join(_reasons(result, is_explained=False))


def _reasons(result: Comparison, *, is_explained: bool) -> list[str]:
    """A culprit's own error says more than the errors that it causes in the outputs."""
    found = []
    for own in result.discrepancies:
        is_repeated = own.kind == "values" or own.address == result.culprit
        if not (is_explained and is_repeated and own.value is None):
            found.append(_reason(result, own))
    return list(dict.fromkeys(found))[:_MOST_REASONS]


def _reason(result: Comparison, own: Discrepancy) -> str:
    if own.kind == "values":
        row = next(row for row in result.rows if row.address == own.address and not row.ok)
        return f"{own.address!r} is out of tolerance: {describe(row)}."
    if own.kind == "mismatch":
        return f"{own.address!r} {own.detail}."
    if own.kind == "refused":
        return f"The candidate fails where the reference runs: {own.detail.rstrip('.')}."
    if own.kind in _SHORTFALLS:
        return _SHORTFALLS[own.kind].format(address=own.address, value=own.value, limit=own.limit)
    return own.detail


def _blame(result: Comparison, found: Diagnosis) -> str:
    name = repr(result.culprit) + (f" ({found.class_name})" if found.class_name else "")
    what = describe(found.errors) if found.errors is not None else f"it {found.detail}"
    at = f", at {result.source}" if result.source else ""
    if found.evidence == "compiled alone":
        return f"{name} goes wrong also when compiled alone{at}. {found.detail}"
    if found.evidence == "gradient":
        between = f"between {result.culprit!r} and {found.other!r}"
        return f"The forward passes agree, but the gradient goes wrong {between}: {what}."
    if found.evidence == "artefact":
        folded = f", or else {found.other!r}, which the exporter has folded into it"
        return f"{name} is the first module that goes wrong{found.other and folded}: {what}{at}."
    if found.detail and str(result.culprit).startswith("output:"):
        return f"{name} {found.detail}."
    if found.partner:
        name += f", which is {found.partner!r} in the candidate,"
    return f"{name} is the first to go wrong: {what}{at}."


def _no_blame(found: Diagnosis) -> str:
    if found.evidence == "none":
        return found.detail
    where = f" The largest own error is in {found.other!r}." if found.other else ""
    return f"The results differ by small errors that add up, with no one culprit.{where}"


def _changed_classes(result: Comparison) -> str:
    if result.agreement is None or result.agreement == 1:
        return ""
    changed = round((1 - result.agreement) * result.compared)
    share = f"{changed:,} of {plural(result.compared, result.unit)}"
    return f"the top class of {result.measured!r} changes in {share}"


def figures(result: Comparison) -> str:
    """The figures of quality, where they say more than that two equal sides are equal."""
    parts = []
    if result.agreement is not None:
        parts += [f"agreement {result.agreement:.2%}", f"KL divergence {result.kl:.3g}"]
    if result.accuracy:
        parts.append(f"accuracy from {result.accuracy[0]:.2%} to {result.accuracy[1]:.2%}")
    if result.perplexity:
        parts.append(f"perplexity from {result.perplexity[0]:,.2f} to {result.perplexity[1]:,.2f}")
    if result.cosine is not None:
        parts.append(f"mean cosine {result.cosine:.4f}")
    is_telling = result.is_lossy or result.samples or result.agreement not in (None, 1)
    if not parts or not is_telling:
        return ""
    return f"On {plural(result.compared, result.unit)}: {', '.join(parts)}."


def describe(errors: Errors) -> str:
    if not errors.elements:
        return "its shape differs"
    if errors.nan_count:
        return f"it has {errors.nan_count:,} NaNs"
    return f"it is off by up to {errors.max_abs:.3g} ({errors.sqnr:.1f} dB)"
