"""What all stages of a check share: what is to be exported, and the inputs that it declares."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from msgspec import Struct

from pt2kit._errors import Error, InputError
from pt2kit._export.check.advice import Fault
from pt2kit._export.check.sizes import Size, shapes_at
from pt2kit._export.check.subject import EagerRun, Example, Subject
from pt2kit._export.eager.snapshot import StateChange
from pt2kit._ir.program import Program
from pt2kit._ir.sizes.constraints import Constraints, Sizes
from pt2kit._ir.spec import Spec
from pt2kit._judge.input_space import Arm, DynamicSize, InputSpace, ProgramSpace, Shapes
from pt2kit._judge.policy import Criteria
from pt2kit._judge.trial_inputs import LARGE
from pt2kit._report.analysis.flops import Workload
from pt2kit._runtime.bridge.frames import ROOT, CallId, Place
from pt2kit._runtime.bridge.from_exported import from_exported
from pt2kit._runtime.containers import Inputs
from pt2kit._runtime.masks import Mask
from pt2kit._runtime.tensors import spec_of
from pt2kit._torch.containers import flatten, unflatten

_PROGRAMS: WeakKeyDictionary[Any, Program] = WeakKeyDictionary()


class Case:
    def __init__(
        self,
        subject: Subject,
        eager: EagerRun,
        shapes: object,
        sizes: list[Size],
        criteria: Criteria,
    ) -> None:
        self.criteria = criteria
        self.subject, self.eager, self.shapes, self.sizes = subject, eager, shapes, sizes
        self.more: list[EagerRun] = []
        self.opaque: set[type] = set()  # input and output classes that export can't take apart
        self.nodes: dict[str, Place] = {}  # the line that made each node of the graph
        self.unmoved: dict[Place, StateChange] = {}  # numbers that other data would change
        self.on_call: Callable[[CallId], Any] = lambda _: None

    @property
    def root(self) -> Place:
        return self.eager.calls[ROOT].place

    def given_lengths(self, size: Size) -> list[int]:
        """What the size is in more_inputs."""
        axis, count = size.axes[0], len(self.eager.inputs.leaves())
        others = (run.inputs.leaves() for run in self.more)
        shapes = (getattr(each[axis.leaf], "shape", ()) for each in others if len(each) == count)
        return [length for shape in shapes for length in shape[axis.axis :][:1]]

    def without_opaque(self, value: object) -> Any:
        leaves, structure = flatten(value)
        if not any(type(leaf) in self.opaque for leaf in leaves):
            return value
        return unflatten([None if type(v) in self.opaque else v for v in leaves], structure)

    def visible(self, inputs: Example) -> Example:
        args, kwargs = self.without_opaque((inputs.args, inputs.kwargs))
        return Example(args, kwargs, inputs.when)


class Evidence(Struct):
    """`suspects` are faults only if the program proves wrong. `exported` is stock export's own."""

    faults: list[Fault] = []
    suspects: list[Fault] = []
    order: list[CallId] = []
    called: set[str] | None = None
    traced: set[str] = set()
    verified: list[str] = []
    passed: list[Example] = []
    notes: list[str] = []
    exported: Any = None
    case: Case | None = None


def decoded(exported: torch.export.ExportedProgram) -> Program:
    """An ExportedProgram as ours, made once."""
    if exported not in _PROGRAMS:
        _PROGRAMS[exported] = from_exported(exported)
    return _PROGRAMS[exported]


class DeclaredSpace(InputSpace):
    """The sizes are those that the user declared, whether or not the program kept them.

    The program, if there is one, shows the masks, the ids, the branches and what a run costs.
    `call` is the example in the form that it takes, with the example's own tensors.
    """

    def __init__(
        self, case: Case, call: Inputs, exported: torch.export.ExportedProgram | None = None
    ) -> None:
        super().__init__(call)
        self._example = case.eager.inputs.leaves()
        self.declared = {size.name: size for size in case.sizes if size.example > 1}
        self.program: Program | None = None
        self._graph: InputSpace = InputSpace(call)
        if exported is not None:
            with suppress(Error):
                program = decoded(exported)
                self._graph = ProgramSpace(program, self.leaves)
                self._workload = Workload(program.flow)
                self.program = program
        self.sizes = [
            DynamicSize(
                name=size.name,
                given=size.example,
                low=max(size.low, 1),
                high=self._highest(size),
                is_batch=size.axes[0].axis == 0,
            )
            for size in self.declared.values()
        ]

    def _highest(self, size: Size) -> int | None:
        """The declared bound, or for `Dim.AUTO` a lower one that torch found."""
        high = size.high if size.is_bounded else None
        if size.mode != "AUTO" or self.program is None:
            return high
        # In steps of the example, which keeps any multiple that the program needs.
        values = range(size.example, max(size.example, high or LARGE) + 1, size.example)
        taken = bisect_left(values, True, key=lambda n: self._symbols({size: n}) is None)
        return values[taken] - 1 if 1 < taken < len(values) else high

    def shapes(self, values: Mapping[str, int]) -> Shapes | None:
        """With `Dim.AUTO`, the range is whatever torch found."""
        changes = {self.declared[name]: value for name, value in values.items()}
        is_automatic = any(size.mode == "AUTO" for size in changes)
        if is_automatic and self.program and self._symbols(changes) is None:
            return None
        return self._shapes(changes)

    def _shapes(self, changes: Mapping[Size, int]) -> Shapes:
        changed = shapes_at(self._example, changes)
        by_identity = {id(self._example[place]): shape for place, shape in changed.items()}
        return [by_identity.get(id(leaf)) for leaf in self.leaves]

    def _symbols(self, changes: Mapping[Size, int]) -> Sizes | None:
        """The values of the program's own symbols, or None if it refuses these sizes."""
        assert self.program is not None
        specs = list(map(spec_of, self.leaves))
        for place, shape in enumerate(self._shapes(changes)):
            if isinstance(shape, tuple):
                specs[place] = Spec(shape=shape, dtype=specs[place].dtype)
        try:
            return Constraints.of(self.program).check(specs)
        except InputError:
            return None

    def cost(self, values: Mapping[str, int]) -> float:
        """Where the program can't say, it is taken to grow as attention's does."""
        if self.program is None:
            return 0.0
        changes = {self.declared[name]: value for name, value in values.items()}
        if (symbols := self._symbols(changes)) is not None:
            return self._workload.at(symbols)
        growth = math.prod(value / size.example for size, value in changes.items())
        return self._workload.at(self._symbols({}) or {}) * growth**2

    def masks(self) -> dict[int, Mask]:
        return self._graph.masks()

    def vocabularies(self) -> dict[int, int]:
        return self._graph.vocabularies()

    def branches(self) -> set[Arm]:
        return self._graph.branches()

    def arms_taken(self, leaves: list[object]) -> set[Arm]:
        return self._graph.arms_taken(leaves)
