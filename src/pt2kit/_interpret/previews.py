"""Captured tensors as histograms and small pictures, within a budget of pixels."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from msgspec import Struct
from torch.nn.functional import adaptive_avg_pool2d, adaptive_max_pool2d

from pt2kit._archive.description import description_of
from pt2kit._errors import InputError
from pt2kit._ir.program import Program
from pt2kit._report.page.document import INFINITE, NAN, Photo, Picture, Preview
from pt2kit._runtime.probes.capture import Trace
from pt2kit._runtime.probes.summaries import real_values, summarize

BUDGET = 3_000_000
_MOST_EACH = 120_000
_FEWEST_EACH = 64
_FEWEST_IN_TILE = 28 * 28
_MOST_TILES = {"channels": 16, "heads": 32, "features": 1}
_FULL_GRIDS = (1, 2, 4, 6, 9, 12, 16, 24, 32)
_LONGEST_SIDE = 384
_BINS = 40
_ATTENTION = "#probs"


class Text(Struct, frozen=True):
    """The first row's tokens, with None for padding.

    In a step of a generation they are the tokens so far, and it `is_growing`: a tensor may then
    have only the newest of them, or have room for more.
    """

    tokens: Sequence[str | None] = ()
    is_growing: bool = False

    def along(self, size: int, *, may_be_newest: bool) -> dict[int, str]:
        """The real tokens by their place on an axis, or none if the axis can't be theirs."""
        tokens = self.tokens
        if self.is_growing and may_be_newest:
            tokens = tokens[-size:]
        if size != len(tokens) and not (self.is_growing and size > len(tokens)):
            return {}
        return {place: token for place, token in enumerate(tokens) if token is not None}


def previews(
    trace: Trace, text_of: Callable[[str], Text] = lambda _: Text(), budget: int = BUDGET
) -> list[Preview]:
    """One for each activation, holding that of its gradient. An attention map comes just once.

    `text_of` gives the text that the tensor at an address was made from.
    """
    shown = _without_repeats(trace)
    gradients = {address: trace.gradients.get(address) for address in shown}
    count = len(gradients) + sum(gradient is not None for gradient in gradients.values())
    share = min(_MOST_EACH, budget // max(count, 1))
    found = []
    for address, value in shown.items():
        gradient, text = gradients[address], text_of(address)
        summary = summarize(address, value, gradient, ambiguous=address in trace.ambiguous)
        if summary.shape is None:
            summary = summarize(address, repr(value))
        found.append(preview := _filled(Preview(summary), value, share, text))
        if gradient is not None:
            own = Preview(summarize(address, gradient))
            preview.gradient = _filled(own, gradient, share, text, preview.picture)
    return found


def _without_repeats(trace: Trace) -> dict[str, object]:
    """Every module around an attention has its map. The innermost comes first, and keeps it."""
    shown: dict[str, Any] = {}
    for address, value in trace.activations.items():
        is_repeat = address.endswith(_ATTENTION) and any(
            other.startswith(address.removesuffix(_ATTENTION) + ".")
            and other.endswith(_ATTENTION)
            and value.shape == earlier.shape
            and torch.equal(value, earlier)
            for other, earlier in shown.items()
        )
        if not is_repeat:
            shown[address] = value
    return shown


def map_picture(plane: torch.Tensor, caption: str) -> Picture:
    """A finite map of `[1, height, width]`, to lay over the photo."""
    size = _fitted(plane.shape[1], plane.shape[2], _FEWEST_IN_TILE)
    return _tiled(plane, "channels", caption, [0], size, is_clean=True)


def _filled(
    preview: Preview, tensor: object, share: int, text: Text, like: Picture | None = None
) -> Preview:
    """A gradient shows the same tiles as the picture of its activation, which is `like`."""
    if not isinstance(tensor, torch.Tensor) or not tensor.numel() or tensor.is_meta:
        return preview
    values, summary = real_values(tensor).cpu(), preview.summary
    is_clean = not summary.nan_count and math.isfinite(summary.mean or 0)
    finite = values if is_clean else values[values.isfinite()]
    preview.infinite = values.numel() - finite.numel() - summary.nan_count
    if finite.numel():
        preview.low, preview.high = float(finite.min()), float(finite.max())
        preview.histogram = _histogram(finite, preview.low, preview.high)
    if values.ndim >= 2 and share >= _FEWEST_EACH:
        is_attention = summary.address.endswith(_ATTENTION)
        rows, columns = _tokens_of(values, text if is_clean else Text(), is_attention)
        whole = values.shape
        if rows:
            values = values[..., list(rows), :]
        if columns:
            values = values[..., list(columns)]
        picture = preview.picture = _picture(values, is_attention, share, is_clean, like)
        if values.shape != whole:
            picture.caption += ", without the padding that the histogram counts"
        if picture.height == len(rows) and (not is_attention or picture.width == len(columns)):
            picture.tokens, picture.keys = list(rows.values()), list(columns.values())
            if is_attention and not like:
                heads = values.reshape(-1, *values.shape[-2:])[picture.labels].float()
                picture.weights = heads.numpy().astype("<f4").tobytes()
        elif rows:
            picture.caption += "; select fewer tensors to see the tokens"
    return preview


def _tokens_of(
    values: torch.Tensor, text: Text, is_attention: bool
) -> tuple[dict[int, str], dict[int, str]]:
    """The real tokens of a tensor's rows and of its columns, by their places."""
    rows = text.along(values.shape[-2], may_be_newest=True)
    if not is_attention:
        return (rows if values.ndim == 3 else {}), {}
    columns = text.along(values.shape[-1], may_be_newest=False)
    return (rows, columns) if rows and columns else ({}, {})


def _histogram(values: torch.Tensor, low: float, high: float) -> list[int]:
    if low == high:
        return [values.numel()]
    parts: Iterable[torch.Tensor] = values.flatten().split(1 << 20)  # histc counts in floats
    scale = max(-low, high)
    if not 1e-15 < scale < 1e15:  # A mask holds the least float32, and its range overflows.
        parts, low, high = (part.double() / scale for part in parts), low / scale, high / scale
    counts = [torch.histc(part, _BINS, low, high).long() for part in parts]
    return torch.stack(counts).sum(0).tolist()


def _picture(
    values: torch.Tensor, is_attention: bool, share: int, is_clean: bool, like: Picture | None
) -> Picture:
    """One sample's planes as tiles, in about `share` pixels. The most varied ones are shown."""
    kind = "channels" if values.ndim >= 4 else "features"
    if is_attention:
        kind = "heads"
    is_batched = values.ndim >= (4 if is_attention else 3)
    samples = values if is_batched else values[None]
    # Where there is a NaN to see, the sample and the tiles are those that hold it.
    sample = 0 if is_clean else int((~samples.isfinite()).flatten(1).sum(1).argmax())
    rows, columns = values.shape[-2:]
    planes = samples[sample].reshape(-1, rows, columns)
    fewest = _FEWEST_EACH if is_attention else _FEWEST_IN_TILE
    count = min(len(planes), _MOST_TILES[kind], share // min(rows * columns, fewest))
    if count < len(planes):
        count = max(full for full in _FULL_GRIDS if full <= max(count, 1))
    spread = (planes.amax((1, 2)) - planes.amin((1, 2))).nan_to_num(math.inf, math.inf)
    ranked = spread.sort(descending=True, stable=True)
    labels = like.labels if like else sorted(ranked.indices[:count].tolist())
    count = len(labels)
    size = _fitted(rows, columns, share // count)
    parts = [f"sample {sample} of {len(samples)}"] if len(samples) > 1 else []
    if kind != "features":
        if count == len(planes):
            some = ""
        elif like:
            some = f"the activation's {count} of "
        elif ranked.values[count - 1] == ranked.values[count]:
            some = f"{count} of "  # Others are as varied as some of these.
        else:
            some = f"the {count} most varied of "
        parts.append(f"{some}{len(planes):,} {kind}")
    times = "\N{MULTIPLICATION SIGN}"
    parts.append(f"{rows}{times}{columns}")
    if size != (rows, columns):
        parts.append(f"shown at {size[0]}{times}{size[1]}")
    return _tiled(planes[labels], kind, ", ".join(parts), labels, size, is_clean=is_clean)


def _fitted(rows: int, columns: int, pixels: int) -> tuple[int, int]:
    """A short side keeps its length, and the other takes what it leaves."""
    short = min(rows, columns, math.isqrt(pixels), _LONGEST_SIDE)
    long = min(max(rows, columns), pixels // short, _LONGEST_SIDE)
    if rows == columns:
        return short, short
    return (short, long) if rows < columns else (long, short)


def _tiled(
    planes: torch.Tensor,
    kind: str,
    caption: str,
    labels: list[int],
    size: tuple[int, int],
    *,
    is_clean: bool,
) -> Picture:
    """Each pixel is the value of largest magnitude under it, since a mean would hide outliers."""
    finite = planes if is_clean else planes.nan_to_num(0, 0, 0)
    pooled = adaptive_max_pool2d(finite, size).double()
    if finite.min() < 0:
        below = adaptive_max_pool2d(-finite, size).double()
        pooled = torch.where(pooled >= below, pooled, -below)
    # A few huge values would otherwise leave all the rest one colour.
    magnitudes = pooled.abs()
    high = float(magnitudes.quantile(0.99)) or float(magnitudes.max()) or 1.0
    floor = -1 if pooled.min() < 0 else 0
    levels = ((pooled / high).clamp(floor, 1) - floor) / (1 - floor) * (INFINITE - 1)
    if not is_clean:
        for level, mask in ((INFINITE, planes.isinf()), (NAN, planes.isnan())):
            levels[adaptive_max_pool2d(mask.float(), size) > 0] = level
    return Picture(
        kind=kind,
        caption=caption,
        labels=labels,
        height=size[0],
        width=size[1],
        low=floor * high,
        high=high,
        pixels=levels.round().to(torch.uint8).numpy().tobytes(),
        is_clipped=float(magnitudes.max()) > high,
    )


_PHOTO_SIDE = 224


# The usual means and deviations. The first comes before the plain scalings, since a bright image
# that was normalised so fits those too.
_NORMALISATIONS: tuple[tuple[Sequence[float], Sequence[float]], ...] = (
    ((0.5,), (0.5,)),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet
    ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),  # CLIP
    ((0.0,), (1.0,)),
    ((0.0,), (1 / 255,)),
)
_OFF_A_LEVEL = 0.15  # Rounding to float16 moves a value by less.


def true_colours(image: torch.Tensor, program: Program) -> torch.Tensor | None:
    """`[3, height, width]` from 0 to 255, if it is known how the image was normalised.

    The archive's way or a usual one is taken only if undoing it gives whole levels.
    """
    if image.dim() != 3 or len(image) not in (1, 3):
        return None
    image = real_values(image).cpu().float().expand(3, -1, -1)

    ways = [(mean, std, 1 / 255) for mean, std in _NORMALISATIONS]
    description = description_of(program)
    if description and (own := description.image):
        ways.insert(0, (own.mean, own.std, own.scale))
    for mean, std, scale in ways:
        shift, stretch = torch.tensor([mean, std]).view(2, -1, 1, 1)
        levels = (image * stretch + shift) / scale
        whole: torch.Tensor = levels.round().clamp(0, 255)
        if (levels - whole).abs().max() < _OFF_A_LEVEL:
            return whole
    return None


def greys_of(image: torch.Tensor) -> torch.Tensor:
    """`[3, height, width]`, spread from 0 to 255. It claims no colours."""
    if image.dim() != 3:
        raise InputError(f"an image is [channels, height, width], not {list(image.shape)}")
    grey = real_values(image).cpu().float().nan_to_num(0, 0, 0).mean(0)
    spread = (grey - grey.min()) / (grey.max() - grey.min()).clamp_min(1e-12)
    return (spread * 255).expand(3, -1, -1)


def photo_of(image: torch.Tensor) -> Photo:
    """The image, small enough for a page's side panel."""
    colours = greys_of(image)
    scale = min(1, _PHOTO_SIDE / max(colours.shape[1:]))
    height, width = (max(1, round(side * scale)) for side in colours.shape[1:])
    levels = adaptive_avg_pool2d(colours, (height, width)).round().to(torch.uint8)
    return Photo(height=height, width=width, pixels=levels.permute(1, 2, 0).numpy().tobytes())
