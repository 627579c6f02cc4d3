"""From two runs' errors to a culprit, a sentence and rows."""

from collections.abc import Mapping, Sequence

from msgspec import Struct, structs

from pt2kit._analysis.alignment import Site
from pt2kit._compare.lockstep import Key
from pt2kit._compare.sides.program import ProgramSide
from pt2kit._compare.sides.protocol import Point, Side
from pt2kit._ir.source import source_line
from pt2kit._results.comparison import Comparison, Errors, Row


class Blame(Struct):
    """The reference's place whose code is behind an error."""

    address: str
    source: str
    errors: Errors
    step: int


class Judge:
    def __init__(
        self, reference: Side, candidate: Side, places: Sequence[Site], pairs: Mapping[str, str]
    ) -> None:
        self._reference = reference
        self._candidate = candidate
        self._places = {place.address: place for place in places}
        self._partners = {theirs: own for own, theirs in pairs.items()}

    def comparison(
        self, whole: Mapping[Key, Errors], own: Mapping[Key, Errors] | None, ranked: bool
    ) -> Comparison:
        """`own` is from the corrected run. Without one, the first error stands for itself."""
        blames = [
            self._blame(key, errors)
            for key, errors in (whole if own is None else own).items()
            if errors.max_abs or not errors.ok
        ]
        worst: dict[tuple[int, str], Errors] = {}
        for blame in sorted(blames, key=lambda blame: -blame.errors.sqnr):
            worst[blame.step, blame.address] = blame.errors
        rows = [
            self._row(
                key,
                errors,
                None if own is None else worst.get((key.step, _address(key)), own.get(key)),
            )
            for key, errors in whole.items()
        ]
        bad = [key for key, errors in whole.items() if not errors.ok]
        first = next((blame for blame in blames if not blame.errors.ok), None)
        is_ok = first is None and all(key.kind == "activation" for key in bad)
        ranking = sorted(blames, key=lambda blame: blame.errors.sqnr) if ranked else []
        steps = [key.step for key in bad if key.kind != "state"] or [key.step for key in bad]
        state = next((key for key in bad if key.kind == "state"), None)
        step = None if is_ok else min(steps, default=first.step if first else 0)
        sentence = self._sentence(first, is_ok, len(whole), blames)
        if step is not None and any(key.step for key in whole):
            sentence += f" It shows from step {step}, counting from 0."
        if state:
            sentence += (
                f" The state {_name(state)!r} is the first to differ, after step {state.step}."
            )
        return Comparison(
            is_ok,
            first.address if first else None,
            sentence,
            first.source if first else "",
            tuple(rows),
            ranking=tuple(dict.fromkeys(blame.address for blame in ranking)),
            step=step,
            buffer=_name(state) if state else None,
        )

    def _row(self, key: Key, errors: Errors, own: Errors | None) -> Row:
        place = self._places.get(key.point.address, Site(key.point.address))
        partner = self._partners.get(place.address, place.address)
        suffix = _address(key).removeprefix(place.address)
        return Row(
            **structs.asdict(errors),
            address=_address(key),
            candidate=partner + suffix,
            kind=key.kind,
            class_name=place.class_name,
            depth=place.depth,
            step=key.step,
            own=own,
        )

    def _blame(self, key: Key, errors: Errors) -> Blame:
        """With every earlier pair corrected, an error lies in the code that made the value."""
        point, sides = key.point, (self._reference, self._candidate)
        address, source = point.address if not point.is_input else _address(key), ""
        if key.kind != "activation":
            owner, source = next(
                (_writer(side, key) for side in sides if isinstance(side, ProgramSide)), ("", "")
            )
            return Blame(
                owner if key.kind == "state" and owner in self._places else address,
                source,
                errors,
                key.step,
            )
        if isinstance(self._reference, ProgramSide):
            maker, source = self._reference.maker(point, key.position)
            address = (maker if point.is_input else None) or address
        elif point.is_input:
            parents = (
                a for a in self._places if point.address.startswith(a.partition("@")[0] + ".")
            )
            address = max(parents, key=len, default=address)
        if not source and isinstance(self._candidate, ProgramSide):
            source = (
                self._candidate.maker(
                    Point(self._partners.get(point.address, point.address), point.is_input), 0
                )[1]
                if point.address in self._partners
                else ""
            )
        return Blame(address, source, errors, key.step)

    def _sentence(self, first: Blame | None, is_ok: bool, count: int, blames: list[Blame]) -> str:
        if is_ok:
            return f"The two agree, in {count} compared tensors."
        if first is None:
            largest = min(blames, key=lambda blame: blame.errors.sqnr, default=None)
            where = f" The largest own error is in {largest.address!r}." if largest else ""
            return f"The results differ by small errors that add up, with no one culprit.{where}"
        place = self._places.get(first.address, Site(first.address))
        partner = self._partners.get(first.address, first.address)
        name = f"{first.address!r}" + f" ({place.class_name})" * bool(place.class_name)
        name += f", which is {partner!r} in the candidate," * (partner != first.address)
        return (
            f"{name} is the first to go wrong: {describe(first.errors)}"
            + f", at {first.source}" * bool(first.source)
            + "."
        )


def describe(errors: Errors) -> str:
    if not errors.elements:
        return "its shape differs"
    if errors.nan_count:
        return f"it has {errors.nan_count:,} NaNs"
    return f"it is off by up to {errors.max_abs:.3g} ({errors.sqnr:.1f} dB)"


def _address(key: Key) -> str:
    suffix = f"#in{key.position}" if key.point.is_input else f"#{key.position}" * bool(key.position)
    return key.point.address + suffix


def _name(key: Key) -> str:
    return key.point.address.partition(":")[2]


def _writer(side: ProgramSide, key: Key) -> tuple[str, str]:
    """The call that last wrote to a piece of state or made an output, and the source line."""
    program, name = side.program, _name(key)
    flow = program.flow
    values = [
        v
        for b, v in zip(program.output_bindings, program.graph.outputs, strict=True)
        if b.target == name
    ]
    values += (
        [program.user_outputs[name]]
        if key.kind == "output" and name in program.user_outputs
        else []
    )
    steps = [flow.values[value].step for value in flow.root.resolve(values)]
    inputs = (value for value, own in program.weight_inputs.items() if own == name)
    steps += [
        flow.steps[index] for value in inputs for index in program.calls.memory.writers(value)
    ]
    step = next(filter(None, reversed(steps)), None)
    return (
        (program.calls.owners[step.index].address, str(source_line(step.node) or ""))
        if step
        else ("", "")
    )
