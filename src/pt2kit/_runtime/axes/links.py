"""How a position in one of a step's operands carries over to its results, and back."""

from collections.abc import Mapping

from pt2kit._ir.graph import policy
from pt2kit._ir.graph.aliasing import PASS_THROUGH
from pt2kit._ir.graph.aliasing import VIEWS
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.spec import Spec
from pt2kit._ir.sizes.symbolic import Number
from pt2kit._ir.sizes.symbolic import symbols
from pt2kit._runtime.axes import rules
from pt2kit._runtime.axes.part_runtime_axes_position import Position
from pt2kit._runtime.axes.part_runtime_axes_position import Shape
from pt2kit._runtime.axes.part_runtime_axes_position import after_reshape
from pt2kit._runtime.axes.rules import Effect, Question, Use
from pt2kit._runtime.executor.machine import KERNEL_ERRORS
from pt2kit._runtime.executor.operators import kernels

# Stands in for a size that depends on data. A prime divides no other size by chance.
_UNKNOWN_SIZE = 31
_RULED_NAMESPACES = ("aten", "quantized_decomposed", "dim_order_ops")


class Links:
    """Answers for one program, with every dynamic size as it was at export."""

    def __init__(self, program: Program) -> None:
        self._flow = program.flow
        self._kernels = kernels(program)
        self._sizes: Mapping[str, Number] = Constraints.of(program).example_sizes()
        self._specs: dict[str, Spec] = {}

    def spec(self, name: str) -> Spec:
        if name not in self._specs:
            spec = self._flow.spec(name).at(self._sizes)
            unknown = {symbol for size in spec.shape for symbol in symbols(size)}
            self._specs[name] = spec.at(dict.fromkeys(unknown, _UNKNOWN_SIZE))
        return self._specs[name]

    def shape(self, name: str) -> Shape:
        return self.spec(name).sizes

    def depends_on_data(self, number: str) -> bool:
        """Whether the sizes of the inputs don't settle a symbolic number."""
        return bool(symbols(self.spec(number).value))

    def uses(self, step: Step) -> list[Use]:
        """The tensors whose values the step reads."""
        name = rules.bare_name(step.node) if _has_known_name(step) else ""
        found = []
        for argument in step.node.arguments:
            items = argument.value if type(argument.value) is tuple else (argument.value,)
            for place, item in enumerate(items):
                is_tensor = type(item) is Ref and item.kind == "tensor"
                if is_tensor and not rules.reads_only_metadata(name, argument.name):
                    value = step.scope.names[item.name]
                    found.append(Use(argument.name, place, value, self.shape(value)))
        return found

    def is_known(self, step: Step) -> bool:
        """Whether `forward` and `backward` can answer for the step."""
        return _is_reshape(step) or self._rule(step) is not None

    def forward(
        self, step: Step, use: Use, position: Position, result: int
    ) -> tuple[list[Position], Effect]:
        """The positions that an operand's can take in a result, and the effect on its slices."""
        shape = self.shape(step.defines[result])
        if _is_reshape(step):
            found = after_reshape(position, use.shape, shape, _free_axis(step))
            return found, Effect.APART if found else Effect.UNSURE
        if position.is_whole and (counted := self._counted_axes(step, use, position.axis)):
            return counted, Effect.APART
        rule = self._rule(step)
        assert rule is not None
        try:
            axis, effect = rule(
                Question(step.node, self.uses(step), use, position.axis, result, shape)
            )
        except (
            *KERNEL_ERRORS,
            StopIteration,
        ):  # The rule doesn't know this overload.
            return [], Effect.UNSURE
        if axis is None or not 0 <= axis < len(shape):
            return [], Effect.MIXED if effect is Effect.APART else effect
        if shape[axis] != use.shape[position.axis]:
            return [Position(axis)] if position.is_whole else [], Effect.MIXED
        return [position.on(axis)], effect

    def backward(
        self, step: Step, use: Use, position: Position, result: int
    ) -> list[tuple[Position, Effect]]:
        """The positions in an operand that become this one in a result."""
        shape = self.shape(step.defines[result])
        if _is_reshape(step):
            found = after_reshape(position, shape, use.shape, None)
            return [(place, Effect.APART) for place in found[:1]]
        sources = []
        for axis, size in enumerate(use.shape):
            if size == shape[position.axis]:
                places, effect = self.forward(step, use, position.on(axis), result)
                if position in places:
                    sources.append((position.on(axis), effect))
        return sources

    def is_counter(self, name: str) -> bool:
        """Whether the value is `arange(n)`, perhaps reshaped or cast."""
        step = self._flow.values[name].step
        while step and step.reads and step.node.op in _KEEPS_ORDER:
            step = self._flow.values[step.reads[0]].step
        if step is None or step.node.op != "arange":
            return False
        return (step.node.argument("start", 0), step.node.argument("step", 1)) == (0, 1)

    def _counted_axes(self, step: Step, use: Use, axis: int) -> list[Position]:
        """`x[arange(n), ...]` keeps each slice to itself, on the axis that the counter lies on."""
        if step.node.op != "index" or use.argument != "self":
            return []
        uses, size = self.uses(step), use.shape[axis]
        index = next((u for u in uses if u.argument == "indices" and u.place == axis), None)
        if (
            index is None
            or self.spec(index.value).numel != size
            or not self.is_counter(index.value)
        ):
            return []
        start, rank, _ = rules.index_block(step.node, uses)
        shape, first = self.shape(step.defines[0]), start + rank - len(index.shape)
        axes = (first + own for own, length in enumerate(index.shape) if length == size)
        return [Position(own) for own in axes if shape[own] == size]

    def _rule(self, step: Step) -> rules.Rule | None:
        if not _has_known_name(step):
            return None
        kernel = self._kernels.get(step.node.target)
        return rules.rule_for(step.node, kernel is not None and kernel.is_pointwise)


_KEEPS_ORDER = (PASS_THROUGH | VIEWS | {"_to_copy", "clone"}) - {"select", "as_strided", "narrow"}


def _has_known_name(step: Step) -> bool:
    """Another library's `linear` may do anything."""
    parts = policy.split_operator(step.node.target)
    if parts is None:
        return step.node.target in policy.TRANSFORM_FUNCTIONS
    return parts[0] in _RULED_NAMESPACES


def _is_reshape(step: Step) -> bool:
    is_cast = step.node.target.endswith(".dtype")
    return rules.bare_name(step.node) in rules.RESHAPES and _has_known_name(step) and not is_cast


def _free_axis(step: Step) -> int | None:
    sizes = step.node.argument("size", step.node.argument("shape"))
    return sizes.index(-1) if type(sizes) is tuple and -1 in sizes else None
