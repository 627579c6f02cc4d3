"""Keeps autograd's history short in a run that nobody will differentiate.

Autograd stays on there, because some kernels are chosen by `requires_grad`. Its records are
small, but they lie between large blocks that the allocator then can't reuse.
"""

from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from pt2kit._ir.graph import policy
from pt2kit._ir.graph.flow import Flow
from pt2kit._ir.graph.flow import Step

_LARGE = 1 << 16


def cuts(flow: Flow) -> set[int]:
    """The steps to cut after: large sums, where a residual network's paths meet.

    The program must write to nothing, since autograd forbids that after a cut.
    """
    targets = {step.node.target for step in flow.steps}
    known = ("aten.", "higher_order.")
    if not all(target.startswith(known) or target in policy.SCALAR_FUNCTIONS for target in targets):
        return set()  # A custom operator may write without saying so, and vmap forbids cuts.
    return {step.index for step in flow.root.steps if _is_large_sum(flow, step)}


def _is_large_sum(flow: Flow, step: Step) -> bool:
    if step.node.target != "aten.add.Tensor" or len(step.reads) != 2 or len(step.defines) != 1:
        return False
    spec = flow.spec(step.name)
    return spec.numel is None or spec.nbytes >= _LARGE


def without_history(value: Any) -> Any:
    """The same memory, still requiring grad."""
    if type(value) is not torch.Tensor or not value.requires_grad:
        return value
    if value.layout is not torch.strided or unpack_dual(value).tangent is not None:
        return value
    return value.detach().requires_grad_()[...]  # Autocast would keep each cast of a leaf.
