"""What eager PyTorch does: the truth that every verb is held to."""

import copy
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def same(actual, expected):
    actual, expected = tensors(actual), tensors(expected)
    return len(actual) == len(expected) and all(
        a.shape == b.shape and a.dtype == b.dtype and torch.allclose(a, b, rtol=1e-3, atol=1e-4)
        for a, b in zip(actual, expected, strict=True)
    )


def loss(output):
    return sum(leaf.sin().sum() for leaf in tensors(output))


def change(tensor):
    return tensor * 0.5 + 0.25


@contextmanager
def plain_cond():
    """Eager `cond` compiles its branches, which hooks don't survive. This is what it means."""
    original = torch.cond
    torch.cond = lambda test, yes, no, operands: (yes if test else no)(*operands)
    try:
        yield
    finally:
        torch.cond = original


@dataclass
class Seen:
    """The first tensor at each address, and all that each call took and returned."""

    output: object = None
    first: dict = field(default_factory=dict)
    arguments: dict = field(default_factory=dict)
    results: dict = field(default_factory=dict)


def watch(model, visit):
    """Show `visit(address, tensors)` each call's inputs and outputs. It may give a new first."""
    counts, entered = Counter(), []

    def replaced(value, new):
        return (new, *value[1:]) if isinstance(value, tuple) else new

    def attach(path, module):
        def before(_, args, kwargs):
            entered.append(f"{path}@{counts[path]}" if counts[path] else path)
            counts[path] += 1
            new = visit(f"{entered[-1]}#in0", tensors((args, kwargs)))
            return None if new is None else (replaced(args, new), kwargs)

        def after(_, __, output):
            new = visit(entered.pop(), tensors(output))
            return None if new is None else replaced(output, new)

        module.register_forward_pre_hook(before, with_kwargs=True)
        module.register_forward_hook(after)

    for path, module in model.named_modules():
        if path:
            attach(path, module)
    return model


def run(model, x):
    """On copies, so that neither the model's buffers nor the input change."""
    with torch.no_grad(), plain_cond():
        return copy.deepcopy(model)(x.clone())


def observe(model, x):
    seen = Seen()

    def keep(address, values):
        copies = [value.clone() for value in values]
        table = seen.arguments if address.endswith("#in0") else seen.results
        table[address.removesuffix("#in0")] = copies
        seen.first.update({address: copies[0]} if copies else {})

    with torch.no_grad(), plain_cond():
        seen.output = watch(copy.deepcopy(model), keep)(x.clone())
    return seen


def patched(model, x, address):
    """The output when a pre-hook or a forward hook changes the tensor at one address."""
    model = watch(copy.deepcopy(model), lambda at, own: change(own[0]) if at == address else None)
    with torch.no_grad(), plain_cond():
        return model(x.clone())


def gradients(model, x, seen):
    """By address, the gradients that may be meant.

    They differ only where a module hands back a tensor that others read too. One has all that
    tensor's readers, and one those after the call. Where the module left it unchanged, a third has
    only those who read it as the call's result.
    """
    unchanged = {a for a, own in seen.results.items() if same(own, seen.arguments[a])}
    found = {}
    for kind in ("all", "later", "result") if unchanged else ("all", "later"):
        for address, gradient in _gradients(model, x, kind, unchanged).items():
            found.setdefault(address, []).extend(gradient)
    return found


def _gradients(model, x, kind, unchanged):
    """With respect to each result as it is, or to a zero that is added to it."""
    edges, zeros = {}, {}

    def follow(address, values):
        if "#" in address or (kind == "result" and address not in unchanged):
            return None
        if kind == "all":
            if values[0].requires_grad:
                edges[address] = torch.autograd.graph.get_gradient_edge(values[0])
            return None
        edges[address] = zeros[address] = torch.zeros_like(values[0], requires_grad=True)
        return values[0].add_(zeros[address]) if kind == "later" else values[0] + zeros[address]

    with plain_cond(), torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        total = loss(watch(copy.deepcopy(model), follow)(x.clone().requires_grad_() * 1))
    if not edges or not total.requires_grad:
        return {address: [zero.detach()] for address, zero in zeros.items()}
    results = torch.autograd.grad(total, list(edges.values()), allow_unused=True)
    pairs = zip(edges, results, strict=True)
    return {address: tensors(zeros.get(address) if g is None else g) for address, g in pairs}
