"""A model and its exported program as the judge's two sides, and what each trial showed."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from msgspec import Struct

from pt2kit._errors import RunError, first_line
from pt2kit._export.check.case import Case, DeclaredSpace
from pt2kit._export.check.subject import SEED, Example
from pt2kit._export.eager.snapshot import Snapshot
from pt2kit._export.eager.values import copy_inputs
from pt2kit._ir.select.addresses import Address
from pt2kit._judge.judge import Judge
from pt2kit._judge.outputs import named_leaves
from pt2kit._judge.sides.protocol import Ending, Player, Side, Visit, judging, unvisited
from pt2kit._judge.trial_inputs import Trial, TrialMaker, Variations
from pt2kit._report.analysis.precision import Precision, output_precisions
from pt2kit._report.results.comparison import Comparison
from pt2kit._runtime.containers import Inputs
from pt2kit._torch.containers import flatten, unflatten
from pt2kit._torch.memory import is_fake
from pt2kit._torch.modes import seed_generators
from pt2kit._torch.subgraphs import has_loop


class _Called(Side):
    """Something that is called as its user would: in their grad mode, and with nothing watching.

    Even a function mode would turn off some of torch's fast paths.
    """

    engine = "eager"

    def __init__(self, case: Case, space: DeclaredSpace) -> None:
        self.case, self._space = case, space
        self.error: Exception | None = None  # the last that a call raised
        self.has_grad = torch.is_grad_enabled()

    def start(self) -> None:
        """Go back to the first state."""
        self.case.subject.reset()

    @abstractmethod
    def call(self, call: Inputs) -> tuple[object, Sequence[object]]:
        """The output, and the inputs as the call left them."""

    def precisions(self, call: Inputs) -> Mapping[str, Precision]:
        """The two compute alike, so the graph speaks for both."""
        return output_precisions(self._space.program) if self._space.program else {}

    def player(self, addresses: Collection[str]) -> Player:
        return _Caller(self)


class ModelSide(_Called):
    """`as_given` and `as_returned` convert, where the program takes and gives plainer classes.

    With `may_return_entries`, a change to a list or dict among the inputs doesn't count, as long as
    the output holds all that is new in it.
    """

    def __init__(
        self,
        case: Case,
        space: DeclaredSpace,
        as_given: Callable[[Inputs], Iterable[object]] = lambda call: call,
        as_returned: Callable[[Any], Any] = lambda value: value,
        *,
        may_return_entries: bool = False,
    ) -> None:
        super().__init__(case, space)
        self._as_given, self._as_returned = as_given, as_returned
        self._may_return_entries = may_return_entries

    def call(self, call: Inputs) -> tuple[object, Sequence[object]]:
        args, kwargs = copy_inputs(tuple(self._as_given(call)))
        leaves, structure = flatten((args, kwargs))
        output = self.case.subject.model(*args, **kwargs)
        if self._may_return_entries and self.case.eager.altered_containers:
            known = {id(leaf) for leaf in (*leaves, *flatten(output)[0])}
            if all(id(leaf) in known for leaf in flatten((args, kwargs))[0]):
                args, kwargs = unflatten(leaves, structure)
        return self._as_returned(output), self._as_returned((args, kwargs))


class StockSide(_Called):
    """A program as stock torch runs it. Unless it was loaded, it has the model's own buffers."""

    def __init__(
        self, case: Case, space: DeclaredSpace, exported: torch.export.ExportedProgram
    ) -> None:
        super().__init__(case, space)
        self._exported = exported
        self._first_state: Snapshot | None = None
        # Under autograd, a loop traces its own backward pass on each call.
        self.has_grad = self.has_grad and not has_loop(exported)

    @cached_property
    def module(self) -> torch.fx.GraphModule:
        module = self._exported.module()
        if self.case.eager.written or self.case.eager.changes:
            self._first_state = Snapshot(module)
        return module

    def start(self) -> None:
        super().start()
        if self._first_state:
            self._first_state.restore()

    def call(self, call: Inputs) -> tuple[object, Sequence[object]]:
        args, kwargs = copy_inputs(self.case.without_opaque(tuple(call)))
        return self.module(*args, **kwargs), (args, kwargs)


class _Caller(Player):
    """The two sides may share state and take turns, so each call is made after the earlier ones."""

    def __init__(self, side: _Called) -> None:
        self._side = side
        self._calls: list[Inputs] = []

    def play(self, call: Inputs, visit: Visit = unvisited) -> Ending:
        side = self._side
        self._calls.append(call)
        side.start()
        seed_generators(SEED)
        try:
            with torch.set_grad_enabled(side.has_grad), side.case.subject.running():
                for own in self._calls:
                    output, inputs = side.call(own)
        except Exception as error:  # The user's code, and torch's, is being judged.
            side.error = error
            raise RunError(first_line(error)) from error
        named = named_leaves(output)
        named |= {f"input {name}": value for name, value in named_leaves(inputs).items()}
        return Ending(dict(pair for item in named.items() for pair in _measurable(*item)))


def _measurable(name: str, value: object) -> Iterator[tuple[str, object]]:
    """A copy that the next call can't change. Another dtype is a fault here, so it is shown too."""
    if not isinstance(value, torch.Tensor):
        yield name, value
    elif is_fake(value):  # Older torch can leave one of its own among a program's constants.
        yield name, "a fake tensor"
    elif value.is_nested:
        for row, part in enumerate(value.unbind()):
            yield from _measurable(f"{name}.{row}", part)
    else:
        yield name, str(list(value.shape)) if value.is_meta else value.detach().clone()
        yield f"{name} dtype", str(value.dtype)


class Finish(Struct):
    """How one trial ended. The program agreed if it has neither a `difference` nor an `error`."""

    trial: Trial
    difference: str = ""
    error: Exception | None = None

    @property
    def agrees(self) -> bool:
        return not self.difference and self.error is None

    @property
    def inputs(self) -> Example:
        return Example(*self.trial.calls[0], self.trial.label)


class ExportJudge(Judge):
    """Goes on after a failure, since a check finds every fault. `space` is what it varies."""

    def __init__(self, model: ModelSide, program: StockSide, space: DeclaredSpace) -> None:
        super().__init__(model, program, model.case.criteria)
        self.model, self.stock, self.space = model, program, space
        self._gaps: list[str] = []
        self._sizes: dict[str, list[int]] = defaultdict(list)
        self._maker: TrialMaker | None = None

    def made_up(self, *, second_call: bool) -> Iterator[Trial]:
        variations = Variations(second_call=second_call, magnitudes=self.criteria.atol is None)
        self._maker = TrialMaker(self.space, variations)
        return self._maker.trials()

    def finishes(self, trials: Iterable[Trial]) -> Iterator[Finish]:
        """Those that the model doesn't take, or that are no fair test, are left out."""
        return filter(None, map(self.finish, trials))

    def finish(self, wanted: Trial) -> Finish | None:
        with judging():
            trial, result = self.first_that_runs(wanted)
            if result is None:
                if not trial.changes_sizes:
                    self._gaps.append(f"a run {trial.label}, where the model itself fails")
                return None
            if not result.ok and trial.kind == "made up" and (doubt := self.doubt(trial, result)):
                self._gaps.append(f"a run {trial.label}, where {doubt}")
                return None
        for name, value in trial.sizes.items():
            self._sizes[name].append(value)
        if result.ok:
            return Finish(trial)
        if result.discrepancies[0].kind == "refused":
            return Finish(trial, error=self.stock.error)
        return Finish(trial, _difference(result))

    def notes(self) -> list[str]:
        """What wasn't compared, in one line."""
        gaps = [*self._gaps, *(self._maker.gaps(self._sizes) if self._maker else ())]
        return [f"Not compared: {'; '.join(gaps)}."] if gaps else []


def _difference(result: Comparison) -> str:
    """How the results differ, as the end of a sentence."""
    first = result.discrepancies[0]
    if first.detail:
        return f"its {Address.parse(first.address).name!r} {first.detail}"
    row = next(row for row in result.rows if row.address == first.address and not row.ok)
    return f"values differ by up to {row.max_abs:.3g}"


def given_trial(inputs: Example, convert: Callable[[Any], Any] = lambda call: call) -> Trial:
    return Trial(label=inputs.when, calls=[convert((inputs.args, inputs.kwargs))])


def is_refusal(error: Exception) -> bool:
    """Whether the program turned its inputs down, before it ran."""
    return str(error).startswith(("Guard failed", "Expected input"))
