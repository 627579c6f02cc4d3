"""The order that a graph's results depend on, beyond which value feeds which node."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable

from pt2kit._ir.graph import policy
from pt2kit._ir.graph.aliasing import Memory
from pt2kit._ir.graph.aliasing import operator_targets
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Node
from pt2kit._ir.program import Program

_RANDOM = frozenset(
    """rand rand_like randn randn_like randint randint_like randperm random normal uniform
    bernoulli binomial multinomial poisson exponential geometric cauchy log_normal
    standard_gamma sample_dirichlet""".split()
)
_MODES = ("train", "training")


class Effects:
    """Only the steps in `counted` are waited for, so that one new write is one change."""

    def __init__(self, program: Program, counted: Iterable[Step]) -> None:
        self._steps = program.flow.steps
        writes = dict(program.calls.memory.writes)
        for step in self._steps:
            if _is_opaque(step.node):  # The file doesn't say what it writes to.
                writes[step.index] = step.reads
        self._memory = Memory(program, writes)
        self._writers: dict[str, list[int]] = defaultdict(list)
        self._draws: list[int] = []
        for step in sorted(counted, key=lambda step: step.index):
            for name in writes.get(step.index, ()):
                self._writers[self._memory.group(name)].append(step.index)
            if _may_draw(step.node):
                self._draws.append(step.index)

    def awaited(self, step: Step) -> list[Step | None]:
        """The last write before it to each value that it reads, then the draw before its own."""
        earlier = [self._writers.get(self._memory.group(name), []) for name in step.reads]
        if _may_draw(step.node):
            earlier.append(self._draws)
        return [self._last(indices, step) for indices in earlier]

    def _last(self, indices: list[int], step: Step) -> Step | None:
        count = bisect_left(indices, step.index)
        return self._steps[indices[count - 1]] if count else None


def _is_opaque(node: Node) -> bool:
    return any(map(policy.is_custom, operator_targets(node)))


def _may_draw(node: Node) -> bool:
    op = node.op.strip("_").removesuffix("_functional")
    if op in _RANDOM or _is_opaque(node) or node.argument("dropout_p"):
        return True
    is_training = any(node.argument(mode) is True for mode in _MODES)
    return is_training and bool("dropout" in op or "rrelu" in op or node.argument("dropout"))
