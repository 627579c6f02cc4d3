"""A model's image input as colours that can be shown."""

import torch
from torch.nn.functional import adaptive_avg_pool2d

from pt2kit._errors import InputError
from pt2kit._runtime.probes.summaries import real_values
from pt2kit._report.page.data import Photo

_PHOTO_SIDE = 224


def colours_of(image: torch.Tensor) -> torch.Tensor:
    """`[3, height, width]` from 0 to 255. Spreading each channel undoes most normalising."""
    if image.dim() != 3:
        raise InputError(f"an image is [channels, height, width], not {list(image.shape)}")
    image = real_values(image).cpu().float().nan_to_num(0, 0, 0)
    if len(image) != 3:
        image = image.mean(0).expand(3, -1, -1)
    low, high = image.amin((1, 2), keepdim=True), image.amax((1, 2), keepdim=True)
    return (image - low) / (high - low).clamp_min(1e-12) * 255


def photo_of(image: torch.Tensor) -> Photo:
    """The image, small enough for a page's side panel."""
    colours = colours_of(image)
    scale = min(1, _PHOTO_SIDE / max(colours.shape[1:]))
    height, width = (max(1, round(side * scale)) for side in colours.shape[1:])
    levels = adaptive_avg_pool2d(colours, (height, width)).round().to(torch.uint8)
    return Photo(height=height, width=width, pixels=levels.permute(1, 2, 0).numpy().tobytes())
