"""The culprit search: from the errors of a corrected run to the calls whose code made them."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from pt2kit._errors import Error
from pt2kit._ir.select.addresses import Address
from pt2kit._judge.lockstep import Key, Lockstep, Pairing
from pt2kit._judge.sides.program import ProgramSide
from pt2kit._judge.sides.protocol import Point, Side
from pt2kit._report.analysis.alignment import Site, pair_sites, pair_values
from pt2kit._report.results.comparison import Errors
from pt2kit._runtime.containers import Inputs
from pt2kit._runtime.metrics import Sums, Tolerance


class Blame(Struct):
    """An own error. `address` is how a result names it, and `owner` the call whose code made it.

    Both are the reference's. The root's own code has no address, so it goes by where it shows.
    """

    address: str
    owner: str
    key: Key
    errors: Errors
    problem: str = ""


class Match:
    """Two sides whose sites have been paired."""

    def __init__(
        self,
        reference: Side,
        candidate: Side,
        theirs: Sequence[Site],
        own: Sequence[Site],
        *,
        pairs_values: bool = True,
    ) -> None:
        self.reference = reference
        self.candidate = candidate
        self.sites = {site.address: site for site in theirs}
        self.candidate_sites = own
        calls = pair_sites(theirs, own)
        results = dict(calls)
        if pairs_values:
            results |= _value_pairs(reference, candidate, (*theirs, *own), has_calls=bool(calls))
        self.pairing = Pairing(results, _entries(theirs, calls))
        self.partners = {address: partner for partner, address in results.items()}

    def own_errors(
        self, calls: Sequence[Inputs], tolerance: Tolerance, *, by_shape: bool
    ) -> dict[Key, Sums]:
        """The errors that are left when the candidate is corrected after every pair."""
        lockstep = Lockstep(
            self.reference,
            self.candidate,
            self.pairing,
            tolerance,
            corrected=True,
            by_shape=by_shape,
        )
        try:
            for step, call in enumerate(calls):
                lockstep.run(call, step)
        except Error:
            # A tensor of another shape can break what follows, but what was found still holds.
            if not (by_shape and lockstep.found):
                raise
        return lockstep.found

    def blames(self, found: Mapping[Key, Sums], tolerance: Tolerance) -> list[Blame]:
        """Every inexact pair with the call behind it, in order of execution."""
        blames = []
        for key, sums in found.items():
            if not sums.is_exact:
                owner = self._owner(key)
                is_named = key.kind == "activation" or (key.kind == "state" and owner in self.sites)
                address = owner if owner and is_named else str(key.address)
                blames.append(Blame(address, owner, key, sums.errors(tolerance), sums.problem))
        return blames

    def _owner(self, key: Key) -> str:
        """With every earlier pair corrected, an error lies in the code that made the value."""
        point, reference = key.point, self.reference
        if key.kind != "activation":
            sides = (side for side in (reference, self.candidate) if isinstance(side, ProgramSide))
            side = next(sides, None)
            step = side.last_writer(key.address) if side else None
            owner = side.owner(step) if side and step else ""
            return owner if side is reference else self.pairing.results.get(owner, "")
        if not point.is_input:
            return point.address
        if isinstance(reference, ProgramSide):
            step = reference.maker(point, key.position)
            if step is None:
                return ""
            # If the maker's own results were compared, it went wrong on the way between the two.
            owner = reference.owner(step)
            return reference.call_around(step, point.address) if owner in self.partners else owner
        path = Address.parse(point.address).name
        parents = (site for site in self.sites if path.startswith(Address.parse(site).name + "."))
        return max(parents, key=len, default="")

    def partner(self, point: Point) -> Point:
        return Point(self.partners.get(point.address, point.address), point.is_input)


def culprits(blames: Iterable[Blame]) -> list[Blame]:
    """The first failing blame of each address."""
    found: dict[str, Blame] = {}
    for blame in blames:
        if not blame.errors.ok:
            found.setdefault(blame.address, blame)
    return list(found.values())


def _value_pairs(
    reference: Side, candidate: Side, sites: Sequence[Site], *, has_calls: bool
) -> dict[str, str]:
    """Two graphs without modules are paired by their nodes, and saved values by their names."""
    programs = [side.program for side in (reference, candidate) if isinstance(side, ProgramSide)]
    if len(programs) == 2:
        return {} if has_calls else pair_values(*programs)
    addresses = (Address.parse(site.address) for site in sites)
    saved = [address for address in addresses if address.kind == "value"]
    known = [a for a in saved if all(a.name in program.flow.synonyms for program in programs)]
    return {str(address): str(address) for address in known}


def _entries(theirs: Sequence[Site], calls: Mapping[str, str]) -> dict[str, str]:
    """A call that absorbed a batch norm returns what that did, but takes what came before."""
    first_halves = {site.folds_into: site.address for site in theirs if site.folds_into}
    paired = set(calls.values())
    return {
        own: other if first_halves.get(other, other) in paired else first_halves[other]
        for own, other in calls.items()
    }
