"""Finds every node that a back end refuses, crashes on or computes wrongly.

1. Screen. Nodes that don't feed each other go to the back end as one program, each on its real
   inputs, so a few conversions show every node's own error. A program that is refused is split.
2. Confirm. A suspect must fail alone, and again between its neighbours, since a converter may
   fold away a node that it can't take alone.
3. Try the rest. All the other nodes go as one program. If that fails, the fault needs several of
   them, as a fusion does. It is shrunk to those, its repeats are found, and this step runs again.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial

import torch
from msgspec import Struct

from pt2kit._errors import Error, InputError
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Operand, Ref, Subgraph, map_leaves, source_line
from pt2kit._ir.program import Program
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._judge.backend_faults.subgraphs import Cutter, Piece, is_work
from pt2kit._judge.backend_faults.trial import WRONG, Outcome, Trials, case_of, draws
from pt2kit._judge.backends.backend import OutOfTime
from pt2kit._judge.backends.failure import CRASH
from pt2kit._judge.reduce import shrink
from pt2kit._notices import advance
from pt2kit._runtime.bridge.from_exported import from_exported

MOST_TOGETHER = 6  # More nodes than this are no fusion: their errors add up.
_SHRINKING_TRIALS = 40
_SCREEN_BYTES = 256 << 20
_CRASH_SPLIT = 8  # Each crash costs a new worker, so fewer and wider splits are quicker.


class BackendFault(Struct, frozen=True, kw_only=True):
    """One node, or several that fail only together, in order of execution."""

    steps: tuple[Step, ...]
    outcome: Outcome


class Search:
    """After `run`, `untried` has the steps that can't be run without a faulty one.

    `has_passed_rest` says whether all that isn't faulty or random then passed as one program. If
    time ran out, the search `is_cut_short`, and `unconfirmed` has the suspects that were left.
    """

    def __init__(self, trials: Trials, cutter: Cutter) -> None:
        self.faults: list[BackendFault] = []
        self.untried: list[Step] = []
        self.has_passed_rest = False
        self.is_cut_short = False
        self._trials = trials
        self._cutter = cutter
        self._flow = cutter.program.flow
        self._avoided: set[int] = set()
        self._suspects: dict[int, Outcome] = {}
        self._known: dict[Hashable, tuple[Outcome | None, list[int]]] = {}
        self._unusable: set[Hashable] = set()  # pieces that we can't cut out or run ourselves
        self._sizes = Constraints.of(cutter.program).example_sizes()

    def run(self, whole: Outcome | None) -> list[BackendFault]:
        """`whole` is how the whole program failed, or None if it ran but is random."""
        return self._within_time(partial(self._search, whole))

    def failures(self, whole: Outcome) -> list[BackendFault]:
        """Only the nodes that are refused or crash alone, which takes few conversions."""
        return self._within_time(partial(self._search_failures, whole))

    @property
    def unconfirmed(self) -> list[Step]:
        return [self._flow.steps[index] for index in sorted(self._suspects)]

    def _within_time(self, search: Callable[[], None]) -> list[BackendFault]:
        try:
            search()
            self.faults = [self._inside_control(fault) for fault in self.faults]
        except OutOfTime:
            self.is_cut_short = True
        return sorted(self.faults, key=lambda fault: fault.steps[0].index)

    def _search(self, whole: Outcome | None) -> None:
        steps = self._cutter.steps
        if whole is not None and whole.kind != WRONG:
            self._screen_for_failures(steps, whole)
            self._confirm_suspects()
        if whole is None or whole.kind != WRONG:
            rest = self._try_rest()
            needs_screening = rest is not None and rest.kind == WRONG
        else:
            needs_screening = True
        if needs_screening:
            for group in self._independent(self._remaining()):
                self._screen(group)
            self._confirm_suspects()
        while (rest := self._try_rest()) and self._locate(rest):
            pass
        others = self._comparable()
        is_tried = not others or self._key(others) not in self._unusable
        self.has_passed_rest = rest is None and is_tried
        support = self._cutter.support
        self.untried = [s for s in self._remaining() if support(s, self._avoided) is None]

    def _search_failures(self, whole: Outcome) -> None:
        self._screen_for_failures(self._cutter.steps, whole)
        self._suspects = {i: seen for i, seen in self._suspects.items() if seen.kind != WRONG}
        self._confirm_suspects()

    def _remaining(self) -> list[Step]:
        return [step for step in self._cutter.steps if step.index not in self._avoided]

    def _try_rest(self) -> Outcome | None:
        return self._attempt(self._comparable())[0]

    def _comparable(self) -> list[Step]:
        """Without the draws, what follows them gets our random numbers, and can be compared."""
        return [step for step in self._remaining() if not draws(self._cutter.program, step)]

    def _attempt(self, steps: Sequence[Step]) -> tuple[Outcome | None, list[int]]:
        """How the steps fail as one program, and which of them make its wrong outputs."""
        key = self._key(steps)
        if key not in self._known:
            stage = f"converting parts, with {len(self.faults)} faulty so far"
            advance(self._trials.backend.conversions, None, stage)
            result = self._attempt_piece(self._cutter.piece(steps, self._avoided))
            if result is None:
                self._unusable.add(key)
            self._known[key] = result or (None, [])
        return self._known[key]

    def _key(self, steps: Sequence[Step]) -> Hashable:
        needs = (self._cutter.support(step, self._avoided) for step in steps)
        return frozenset(step.index for step in steps), frozenset().union(*filter(None, needs))

    def _attempt_piece(self, piece: Piece | None) -> tuple[Outcome | None, list[int]] | None:
        if piece is None:
            return None
        try:
            outcome = self._trials.attempt(piece.program, piece.cases)
        except Error:
            return None  # We can't run it ourselves, so it says nothing of the back end.
        names = outcome.wrong if outcome else ()
        return outcome, [piece.makers[name] for name in names if name in piece.makers]

    def _screen_for_failures(self, steps: list[Step], whole: Outcome) -> None:
        """Screen one node of each kind and shape, since what is refused once is refused again."""
        alike: dict[Hashable, list[Step]] = defaultdict(list)
        for step in steps:
            alike[self._signature(step)].append(step)
        firsts = [group[0] for group in alike.values()]
        for group in self._by_memory(firsts):
            self._screen(group, whole if len(group) == len(firsts) else None)
        for first, *others in alike.values():
            if first.index in self._suspects:
                self._suspects |= {step.index: self._suspects[first.index] for step in others}

    def _screen(self, steps: list[Step], expected: Outcome | None = None) -> None:
        """Add the suspects among the steps. `expected` saves a trial that is sure to fail."""
        outcome, wrong = expected, list[int]()
        if expected is None or len(steps) == 1:
            outcome, wrong = self._attempt(steps)
        if outcome is None:
            return
        if len(steps) == 1:
            self._suspects[steps[0].index] = outcome
        elif wrong and self._is_independent(steps):
            self._suspects |= dict.fromkeys(wrong, outcome)
        else:
            for part in _split(steps, outcome):
                self._screen(part)

    def _confirm_suspects(self) -> None:
        """Turn suspects into faults, in order, so that none is blamed for one that it brings.

        Once one has been confirmed, those from the same line that failed in the same way are too.
        """
        suspects = dict(self._suspects)
        confirmed: dict[Hashable, Outcome] = {}
        for index, seen in sorted(suspects.items()):
            step = self._flow.steps[index]
            kind = (_origin(step), seen.kind)
            outcome = confirmed.get(kind) or self._confirmed(step, suspects)
            del self._suspects[index]
            if outcome is not None:
                confirmed[kind] = outcome
                self._add((step,), outcome)

    def _confirmed(self, step: Step, suspects: dict[int, Outcome]) -> Outcome | None:
        alone, _ = self._attempt([step])
        if alone is None or alone.kind == CRASH:
            return alone
        # A node after it could hide a wrong number, but can't have caused one.
        around = self._makers(step) if alone.kind == WRONG else self._neighbours(step)
        usable = [other for other in around if other.index not in {*suspects, *self._avoided}]
        in_place, _ = self._attempt(sorted([step, *usable], key=lambda own: own.index))
        return alone if in_place is not None and in_place.kind == alone.kind else None

    def _locate(self, rest: Outcome) -> bool:
        """Shrink a failure of the remaining steps to a fault. False if that ends the search."""
        last, budget = rest, self._trials.backend.conversions + _SHRINKING_TRIALS

        def fails(steps: Sequence[Step]) -> bool:
            nonlocal last
            if self._trials.backend.conversions >= budget:
                return False
            outcome, _ = self._attempt(steps)
            if outcome is None or outcome.kind != rest.kind:
                return False
            last = outcome
            return True

        steps = tuple(shrink(self._comparable(), fails))
        self._add(steps, last)
        if len(steps) > MOST_TOGETHER:
            return False
        for repeat in self._repeats(steps):
            outcome, _ = self._attempt(repeat)
            if outcome is not None and outcome.kind == rest.kind:
                self._add(repeat, outcome)
        return True

    def _add(self, steps: tuple[Step, ...], outcome: Outcome) -> None:
        self.faults.append(BackendFault(steps=steps, outcome=outcome))
        self._avoided.add(steps[-1].index)

    def _repeats(self, pattern: tuple[Step, ...]) -> Iterator[tuple[Step, ...]]:
        """Other runs of the same operators from the same lines, as each layer has them."""
        steps = self._cutter.steps
        places = {step.index: place for place, step in enumerate(steps)}
        offsets = [places[pattern[-1].index] - places[step.index] for step in pattern]
        for place in range(offsets[0], len(steps)):
            found = tuple(steps[place - offset] for offset in offsets)
            is_alike = all(_origin(a) == _origin(b) for a, b in zip(found, pattern, strict=True))
            if is_alike and found[-1].index not in self._avoided:
                yield found

    def _inside_control(self, fault: BackendFault) -> BackendFault:
        """For a branch or loop, the first node in it that fails in the same way, if one does."""
        (step, *others), kind = fault.steps, fault.outcome.kind
        if others or not step.bodies:
            return fault
        for inner in self._flow.steps[: step.index]:
            is_inside = any(scope.step is step for scope in inner.scope.lineage())
            if is_inside and is_work(self._flow, inner):
                outcome, _ = self._attempt([inner])
                if outcome is not None and outcome.kind == kind:
                    return BackendFault(steps=(inner,), outcome=outcome)
        return fault

    def _independent(self, steps: list[Step]) -> Iterator[list[Step]]:
        """The steps in a few groups, within which none feeds another: a greedy colouring."""
        colours: dict[int, int] = {}
        groups: dict[int, list[Step]] = defaultdict(list)
        for step in steps:
            taken = {colours.get(index) for index in self._feeders(step)}
            colours[step.index] = next(n for n in range(len(taken) + 1) if n not in taken)
            groups[colours[step.index]].append(step)
        for group in groups.values():
            yield from self._by_memory(group)

    def _is_independent(self, steps: list[Step]) -> bool:
        indices = {step.index for step in steps}
        return all(indices.isdisjoint(self._feeders(step)) for step in steps)

    def _feeders(self, step: Step) -> set[int]:
        """The steps whose results reach this one in a piece, if they are in it."""
        support = self._cutter.support(step, self._avoided) or {step.index}
        makers = (maker for index in support for maker in self._makers(self._flow.steps[index]))
        return {maker.index for maker in makers}

    def _by_memory(self, steps: list[Step]) -> Iterator[list[Step]]:
        """A piece's inputs and outputs are all alive at once, so it can't have too many."""
        group: list[Step] = []
        total = 0
        for step in steps:
            values = (v for v in (*step.reads, *step.defines) if self._flow.values[v].step)
            needed = sum(self._flow.spec(value).at(self._sizes).nbytes for value in values)
            if group and total + needed > _SCREEN_BYTES:
                yield group
                group, total = [], 0
            group.append(step)
            total += needed
        if group:
            yield group

    def _makers(self, step: Step) -> list[Step]:
        makers = (self._flow.values[v].step for v in step.scope.resolve(step.node.operands))
        return list(dict.fromkeys(m for m in makers if m and is_work(self._flow, m)))

    def _neighbours(self, step: Step) -> list[Step]:
        users = {user for value in step.defines for user in self._flow.users[value]}
        return [*self._makers(step), *(own for own in self._cutter.steps if own in users)]

    def _signature(self, step: Step) -> Hashable:
        """The operator with its constants, and the dtype, shape and sort of each other operand."""

        def described(operand: Operand) -> Operand:
            if isinstance(operand, Subgraph):
                return step.index
            if not isinstance(operand, Ref):
                return operand
            value = step.scope.names[operand.name]
            return str(self._flow.spec(value)), value in self._cutter.program.weight_inputs

        return step.node.target, repr(map_leaves(tuple(step.node.operands), described))


def _origin(step: Step) -> Hashable:
    return step.node.target, source_line(step.node)


def _split(steps: list[Step], outcome: Outcome) -> list[list[Step]]:
    """Smaller groups. The operators that the back end's reason names are each set apart."""
    words = set(re.findall(r"\w+", outcome.reason))
    by_operator: dict[str, list[Step]] = defaultdict(list)
    for step in steps:
        by_operator[step.node.op].append(step)
    named = [op for op in by_operator if op in words]
    if named and len(by_operator) > 1:
        others = [step for step in steps if step.node.op not in named]
        return list(filter(None, [*(by_operator[op] for op in named), others]))
    units = list(by_operator.values()) if len(by_operator) > 1 else [[step] for step in steps]
    count = min(len(units), _CRASH_SPLIT if outcome.kind == CRASH else 2)
    parts = ([step for unit in units[start::count] for step in unit] for start in range(count))
    return [sorted(part, key=lambda step: step.index) for part in parts]


class _Sum(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + x


class _Product(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * x


def _input() -> torch.Tensor:
    return torch.arange(6.0).reshape(2, 3)


@cache
def _canary(model: type[torch.nn.Module]) -> Program:
    return from_exported(torch.export.export(model(), (_input(),)))


def heeds_its_program(trials: Trials, whole: Outcome) -> bool:
    """Whether the back end gets either of two programs of one operator right.

    One that doesn't can't be asked about parts. Raises InputError if it fails on both just as it
    did on the whole program, which is then not the cause.
    """
    backend = trials.backend
    if backend.built_in and whole.kind == WRONG:
        return True
    outcomes = []
    for model in (_Sum, _Product):
        outcome = trials.attempt(_canary(model), [case_of(_canary(model), [_input()])])
        if outcome is None:
            return True
        outcomes.append(outcome)
    if whole.kind != WRONG and all(_is_alike(whole, outcome) for outcome in outcomes):
        raise InputError(
            f"the back end {backend.name!r} fails even on x + x: {outcomes[0].reason}",
            "The fault is in the back end or its installation, and not in the program.",
        )
    return False


def _is_alike(first: Outcome, second: Outcome) -> bool:
    kinds = {(o.kind, o.stage, o.reason.partition(":")[0]) for o in (first, second)}
    return len(kinds) == 1
