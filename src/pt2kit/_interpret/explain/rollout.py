"""Attention rollout."""

import torch

from pt2kit._errors import InputError, NotFoundError
from pt2kit._interpret.explain.image_grids import Grids
from pt2kit._interpret.explain.prediction import Prediction
from pt2kit._interpret.explain.sources import DataInput
from pt2kit._ir.graph.attention import attentions
from pt2kit._ir.program import Program
from pt2kit._ir.select import selection


def rollout(prediction: Prediction, source: DataInput) -> torch.Tensor:
    """How much of each token reaches those that the answer is read from, through every layer.

    Each layer is the mean of its heads, averaged with the identity for the residual path. The
    answer is read from the tokens whose last attention has a gradient: a class token, the last
    token, or all that are pooled.
    """
    addresses = _every_attention(prediction.program)
    if not addresses or len(prediction.sources) > 1:
        raise _not_one_stack()
    trace = prediction.run(prediction.leaves, addresses, gradients=True)
    maps, given = list(trace.activations.values()), prediction.leaves[source.place]
    rows, tokens = len(given), maps[0].shape[-1]
    for own in maps:
        has_heads_as_rows = own.dim() == 3 and rows == 1
        if own.shape[-2:] != (tokens, tokens) or not (len(own) == rows or has_heads_as_rows):
            raise _not_one_stack()
    gradient = trace.gradients[list(trace.activations)[-1]]
    if gradient is None or not gradient.any():
        raise InputError("the answer doesn't depend on the last attention", "Try occlusion.")
    is_read = gradient.reshape(rows, -1, tokens, tokens).any(3).any(1)

    identity = reach = torch.eye(tokens, device=maps[0].device)
    for own in maps:
        reach = (own.float().reshape(rows, -1, tokens, tokens).mean(1) + identity) / 2 @ reach
    if source.kind == "tokens" and tokens == given.shape[1]:
        return _mean_row(reach, is_read)
    if source.kind != "image":
        raise _not_one_stack()
    grids = Grids(prediction.program, prediction.program.user_inputs[source.name].name, given)
    if (patches := grids.patches(tokens)) is None:
        raise _not_one_stack()
    is_class_token = is_read.clone()
    is_class_token[:, patches.span] = False
    shares = _mean_row(reach, is_class_token if is_class_token.any() else is_read)
    return grids.over_image(patches.planes(shares[:, :, None]))


def _mean_row(reach: torch.Tensor, is_read: torch.Tensor) -> torch.Tensor:
    return (reach * is_read[:, :, None]).sum(1) / is_read.sum(1, keepdim=True).clamp_min(1)


def _every_attention(program: Program) -> list[str]:
    """An address for each, or none if some attention has no module to itself."""
    try:
        targets = selection.select(program, "**#probs")
    except NotFoundError:
        return []
    addresses = {target.value: target.address for target in targets}
    return list(addresses.values()) if len(addresses) == len(attentions(program)) else []


def _not_one_stack() -> InputError:
    return InputError(
        "attention rollout needs one stack of layers that attend over the input's tokens",
        "Try integrated-gradients.",
    )
