"""An image file as the upright, 8-bit RGB picture that a viewer shows."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING

import numpy as np

from pt2kit._errors import Error, InputError, first_line
from pt2kit._notices import notify

if TYPE_CHECKING:
    from PIL.Image import Image

_WHITE_8_BIT = 255
_WHITE_12_BIT = 4095
_WHITE_16_BIT = 65535
_PALEST_INK = 200  # Ink that is no darker than this anywhere hardly shows on white.


def read_image(path: str, content: io.BytesIO | None = None) -> Image:
    """The picture in the file, or in its `content`. What was assumed is given as a notice."""
    try:
        from PIL import Image as pillow
    except ImportError as error:
        raise Error("this needs PIL", "Install pt2kit with its `hf` extra.") from error
    try:
        with pillow.open(content or path) as stored:
            if getattr(stored, "is_animated", False) and stored.format != "MPO":
                notify("read only the first frame of an image that has several")
            return upright_rgb(stored, path)
    except InputError:
        raise
    except (OSError, ValueError, pillow.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise InputError(
            f"can't read the image {path!r}: {reason}", "Give a JPEG or PNG."
        ) from error


def upright_rgb(stored: Image, name: str) -> Image:
    from PIL import ImageOps

    image = ImageOps.exif_transpose(stored)
    if image.mode == "F" or image.mode.startswith("I"):
        image = _in_8_bits(image, name)
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _in_srgb(image)
    return _opaque(image)


def _in_8_bits(image: Image, path: str) -> Image:
    """Scales a grey image of wider values, which Pillow's own conversion would clip."""
    from PIL import Image as pillow

    values = np.asarray(image, dtype=np.float64)
    white = _white_level(image.mode, float(values.min()), float(values.max()), path)
    grey = pillow.fromarray(np.rint(values * (_WHITE_8_BIT / white)).astype(np.uint8))
    if isinstance(clear := image.info.get("transparency"), int):
        grey.putalpha(pillow.fromarray(values != clear))
    return grey


def _white_level(mode: str, low: float, high: float, path: str) -> int:
    """The value that stands for white. No file says, so it is the first usual one that fits."""
    levels = (1, _WHITE_8_BIT) if mode == "F" else (_WHITE_8_BIT, _WHITE_16_BIT)
    white = next((level for level in levels if low >= 0 and high <= level), None)
    if white is None:
        raise InputError(
            f"the image {path!r} has values from {low:g} to {high:g}, so black and white are "
            "unknown",
            f"Scale it to run from 0 to {levels[0]}, or give the tensor itself with --input.",
        )
    if white == _WHITE_16_BIT and high <= _WHITE_12_BIT:
        notify(
            f"a 16-bit image has no value over {_WHITE_12_BIT} of {_WHITE_16_BIT}, so it is "
            "nearly black; if it holds 10-bit or 12-bit data, scale it first"
        )
    elif white != _WHITE_16_BIT or mode == "I":
        kind = "floats" if mode == "F" else "wide integers"
        notify(f"took an image of {kind} to run from 0 (black) to {white} (white)")
    return white


def _in_srgb(image: Image) -> Image:
    """What colour an ink is depends on the profile that the file carries."""
    from PIL import ImageCms

    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        screen = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, profile, screen, outputMode="RGB") or image
    except (OSError, ImageCms.PyCMSError):
        notify("ignored a CMYK image's colour profile, which can't be used")
        return image


def _opaque(image: Image) -> Image:
    """Lays the image on white, or on black if it wouldn't show on white.

    Dropping the alpha channel would show whatever colour the clear pixels happen to have.
    """
    from PIL import Image as pillow

    if not image.has_transparency_data:
        return image.convert("RGB")
    layer = image.convert("RGBA")
    if np.asarray(layer.getchannel("A")).min() == _WHITE_8_BIT:
        return layer.convert("RGB")

    def laid_on(colour: str) -> Image:
        return pillow.alpha_composite(pillow.new("RGBA", layer.size, colour), layer).convert("RGB")

    on_white, on_black = laid_on("white"), laid_on("black")
    darkest, lightest = int(np.asarray(on_white).min()), int(np.asarray(on_black).max())
    if darkest >= _PALEST_INK and lightest > _WHITE_8_BIT - darkest:
        notify("laid an image with transparency on black, since it wouldn't show on white")
        return on_black
    notify("laid an image with transparency on white")
    return on_white
