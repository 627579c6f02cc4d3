"""Calls a program on our executor, or an artefact on its runtime. Only the first imports torch."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

from pt2kit._archive.source import DeviceLike
from pt2kit._errors import InputError
from pt2kit._ir.program import Program
from pt2kit._runtime.artefact import Artefact
from pt2kit._runtime.containers import call_of

if TYPE_CHECKING:  # A plain run needs none of the modules behind it.
    from pt2kit._ir.select.selection import Selectors


class Caller(Protocol):
    """Makes one call after another. Each gives the flat results, and what was captured."""

    program: Program

    def __call__(self, leaves: list[Any]) -> tuple[list[Any], dict[str, Any]]: ...


def caller_of(
    program: Program,
    device: DeviceLike = None,
    picks: "Selectors" = (),
    replace: Mapping[str, object] | None = None,
) -> Caller:
    if not isinstance(program, Artefact):
        from pt2kit._runtime.stepper import Stepper

        return Stepper(program, device, picks, replace)
    refuse_for_artefacts(select=picks, patch=replace, device=device)
    return _ArtefactCaller(program)


def named_results(
    program: Program, leaves: list[Any], *, any_batch: bool = False, device: DeviceLike = None
) -> dict[str, Any]:
    """The results of one call: tensors from a program, and arrays from an artefact."""
    if isinstance(program, Artefact):
        refuse_for_artefacts(any_batch=any_batch, device=device)
        return dict(zip(program.user_outputs, program.run(program.checked(leaves)), strict=True))
    import torch

    from pt2kit._runtime.executor.runner import named_outputs
    from pt2kit._runtime.run import run

    with torch.no_grad():
        call = call_of(program, leaves)
        return named_outputs(program, run(program, call, any_batch=any_batch, device=device))


def refuse_for_artefacts(device: DeviceLike = None, **options: object) -> None:
    """Raises if one of these options, which only our executor has, was given."""
    if device is not None and str(device) != "cpu":
        raise InputError("an artefact runs on the CPU", "Leave out --device (device=).")
    if given := [name for name, value in options.items() if value]:
        raise InputError(
            f"--{given[0].replace('_', '-')} needs the program's graph, which an artefact hides",
            "Give the .pt2 that it was lowered from.",
        )


class _ArtefactCaller:
    def __init__(self, artefact: Artefact) -> None:
        self.program: Program = artefact
        self._checked = artefact.checked
        self._step = artefact.steps()
        # Checking 60 cache tensors takes a real share of a step, so only a guard is worth it.
        self._always_checks = bool(artefact.guards)
        self._is_first = True

    def __call__(self, leaves: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        if self._is_first or self._always_checks:
            leaves, self._is_first = self._checked(leaves), False
        return self._step(leaves), {}
