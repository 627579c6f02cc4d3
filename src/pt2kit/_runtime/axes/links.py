"""How a position in one of a step's operands carries over to its results, and back."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from pt2kit._ir.graph import policy
from pt2kit._ir.graph.aliasing import PASS_THROUGH, VIEWS
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Device, Operand, Ref, TorchEnum, map_leaves
from pt2kit._ir.program import Program
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.sizes.symbolic import Number, symbols
from pt2kit._ir.spec import Spec
from pt2kit._runtime.axes import rules
from pt2kit._runtime.axes.rules import Effect, Position, Question, Shape, Use, after_reshape
from pt2kit._runtime.executor.machine import KERNEL_ERRORS
from pt2kit._runtime.executor.operators import bind, kernels
from pt2kit._runtime.metrics import is_close
from pt2kit._runtime.tensors import torch_constant
from pt2kit._torch.dispatcher import Kernel
from pt2kit._torch.pytree import tree_leaves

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
        start, rank, _ = rules.index_block(uses)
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


Outcome = tuple[Position | None, Effect]


def joined(parts: list[torch.Tensor], position: Position) -> torch.Tensor:
    """The tensors side by side along the followed axis."""
    axis = position.axis
    split = [part.unflatten(axis, (position.outer, -1)) for part in parts]
    return torch.cat(split, axis + 1).flatten(axis, axis + 1)


def try_out(
    step: Step,
    kernel: Kernel,
    spec_of: Callable[[str], Spec],
    positions: Mapping[str, Position],
    span: int,
) -> list[Outcome] | None:
    """What becomes of the operands' `positions` in each result. None if the trial won't run.

    The operator runs on two sets of operands, and then on both side by side. The slices stay apart
    if that gives the two results side by side.
    """
    generator = torch.Generator().manual_seed(0)

    def made_up(name: str, scale: int) -> Any:
        spec = spec_of(name)
        if spec.kind != "tensor":
            return spec.value
        if "float" in spec.dtype or "complex" in spec.dtype:
            values = torch.randn(spec.sizes, generator=generator, device="cpu") * scale
        else:  # 0 and 1 suit nearly any index or mask.
            values = torch.randint(0, 2, spec.sizes, generator=generator, device="cpu")
        return values.to(torch_constant(spec.dtype))

    try:
        first = {name: made_up(name, 1) for name in step.reads}
        second = first | {name: made_up(name, 3) for name in positions}
        both = first | {n: joined([first[n], second[n]], at) for n, at in positions.items()}
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            runs = [_results(step, kernel, operands) for operands in (first, second, both)]
        outcomes = [_outcome(a, b, both, span) for a, b, both in zip(*runs, strict=True)]
    except KERNEL_ERRORS:
        return None
    return outcomes if len(outcomes) == len(step.defines) else None


def _results(step: Step, kernel: Kernel, values: Mapping[str, object]) -> list[object]:
    def real(operand: Operand) -> object:
        if type(operand) is Ref:
            value = values[step.scope.names[operand.name]]
            return value.clone() if isinstance(value, torch.Tensor) else value
        if type(operand) is TorchEnum:
            return torch_constant(operand.name)
        return torch.device("cpu") if type(operand) is Device else operand

    args, kwargs = bind(step.node, kernel)
    return tree_leaves(kernel.call(*map_leaves(tuple(args), real), **map_leaves(kwargs, real)))


def _outcome(first: Any, second: Any, both: Any, span: int) -> Outcome:
    if not isinstance(both, torch.Tensor) or first.shape != second.shape:
        return None, Effect.MIXED
    grown = [axis for axis, size in enumerate(first.shape) if both.shape[axis] != size]
    if len(grown) != 1 or both.shape[grown[0]] != 2 * first.shape[grown[0]]:
        return None, Effect.MIXED
    (axis,) = grown
    others, remainder = divmod(first.shape[axis], span)
    if remainder:
        return Position(axis), Effect.MIXED
    for position in (Position(axis, inner=others), Position(axis, outer=others)):
        if is_close(joined([first, second], position), both):
            # Two results that are alike would fit even if the slices mixed.
            return position, Effect.UNSURE if is_close(first, second) else Effect.APART
    return Position(axis, inner=others), Effect.MIXED
