"""Runs two sides beside each other, and decides whether they agree."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from msgspec import structs

from pt2kit._compare import verdict
from pt2kit._compare.culprits import Match, culprits
from pt2kit._compare.gradients import with_gradients
from pt2kit._compare.guilty_line import guilty_line
from pt2kit._compare.lockstep import Key, Lockstep, Pairing
from pt2kit._compare.lone_fault import lone_own_error
from pt2kit._compare.other_sizes import other_inputs, sizes_of
from pt2kit._compare.sides.program import ProgramSide
from pt2kit._compare.sides.protocol import Arguments, Side, coarsest
from pt2kit._compare.top_class import TopClasses, scores_among, top_classes
from pt2kit._errors import Error, InputError, listing
from pt2kit._ir import control
from pt2kit._observe.metrics import Sums, Tolerance
from pt2kit._observe.padding import MASK
from pt2kit._results.comparison import Comparison
from pt2kit._runtime.containers import unflatten
from pt2kit._torch.generators import seeded_generators

QUANTIZED_SQNR = 20.0


@contextmanager
def judging() -> Iterator[None]:
    """The modes in which sides run. The caller's random generators are left as they were."""
    with torch.inference_mode(False), torch.no_grad(), seeded_generators(0):
        yield


def mask_among(inputs: Mapping[str, Any]) -> Any:
    """The mask of the tokens that the outputs belong to, if the inputs have one."""
    has_decoder = any(str(name).startswith("decoder_") for name in inputs)
    return inputs.get(f"decoder_{MASK}" if has_decoder else MASK)


class Judge:
    """`tolerance` is completed from the sides. With `outputs_only`, no module is looked at."""

    def __init__(
        self, reference: Side, candidate: Side, tolerance: Tolerance, *, outputs_only: bool = False
    ) -> None:
        self.reference = reference
        self.candidate = candidate
        sides = (reference, candidate)
        self.program_side = next((side for side in sides if isinstance(side, ProgramSide)), None)
        is_quantised = reference.is_quantized != candidate.is_quantized
        if is_quantised and tolerance.is_default:
            tolerance = Tolerance(min_sqnr=QUANTIZED_SQNR)
        dtypes = {side.dtype for side in sides if side.dtype}
        self.tolerance = structs.replace(tolerance, coarsest=coarsest(dtypes))
        self.outputs_only = outputs_only
        self._ranks = is_quantised or len(dtypes) > 1

    def match(self, call: Arguments) -> Match:
        if self.outputs_only:
            return Match(self.reference, self.candidate, [], [])
        sites = self.reference.sites(call), self.candidate.sites(call)
        return Match(self.reference, self.candidate, *sites)

    def compare(
        self, calls: Sequence[Arguments], grad_of: Callable[[Any], Any] | None = None
    ) -> Comparison:
        """The verdict on these calls, between which the sides carry their state.

        One run measures every pair. Only if some pair is out of tolerance, or the layers are to be
        ranked, a corrected run follows and gives each module's own error. Two programs that differ
        in one place only need none.
        """
        with judging():
            match = self.match(calls[0])
            lockstep = Lockstep(self.reference, self.candidate, match.pairing, self.tolerance)
            for step, call in enumerate(calls):
                lockstep.run(call, step)
            whole, by_chance = self.without_chance(lockstep.found)
            if not whole and not by_chance:
                raise InputError(
                    "the two sides have no tensor in common", "Are they the same model?"
                )
            classes, gaps = self.top_classes(lockstep, calls[-1]), self.uncovered(lockstep)
            del lockstep  # It holds both sides' outputs, and the search makes them again.
            result = self._located(match, whole, calls, is_by_chance=bool(by_chance))
            if grad_of is not None:
                result = with_gradients(result, match, calls[0], grad_of, self.tolerance)
        result = verdict.with_top_classes(result, classes)
        return verdict.with_chance(verdict.with_uncovered(result, gaps), by_chance)

    def _located(
        self, match: Match, whole: dict[Key, Sums], calls: Sequence[Arguments], is_by_chance: bool
    ) -> Comparison:
        tolerance = self.tolerance
        failed = [key for key, sums in whole.items() if not sums.errors(tolerance).ok]
        # Values that were paired by structure alone may be ill matched, so they raise no alarm.
        both_run = self.reference.can_run and self.candidate.can_run
        if both_run and all(key.address.kind == "value" for key in failed):
            whole = {key: sums for key, sums in whole.items() if key not in failed}
            failed = []
        if not self.candidate.can_run:  # Its file may not have the order of execution.
            order = {address: position for position, address in enumerate(match.sites)}
            keys = sorted(whole, key=lambda key: order.get(key.point.address, len(order)))
            whole = {key: whole[key] for key in keys}
        own = None
        can_correct = self.candidate.can_be_corrected and match.pairing.results
        if can_correct and (failed or self._ranks):
            by_shape = any(sums.problem for key, sums in whole.items() if key.kind == "output")
            own = lone_own_error(match, whole) or match.own_errors(
                calls, tolerance, by_shape=by_shape
            )
            own = self.without_chance(own)[0] if is_by_chance else own
        blames = match.blames(whole if own is None else own, tolerance)
        guilty = culprits(blames)
        if own is None:  # Uncorrected, every later error may be inherited.
            guilty = guilty[:1]
        source = ""
        if (
            guilty
            and (match.pairing.results or self.candidate.can_be_corrected)
            and not self.outputs_only
        ):
            source = guilty_line(match, guilty[0], calls[0], tolerance)
        evidence = verdict.Measurements(match, tolerance, whole, own, blames, guilty, source)
        return verdict.comparison(evidence, ranks=self._ranks)

    def without_chance(self, found: Mapping[Key, Sums]) -> tuple[dict[Key, Sums], list[str]]:
        """The pairs that can be judged, and the random calls behind those that can't.

        Another runtime or device draws other numbers, so what depends on them may differ.
        """
        side, drawers = self.program_side, {}
        shares_generator = self.reference.device_type == self.candidate.device_type
        if side is None or not side.is_random or shares_generator:
            return dict(found), []
        for key, sums in found.items():
            if not sums.problem and not sums.errors(self.tolerance).ok:
                drawers[key] = side.drawn_in(key.address)
        judged = {key: sums for key, sums in found.items() if not drawers.get(key)}
        return judged, list(dict.fromkeys(filter(None, drawers.values())))

    def top_classes(self, lockstep: Lockstep, call: Arguments) -> TopClasses | None:
        scores = scores_among(lockstep.outputs)
        return top_classes(scores, self.mask_in(call)) if scores else None

    def mask_in(self, call: Arguments) -> Any:
        named = call[1] or {}
        if side := self.program_side:
            named = dict(zip(side.program.user_inputs, side.leaves(call), strict=True))
        return mask_among(named)

    def uncovered(self, lockstep: Lockstep) -> list[str]:
        """What this run says nothing about."""
        gaps = []
        if lockstep.opaque:
            gaps.append(f"the output {listing(lockstep.opaque, 3)}, which is no tensor")
        if not any(key.kind == "output" for key in lockstep.found):
            gaps.append("the outputs, which weren't saved")
        steps = self.program_side.program.flow.steps if self.program_side else ()
        if any(step.node.target == control.COND for step in steps):
            gaps.append("any branch that these inputs don't take")
        return gaps

    def at_other_sizes(self, result: Comparison, call: Arguments, *, tries: bool) -> Comparison:
        """The result, once the outputs have been compared at more values of each dynamic size."""
        side = self.program_side
        if (
            side is None
            or not result.ok
            or not (given := sizes_of(side.program, side.leaves(call)))
        ):
            return result
        tried = [given]
        can_try = tries and self.reference.can_run and self.candidate.can_run
        for leaves in other_inputs(side.program, side.leaves(call)) if can_try else ():
            args, kwargs = unflatten(side.program.in_tree, iter(leaves))
            other = (args, kwargs) if call[1] else ((*args, *kwargs.values()), {})
            try:
                agree = self._outputs_agree(other)
            except Error:
                continue  # A side needn't take what we made up, and the size then stays uncovered.
            sizes = sizes_of(side.program, leaves)
            if not agree and not (failure := self.compare([other])).ok:
                return verdict.at_sizes(failure, sizes)
            tried.append(sizes)
        return verdict.with_sizes(result, tried)

    def _outputs_agree(self, call: Arguments) -> bool:
        with judging():
            lockstep = Lockstep(self.reference, self.candidate, Pairing(), self.tolerance)
            lockstep.run(call)
        return all(sums.errors(self.tolerance).ok for sums in lockstep.found.values())
