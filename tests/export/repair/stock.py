"""Judges a program of a faulty model with stock torch and the eager model alone."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.cases import export_faults

_OF_INTENT = ("silent_python_random", "dropout_left_on", "multi_loud_hides_quiet")
JUDGED = [
    build
    for build in export_faults.CASES
    if export_faults.EXPECTED[build.__name__] and build.__name__ not in _OF_INTENT
]


def _opened(value):
    """With each object of a class that torch doesn't know as a dict of its fields."""
    return tree_map(lambda leaf: vars(leaf) if _holds_tensors(leaf) else leaf, value)


def _holds_tensors(leaf):
    fields = getattr(leaf, "__dict__", {}).values()
    return not isinstance(leaf, torch.Tensor) and any(isinstance(f, torch.Tensor) for f in fields)


def _is_same(got, expected):
    got, expected = tree_leaves(got), tree_leaves(_opened(expected))
    return len(got) == len(expected) and all(
        a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-5, equal_nan=True)
        for a, b in zip(got, expected, strict=True)
    )


def outcome(build, exported):
    """'exact', 'guarded' if it refused some input but was never wrong, or 'wrong'.

    Each input is given as a second call, after the example, to a new model and a new program.
    """
    case, result = build(), "exact"
    scaled = (tree_map_only(torch.Tensor, lambda t, s=s: t * s, case.args) for s in (-1, 0.01, 30))
    for other in (case.args, *case.more_inputs, *scaled):
        model, module = build().model, copy.deepcopy(exported.module())
        for args in (case.args, other):
            expected = model(*args, **case.kwargs)
            try:
                got = module(*args, **_opened(case.kwargs))
            except (RuntimeError, AssertionError, ValueError):
                if args is case.args:
                    return "no program"
                result = "guarded"
                continue
            if not _is_same(got, expected):
                return "wrong"
    return result
