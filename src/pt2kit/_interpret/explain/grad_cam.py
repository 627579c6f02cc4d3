"""Grad-CAM, for convolutions and for vision transformers."""

import torch
from msgspec import Struct

from pt2kit._errors import InputError
from pt2kit._interpret.explain.image_grids import Grids
from pt2kit._interpret.explain.prediction import Prediction
from pt2kit._interpret.explain.sources import DataInput
from pt2kit._ir.calls.ambiguity import notify_of_guesses
from pt2kit._ir.select import selection
from pt2kit._ir.select.selection import Target

_LAST_AXIS_NORMS = ("LayerNorm", "RMSNorm")


class NoLayerError(InputError):
    """Nothing that was selected lies over the image."""


class Cam(Struct):
    """The map at the size of the image, and at that of the layer at `address`."""

    whole: torch.Tensor
    small: torch.Tensor
    address: str


def grad_cam(prediction: Prediction, source: DataInput, layer: str | None) -> Cam:
    """The channels of a layer, each weighted by its mean gradient, where their sum is positive.

    By default the layer is the last one over the image that the answer depends on. Among tokens it
    has to be a norm, since a class token reads the patches only through the one before its
    attention.
    """
    if source.kind != "image":
        raise InputError(
            "grad-cam needs an image, as [rows, channels, height, width]",
            "Try integrated-gradients.",
        )
    program = prediction.program
    grids = Grids(program, program.user_inputs[source.name].name, prediction.leaves[source.place])
    targets = selection.select(program, layer or "**")
    if layer is None:
        targets = tuple(
            target
            for target in targets
            if not target.guessed and (target.value in grids.planar or _is_norm(target))
        )
    trace = prediction.run(prediction.leaves, [own.address for own in targets], gradients=True)
    for target in reversed(targets):
        if (gradient := trace.gradients.get(target.address)) is None:
            continue
        values = _as_planes(grids, target, trace.activations[target.address])
        gradient = _as_planes(grids, target, gradient)
        if values is not None and gradient is not None and gradient.any():
            notify_of_guesses("explaining at", [(target.address, target.doubt)])
            weights = gradient.float().mean((2, 3), keepdim=True)
            small = (weights * values).sum(1, keepdim=True).relu()
            # A block often hands its result up through its parents, whose names say less.
            innermost = next(own for own in targets if own.value == target.value)
            return Cam(whole=grids.over_image(small), small=small, address=innermost.address)
    if layer:
        raise NoLayerError(
            f"{layer!r} isn't laid over the image, or has no gradient there",
            "Name another layer, or leave it out.",
        )
    raise NoLayerError(
        "the program has no layer that is laid over the image",
        "Name one with layer, or try occlusion.",
    )


def _is_norm(target: Target) -> bool:
    """Whether it is a norm whose channels are the last axis."""
    return target.call is not None and target.call.short_class.endswith(_LAST_AXIS_NORMS)


def _as_planes(grids: Grids, target: Target, tensor: torch.Tensor) -> torch.Tensor | None:
    """A layer's tensor as `[rows, channels, height, width]`, if it is laid over the image."""
    if tensor.shape[:1] != grids.image.shape[:1] or target.address.endswith("#probs"):
        return None
    if target.value in grids.planar:
        return tensor if min(tensor.shape[2:]) > 1 else None
    if tensor.dim() == 3 and (patches := grids.patches(tensor.shape[1])):
        return patches.planes(tensor)
    if tensor.dim() != 4:
        return None
    is_last, is_first = (tensor.shape[axis : axis + 2] in grids.known for axis in (1, 2))
    if is_last and (_is_norm(target) or not is_first):
        return tensor.permute(0, 3, 1, 2)
    return tensor if is_first and not is_last else None
