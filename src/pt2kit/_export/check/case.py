"""What is to be exported, and how: the part of a check that all of its stages share."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from pt2kit._export.check.advice import Fault
from pt2kit._export.check.sizes import Size
from pt2kit._export.check.subject import EagerRun, Example, Subject
from pt2kit._export.eager.snapshot import StateChange
from pt2kit._judge.policy import Criteria
from pt2kit._runtime.bridge.frames import ROOT, CallId, Place
from pt2kit._torch.containers import flatten, unflatten


class Case:
    def __init__(
        self, subject: Subject, eager: EagerRun, shapes: Any, sizes: list[Size], criteria: Criteria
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
