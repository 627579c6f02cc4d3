"""Sides that a back end runs, and that show only their outputs."""

from collections.abc import Collection
from pathlib import Path

import torch

from pt2kit._backends.adapters import Feed
from pt2kit._backends.backend import Backend
from pt2kit._backends.failure import Failure
from pt2kit._backends.signature import variable_names
from pt2kit._compare.outputs import named_leaves
from pt2kit._compare.sides.program import ProgramSide
from pt2kit._compare.sides.protocol import Arguments, Ending, Player, Side, Visit
from pt2kit._errors import InputError
from pt2kit._ir.flow import Step
from pt2kit._ir.program import Program
from pt2kit._ir.weights import Role
from pt2kit._runtime.plan import memory_of


class CompiledSide(Side, Player):
    """What a back end makes of `like`'s program. Its methods raise `Failure` if that fails.

    A back end holds one artefact, so a side that has been displaced is converted again.
    """

    def __init__(self, like: ProgramSide, backend: Backend, path: Path | None = None) -> None:
        self._like = like
        self._backend = backend
        self.is_random = like.is_random
        self.is_quantized = like.is_quantized
        self.is_stateful = like.is_stateful
        self.leftovers = backend.convert(like.program, path)
        self._conversion = backend.conversions
        self._needs_loading = False

    def player(self, addresses: Collection[str]) -> Player:
        if self._conversion != self._backend.conversions:
            self._backend.convert(self._like.program)
            self._conversion = self._backend.conversions
        elif self._needs_loading:
            self._backend.load()
        self._needs_loading = False
        return self

    def play(self, call: Arguments, visit: Visit) -> Ending:
        feed = feed_for(self._like, call)
        self._needs_loading = True  # If the run fails, nothing is known of what it leaves.
        result = self._backend.run(feed)
        self._needs_loading = bool(state_writers(self._like.program))
        return _ending(result, self._like if self._backend.built_in else None)


class ArtefactSide(Side, Player):
    """A finished file. It takes its inputs by the names or in the order that `like` has them."""

    def __init__(self, path: Path, backend: Backend, like: ProgramSide | None) -> None:
        self.path = path
        self.backend = backend
        self._like = like
        self._needs_loading = False
        if like is not None:
            self.is_random = like.is_random
            self.is_quantized = like.is_quantized
            self.is_stateful = like.is_stateful
        try:
            backend.load(path)
        except Failure as failure:
            raise InputError(
                f"{backend.name} can't load {str(path)!r}: {failure.reason}",
                "Check that the file is whole, and that any file of weights is beside it.",
            ) from None

    def player(self, addresses: Collection[str]) -> Player:
        if self._needs_loading:
            self.backend.load()
        self._needs_loading = False
        return self

    def play(self, call: Arguments, visit: Visit) -> Ending:
        self._needs_loading = True
        result = self.backend.run(self.feed(call))
        self._needs_loading = self._like is None or bool(state_writers(self._like.program))
        return _ending(result, self._like)

    def feed(self, call: Arguments) -> Feed:
        if self._like is not None:
            return feed_for(self._like, call)
        args, kwargs = call
        named = {**{str(position): arg for position, arg in enumerate(args)}, **(kwargs or {})}
        return named_leaves(named)


def _ending(result: object, like: ProgramSide | None) -> Ending:
    """A runtime's flat outputs as the program has them, if they are as many as it computes.

    It leaves out the constants that export fixed, and may give a complex number as two reals.
    """
    outputs = named_leaves(result)
    if like is None or len(variable_names(like.program.user_outputs)) != len(outputs):
        return Ending(outputs)
    ports = like.program.user_outputs
    computed = dict(zip(variable_names(ports), outputs.values(), strict=True))
    for name, value in computed.items():
        is_pairs = isinstance(value, torch.Tensor) and value.shape[-1:] == (2,)
        if is_pairs and "complex" in like.program.graph.spec_of(ports[name]).dtype:
            computed[name] = value if value.is_complex() else torch.view_as_complex(value)
    return Ending(ports | computed)


def feed_for(side: ProgramSide, call: Arguments) -> Feed:
    return dict(zip(side.program.user_inputs, side.leaves(call), strict=True))


def state_writers(program: Program) -> list[Step]:
    """The steps that change a weight, which an artefact should then keep for its next call."""
    flow, memory = program.flow, memory_of(program)
    steps = [flow.steps[i] for value in program.weight_inputs for i in memory.writers(value)]
    pairs = zip(program.output_bindings, program.graph.outputs, strict=True)
    roles = (Role.BUFFER_MUTATION, Role.PARAMETER_MUTATION)
    returned = flow.root.resolve([value for binding, value in pairs if binding.role in roles])
    return [*steps, *filter(None, (flow.values[value].step for value in returned))]
