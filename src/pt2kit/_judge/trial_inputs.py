"""The inputs that two sides are tried on. Every verb that judges has them made here.

Real ones are those that the user gave, a dataset's batches, and a language model's own text.
Made-up ones follow from one real call: at other sizes, with padding, with other values, down each
branch, and once more where there is state. A reference needn't take those, and what it refuses is
reported as not covered.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from msgspec import Struct, structs

from pt2kit._judge.input_space import DynamicSize, InputSpace, Shapes
from pt2kit._runtime.containers import Inputs
from pt2kit._runtime.masks import Mask
from pt2kit._runtime.tensors import in_order_of
from pt2kit._torch.modes import is_plain_values

LARGE = 2048  # where a size with no bound is tried
# A run of fewer operations than this takes no time to speak of, so each trial gets its own.
QUICK_RUN = 2e9
_MOST_ELEMENTS = 1 << 22  # of the inputs at a large size, unless the given ones have more
_NEAR = 70  # how far from a wanted size one is looked for that the guards allow
_MAGNIFIED = 10
_BRANCH_SCALES = {
    "on negated inputs": -1,
    "on inputs scaled by 100": 100,
    "on inputs scaled by -100": -100,
    "on inputs scaled by 0.01": 0.01,
    "on inputs scaled by 0": 0,
}


class Trial(Struct, frozen=True, eq=False, kw_only=True):
    """Calls that both sides make, one after another, from their first state.

    `label` follows "they differ", as in "with x:0 = 1". `leaves` are the first call's flat inputs,
    and `columns` the same by name, with a dataset's other columns. Rows beyond `samples` only fill
    a batch. `text` is read token by token, with a cache. `fallback` is tried instead if the
    reference refuses this one.
    """

    label: str
    calls: Sequence[Inputs]
    kind: Literal["given", "samples", "dataset", "text", "made up"] = "given"
    leaves: list[Any] = []
    columns: Mapping[str, Any] = {}
    sizes: Mapping[str, int] = {}
    samples: Sequence[int] = ()
    batched: Sequence[str] = ()  # the columns that have the batch on their first axis
    labels: torch.Tensor | None = None
    text: Sequence[int] = ()
    changes_sizes: bool = False
    is_large: bool = False
    fallback: "Trial | None" = None


class Variations(Struct, frozen=True, kw_only=True):
    """Which trials to make up. `budget` is the most operations for a run at a large size."""

    is_wanted: bool = True
    values: bool = True
    magnitudes: bool = True
    branches: bool = True
    second_call: bool = False
    budget: float = QUICK_RUN


def trial_of(space: InputSpace, leaves: list[object], label: str) -> Trial:
    return Trial(
        label=label,
        calls=[space.call(leaves)],
        leaves=leaves,
        columns=space.columns(leaves),
        sizes=space.values(leaves),
    )


class TrialMaker:
    """Makes up trials from the inputs that `space` was given."""

    def __init__(self, space: InputSpace, variations: Variations) -> None:
        self._space = space
        self._variations = variations
        self._masks = space.masks()
        self._given_cost = space.cost({})
        self._is_quick = self._given_cost <= QUICK_RUN
        self._untaken = space.branches()
        self.given = trial_of(space, space.leaves, "on the first inputs")

    def trials(self) -> Iterator[Trial]:
        """The likeliest to be simple come first, since the first that fails is looked into."""
        leaves = self._space.leaves
        self._note_arms(leaves)
        if not self._variations.is_wanted:
            return
        if self._variations.second_call:
            again = self._space.call(_each_tensor(leaves, torch.clone))
            first = self._trial(leaves, "on a second call")
            yield structs.replace(first, calls=[*first.calls, again])
        sized = list(self.other_sizes())
        yield from (trial for trial in sized if not trial.is_large)
        if self._is_quick or not sized:
            yield from self._other_values()
        yield from (trial for trial in sized if trial.is_large)
        if self._variations.branches:
            yield from self._other_arms()

    def gaps(self, tried: Mapping[str, Sequence[int]]) -> list[str]:
        """What stays uncovered, given the values of each size at which the two sides agreed."""
        found = []
        for size in self._space.sizes:
            values = {size.given, *tried.get(size.name, ())}
            least, largest = self._nearest(size, size.low), self._nearest(size, size.high or LARGE)
            if len(values) == 1 and (least or largest):
                found.append(f"the dynamic size {size.name} at any value but {size.given}")
                continue
            if least and least < min(values):
                found.append(f"{size.name} below {min(values)}")
            if largest and largest > max(values):
                found.append(f"{size.name} above {max(values):,}")
        arms = (f"the {str(arm).lower()} arm of the branch {at}" for at, arm in self._untaken)
        return found + sorted(arms)

    def _trial(self, leaves: list[object], label: str) -> Trial:
        self._note_arms(leaves)
        return structs.replace(trial_of(self._space, leaves, label), kind="made up")

    def _note_arms(self, leaves: list[object]) -> None:
        if self._untaken:
            self._untaken -= self._space.arms_taken(leaves)

    def other_sizes(self) -> Iterator[Trial]:
        """Each size alone: next to its given value, at its least, and at its largest."""
        for size in self._space.sizes:
            near = self._nearest(size, size.given + 1) or self._nearest(size, size.given - 1)
            least = self._nearest(size, size.low)
            small = [value for value in (near, least) if value]
            for value in dict.fromkeys(small if self._is_quick else small[-1:]):
                yield from self._at_sizes(size, [{size.name: value}])
            yield from self._large(size, max([size.given, *small]))

    def _large(self, size: DynamicSize, beyond: int) -> Iterator[Trial]:
        """The largest value that the budget allows. To afford more, the other sizes shrink."""
        others: dict[str, int] = {}
        value, top = size.high or LARGE, self._nearest(size, size.high or LARGE)
        if top is None or not self._is_affordable({size.name: top}):
            for other in self._space.sizes:
                least = self._nearest(other, max(other.low, 1 if other.is_batch else 2))
                if other is not size and least and least < other.given:
                    shrunk = others | {other.name: least}
                    others = shrunk if self._space.shapes(shrunk) else others
            # Twice the given value is tried whatever it costs, since real inputs get that long.
            low, high = min(value, 2 * size.given + 1), value
            while high > low * 1.1:
                middle = round(math.sqrt(low * high)) + 1
                is_affordable = self._is_affordable(others | {size.name: middle})
                low, high = (middle, high) if is_affordable else (low, middle - 1)
            value = high if self._is_affordable(others | {size.name: high}) else low
        # A model's own limit, such as its table of positions, needn't be declared.
        wishes = [w for w in (value, 512, 128, 2 * size.given + 1) if w <= value]
        values = dict.fromkeys(self._nearest(size, wish, others) for wish in wishes)
        choices = [others | {size.name: own} for own in values if own and own > beyond]
        for trial in self._at_sizes(size, choices):
            yield structs.replace(trial, is_large=True)

    def _is_affordable(self, values: Mapping[str, int]) -> bool:
        if self._space.cost(values) > max(self._variations.budget, self._given_cost):
            return False
        return _elements(self._space.shapes(values)) <= _MOST_ELEMENTS

    def _nearest(
        self, size: DynamicSize, wish: int, others: Mapping[str, int] | None = None
    ) -> int | None:
        """The allowed value nearest to the wish, other than the given one."""
        if wish == size.given:
            return None
        inward = -1 if wish > size.given else 1
        values = range(wish, size.given, inward)[:_NEAR]
        if abs(wish - size.given) == 1:  # A neighbour is wanted, so the search goes outward.
            values = range(wish, wish - inward * _NEAR, -inward)
        for value in values:
            is_in_range = size.low <= value <= (size.high or value)
            if is_in_range and self._space.shapes({**(others or {}), size.name: value}):
                return value
        return None

    def _at_sizes(self, size: DynamicSize, choices: list[dict[str, int]]) -> Iterator[Trial]:
        """One trial, which falls back on the later choices.

        Export doesn't record every tie between sizes. So each choice also falls back on moving all
        the sizes that are equal to this one.
        """
        equals = [other.name for other in self._space.sizes if other.given == size.given]
        chain = []
        for values in choices:
            chain.append(values)
            together = values | dict.fromkeys(equals, values[size.name])
            is_near = values[size.name] <= 2 * size.given + 1
            if len(equals) > 1 and (is_near or self._is_affordable(together)):
                chain.append(together)
        trial = None
        for values in reversed(chain):
            if shapes := self._space.shapes(values):
                trial = structs.replace(self._resized(shapes, values), fallback=trial)
        if trial:
            yield trial

    def _resized(self, shapes: Shapes, values: Mapping[str, int]) -> Trial:
        leaves = []
        for leaf, shape in zip(self._space.leaves, shapes, strict=True):
            if isinstance(shape, tuple) and is_plain_values(leaf):
                leaf = stretched(leaf, shape)
            leaves.append(shape if isinstance(shape, int) else leaf)
        label = "with " + " and ".join(f"{name} = {value}" for name, value in values.items())
        if not self._is_quick:  # Runs are dear, so the other values come along.
            leaves = self._padded(self._varied(leaves) if self._variations.values else leaves)
        sizes = self._space.values(leaves) or values
        return structs.replace(self._trial(leaves, label), sizes=sizes, changes_sizes=True)

    def _other_values(self) -> Iterator[Trial]:
        given, wanted = self._space.leaves, self._variations
        varied = self._varied(given) if wanted.values else given
        larger = self._scaled(varied, _MAGNIFIED) if wanted.values and wanted.magnitudes else varied
        if self._is_quick:
            changes = [
                ("on other values", given, varied),
                ("with padding", given, self._padded(given)),
                (f"on values {_MAGNIFIED} times as large", varied, larger),
            ]
        else:
            changes = [("on other values", given, self._padded(larger))]
        for label, before, leaves in changes:
            if any(old is not new for old, new in zip(before, leaves, strict=True)):
                yield self._trial(leaves, label)

    def _other_arms(self) -> Iterator[Trial]:
        """Inputs of other signs and scales, if they take an arm that no trial has."""
        given = self._space.leaves
        tries = {label: self._scaled(given, scale) for label, scale in _BRANCH_SCALES.items()}
        tries["on absolute values"] = _each_tensor(given, lambda x: x.abs() if x.is_signed() else x)
        tries["with flags and integers changed"] = _each_tensor(given, _flipped)
        for label, leaves in tries.items():
            if self._untaken and self._untaken & self._space.arms_taken(leaves):
                yield self._trial(leaves, label)

    def _varied(self, leaves: list[object]) -> list[object]:
        """Other ids, and each tensor's own values in another order, which keeps them in range."""
        generator, vocabularies = torch.Generator().manual_seed(0), self._space.vocabularies()
        varied = list(leaves)
        for position, leaf in enumerate(leaves):
            if position in self._masks or not is_plain_values(leaf) or not leaf.numel():
                continue
            if position in vocabularies:
                values = torch.randint(vocabularies[position], leaf.shape, generator=generator)
            elif leaf.is_floating_point() and not leaf.any():
                values = torch.randn(leaf.shape, generator=generator)
            elif leaf.is_floating_point() or leaf.dim() > 1:  # A list of integers has an order.
                order = torch.randperm(leaf.numel(), generator=generator)
                values = leaf.detach().cpu().flatten()[order].view(leaf.shape)
                values = values * 0.75 if _is_continuous(leaf) else values
            else:
                continue
            varied[position] = _like(leaf, values)
        return varied

    def _scaled(self, leaves: list[object], scale: float) -> list[object]:
        scaled = list(leaves)
        for position, leaf in enumerate(leaves):
            if is_plain_values(leaf) and leaf.is_floating_point() and position not in self._masks:
                scaled[position] = _like(leaf, leaf.detach() * scale)
        return scaled

    def _padded(self, leaves: list[Any]) -> list[object]:
        padded = list(leaves)
        for position, mask in self._masks.items():
            if leaves[position].shape[-1] > 1 or leaves[position].shape[1] > 1:
                padded[position] = _with_padding(leaves[position], mask)
        return padded


def stretched(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """The tensor cut or repeated, so that ids and masks stay valid. Positions count on."""
    if tensor.shape == shape:
        return tensor
    if not tensor.numel():
        return tensor.new_zeros(shape)
    result = tensor.detach()
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if old == new:
            continue
        places = torch.arange(new, device=tensor.device)
        is_counting = old > 1 and result.dtype is torch.int64 and _counts_from_0(result, axis)
        result = result.index_select(axis, places % old)
        if is_counting:
            result.movedim(axis, -1).copy_(places)
        elif new > old and _is_continuous(result):  # Equal rows would hide a mix-up.
            result.narrow(axis, old, new - old).mul_(0.75)
    return _in_layout_of(tensor, result).requires_grad_(tensor.requires_grad)


def nudged(leaves: list[object], seed: int) -> list[object]:
    """The inputs with each float moved by about its last bit or two."""
    generator = torch.Generator().manual_seed(seed)

    def nudge(tensor: torch.Tensor) -> torch.Tensor:
        if not _is_continuous(tensor):
            return tensor
        signs = torch.randint(0, 2, tensor.shape, generator=generator).to(tensor) * 2 - 1
        return _like(tensor, tensor.detach() * (1 + 2 * torch.finfo(tensor.dtype).eps * signs))

    return _each_tensor(leaves, nudge)


def _each_tensor(
    leaves: list[object], change: Callable[[torch.Tensor], torch.Tensor]
) -> list[object]:
    return [change(leaf) if is_plain_values(leaf) else leaf for leaf in leaves]


def _like(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """The values in the tensor's dtype, device and layout."""
    return torch.empty_like(tensor.detach()).copy_(values).requires_grad_(tensor.requires_grad)


def _in_layout_of(model: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    if model.is_contiguous():
        return tensor.contiguous()
    return in_order_of(model.stride(), tensor)


def _is_continuous(tensor: torch.Tensor) -> bool:
    """Floats that are all whole may be counts or flags."""
    return tensor.is_floating_point() and tensor.element_size() > 1 and bool(tensor.frac().any())


def _counts_from_0(tensor: torch.Tensor, axis: int) -> bool:
    places = torch.arange(tensor.shape[axis], device=tensor.device)
    return bool((tensor.movedim(axis, -1) == places).all())


def _flipped(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor
    return _like(tensor, tensor == 0)


def _with_padding(values: torch.Tensor, mask: Mask) -> torch.Tensor:
    """The mask with another length of padding at the end of each row, and a real token in each."""
    axis = -1 if values.shape[-1] > 1 else 1
    length, real = values.shape[axis], mask.real(values).clone()
    for number, row in enumerate(real.movedim(axis, -1)):
        row[..., length - 1 - (number + 1) * length // 3 % (length - 1) :] = False
    return _like(values, mask.values(real, values.dtype))


def _elements(shapes: Shapes | None) -> int:
    return sum(math.prod(shape) for shape in shapes or () if isinstance(shape, tuple))
