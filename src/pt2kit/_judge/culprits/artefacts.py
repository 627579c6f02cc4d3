"""Names the first wrong module of a finished artefact, where the file records modules."""

import math
from collections import defaultdict

import torch
from msgspec import Struct, structs

from pt2kit._ir.graph.nodes import source_line
from pt2kit._ir.select.addresses import Address
from pt2kit._judge import verdict
from pt2kit._judge.backends.failure import Failure
from pt2kit._judge.backends.interface import ScopeOutput
from pt2kit._judge.judge import Judge
from pt2kit._judge.policy import HEALED_DB, JUMP_DB
from pt2kit._judge.sides.compiled import ArtefactSide
from pt2kit._judge.sides.program import ProgramSide
from pt2kit._judge.sides.protocol import Point, Side, judging
from pt2kit._report.analysis.alignment import Site
from pt2kit._report.results.comparison import Comparison, Diagnosis, Errors, Row
from pt2kit._runtime.containers import Inputs
from pt2kit._runtime.metrics import Tolerance, measure


class _Pair(Struct, kw_only=True):
    """A value of the artefact, and the module call whose result is most like it."""

    output: ScopeOutput
    site: Site
    errors: Errors


def located_in_artefact(judge: Judge, result: Comparison) -> Comparison:
    """If the outputs differ, an .onnx is run again with its modules exposed."""
    trial, tally = judge.suspect, judge.tally
    if trial is None or tally is None or not verdict.has_wrong_values(result):
        return result
    model, artefact = (
        judge.sides if isinstance(judge.candidate, ArtefactSide) else judge.sides[::-1]
    )
    assert isinstance(artefact, ArtefactSide)
    call = trial.calls[0]
    pairs = _pairs(model, artefact, call, tally.tolerance) if len(trial.calls) == 1 else {}
    if not pairs:
        return _unlocated(result, "The file records no module that the other side has")
    result = structs.replace(result, rows=(*map(_row, pairs.values()), *result.rows))
    guilty = _first_wrong(pairs)
    if guilty is None:
        return _unlocated(result, "The error doesn't start in any one module")
    return _blaming(result, guilty, model, call)


def _pairs(
    model: Side, artefact: ArtefactSide, call: Inputs, tolerance: Tolerance
) -> dict[str, _Pair]:
    """By the value's name, in order of execution, less those that prove to be ill matched."""
    if artefact.backend.name != "onnxruntime" or model.engine == "runtime":
        return {}
    try:
        outputs = artefact.backend.scope_outputs(artefact.feed(call))
    except Failure:
        return {}
    results = _results_by_path(model, call, {m for o in outputs for m in o.modules})
    pairs = {}
    for output in outputs:
        rivals = [
            _Pair(output=output, site=site, errors=measure(tensor, output.value, tolerance))
            for path in output.modules
            for site, tensor in results[path]
            if tensor.shape == output.value.shape
            and tensor.is_floating_point() == output.value.is_floating_point()
        ]
        if rivals:
            pairs[output.name] = max(rivals, key=lambda p: (p.errors.ok, p.errors.sqnr))
    return _well_matched(outputs, pairs)


def _blaming(result: Comparison, guilty: _Pair, model: Side, call: Inputs) -> Comparison:
    """The exporter folds a batch norm into the layer before it, and records only the norm."""
    site = guilty.site
    owners = {weight.rpartition(".")[0] for weight in guilty.output.weights}
    owners -= set(guilty.output.modules)
    host = next((own for own in model.sites(call) if _path(own) in owners), None)
    culprit = host if host and "BatchNorm" in site.class_name else site
    diagnosis = Diagnosis(
        evidence="artefact",
        class_name=culprit.class_name,
        errors=guilty.errors,
        other="" if culprit is site else site.address,
    )
    return structs.replace(
        result,
        culprit=culprit.address,
        culprits=(culprit.address,),
        diagnosis=diagnosis,
        source=_line(model, culprit),
    )


def _line(model: Side, site: Site) -> str:
    """The module's line, if it has just one. The file doesn't show which node is wrong."""
    calls = model.program.calls.all if isinstance(model, ProgramSide) else []
    steps = (step for call in calls if call.address == site.address for step in call.steps)
    lines = {str(source_line(step.node) or "") for step in steps}
    return lines.pop() if len(lines) == 1 else ""


def _path(site: Site) -> str:
    return Address.parse(site.address).name


def _results_by_path(
    side: Side, call: Inputs, paths: set[str]
) -> dict[str, list[tuple[Site, torch.Tensor]]]:
    """What every call of these modules returns, with the norm's result for one that absorbs it."""
    sites = {site.address: site for site in side.sites(call)}
    absorbing = {s.folds_into: s for s in sites.values() if s.folds_into and _path(s) in paths}
    results: dict[str, list[tuple[Site, torch.Tensor]]] = defaultdict(list)

    def keep(point: Point, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if not point.is_input:
            copies = [tensor.to("cpu", copy=True) for tensor in tensors]
            for site in filter(None, (sites[point.address], absorbing.get(point.address))):
                results[_path(site)] += [(site, copy) for copy in copies]
        return tensors

    wanted = [a for a, site in sites.items() if _path(site) in paths or a in absorbing]
    with judging():
        side.player(wanted).play(call, keep)
    return results


def _well_matched(outputs: list[ScopeOutput], pairs: dict[str, _Pair]) -> dict[str, _Pair]:
    """Drop each pair that differs though all that is computed from it is right.

    An optimiser moves work across the edges of modules, so a value may leave one without being its
    result. Each pair's `sources` then skip the values that have no pair.
    """
    readers: dict[str, list[_Pair]] = defaultdict(list)
    for pair in _linked(outputs, pairs).values():
        for source in pair.output.sources:
            readers[source].append(pair)

    def is_healed(pair: _Pair) -> bool:
        later = [reader.errors for reader in readers[pair.output.name]]
        least = pair.errors.sqnr + HEALED_DB
        return not pair.errors.ok and any(errors.ok and errors.sqnr > least for errors in later)

    return _linked(outputs, {name: pair for name, pair in pairs.items() if not is_healed(pair)})


def _linked(outputs: list[ScopeOutput], pairs: dict[str, _Pair]) -> dict[str, _Pair]:
    nearest: dict[str, set[str]] = {}
    for output in outputs:
        found = ({name} if name in pairs else nearest.get(name, set()) for name in output.sources)
        nearest[output.name] = set().union(*found)
    return {
        name: structs.replace(p, output=structs.replace(p.output, sources=tuple(nearest[name])))
        for name, p in pairs.items()
    }


def _first_wrong(pairs: dict[str, _Pair]) -> _Pair | None:
    """The first pair out of tolerance, or the one before it at which the error jumps.

    A small fault can stay within tolerance for some layers, and the one in which it passes the
    limit is innocent.
    """
    pair = next((pair for pair in pairs.values() if not pair.errors.ok), None)
    while pair is not None:
        sources = (pairs[name] for name in pair.output.sources)
        worst = min(sources, key=lambda source: source.errors.sqnr, default=None)
        before = worst.errors.sqnr if worst else math.inf
        if before > pair.errors.sqnr + JUMP_DB:
            return pair if worst or not pair.errors.ok else None
        pair = worst
    return None


def _row(pair: _Pair) -> Row:
    return Row(
        **structs.asdict(pair.errors),
        address=pair.site.address,
        candidate=pair.output.name,
        class_name=pair.site.class_name,
        depth=pair.site.depth,
    )


def _unlocated(result: Comparison, reason: str) -> Comparison:
    return verdict.unlocated(result, f"{reason}, so pt2kit can't say where.")
