"""How far one tensor is from another, and whether that is too far."""

import math

import torch
from msgspec import Struct

from pt2kit._errors import InputError
from pt2kit._results.comparison import Errors

# Small enough to stay in the cache from one reduction to the next.
_CHUNK = 1 << 16
_RELATIVE = {torch.float64: 1e-8, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
_COARSE = 0.25  # eight-bit floats


class Tolerance(Struct, frozen=True):
    """An element may be off by `atol + rtol * |reference|`.

    By default `rtol` follows the coarser dtype, and `atol` is that share of the reference's root
    mean square. Given alone, `min_sqnr` replaces both.
    """

    rtol: float | None = None
    atol: float | None = None
    min_sqnr: float | None = None
    coarsest: torch.dtype | None = None  # of what was computed on the way

    def __post_init__(self) -> None:
        if any(limit is not None and not limit >= 0 for limit in (self.rtol, self.atol)):
            raise InputError("a tolerance can't be negative")

    @property
    def is_default(self) -> bool:
        return self.rtol is None and self.atol is None and self.min_sqnr is None


def default_rtol(dtype: torch.dtype | None) -> float:
    if dtype is None or not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    return _RELATIVE.get(dtype.to_real(), _COARSE)


def measure(reference: torch.Tensor, candidate: torch.Tensor, tolerance: Tolerance) -> Errors:
    usual = max(default_rtol(reference.dtype), default_rtol(candidate.dtype))
    usual = usual and max(usual, default_rtol(tolerance.coarsest))
    a, b = _flat(reference), _flat(candidate)
    if a.dtype == b.dtype and _same(a, b):
        return Errors(True, 0.0, 0.0, 1.0, math.inf, 0, 0, a.numel())
    wide = torch.float64 if {a.dtype, b.dtype} & {torch.float64, torch.int64} else torch.float32
    rtol = usual if tolerance.rtol is None else tolerance.rtol
    sums = _sums(a, b, wide)
    odd = nans = 0
    if not all(map(math.isfinite, sums)):
        nans = int(b.isnan().sum())
        a, b, odd = _finite_parts(a, b)
        sums = _sums(a, b, wide := torch.float64)
    signal, own, noise, largest, worst = sums
    atol = (
        rtol * math.sqrt(signal / max(a.numel(), 1)) if tolerance.atol is None else tolerance.atol
    )
    mismatched = odd + (_count_beyond(a, b, wide, rtol, atol) if worst > atol else 0)
    sqnr = (
        -math.inf
        if odd or (noise and not signal)
        else 10 * math.log10(signal / noise)
        if noise
        else math.inf
    )
    by_sqnr = tolerance.min_sqnr is not None
    by_element = not by_sqnr or tolerance.rtol is not None or tolerance.atol is not None
    return Errors(
        not (by_element and mismatched) and not (by_sqnr and sqnr < (tolerance.min_sqnr or 0)),
        math.inf if odd else worst,
        math.inf if odd or (worst and not largest) else worst / (largest or 1),
        max(-1.0, min(1.0, (signal + own - noise) / 2 / math.sqrt(signal) / math.sqrt(own)))
        if signal and own
        else float(not noise),
        sqnr,
        nans,
        mismatched,
        reference.numel(),
    )


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    is_tiny_float = tensor.is_floating_point() and tensor.element_size() == 1
    return (tensor.float() if is_tiny_float else tensor).reshape(-1)


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Bit for bit. Eight bytes at a time is several times faster than by element."""
    b = b.to(a.device)
    fits = all(
        t.is_contiguous() and (t.storage_offset() * t.element_size()) % 8 == 0 for t in (a, b)
    )
    if fits and a.numel() > 1 and a.nbytes % 8 == 0:
        a, b = a.view(torch.int64), b.view(torch.int64)
    return torch.equal(a, b)


def _chunks(
    a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype
) -> "zip[tuple[torch.Tensor, torch.Tensor]]":
    if dtype is torch.float64:  # Some devices have none.
        a, b = a.cpu(), b.cpu()
    size = _CHUNK if a.device.type == "cpu" else max(a.numel(), 1)
    return zip(
        (x.to(dtype) for x in a.split(size)),
        (y.to(a.device).to(dtype) for y in b.split(size)),
        strict=True,
    )


def _sums(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> tuple[float, ...]:
    """Each side's energy, the error's, the reference's largest magnitude and the largest error."""
    rows = []
    for x, y in _chunks(a, b, dtype) if a.numel() else ():
        error = y - x
        rows += [x.dot(x), y.dot(y), error.dot(error), *x.aminmax(), *error.aminmax()]
    if not rows:
        return (0.0,) * 5
    table = torch.stack(rows).view(-1, 7).cpu().double()
    return (
        *table[:, :3].sum(0).tolist(),
        table[:, 3:5].abs().max().item(),
        table[:, 5:].abs().max().item(),
    )


def _count_beyond(
    a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype, rtol: float, atol: float
) -> int:
    excess = (
        (y - x).abs_().sub_(x.abs(), alpha=rtol).gt_(atol).sum() for x, y in _chunks(a, b, dtype)
    )
    return int(torch.stack(list(excess)).cpu().double().sum())


def _finite_parts(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int]:
    """The elements that are ordinary on both sides, and how many of the others disagree."""
    sides = []
    for tensor in (a.cpu(), b.cpu()):
        # A mask holds its dtype's lowest number, which stands for minus infinity.
        lowest = torch.finfo(tensor.dtype).min if tensor.is_floating_point() else -math.inf
        sides.append(tensor.double().masked_fill(tensor <= lowest, -math.inf))
    x, y = sides
    ordinary = x.isfinite() & y.isfinite()
    agree = (x == y) | (x.isnan() & y.isnan())
    return x[ordinary], y[ordinary], int((~ordinary & ~agree).sum())
