"""The tree of module calls, recovered from the steps' module stacks."""

from __future__ import annotations

from collections import Counter, defaultdict
from functools import cached_property
from itertools import takewhile

from pt2kit._ir.calls.stacks import Frame, Stack, step_stacks
from pt2kit._ir.graph.aliasing import Memory
from pt2kit._ir.graph.control import flat_results
from pt2kit._ir.graph.flow import Scope, Step
from pt2kit._ir.graph.nodes import Operand, Ref
from pt2kit._ir.program import Program
from pt2kit._ir.select.addresses import Address

# The files of torch.nn whose classes may take or return more than one tensor.
_SEVERAL_TENSORS = ("container", "rnn", "transformer", "loss", "distance", "adaptive", "module")


class Call:
    """One call of one module. `steps` includes those of the calls inside it.

    `index_varies` if a hook's count of the earlier calls depends on which branches were taken.
    """

    __slots__ = (
        "children",
        "class_name",
        "depth",
        "frame",
        "index",
        "index_varies",
        "parent",
        "path",
        "steps",
    )

    def __init__(self, frame: Frame, parent: Call | None) -> None:
        self.frame = frame
        self.path = frame.path
        self.class_name = frame.class_name
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.index = 0
        self.index_varies = False
        self.children: list[Call] = []
        self.steps: list[Step] = []

    @property
    def short_class(self) -> str:
        return self.class_name.rpartition(".")[2]

    @property
    def address(self) -> str:
        return str(Address("module", self.path, self.index))

    @property
    def entry(self) -> Step:
        """The step that the call starts with. A branch or loop starts before its own steps."""
        first, around = self.steps[0], self.steps[-1].scope.lineage()
        for scope in first.scope.lineage():
            if scope.step and scope.kind != "block" and scope not in around:
                first = scope.step
        return first

    def lineage(self) -> list[Call]:
        """This call and those around it, innermost first."""
        calls = [self]
        while calls[-1].parent:
            calls.append(calls[-1].parent)
        return calls

    def __repr__(self) -> str:
        return f"<Call {self.address!r}>"


class Calls:
    """`all` lists the calls in order of entry, and `owners` gives each step's innermost."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.root = Call(Frame("", _root_class(program)), None)
        self.all: list[Call] = []
        self.owners: list[Call] = []
        self._known: dict[tuple[Call, Frame], Call] = {}
        stacks = step_stacks(program)
        self.recorded = [stack is not None for stack in stacks]
        chain = [self.root]
        previous: Stack = ()
        for step, stack in zip(program.flow.steps, _filled(stacks), strict=True):
            if stack != previous:
                chain = chain[: 1 + len(_shared(stack, previous))]
                for frame in stack[len(chain) - 1 :]:
                    chain.append(self._enter(chain[-1], frame))
                previous = stack
            for call in chain:
                call.steps.append(step)
            self.owners.append(chain[-1])
        self.by_path: dict[str, list[Call]] = defaultdict(list)
        for call in self.all:
            self.by_path[call.path].append(call)
        self.by_path = dict(self.by_path)
        for calls in self.by_path.values():
            _number(calls)

    @cached_property
    def memory(self) -> Memory:
        return Memory(self._program)

    @cached_property
    def is_functional(self) -> bool:
        """Whether writes in place were rewritten, as decomposing and older exports do."""
        return "TRAINING" not in self._program.origin.verifiers

    @cached_property
    def listed(self) -> tuple[str, ...]:
        """The modules that the file lists, less the entries for repeated calls and for guards."""
        modules = self._program.modules
        own = (name for name in modules if name.rpartition("@")[0] not in modules)
        return tuple(name for name in own if name != "_guards_fn")

    @cached_property
    def silent(self) -> tuple[str, ...]:
        """Modules that left no node: identities, those never called, and their containers."""
        holders = {p.rsplit(".", n)[0] for p in self.by_path for n in range(p.count(".") + 1)}
        return tuple(name for name in self.listed if name not in holders)

    def _enter(self, parent: Call, frame: Frame) -> Call:
        # A numbered call may be interrupted by hoisted nodes. An unnumbered one has ended.
        call = self._known.get((parent, frame))
        if call is None or self._program.origin.schema < (8, 0):
            call = self._known[parent, frame] = Call(frame, parent)
            parent.children.append(call)
            self.all.append(call)
        return call


def is_torch_leaf(call: Call) -> bool:
    """Whether it is one of torch's layers that take one tensor first, and return one."""
    file = call.class_name.removeprefix("torch.nn.modules.").partition(".")[0]
    is_layer = call.class_name.startswith("torch.nn.modules.") and file not in _SEVERAL_TENSORS
    return is_layer and call.short_class != "MultiheadAttention"


def is_sequential(call: Call) -> bool:
    return call.class_name == "torch.nn.modules.container.Sequential"


def _root_class(program: Program) -> str:
    for step in program.flow.steps:
        fields = step.node.metadata.get("nn_module_stack", "").partition(";")[0].split(",")
        if len(fields) == 3 and not fields[1] and not fields[2].startswith("torch.export."):
            return fields[2]
    return ""


def _shared(a: Stack, b: Stack) -> Stack:
    return tuple(x for x, _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False)))


def _filled(stacks: list[Stack | None]) -> list[Stack]:
    """A step with no record belongs to the calls that hold both of its neighbours."""
    filled: list[Stack] = []
    previous: Stack = ()
    for index, stack in enumerate(stacks):
        if stack is not None:
            if len(filled) < index:
                filled += [_shared(previous, stack)] * (index - len(filled))
            filled.append(previous := stack)
    return filled + [()] * (len(stacks) - len(filled))


def _number(calls: list[Call]) -> None:
    """Count one module's calls as a hook would."""
    class_name = next((call.class_name for call in calls if call.class_name), "")
    branches = [_branches(call) for call in calls]
    in_branches = any(branches)
    latest: dict[tuple[tuple[int, Scope], ...], int] = {}
    for call, taken in zip(calls, branches, strict=True):
        call.class_name = call.class_name or class_name
        # Only one branch of a `cond` runs, so the calls in the other don't count.
        earlier = [n for key, n in latest.items() if all(taken.get(c, s) is s for c, s in key)]
        # Elsewhere the file's number is kept, since an earlier call may have left no node.
        call.index = max(max(earlier, default=-1) + 1, 0 if in_branches else call.frame.number)
        latest[tuple(taken.items())] = call.index
    if in_branches:
        _mark_varying(calls, branches)


def _mark_varying(calls: list[Call], branches: list[dict[int, Scope]]) -> None:
    """Flag the calls after a `cond` whose branches call the module unequally often."""
    counts = Counter(scope for taken in branches for scope in taken.values())
    conds = {scope.step for scope in counts if scope.step}
    uneven = [step.index for step in conds if len({counts[body] for body in step.bodies}) > 1]
    for call in calls:
        call.index_varies = any(index < call.steps[0].index for index in uneven)


def _branches(call: Call) -> dict[int, Scope]:
    scopes = call.steps[-1].scope.lineage()
    return {id(scope.node): scope for scope in scopes if scope.kind == "branch"}


def responsible_module(program: Program, output: Operand) -> str | None:
    """The deepest module that computed a graph output: '' for the root, None for no module."""
    if not isinstance(output, Ref):
        return None
    flow, calls = program.flow, program.calls
    pending, seen = [flow.root.names[output.name]], set()
    paths = []
    while pending:
        name = pending.pop()
        step = flow.values[name].step
        if step is None or name in seen or _is_constant(program, step):
            continue
        seen.add(name)
        if step.control:
            pending += _returned_by_bodies(step, name)
        elif calls.recorded[step.index]:
            paths.append(calls.owners[step.index].path.split("."))
        else:
            pending += [read for read in step.reads if flow.is_tensor(read)][:1]
    if paths:
        # Where the branches of a `cond` differ, the module that holds both is responsible.
        shared = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
        return ".".join(names[0] for names in shared)
    computed = any(not (s := flow.values[name].step) or not s.control for name in seen)
    return "" if computed else None


def _returned_by_bodies(step: Step, name: str) -> list[str]:
    position = [step.value(result) for result in flat_results(step.node)].index(name)
    bodies = [body for body in step.bodies if not body.prefix.endswith("/cond/")]
    return [found for body in bodies for found in body.resolve([body.graph.outputs[position]])]


def _is_constant(program: Program, step: Step) -> bool:
    """`torch.tensor(...)` in `forward` becomes a lifted constant and a fresh copy of it."""
    if step.node.op in ("detach_", "detach") and step.reads:
        step = program.flow.values[step.reads[0]].step or step
    return step.node.op == "lift_fresh_copy"
