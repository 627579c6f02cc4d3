"""A fake kernel for a custom operator, inferred from real runs."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import torch

from pt2kit._torch.containers import Args, Kwargs, flatten, unflatten

Sizes = list[Any]
Rule = Callable[[Sizes], Any]


def inferred_kernel(operator: Any, args: Args, kwargs: Kwargs) -> Callable[..., Any]:
    """Run the operator on these real operands, on other values and at other sizes.

    Each size of a result gets the first rule that fits all runs: a constant, or one of the
    operands' sizes or integers, scaled or shifted. If none fits, the size depends on data.
    """
    leaves, structure = flatten((args, kwargs))
    runs: list[tuple[Sizes, list[Any]]] = []
    for operands in _variations(leaves):
        given, named = unflatten([_own(leaf) for leaf in operands], structure)
        try:
            results, layout = flatten(operator(*given, **named))
        except Exception:
            if not runs:
                raise
            continue  # The operator need not take what we made up.
        runs.append((_sizes(operands), results))
    example = runs[0][1]
    # One rule for each axis of each result, which must explain its size in every run.
    rules = []
    for index, result in enumerate(example):
        rank = result.dim() if isinstance(result, torch.Tensor) else 0
        own = []
        for axis in range(rank):
            own.append(_rule([(sizes, results[index].shape[axis]) for sizes, results in runs]))
        rules.append(own)

    def kernel(*args: object, **kwargs: object) -> Any:
        sizes = _sizes(flatten((args, kwargs))[0])
        made = [
            torch.empty([rule(sizes) for rule in own], dtype=real.dtype, device=real.device)
            if isinstance(real, torch.Tensor)
            else real
            for real, own in zip(example, rules, strict=True)
        ]
        return unflatten(made, layout)

    return kernel


def _own(leaf: object) -> object:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf


def _sizes(leaves: list[object]) -> Sizes:
    """Every size of the tensors, and then the integers."""
    shapes = [size for leaf in leaves if isinstance(leaf, torch.Tensor) for size in leaf.shape]
    return shapes + [leaf for leaf in leaves if type(leaf) in (int, torch.SymInt)]


def _variations(leaves: list[object]) -> Iterator[list[object]]:
    def each(change: Callable[[torch.Tensor], torch.Tensor]) -> list[object]:
        return [change(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    yield leaves
    yield each(torch.zeros_like)
    yield each(lambda t: t.abs() * 30 + 1 if t.is_floating_point() else t)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    for length in {size for tensor in tensors for size in tensor.shape if size}:
        for new in (length + 1, 2 * length, 3 * length):
            yield each(lambda t: _stretched(t, length, new, range(t.dim())))  # noqa: B023
            yield each(lambda t: _stretched(t, length, new, range(t.dim())[:1]))  # noqa: B023
    for index, leaf in enumerate(leaves):
        if type(leaf) is int:
            yield [*leaves[:index], leaf + 1, *leaves[index + 1 :]]


def _stretched(tensor: torch.Tensor, length: int, new: int, axes: range) -> torch.Tensor:
    for axis in axes:
        if tensor.shape[axis] == length:
            tensor = tensor.index_select(axis, torch.arange(new, device=tensor.device) % length)
    return tensor


def _rule(seen: list[tuple[Sizes, int]]) -> Rule:
    first, length = seen[0]
    rules: list[Rule] = [_linear(index, Fraction(1), 0) for index in range(len(first))]
    rules.append(lambda _: length)
    for index, size in enumerate(first):
        rules.append(_linear(index, Fraction(1), length - size))
        rules.append(_linear(index, Fraction(length, size or 1), 0))
    for rule in rules:
        if all(rule(sizes) == result for sizes, result in seen):
            return rule
    return lambda _: torch.library.get_ctx().new_dynamic_size()


def _linear(index: int, scale: Fraction, shift: int) -> Rule:
    return lambda sizes: sizes[index] * scale.numerator // scale.denominator + shift
