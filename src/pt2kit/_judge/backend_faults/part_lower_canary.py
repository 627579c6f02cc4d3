"""Tells a back end that fails on a program from one that fails on any."""

from functools import cache

import torch

from pt2kit._runtime.bridge.from_exported import from_exported
from pt2kit._errors import InputError
from pt2kit._ir.program import Program
from pt2kit._judge.backend_faults.trial import WRONG
from pt2kit._judge.backend_faults.trial import Outcome
from pt2kit._judge.backend_faults.trial import Trials
from pt2kit._judge.backend_faults.trial import case_of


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
