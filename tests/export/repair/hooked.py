"""Holds every recorded call of a program against what hooks on the eager model see."""

import collections
import warnings

import torch
from torch.utils._pytree import tree_leaves

import pt2kit


def seen_by_hooks(model, args, kwargs):
    """By (path, call, side, position), for each call that returns a tensor."""
    seen, counts, open_calls, handles = {}, collections.Counter(), [], []

    def copies(value):
        return [leaf.clone() for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]

    for path, module in list(model.named_modules())[1:]:

        def before(_, args, kwargs, path=path):
            open_calls.append((path, counts[path], copies((args, kwargs))))
            counts[path] += 1

        def after(_, __, output):
            path, number, inputs = open_calls.pop()
            if outputs := copies(output):
                for side, tensors in (("in", inputs), ("out", outputs)):
                    seen.update({(path, number, side, i): t for i, t in enumerate(tensors)})

        handles.append(module.register_forward_pre_hook(before, with_kwargs=True))
        handles.append(module.register_forward_hook(after))
    with torch.no_grad():
        model(*args, **kwargs)
    for handle in handles:
        handle.remove()
    return seen


def tally(model, program, args, kwargs=None):
    """The addresses that are `equal` to the hooks' tensors, `wrong`, `marked` or `absent`."""
    result = {"equal": [], "wrong": [], "marked": [], "absent": []}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trace = pt2kit.capture(program, args, kwargs, select=["**#in*", "**#*"])
        for (path, number, side, place), expected in seen_by_hooks(
            model, args, kwargs or {}
        ).items():
            suffix = f"#in{place}" if side == "in" else f"#{place}" if place else ""
            address = path + (f"@{number}" if number else "") + suffix
            if address not in trace.activations:
                verdict = "absent"
            elif address in trace.ambiguous:
                verdict = "marked"
            else:
                got = trace.activations[address]
                is_equal = got.shape == expected.shape and torch.allclose(
                    got.double(), expected.double(), rtol=1e-4, atol=1e-4, equal_nan=True
                )
                verdict = "equal" if is_equal else "wrong"
            result[verdict].append(address)
    return result
