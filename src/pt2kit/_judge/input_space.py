"""The inputs that a model takes: which sizes may change, and what each input holds."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TypeAlias

import torch
from msgspec import Struct

from pt2kit._errors import Error, InputError
from pt2kit._ir.graph import control
from pt2kit._ir.graph.nodes import Ref, source_line
from pt2kit._ir.program import Program
from pt2kit._ir.select.selection import Target
from pt2kit._ir.sizes.constraints import Constraints, Sizes
from pt2kit._ir.sizes.symbolic import Symbol, evaluate, symbols
from pt2kit._judge.language_models import embedded_inputs
from pt2kit._report.analysis.flops import Workload
from pt2kit._runtime.containers import Inputs, call_of
from pt2kit._runtime.masks import Mask, padding_masks
from pt2kit._runtime.probes.capture import values_at
from pt2kit._runtime.tensors import spec_of, torch_constant
from pt2kit._torch import containers

# For each flat input, a tensor's shape, an integer's value, or None if it stays as it is.
Shapes: TypeAlias = list[tuple[int, ...] | int | None]
Arm: TypeAlias = tuple[str, bool]  # a branch's place, and whether its condition holds

_MOST_APART = 4  # More sizes than this that are all equal are one size, as a cache's length is.


class DynamicSize(Struct, frozen=True, kw_only=True):
    """A size that may change, and its value in the given inputs. `high` is None without a bound."""

    name: str
    given: int
    low: int = 1
    high: int | None = None
    is_batch: bool = False


class InputSpace:
    """What is known from one call alone. A subclass adds what a program or an export declares."""

    sizes: Sequence[DynamicSize] = ()

    def __init__(self, call: Inputs) -> None:
        self.leaves, self._structure = containers.flatten((call[0] or (), call[1] or {}))

    def call(self, leaves: list[object]) -> Inputs:
        """Flat inputs as the arguments of both sides."""
        return Inputs(*containers.unflatten(leaves, self._structure))

    def columns(self, leaves: list[object]) -> dict[str, object]:
        """Flat inputs by name, where they have one."""
        return dict(self.call(leaves)[1])

    def shapes(self, values: Mapping[str, int]) -> Shapes | None:
        """The inputs' shapes with these values for some sizes, or None if that isn't allowed."""
        return None

    def values(self, leaves: list[object]) -> dict[str, int]:
        """The value that each size has in these inputs."""
        return {}

    def cost(self, values: Mapping[str, int]) -> float:
        """About how many operations one run takes, with these values for some sizes."""
        return 0.0

    def masks(self) -> dict[int, Mask]:
        """The padding masks, by position. Without a graph, flags that hide nothing count."""
        found = {}
        for position, leaf in enumerate(self.leaves):
            if not isinstance(leaf, torch.Tensor) or leaf.dim() != 2 or leaf.is_meta:
                continue
            if leaf.is_floating_point() or leaf.is_complex() or leaf.layout is not torch.strided:
                continue
            if (leaf == 1).all():
                found[position] = Mask(str(position), "keeps")
            elif leaf.dtype is torch.bool and not leaf.any():
                found[position] = Mask(str(position), "pads")
        return found

    def vocabularies(self) -> dict[int, int]:
        """How many ids each input of tokens may hold, by position."""
        return {}

    def branches(self) -> set[Arm]:
        """Both arms of every branch."""
        return set()

    def arms_taken(self, leaves: list[object]) -> set[Arm]:
        return set()


class ProgramSpace(InputSpace):
    """The inputs of a program, which those in `limits` must take too. `highest` bounds symbols.

    With `by_position`, calls name no argument, since the two sides' names may differ.
    """

    def __init__(
        self,
        program: Program,
        leaves: list[object],
        *,
        limits: Sequence[Program] = (),
        highest: Mapping[str, int] | None = None,
        by_position: bool = False,
    ) -> None:
        self.program = program
        self.leaves = leaves
        self._others = limits
        self._highest = highest or {}
        self._by_position = by_position
        self._constraints = Constraints.of(program)
        self._given = self._constraints.check(list(map(spec_of, self.leaves)))
        self._symbols = self._grouped_symbols()
        self.sizes = [self._size(name, group) for name, group in self._symbols.items()]

    def call(self, leaves: list[object]) -> Inputs:
        return call_of(self.program, leaves, by_position=self._by_position)

    def columns(self, leaves: list[object]) -> dict[str, object]:
        return dict(zip(self.program.user_inputs, leaves, strict=True))

    def shapes(self, values: Mapping[str, int]) -> Shapes | None:
        try:
            specs = self._constraints.specs_at(self._symbol_values(values))
            for program in (self.program, *self._others):
                Constraints.of(program).check(specs)
        except InputError:
            return None
        shapes: Shapes = []
        for spec in specs:
            is_number = spec.kind == "int" and type(spec.value) is int
            shapes.append(
                spec.sizes if spec.kind == "tensor" else spec.value if is_number else None
            )
        return shapes

    def values(self, leaves: list[object]) -> dict[str, int]:
        if not self._symbols:
            return {}
        found = self._constraints.check(list(map(spec_of, leaves)))
        return {name: int(found[group[0]]) for name, group in self._symbols.items()}

    def cost(self, values: Mapping[str, int]) -> float:
        workload = self.program.memo("workload", lambda: Workload(self.program.flow))
        return workload.at(self._symbol_values(values))

    def masks(self) -> dict[int, Mask]:
        if not self.program.flow.steps:
            return super().masks()
        found = padding_masks(self.program)
        names = enumerate(self.program.user_inputs)
        return {position: found[name] for position, name in names if name in found}

    def vocabularies(self) -> dict[int, int]:
        found = embedded_inputs(self.program)
        names = enumerate(self.program.user_inputs)
        return {position: found[name] for position, name in names if name in found}

    def branches(self) -> set[Arm]:
        return {(target.address, arm) for target in self._conditions for arm in (True, False)}

    def arms_taken(self, leaves: list[object]) -> set[Arm]:
        own = [
            leaf.to(torch_constant(spec.dtype)) if isinstance(leaf, torch.Tensor) else leaf
            for leaf, spec in zip(leaves, self._constraints.specs, strict=True)
        ]
        try:
            seen = values_at(self.program, self._conditions, own)
        except Error:
            return set()
        # A condition inside a loop has a value for each turn.
        flat = ((place, torch.as_tensor(value).flatten()) for place, value in seen.items())
        return {(place, bool(value)) for place, values in flat for value in values.unique()}

    @cached_property
    def _conditions(self) -> list[Target]:
        """The value that each `cond` tests, with the branch's place as its address."""
        flow, found = self.program.flow, {}
        for step in flow.steps:
            if step.node.target == control.COND and step.control:
                (condition,) = step.control.settings
                if isinstance(condition, Ref):
                    value = step.scope.names[condition.name]
                    maker = flow.values[value].step
                    place = f"%{step.name}" + (f" ({s})" if (s := source_line(step.node)) else "")
                    found[place] = Target(place, value, maker.index if maker else -1)
        return list(found.values())

    def _symbol_values(self, values: Mapping[str, int]) -> Sizes:
        """The others stay as given, unless a guard ties them to one that changed."""
        changed: Sizes = {s: value for name, value in values.items() for s in self._symbols[name]}
        return self._constraints.completed(changed, self._given)

    def _grouped_symbols(self) -> dict[str, list[str]]:
        """The symbols that must be equal, under the name of the first axis that has one."""
        names = size_names(self.program)
        groups = {symbol: [symbol] for symbol in names if symbol in self._given}
        for first, second in self._equal_pairs():
            if first in groups and second in groups and groups[first] is not groups[second]:
                merged = sorted(groups[first] + groups[second], key=list(names).index)
                groups.update(dict.fromkeys(merged, merged))
        by_value = defaultdict(list)
        for symbol, group in groups.items():
            if group[0] == symbol:
                by_value[self._given[symbol], names[symbol].endswith(":0")].append(group)
        found: dict[str, list[str]] = {}
        for alike in by_value.values():
            if len(alike) > _MOST_APART:
                alike = [[symbol for group in alike for symbol in group]]
            found |= {names[group[0]]: group for group in alike}
        return {name: found[name] for name in names.values() if name in found}

    def _equal_pairs(self) -> Iterator[tuple[str, str]]:
        """A mask's symbols with its data's, and pairs that can move only together."""
        yield from self._keys_and_values() if len(self._given) > 1 else ()
        shapes = {port.name: port.spec.shape for port in self.program.inputs}
        for mask in self.masks().values() if len(self._given) > 1 else ():
            for name in mask.covers[:1]:
                for own, theirs in zip(shapes[mask.name][:2], shapes[name], strict=False):
                    if self._given.get(str(own), -1) == self._given.get(str(theirs)):
                        yield str(own), str(theirs)
        for guard in map(self._constraints.over_symbols, self._constraints.guards):
            pair = sorted(symbols(guard))
            if len(pair) == 2 and self._given.get(pair[0], -1) == self._given.get(pair[1]):
                holds = [evaluate(guard, {pair[0]: 7, pair[1]: size}) for size in (7, 6, 8, 14, 1)]
                if holds[0] and not any(holds[1:]):
                    yield pair[0], pair[1]

    def _keys_and_values(self) -> Iterator[tuple[str, str]]:
        """Attention needs as many keys as values, which neither export nor its kernel checks."""
        flow = self.program.flow
        for step in flow.steps:
            if "scaled_dot_product" not in step.node.op:
                continue
            operands = [step.node.argument(name, None) for name in ("key", "value")]
            values = [step.scope.names[own.name] for own in operands if isinstance(own, Ref)]
            specs = [flow.spec(value) for value in values]
            lengths = [set(symbols(spec.shape[-2])) for spec in specs if spec.shape]
            pair = sorted(lengths[0] ^ lengths[1]) if len(lengths) == 2 else []
            if len(pair) == 2 and self._given.get(pair[0], -1) == self._given.get(pair[1]):
                yield pair[0], pair[1]

    def _size(self, name: str, group: list[str]) -> DynamicSize:
        low, high = 1, min(self._highest.get(symbol, math.inf) for symbol in group)
        for term, own_low, own_high in self._constraints.ranges:
            if isinstance(term, Symbol) and term.name in group:
                low = max(low, own_low if own_low and own_low > 2 else 1)
                high = min(high, own_high or math.inf)
        return DynamicSize(
            name=name,
            given=int(self._given[group[0]]),
            low=low,
            high=None if high == math.inf else int(high),
            is_batch=name.endswith(":0"),
        )


def size_names(program: Program) -> dict[str, str]:
    """Each dynamic size's symbol, with the first axis that has it, as `input_ids:1`."""
    constraints = Constraints.of(program)
    names: dict[str, str] = {}
    for position, axis, term in constraints.dims:
        for symbol in sorted(symbols(term)):
            names.setdefault(symbol, f"{constraints.names[position]}:{axis}")
    return names
