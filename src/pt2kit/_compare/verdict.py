"""From what was measured to a `Comparison`: its rows, and its verdict in words."""

from collections.abc import Mapping, Sequence

from msgspec import Struct, structs

from pt2kit._analysis.alignment import Site
from pt2kit._compare.culprits import Blame, Match
from pt2kit._compare.lockstep import Key
from pt2kit._compare.top_class import TopClasses
from pt2kit._errors import InputError, listing
from pt2kit._observe.metrics import Sums, Tolerance
from pt2kit._results.comparison import Comparison, Errors, Row

_AGREE = "The two agree"
_SIZE_GAP = "the dynamic size"
NO_SCORES = (
    "no output holds class scores, so there is no agreement to measure",
    "That takes an output named like 'logits', or a first one that is [batch, classes]. For "
    "others, use --min-sqnr (min_sqnr=).",
)


class Measurements(Struct):
    """`whole` is from the plain run, and `own` from the corrected one, if there was one.

    `blames` are all the own errors, `guilty` those that fail, and `source` the first one's line.
    """

    match: Match
    tolerance: Tolerance
    whole: Mapping[Key, Sums]
    own: Mapping[Key, Sums] | None = None
    blames: Sequence[Blame] = ()
    guilty: Sequence[Blame] = ()
    source: str = ""


def comparison(evidence: Measurements, *, ranks: bool = False) -> Comparison:
    match, guilty = evidence.match, evidence.guilty
    rows = rows_of(evidence)
    bad = [row for row in rows if not row.ok]
    # An inner error that no module is to blame for, and that no result shows, is only rounding.
    is_ok = not guilty and all(row.kind == "activation" for row in bad)
    keyed = zip(evidence.whole, rows, strict=True)
    state = next((key for key, row in keyed if key.kind == "state" and not row.ok), None)
    step = None
    if not is_ok:
        steps = [row.step for row in bad if row.kind != "state"] or [row.step for row in bad]
        step = min(steps) if steps else guilty[0].key.step

    sentences = [f"{_AGREE}, in {len(rows)} compared tensors." if is_ok else _failure(evidence)]
    named = guilty[0].address if guilty else None
    sentences += problems([row for row in rows if row.address != named])
    if step is not None and any(row.step for row in rows):
        sentences.append(f"It shows from step {step}, counting from 0.")
    if state:
        name = state.address.name
        sentences.append(f"The state {name!r} is the first to differ, after step {state.step}.")
    if len(guilty) > 1:
        sentences.append(f"Also wrong by itself: {listing((b.address for b in guilty[1:]), 3)}.")

    compared = {key.point.address for key in evidence.whole}
    ranking = sorted(evidence.blames, key=lambda blame: blame.errors.sqnr) if ranks else []
    return Comparison(
        ok=is_ok,
        culprit=named,
        culprits=tuple(blame.address for blame in guilty),
        verdict=" ".join(sentences),
        source=evidence.source,
        rows=tuple(rows),
        unpaired_reference=tuple(address for address in match.sites if address not in compared),
        unpaired_candidate=tuple(
            site.address
            for site in match.candidate_sites
            if match.pairing.results.get(site.address) not in compared
        ),
        ranking=tuple(dict.fromkeys(blame.address for blame in ranking)),
        step=step,
        buffer=state.address.name if state else None,
    )


def rows_of(evidence: Measurements) -> list[Row]:
    """A row for each pair of the plain run. Its own error is the worst that its call made."""
    worst: dict[tuple[int, str], Errors] = {}
    for blame in sorted(evidence.blames, key=lambda blame: -blame.errors.sqnr):
        worst[blame.key.step, blame.address] = blame.errors
    rows = []
    for key, sums in evidence.whole.items():
        site = evidence.match.sites.get(key.point.address, Site(key.point.address))
        address, own = str(key.address), None
        if evidence.own is not None:
            own = worst.get((key.step, address))
            if own is None and key in evidence.own:
                own = evidence.own[key].errors(evidence.tolerance)
        partner = structs.replace(key, point=evidence.match.partner(key.point))
        rows.append(
            Row(
                **structs.asdict(sums.errors(evidence.tolerance)),
                address=address,
                candidate=str(partner.address),
                kind=key.kind,
                class_name=site.class_name,
                depth=site.depth,
                step=key.step,
                own=own,
                problem=sums.problem,
            )
        )
    return rows


def has_wrong_values(result: Comparison) -> bool:
    """Whether a layer may be to blame. None is for an output that is missing, or one too many."""
    return any(not row.ok and not row.problem.startswith("is ") for row in result.rows)


def problems(rows: Sequence[Row]) -> list[str]:
    """A sentence for each of the first outputs that couldn't be measured at all."""
    named = {row.address: row.problem for row in rows if row.problem and row.kind == "output"}
    return [f"{address!r} {problem}." for address, problem in named.items()][:4]


def _failure(evidence: Measurements) -> str:
    if not evidence.guilty:
        largest = min(evidence.blames, key=lambda blame: blame.errors.sqnr, default=None)
        where = f" The largest own error is in {largest.address!r}." if largest else ""
        return f"The results differ by small errors that add up, with no one culprit.{where}"
    first = evidence.guilty[0]
    if first.problem and first.key.kind == "output":
        return f"{first.address!r} {first.problem}."
    name = repr(first.address)
    if (site := evidence.match.sites.get(first.address)) and site.class_name:
        name += f" ({site.class_name})"
    if (partner := evidence.match.partners.get(first.address, first.address)) != first.address:
        name += f", which is {partner!r} in the candidate,"
    what = f"it {first.problem}" if first.problem else describe(first.errors)
    return f"{name} is the first to go wrong: {what}{at(evidence.source)}."


def at(source: str) -> str:
    return f", at {source}" if source else ""


def describe(errors: Errors) -> str:
    if not errors.elements:
        return "its shape differs"
    if errors.nan_count:
        return f"it has {errors.nan_count:,} NaNs"
    return f"it is off by up to {errors.max_abs:.3g} ({errors.sqnr:.1f} dB)"


def with_top_classes(result: Comparison, classes: TopClasses | None) -> Comparison:
    """Two sides that give another answer are never just said to agree."""
    if classes is None:
        return result
    text = result.verdict
    if classes.same < classes.rows and result.ok:
        text = text.replace(_AGREE, "The two are within tolerance", 1) + f" But {classes}."
    elif classes.same < classes.rows:
        text += f" In the end, {classes}."
    return structs.replace(result, verdict=text, agreement=classes.agreement)


def with_uncovered(result: Comparison, gaps: Sequence[str]) -> Comparison:
    text = result.verdict
    if gaps and result.ok:
        text += _not_covered(gaps)
    return structs.replace(result, verdict=text, uncovered=(*result.uncovered, *gaps))


def _not_covered(gaps: Sequence[str]) -> str:
    return f" Not covered: {'; '.join(gaps)}."


def with_chance(result: Comparison, drawers: Sequence[str]) -> Comparison:
    """`drawers` are the calls whose random numbers keep some pairs from being judged."""
    if not drawers:
        return result
    gap = f"what depends on the random numbers of {listing(drawers, 3)}"
    result = structs.replace(result, uncovered=(*result.uncovered, gap))
    if not result.ok:
        return result
    return not_comparable(
        result,
        f"{listing(drawers, 3)} draws random numbers, and each side draws its own. The "
        f"{len(result.rows)} tensors that don't depend on them agree.",
    )


def not_comparable(result: Comparison, reason: str) -> Comparison:
    return structs.replace(
        result,
        ok=False,
        comparable=False,
        culprit=None,
        culprits=(),
        source="",
        agreement=None,
        verdict=f"The two are not comparable: {reason}",
    )


def with_sizes(result: Comparison, tried: Sequence[Mapping[str, int]]) -> Comparison:
    """Says at which values each dynamic size was compared."""
    values = {name: sorted({sizes[name] for sizes in tried}) for name in tried[0]}
    # Sizes that a guard ties together have the same values, and are said once.
    several = {", ".join(map(str, own)): name for name, own in reversed(values.items()) if own[1:]}
    if several:
        sizes = "; ".join(f"{name} = {own}" for own, name in reversed(several.items()))
        result = structs.replace(result, verdict=f"{result.verdict} Sizes tried: {sizes}.")
    gaps = [
        f"{_SIZE_GAP} {name} at any value but {own[0]}"
        for name, own in values.items()
        if not own[1:]
    ]
    return with_uncovered(result, gaps)


def without_size_gaps(result: Comparison) -> Comparison:
    """For one call of a series, in which the other calls have other sizes."""
    gaps = [gap for gap in result.uncovered if gap.startswith(_SIZE_GAP)]
    return structs.replace(
        result,
        verdict=result.verdict.replace(_not_covered(gaps), ""),
        uncovered=tuple(gap for gap in result.uncovered if gap not in gaps),
    )


def at_sizes(failure: Comparison, sizes: Mapping[str, int]) -> Comparison:
    where = ", ".join(f"{name} = {size}" for name, size in sizes.items())
    text = f"The two differ at {where}, though not at the given sizes. {failure.verdict}"
    return structs.replace(failure, verdict=text)


def gated(result: Comparison, least: float, *, decides_alone: bool) -> Comparison:
    """The result once the agreement of the top class must be at least `least`."""
    if result.agreement is None:
        if result.ok:
            raise InputError(*NO_SCORES)
        return result
    if result.agreement < least:
        text = f"{below(result.agreement, least)} {result.verdict}"
        return structs.replace(result, ok=False, verdict=text)
    if result.ok or not decides_alone or problems(result.rows):
        return result
    text = f"The agreement is {result.agreement:.2%}, which is enough. {result.verdict}"
    return structs.replace(result, ok=True, verdict=text)


def below(agreement: float, least: float) -> str:
    return f"The agreement is {agreement:.2%}, below the {least:.2%} that was asked for."
