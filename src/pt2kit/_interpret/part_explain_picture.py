"""An image's attributions, laid over the image."""

import io

import torch
from torch.nn import functional

from pt2kit._errors import InputError
from pt2kit._data.processors.hugging_face import extra
from pt2kit._interpret.part_observe_photos import colours_of
from pt2kit._report.page.explanation import AGAINST
from pt2kit._report.page.explanation import FOR
from pt2kit._report.results.explanation import Explanation

_LEAST_SIDE = 448
_CLIPPED_SHARE = 0.01


def pictures(result: Explanation) -> tuple[bytes, bytes]:
    """As PNG files: the input as the model saw it, and the same under the map.

    The map's strongest 1% have the full colour, so that one pixel doesn't wash out the rest.
    """
    if result.kind != "image" or result.lens:
        raise InputError("only an image's explanation is a picture", "Use --html, or safetensors.")
    photo = colours_of(result.shown)
    values = result.attributions[result.input][0].cpu().float().nan_to_num(0, 0, 0)
    values = (values.abs() if result.method == "gradient" else values).sum(0, keepdim=True)
    sizes = values.abs().flatten()
    limit = sizes.kthvalue(max(1, round(len(sizes) * (1 - _CLIPPED_SHARE)))).values
    strength = (values.abs() / (limit or sizes.max()).clamp_min(1e-30)).clamp(max=1) * 0.75
    colours = [torch.tensor(colour).view(3, 1, 1) for colour in (FOR, AGAINST)]
    grey = photo.mean(0, keepdim=True) * 0.8
    return _png(photo), _png(grey * (1 - strength) + torch.where(values > 0, *colours) * strength)


def _png(pixels: torch.Tensor) -> bytes:
    scale = max(1, _LEAST_SIDE // max(pixels.shape[1:]))
    pixels = functional.interpolate(pixels[None], scale_factor=scale)[0]
    array = pixels.round().to(torch.uint8).permute(1, 2, 0).numpy()
    extra("PIL.Image").fromarray(array).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
