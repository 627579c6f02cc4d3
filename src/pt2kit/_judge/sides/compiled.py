"""Sides that a back end runs, and that show only their outputs."""

from collections.abc import Collection, Mapping
from pathlib import Path

import torch

from pt2kit._errors import InputError
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.program import Program, signature_only
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.weights import Role
from pt2kit._judge.backends.adapters import Feed, Leftovers
from pt2kit._judge.backends.backend import Backend
from pt2kit._judge.backends.catalog import BuiltIn
from pt2kit._judge.backends.failure import Failure
from pt2kit._judge.backends.interface import Interface, oddly_laid_out, variable_names
from pt2kit._judge.backends.size_limits import size_limits, within_limits
from pt2kit._judge.outputs import named_leaves
from pt2kit._judge.sides.program import ProgramSide, cast_float
from pt2kit._judge.sides.protocol import Ending, Player, Side, Visit, unvisited
from pt2kit._report.analysis.precision import Precision
from pt2kit._runtime.containers import Inputs
from pt2kit._runtime.executor.plan import memory_of
from pt2kit._runtime.inputs import flat_inputs


class CompiledSide(Side, Player):
    """What a back end makes of `like`'s program. Its methods raise `Failure` if that fails.

    A back end holds one artefact, so a side that has been displaced is converted again. If the
    program is a part or a form of `whole`, it takes the same sizes.
    """

    engine = "runtime"

    def __init__(self, like: ProgramSide, backend: Backend, whole: Program | None = None) -> None:
        self._like = like
        self._backend = backend
        self.is_random = like.is_random
        self.is_stateful = like.is_stateful
        self.size_limits = size_limits(whole or like.program, backend.built_in)
        self._conversion = -1
        self._needs_loading = False

    def convert(
        self, path: Path | None = None, metadata: Mapping[str, str] | None = None
    ) -> Leftovers | None:
        program = within_limits(self._like.program, self.size_limits)
        leftovers = self._backend.convert(program, path, metadata)
        self._conversion, self._needs_loading = self._backend.conversions, False
        return leftovers

    def precisions(self, call: Inputs) -> Mapping[str, Precision]:
        return self._like.precisions(call)

    def player(self, addresses: Collection[str]) -> Player:
        if self._conversion != self._backend.conversions:
            self.convert()
        elif self._needs_loading:
            self._backend.load()
        self._needs_loading = False
        return self

    def play(self, call: Inputs, visit: Visit = unvisited) -> Ending:
        feed = feed_for(self._like, call)
        if self._backend.built_in and self._backend.name != "aoti":
            feed = _standardised(self._like.program, feed)
        self._needs_loading = True  # If the run fails, nothing is known of what it leaves.
        result = self._backend.run(feed)
        self._needs_loading = bool(state_writers(self._like.program))
        return _ending(result, self._like if self._backend.built_in else None)


class ArtefactSide(Side, Player):
    """A finished file. It takes its inputs by the names or in the order that `like` has them."""

    engine = "runtime"

    def __init__(self, path: Path, backend: Backend, like: ProgramSide | None) -> None:
        self.path = path
        self.backend = backend
        self._like = like
        self._needs_loading = False
        # An .onnx keeps nothing from one call to the next.
        self._keeps_state = backend.name != "onnxruntime"
        if like is not None:
            self.is_random = like.is_random
            self.is_stateful = like.is_stateful
            self._keeps_state = self._keeps_state and bool(state_writers(like.program))
        try:
            backend.load(path)
            self._interface = backend.interface()
        except Failure as failure:
            raise InputError(
                f"{backend.name} can't load {str(path)!r}: {failure.reason}",
                "Check that the file is whole, and that any file of weights is beside it.",
            ) from None
        if like is not None:
            self.size_limits = _limits_of_file(like.program, backend.built_in, self._interface)

    def use_own_signature(self) -> None:
        """Where the other side is an artefact too, the file has to say what its inputs are."""
        if self._interface.is_named:
            self.signature = signature_only(self._interface.inputs, self._interface.outputs)

    def precisions(self, call: Inputs) -> Mapping[str, Precision]:
        own = self._interface.outputs
        names = variable_names(self._like.program.user_outputs) if self._like else tuple(own)
        if self._like and not self._interface.inputs:  # It may well be made from that program.
            return {name: p | own[""] for name, p in self._like.precisions(call).items()}
        return dict(zip(names, own.values(), strict=True)) if len(names) == len(own) else own

    def input_dtypes(self, call: Inputs) -> list[tuple[str, torch.Tensor, torch.dtype]]:
        given, cast = self._given(call), self.feed(call)
        return [(n, v, cast[n].dtype) for n, v in given.items() if isinstance(v, torch.Tensor)]

    def player(self, addresses: Collection[str]) -> Player:
        if self._needs_loading:
            self.backend.load()
        self._needs_loading = False
        return self

    def play(self, call: Inputs, visit: Visit = unvisited) -> Ending:
        self._needs_loading = True
        result = self.backend.run(self.feed(call))
        self._needs_loading = self._keeps_state
        ending, names = _ending(result, self._like), self._interface.outputs
        if self.signature and len(names) == len(ending.outputs):
            return Ending(dict(zip(names, ending.outputs.values(), strict=True)))
        return ending

    def feed(self, call: Inputs) -> Feed:
        """The inputs by name, with floats in the dtypes that the file takes."""
        given, specs = self._given(call), self._interface.inputs
        if self._like and self._interface.is_ours:
            given = _standardised(self._like.program, given)
        if not specs:
            return feed_for(self._like, call) if self._like else given
        names = list(specs)
        if not specs.keys() <= given.keys():
            tensors = [name for name, value in given.items() if isinstance(value, torch.Tensor)]
            names = list(given) if len(given) == len(specs) else tensors
        cast = zip(names, specs.values(), strict=False)
        return given | {name: cast_float(given[name], spec.dtype) for name, spec in cast}

    def _given(self, call: Inputs) -> Feed:
        if program := self._like.program if self._like else self.signature:
            return dict(zip(program.user_inputs, flat_inputs(program, call), strict=True))
        args, kwargs = call
        named = {**{str(position): arg for position, arg in enumerate(args)}, **(kwargs or {})}
        return named_leaves(named)


def _limits_of_file(program: Program, backend: BuiltIn | None, file: Interface) -> dict[str, int]:
    """Those of the sizes that the program leaves unbounded, as the file planned its memory."""
    unbounded, limits = size_limits(program, backend), {}
    taken = [
        program.graph.spec_of(program.user_inputs[n]) for n in variable_names(program.user_inputs)
    ]
    for spec, planned in zip(taken, file.inputs.values(), strict=False):
        for size, most in zip(spec.shape, planned.example, strict=False):
            if str(size) in unbounded and isinstance(most, int):
                limits[str(size)] = most
    examples = Constraints.of(program).example_sizes()
    return {symbol: limits.get(symbol, int(examples[symbol])) for symbol in unbounded}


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


def _standardised(program: Program, feed: Feed) -> Feed:
    """An input whose example had another layout is contiguous in the artefact, and so here.

    Any other goes as it was given, which shows whether the runtime would misread it.
    """
    names = program.memo("oddly laid out", lambda: oddly_laid_out(program))
    return feed | {name: feed[name].contiguous() for name in names if torch.is_tensor(feed[name])}


def feed_for(side: ProgramSide, call: Inputs) -> Feed:
    return dict(zip(side.program.user_inputs, side.leaves(call), strict=True))


def state_writers(program: Program) -> list[Step]:
    """The steps that change a weight, which an artefact should then keep for its next call."""
    flow, memory = program.flow, memory_of(program)
    steps = [flow.steps[i] for value in program.weight_inputs for i in memory.writers(value)]
    pairs = zip(program.output_bindings, program.graph.outputs, strict=True)
    roles = (Role.BUFFER_MUTATION, Role.PARAMETER_MUTATION)
    returned = flow.root.resolve([value for binding, value in pairs if binding.role in roles])
    return [*steps, *filter(None, (flow.values[value].step for value in returned))]
