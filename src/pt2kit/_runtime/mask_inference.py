"""Which of a program's inputs are padding masks, judged by what the graph does with them.

An input is followed through the operators that only move or convert it, for each of the two values
that it may hold. Where it meets the data, the operator is tried on a few numbers. The value for
which the data no longer shows in the result is the one that marks padding.
"""

import math

import torch

from pt2kit._ir.graph.aliasing import PASS_THROUGH, VIEWS, is_in_place
from pt2kit._ir.graph.attention import is_fused
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Device, Operand, Ref, TorchEnum, refs
from pt2kit._ir.program import Program
from pt2kit._ir.weights import Weight
from pt2kit._runtime.arrays import HIDING_SCORE, Mask, Polarity
from pt2kit._runtime.axes.rules import bare_name, reads_only_metadata
from pt2kit._runtime.axes.tracking import track
from pt2kit._runtime.executor.operators import bind, kernels
from pt2kit._runtime.executor.plan import memory_of
from pt2kit._runtime.tensors import copy_of, torch_constant

_TABLE = (2, 2, 32)  # the mask's two values, two draws of the data, draws of the other operands
_MOVES = (PASS_THROUGH | VIEWS) - {"einsum"} | set(
    """clone _to_copy _to_dim_order_copy lift_fresh_copy repeat repeat_interleave tile cat stack pad
    constant_pad_nd flip roll tril triu index index_select gather copy slice_scatter all any amax
    amin upsample_nearest1d upsample_nearest2d""".split()
)
_ELEMENTWISE = {"where", "masked_fill", "rsub", "__and__", "__or__", "__xor__", "__invert__"}
_PRODUCTS = ("matmul", "bmm", "einsum")
_SOFTMAX = ("softmax", "_softmax", "_safe_softmax", "log_softmax", "_log_softmax", "logsumexp")
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}


def mask_by_use(program: Program, name: str, sample: object) -> Mask | None:
    """The stored example, if there is one, must hold nothing but a mask's values."""
    example = copy_of(sample) if isinstance(sample, Weight) and sample.has_data else None
    dtype = torch_constant(program.graph.spec_of(program.user_inputs[name]).dtype)
    if dtype.is_complex:
        return None
    for is_additive in (False, True) if dtype.is_floating_point else (False,):
        kind = Mask(name, "additive" if is_additive else "keeps")
        if example is not None and not kind.fits(example):
            continue
        if mask := _Follower(program, name, dtype, is_additive).mask(example):
            return mask
    return None


def _input_sources(program: Program) -> dict[str, frozenset[str]]:
    """For each value, the inputs whose elements flow into it."""
    flow = program.flow
    sources = {name: frozenset[str]() for name in flow.values}
    for name, value in program.user_inputs.items():
        if isinstance(value, Ref) and value.kind == "tensor":
            sources[value.name] = frozenset([name])
    for step in flow.steps:
        arriving = frozenset[str]().union(*(sources[name] for name in _tensors_read(step)))
        sources.update(dict.fromkeys(step.defines, arriving))
    return sources


def _tensors_read(step: Step) -> list[str]:
    """The operands whose elements the step reads, and not just their shape or dtype."""
    if step.control:
        return list(step.reads)
    op = bare_name(step.node)
    read = [arg.value for arg in step.node.arguments if not reads_only_metadata(op, arg.name)]
    return [step.scope.names[ref.name] for ref in refs(read) if ref.kind == "tensor"]


class _Follower:
    """Follows one input. A *table* is what a value may hold, for each of the input's two values."""

    def __init__(self, program: Program, name: str, dtype: torch.dtype, is_additive: bool) -> None:
        self._program = program
        self._flow = program.flow
        self._name = name
        self._value: str = program.user_inputs[name].name
        self._is_additive = is_additive
        self._is_float = dtype.is_floating_point
        self._sources = program.memo("input sources", lambda: _input_sources(program))
        self._generator = torch.Generator().manual_seed(0)
        pair = torch.tensor([0, -math.inf if is_additive else 1]).to(dtype)
        self._tables = {self._value: pair[:, None, None].expand(_TABLE)}
        self._written: dict[str, torch.Tensor] = {}  # by the group of values that share memory
        self._hiding: list[tuple[int, Step]] = []  # which of the two values hides data, and where
        self._counted: list[tuple[int, Step]] = []  # which one a sum over the tokens leaves out

    def mask(self, example: torch.Tensor | None) -> Mask | None:
        for step in self._flow.steps:
            if step.control or not any(self._table(n) is not None for n in _tensors_read(step)):
                continue
            if self._is_index(step):
                return None
            self._visit(step)
        evidence = self._hiding or self._counted
        if len({hides for hides, _ in evidence}) != 1:
            return None  # If both values hide something, the input chooses between two tensors.
        hides, first = evidence[0]
        polarity: Polarity = "pads" if hides else "keeps"
        if self._is_additive:
            if not hides:
                return None
            polarity = "additive"
        mask = Mask(self._name, polarity, self._covered([step for _, step in self._hiding]))
        if self._hiding:
            return None if self._is_over_queries(first) else mask
        has_empty_row = example is not None and not mask.tokens(example).any(1).all()
        return mask if mask.covers and not has_empty_row else None

    def _table(self, name: str | None) -> torch.Tensor | None:
        if name is None or name in self._tables:
            return self._tables.get(name or "")
        return self._written.get(memory_of(self._program).group(name)) if self._written else None

    def _is_data(self, name: str) -> bool:
        is_float = "float" in self._flow.spec(name).dtype
        return is_float and self._table(name) is None and bool(self._sources[name] - {self._name})

    def _is_index(self, step: Step) -> bool:
        """Ids are no mask, though a model may find its padding by comparing them with 0."""
        indices = [step.node.argument("indices"), step.node.argument("index")]
        for name in step.scope.resolve(indices):
            table = self._table(name)
            if table is None or table.dtype == torch.bool:
                continue
            if (table == table[..., :1]).all():  # Positions may count on a mask, and are more.
                return True
        return False

    def _visit(self, step: Step) -> None:
        node, op = step.node, bare_name(step.node)
        names = _tensors_read(step)
        own = next(name for name in names if self._table(name) is not None)
        table = self._table(own)
        assert table is not None
        meets_data = any(map(self._is_data, names))
        kernel = kernels(self._program).get(node.target)
        if is_fused(step) or op == "baddbmm":
            if own == step.value(node.argument("attn_mask", node.argument("self"))):
                is_hidden = ~table if table.dtype == torch.bool else table <= HIDING_SCORE
                _note(self._hiding, is_hidden, step)
        elif op in _PRODUCTS or op == "masked_select" or own in self._indices(step):
            if meets_data and self._may_scale(step, own):
                _note(self._hiding, table == 0, step)
        elif op in ("sum", "cumsum"):
            if node.argument("dim") in (1, -1, (1,), (-1,)) and not self._is_float:
                _note(self._counted, table == 0, step)
        elif op in _MOVES and not meets_data:
            for name in step.defines:
                self._define(step, name, table.to(torch_constant(self._flow.spec(name).dtype)))
        elif kernel and (kernel.is_pointwise or op in _ELEMENTWISE) and not kernel.is_random:
            self._elementwise(step, own, meets_data)

    def _elementwise(self, step: Step, own: str, meets_data: bool) -> None:
        kernel = kernels(self._program)[step.node.target]
        args, kwargs = bind(step.node, kernel)
        try:
            result = kernel.call(
                *[self._operand(step, operand) for operand in args],
                **{key: self._operand(step, operand) for key, operand in kwargs.items()},
            )
        except (RuntimeError, TypeError):
            return  # The made-up operands don't suit it, as with a division of integers by 0.
        if not isinstance(result, torch.Tensor) or result.shape != _TABLE or result.is_complex():
            return
        if not meets_data:
            self._define(step, step.name, result)
        elif self._is_additive:
            if self._reaches_softmax(step):
                _note(self._hiding, result <= HIDING_SCORE, step)
        elif self._may_scale(step, own):
            ignores_data = result[:, :1] == result[:, 1:]
            _note(self._hiding, ignores_data | (result.float() <= HIDING_SCORE), step)

    def _define(self, step: Step, name: str, table: torch.Tensor) -> None:
        self._tables[name] = table
        if is_in_place(step.node):
            self._written[memory_of(self._program).group(name)] = table

    def _operand(self, step: Step, operand: Operand) -> object:
        if isinstance(operand, TorchEnum):
            return torch_constant(operand.name)
        if isinstance(operand, Device):
            return "cpu"
        name = step.value(operand)
        if name is None:
            return operand
        if not self._flow.is_tensor(name):
            return 2
        if (table := self._table(name)) is not None:
            return table.clone()
        dtype = torch_constant(self._flow.spec(name).dtype)
        if self._is_data(name):
            draws = torch.randn(_TABLE[1:], generator=self._generator)
        elif (number := self._constant(name)) is not None:
            draws = torch.tensor(number, dtype=torch.float64)
        else:  # Such as a causal mask, which must be open in some draws.
            draws = torch.randint(0, 2, _TABLE[2:], generator=self._generator)
        is_fill_value = step.node.argument("value") == operand and "masked_fill" in step.node.op
        draws = draws.to(dtype)
        return draws.flatten()[0] if is_fill_value else draws.expand(_TABLE).clone()

    def _constant(self, name: str) -> float | None:
        """The one number that a value is filled with, if the graph or a weight says."""
        step = self._flow.values[name].step
        if step is None:
            weight = self._program.weights.get(self._program.weight_inputs.get(name, ""))
            is_number = weight and weight.is_plain and weight.has_data and weight.spec.numel == 1
            return float(weight.tensor().real) if weight and is_number else None
        op, read = bare_name(step.node), _tensors_read(step)
        if op in _MOVES and len(read) == 1:
            return self._constant(read[0])
        number = step.node.argument("fill_value", step.node.argument("s", _FILLS.get(op)))
        return float(number) if isinstance(number, int | float) else None

    def _indices(self, step: Step) -> tuple[str, ...]:
        return step.scope.resolve([step.node.argument("indices")])

    def _may_scale(self, step: Step, own: str) -> bool:
        """Any factor hides the other where it is 0, but only a mask is spread over features."""
        if not self._is_float or bare_name(step.node) not in ("mul", *_PRODUCTS):
            return True
        shape = self._shape(self._value)
        return (len(shape) == 2 or shape[2:] == (1,)) and 1 in self._shape(own)[1:]

    def _shape(self, name: str) -> tuple[object, ...]:
        return self._flow.spec(name).shape

    def _reaches_softmax(self, step: Step) -> bool:
        frontier = [step]
        for _ in range(8):
            users = [u for each in frontier for n in each.defines for u in self._flow.users[n]]
            if any(user.node.op in _SOFTMAX or is_fused(user) for user in users):
                return True
            passing = _MOVES | {"add", "mul", "div", "maximum", "max", "where", "masked_fill"}
            frontier = list({u.index: u for u in users if bare_name(u.node) in passing}.values())
        return False

    def _covered(self, hiding: list[Step]) -> tuple[str, ...]:
        """The inputs whose data the mask meets before it has touched it. In attention, the keys."""
        ports = [p for p in self._program.inputs if p.spec.shape[1:] and p.name != self._name]
        if not hiding:  # A count meets no data, so the sizes have to tell.
            return tuple(p.name for p in ports if p.spec.shape[:2] == self._shape(self._value))
        names: set[str] = set()
        for step in hiding:
            met = [step.reads[1]] if is_fused(step) else filter(self._is_data, _tensors_read(step))
            for sources in map(self._sources.__getitem__, met):
                if self._name not in sources or not names:
                    names |= sources
        return tuple(port.name for port in ports if port.name in names)

    def _is_over_queries(self, first: Step) -> bool:
        """A causal mask of `[queries, keys]` is a square whose first axis isn't the batch."""
        shape = self._shape(self._value)
        if len(shape) != 2 or shape[0] != shape[1] or shape[0] == 1:
            return False
        own = next(name for name in _tensors_read(first) if self._table(name) is not None)
        mark = track(self._program, {self._value: 0}).marks.get(own)
        axes = [at.axis - len(self._shape(own)) for at in mark.positions] if mark else []
        return axes == [-2] and len(self._shape(first.name)) > 2 and self._shape(own)[-1] != 1


def _note(evidence: list[tuple[int, Step]], is_hidden: torch.Tensor, step: Step) -> None:
    """Record the one of the two values that always hides, if only one does."""
    first, second = is_hidden.flatten(1).all(1).tolist()
    if first != second:
        evidence.append((int(second), step))
