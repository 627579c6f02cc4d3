"""From what was measured to a `Comparison`, which is data. Its sentences are made when shown."""

import math
from collections.abc import Mapping, Sequence

from msgspec import structs

from pt2kit._errors import listing
from pt2kit._judge.culprits.blame import Match
from pt2kit._judge.lockstep import Key
from pt2kit._judge.measurements import Measurements
from pt2kit._judge.policy import Policy
from pt2kit._judge.trial_inputs import Trial
from pt2kit._report.analysis.alignment import Site
from pt2kit._report.results.comparison import Comparison, Diagnosis, Discrepancy, Row
from pt2kit._report.text.terminal import plural

NO_SCORES = (
    "no output holds class scores, so there is no agreement, KL divergence or accuracy to measure",
    "That takes two or more classes, in an output named like 'logits' or a first one that is "
    "[batch, classes]. For others, such as a reranker's one score, use --min-sqnr (min_sqnr=).",
)
_FIGURES = "measured compared unit agreement kl accuracy perplexity cosine".split()
_MOST_SIZES = 8  # of a dataset's many lengths, the least and the largest are kept


def discrepancies(tally: Measurements, key: Key, is_made_up: bool) -> list[Discrepancy]:
    """Each way in which one output falls short of its own policy."""
    found = tally.policies[key].discrepancies(tally.outputs[key], is_made_up=is_made_up)
    return [structs.replace(own, address=str(key.address)) for own in found]


def is_settled(tally: Measurements) -> bool:
    """Whether an output has failed in a way that no further sample can make up for."""
    for key, sums in tally.outputs.items():
        policy = tally.policies[key]
        counts_elements = policy.is_by_element and policy.tolerance.min_sqnr is None
        if sums.errors.problem or sums.errors.odd or (counts_elements and sums.errors.mismatched):
            return True
    return False


def comparison(
    tally: Measurements,
    match: Match,
    policy: Policy,
    *,
    is_made_up: bool,
    minds_modules: bool,
    trusts_values: bool,
) -> Comparison:
    """With `minds_modules`, a module or state that is out of tolerance fails it too.

    Values that were paired by structure alone may be ill matched. So without `trusts_values`, they
    count only if something else differs too.
    """
    by_output = {key: discrepancies(tally, key, is_made_up) for key in tally.outputs}
    rows = {key: _row(tally, match, key, by_output.get(key)) for key in tally.found}
    bad = [key for key, row in rows.items() if not row.ok]
    if not trusts_values and all(key.address.kind == "value" for key in bad):
        for key in bad:
            del rows[key], tally.found[key]
        bad = []
    found = [own for key in by_output for own in by_output[key]]
    states = [key for key in bad if key.kind == "state"] if minds_modules else []
    found += [Discrepancy(kind="values", address=str(key.address)) for key in states]
    is_ok = not found and not (minds_modules and bad)
    steps = [key.step for key in bad if key.kind != "state"] or [key.step for key in bad]
    compared = {key.point.address for key in rows}
    result = Comparison(
        ok=is_ok,
        rows=tuple(rows.values()),
        discrepancies=tuple(found),
        is_lossy=policy.is_lossy or any(own.is_lossy for own in tally.policies.values()),
        unpaired_reference=tuple(address for address in match.sites if address not in compared),
        unpaired_candidate=tuple(
            site.address
            for site in match.candidate_sites
            if match.pairing.results.get(site.address) not in compared
        ),
        step=None if is_ok else min(steps, default=0),
        buffer=states[0].address.name if states else None,
        uncovered=_gaps(tally),
    )
    return _with_samples(_with_figures(result, tally), tally)


def _row(tally: Measurements, match: Match, key: Key, found: list[Discrepancy] | None) -> Row:
    """An output is as `ok` as its policy says, and any other pair as the tolerance does."""
    sums, site = tally.found[key], match.sites.get(key.point.address, Site(key.point.address))
    errors = sums.errors(tally.tolerance)
    if found is not None:
        errors = structs.replace(errors, ok=not found)
    return Row(
        **structs.asdict(errors),
        address=str(key.address),
        candidate=str(structs.replace(key, point=match.partner(key.point)).address),
        kind=key.kind,
        class_name=site.class_name,
        depth=site.depth,
        step=key.step,
        problem=sums.problem,
    )


def _gaps(tally: Measurements) -> tuple[str, ...]:
    gaps = [f"the output {listing(tally.opaque, 3)}, which is no tensor"] if tally.opaque else []
    if not tally.policies:
        gaps.append("the outputs, which weren't saved")
    return tuple(gaps)


def _with_figures(result: Comparison, tally: Measurements) -> Comparison:
    name, sums = tally.headline() or ("", None)
    if sums is None:
        return structs.replace(result, compared=tally.samples or tally.rows)
    result = structs.replace(result, measured=name, compared=sums.vectors, cosine=sums.cosine)
    if sums.scores is None:
        return result
    return structs.replace(
        result,
        compared=sums.scores.rows,
        unit="token" if sums.kind == "tokens" else "row",
        agreement=sums.scores.agreement,
        kl=sums.scores.kl,
        accuracy=sums.scores.accuracy,
        perplexity=sums.scores.perplexity,
    )


def _with_samples(result: Comparison, tally: Measurements) -> Comparison:
    if not tally.worst:
        return result
    worst = tuple(tally.worst)
    return structs.replace(
        result, samples=tally.samples, worst_sample=worst[0].index, worst_samples=worst
    )


def data_label(tally: Measurements, first: Trial) -> str:
    if first.kind == "text":
        return "on text that the model wrote itself"
    return f"on the dataset's {plural(tally.samples, 'sample')}"


def with_trial(result: Comparison, label: str, sizes: Sequence[Mapping[str, int]]) -> Comparison:
    """The result once the two have also agreed on these inputs."""
    values = {name: set(own) for name, own in result.sizes.items()}
    for name, size in (item for own in sizes for item in own.items()):
        values.setdefault(name, set()).add(size)
    kept = {name: sorted(own) for name, own in values.items()}
    kept = {
        name: own if len(own) <= _MOST_SIZES else [own[0], own[-1]] for name, own in kept.items()
    }
    return structs.replace(
        result, tried=(*result.tried, label), sizes={name: tuple(own) for name, own in kept.items()}
    )


def after(given: Comparison, data: Comparison) -> Comparison:
    """The verdict on some data, with the modules' rows that the given inputs showed before."""
    modules = tuple(row for row in given.rows if row.kind == "activation")
    sizes = [{name: size} for name, own in given.sizes.items() for size in own]
    return structs.replace(
        with_trial(data, "", sizes),
        rows=(*modules, *data.rows),
        tried=(*given.tried, *data.tried),
        unpaired_reference=given.unpaired_reference,
        unpaired_candidate=given.unpaired_candidate,
    )


def failing_after(passed: Comparison, failure: Comparison) -> Comparison:
    """A failure on made-up inputs, with the figures of the real ones."""
    kept = [*_FIGURES, "tried", "sizes", "samples", "worst_sample", "worst_samples", "is_lossy"]
    return structs.replace(failure, **{name: getattr(passed, name) for name in kept})


def not_comparable(result: Comparison, reason: str) -> Comparison:
    return structs.replace(
        result,
        ok=False,
        comparable=False,
        discrepancies=(Discrepancy(kind="incomparable", detail=reason),),
        culprit=None,
        culprits=(),
        diagnosis=None,
        source="",
        agreement=None,
        kl=None,
    )


def failed(result: Comparison, discrepancy: Discrepancy) -> Comparison:
    return structs.replace(result, ok=False, discrepancies=(*result.discrepancies, discrepancy))


def unlocated(result: Comparison, reason: str) -> Comparison:
    """For outputs that differ, where no module can be blamed."""
    diagnosis = Diagnosis(evidence="none", detail=reason)
    return structs.replace(result, culprit=None, culprits=(), source="", diagnosis=diagnosis)


def has_wrong_values(result: Comparison) -> bool:
    """Whether a layer may be to blame. None is for an output that is missing, or one too many."""
    return result.comparable and any(not row.ok and not row.problem for row in result.rows)


def worst_output(result: Comparison) -> Row | None:
    """The output with the lowest signal-to-noise ratio, of those that could be measured."""
    outputs = (row for row in result.rows if row.kind == "output" and not row.problem)
    return min(
        outputs, key=lambda row: -math.inf if math.isnan(row.sqnr) else row.sqnr, default=None
    )
