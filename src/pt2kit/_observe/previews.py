"""Captured tensors as histograms and small pictures, within a budget of pixels."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.functional import adaptive_max_pool2d

from pt2kit._observe.summaries import real_values, summarize
from pt2kit._render.page.data import INFINITE, NAN, Picture, Preview
from pt2kit._runtime.trace import Trace

BUDGET = 3_000_000
_MOST_EACH = 120_000
_FEWEST_EACH = 64
_FEWEST_IN_TILE = 28 * 28
_MOST_TILES = {"channels": 16, "heads": 32, "features": 1}
_FULL_GRIDS = (1, 2, 4, 6, 9, 12, 16, 24, 32)
_LONGEST_SIDE = 384
_BINS = 40


def previews(trace: Trace) -> list[Preview]:
    """One for each activation, holding that of its gradient."""
    gradients = {address: trace.gradients.get(address) for address in trace.activations}
    count = len(gradients) + sum(gradient is not None for gradient in gradients.values())
    share = min(_MOST_EACH, BUDGET // max(count, 1))
    found = []
    for address, value in trace.activations.items():
        gradient = gradients[address]
        summary = summarize(address, value, gradient, ambiguous=address in trace.ambiguous)
        if summary.shape is None:
            summary = summarize(address, repr(value))
        found.append(preview := _filled(Preview(summary), value, share))
        if gradient is not None:
            preview.gradient = _filled(Preview(summarize(address, gradient)), gradient, share)
    return found


def _filled(preview: Preview, tensor: Any, share: int) -> Preview:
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
        preview.picture = _picture(values, summary.address.endswith("#probs"), share, is_clean)
    return preview


def _histogram(values: torch.Tensor, low: float, high: float) -> list[int]:
    if low == high:
        return [values.numel()]
    parts: Iterable[torch.Tensor] = values.flatten().split(1 << 20)  # histc counts in floats
    scale = max(-low, high)
    if not 1e-15 < scale < 1e15:  # A mask holds the least float32, and its range overflows.
        parts, low, high = (part.double() / scale for part in parts), low / scale, high / scale
    counts = [torch.histc(part, _BINS, low, high).long() for part in parts]
    return torch.stack(counts).sum(0).tolist()


def _picture(values: torch.Tensor, is_attention: bool, share: int, is_clean: bool) -> Picture:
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
    labels = sorted(spread.topk(count).indices.tolist())
    size = _fitted(rows, columns, share // count)
    low, high, pixels = _pixels(planes[labels], size, is_clean)
    parts = [f"sample {sample} of {len(samples)}"] if len(samples) > 1 else []
    if kind != "features":
        some = f"the {count} most varied of " if count < len(planes) else ""
        parts.append(f"{some}{len(planes):,} {kind}")
    times = "\N{MULTIPLICATION SIGN}"
    parts.append(f"{rows}{times}{columns}")
    if size != (rows, columns):
        parts.append(f"shown at {size[0]}{times}{size[1]}")
    return Picture(kind, ", ".join(parts), labels, *size, low, high, pixels)


def _fitted(rows: int, columns: int, pixels: int) -> tuple[int, int]:
    """A short side keeps its length, and the other takes what it leaves."""
    short = min(rows, columns, math.isqrt(pixels), _LONGEST_SIDE)
    long = min(max(rows, columns), pixels // short, _LONGEST_SIDE)
    if rows == columns:
        return short, short
    return (short, long) if rows < columns else (long, short)


def _pixels(planes: torch.Tensor, size: tuple[int, int], clean: bool) -> tuple[float, float, bytes]:
    """Each pixel is the value of largest magnitude under it, since a mean would hide outliers."""
    finite = planes if clean else planes.nan_to_num(0, 0, 0)
    pooled = adaptive_max_pool2d(finite, size).double()
    if finite.min() < 0:
        below = adaptive_max_pool2d(-finite, size).double()
        pooled = torch.where(pooled >= below, pooled, -below)
    # A few huge values would otherwise leave all the rest one colour.
    magnitudes = pooled.abs()
    high = float(magnitudes.quantile(0.99)) or float(magnitudes.max()) or 1.0
    floor = -1 if pooled.min() < 0 else 0
    levels = ((pooled / high).clamp(floor, 1) - floor) / (1 - floor) * (INFINITE - 1)
    if not clean:
        for level, mask in ((INFINITE, planes.isinf()), (NAN, planes.isnan())):
            levels[adaptive_max_pool2d(mask.float(), size) > 0] = level
    return floor * high, high, levels.round().to(torch.uint8).numpy().tobytes()
