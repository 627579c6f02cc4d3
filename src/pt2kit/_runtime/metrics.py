"""How far one tensor is from another, and whether that is too far. Every verb decides by this.

Two tensors become `Sums`, which add up over batches and processes. A `Tolerance` turns those into
`Errors`, with a verdict.
"""

import math
from collections.abc import Iterable, Iterator

import torch
from msgspec import Struct

from pt2kit._errors import InputError
from pt2kit._report.results.comparison import Errors

# Small enough to stay in the cache from one reduction to the next.
_CHUNK = 1 << 16
_RELATIVE = {torch.float64: 1e-8, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
_COARSE = 0.25  # eight-bit floats

_SAMPLE = 2048
_SAMPLE_STRIDE = 1_000_003  # A prime, so that the sample doesn't keep to one column.
_LEAST_MASK = 900.0
_MASK_GAP = 8
_LEAST_OUTLIER = 2.0  # Probabilities span many powers of ten, and none of them is an outlier.
_OUTLIER_RATIO = 32


class Tolerance(Struct, frozen=True):
    """An element may be off by `atol + rtol * |reference|`.

    By default `rtol` follows the coarser dtype, and `atol` is that share of the reference's root
    mean square, masks and outliers aside. Given alone, `min_sqnr` replaces both.
    """

    rtol: float | None = None
    atol: float | None = None
    min_sqnr: float | None = None
    coarsest: torch.dtype | None = None  # of what was computed on the way
    same_dtype: bool = False  # whether another dtype is itself a difference

    def __post_init__(self) -> None:
        if any(limit is not None and not limit >= 0 for limit in (self.rtol, self.atol)):
            raise InputError("a tolerance can't be negative")

    @property
    def is_default(self) -> bool:
        return self.rtol is None and self.atol is None and self.min_sqnr is None


class Sums(Struct, frozen=True, kw_only=True):
    """All that a verdict needs to know of two tensors, or of many pairs.

    The energies are sums of squares over the elements that are finite on both sides. The `bulk`
    ones leave out masks and outliers. `problem` says why the two couldn't be compared at all.
    """

    elements: int = 0
    signal: float = 0.0
    candidate: float = 0.0
    noise: float = 0.0
    bulk_signal: float = 0.0
    bulk_noise: float = 0.0
    largest: float = 0.0
    worst: float = 0.0
    nan_count: int = 0
    odd: int = 0  # elements that are NaN or infinite, and not alike
    mismatched: int = 0
    problem: str = ""

    def __add__(self, other: "Sums") -> "Sums":
        added = "elements signal candidate noise bulk_signal bulk_noise nan_count odd mismatched"
        return Sums(
            **{name: getattr(self, name) + getattr(other, name) for name in added.split()},
            largest=max(self.largest, other.largest),
            worst=max(self.worst, other.worst),
            problem=self.problem or other.problem,
        )

    @property
    def is_exact(self) -> bool:
        return not (self.worst or self.odd or self.problem)

    @property
    def sqnr(self) -> float:
        """In decibels. Where masks and outliers hold most of the energy, the rest must meet it."""
        if self.odd or self.problem:
            return -math.inf
        whole = _decibels(self.signal, self.noise)
        if 2 * self.bulk_signal < self.signal:
            return min(whole, _decibels(self.bulk_signal, self.bulk_noise))
        return whole

    def errors(self, tolerance: Tolerance) -> Errors:
        if self.problem:
            return Errors(False, math.inf, math.inf, 0.0, -math.inf, 0, 0, 0)
        by_element = tolerance.min_sqnr is None or (tolerance.rtol, tolerance.atol) != (None, None)
        is_too_noisy = tolerance.min_sqnr is not None and self.sqnr < tolerance.min_sqnr
        cosine = float(not self.noise)
        if self.signal and self.candidate:
            product = (self.signal + self.candidate - self.noise) / 2
            cosine = product / math.sqrt(self.signal) / math.sqrt(self.candidate)
        is_unbounded = self.odd or (self.worst and not self.largest)
        return Errors(
            ok=not is_too_noisy and not (by_element and self.mismatched),
            max_abs=math.inf if self.odd else self.worst,
            max_rel=math.inf if is_unbounded else self.worst / (self.largest or 1),
            cosine=max(-1.0, min(1.0, cosine)),
            sqnr=self.sqnr,
            nan_count=self.nan_count,
            mismatched=self.mismatched,
            elements=self.elements,
        )


def _decibels(signal: float, noise: float) -> float:
    if not noise:
        return math.inf
    return 10 * math.log10(signal / noise) if signal else -math.inf


def default_rtol(dtype: torch.dtype | None) -> float:
    if dtype is None or not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    return _RELATIVE.get(dtype.to_real(), _COARSE)


def as_numbers(tolerance: Tolerance, references: Iterable[object]) -> tuple[float, float]:
    """One `rtol` and one `atol` that come near the tolerance for all of these values."""
    floats = [v for v in references if isinstance(v, torch.Tensor) and v.is_floating_point()]
    scales = [float(v[v.isfinite()].double().square().mean().nan_to_num().sqrt()) for v in floats]
    rtol = max((_rtol(v.dtype, v.dtype, tolerance) for v in floats), default=0.0)
    if tolerance.min_sqnr is not None and tolerance.rtol is None:
        rtol = 10 ** (-tolerance.min_sqnr / 20)
    return rtol, rtol * max(scales, default=0.0) if tolerance.atol is None else tolerance.atol


def measure(reference: torch.Tensor, candidate: torch.Tensor, tolerance: Tolerance) -> Errors:
    return summed(reference, candidate, tolerance).errors(tolerance)


def is_close(reference: torch.Tensor, candidate: torch.Tensor) -> bool:
    """Whether they have one shape, and differ by no more than another kernel would make them."""
    return measure(reference, candidate, Tolerance()).ok


def summed(
    reference: torch.Tensor, candidate: torch.Tensor, tolerance: Tolerance, *, merges: bool = False
) -> Sums:
    """With `merges`, even equal tensors get their energy, as it counts once others are added."""
    if reference.shape != candidate.shape:
        return Sums(problem=f"has shape {list(candidate.shape)} instead of {list(reference.shape)}")
    if reference.dtype != candidate.dtype and (
        tolerance.same_dtype or reference.is_complex() != candidate.is_complex()
    ):
        return Sums(problem=f"has {candidate.dtype} instead of {reference.dtype}")
    a = _flat(reference)
    b = _flat(candidate).to(a.device)
    if not merges and a.dtype == b.dtype and _same(a, b):
        return Sums(elements=reference.numel())

    # Float32 is faster, but it rounds large integers, and a mask's square overflows it.
    is_wide = bool({a.dtype, b.dtype} & {torch.float64, torch.int64, torch.int32})
    dtype = torch.float64 if is_wide else torch.float32
    totals = _totals(a, b, dtype)
    odd = nan_count = 0
    if not all(map(math.isfinite, totals)):
        nan_count = int(b.isnan().sum())
        a, b, odd = _finite_parts(a, b)
        totals = _totals(a, b, dtype := torch.float64)
    signal, energy, noise, largest, worst = totals

    bulk_signal, bulk_noise, bulk_count = signal, noise, a.numel()
    if largest > _LEAST_OUTLIER and largest > (limit := _outlier_limit(a)):
        bulk = _bulk_totals(a, b, dtype, limit)
        if bulk[2]:  # If all are huge, that is just the tensor's scale.
            bulk_signal, bulk_noise, bulk_count = bulk
    is_skewed = 2 * bulk_signal < signal
    mean_square = bulk_signal / max(bulk_count, 1) if is_skewed else signal / max(a.numel(), 1)
    rtol = _rtol(reference.dtype, candidate.dtype, tolerance)
    atol = rtol * math.sqrt(mean_square) if tolerance.atol is None else tolerance.atol
    if not (rtol or atol or a.is_floating_point() or b.is_floating_point()):
        beyond = int((a != b).sum())  # Even float64 can't tell all large integers apart.
        worst, noise = max(worst, float(bool(beyond))), max(noise, beyond)
    else:
        beyond = _count_beyond(a, b, dtype, rtol, atol) if worst > atol else 0
    return Sums(
        elements=reference.numel(),
        signal=signal,
        candidate=energy,
        noise=noise,
        bulk_signal=bulk_signal,
        bulk_noise=bulk_noise,
        largest=largest,
        worst=worst,
        nan_count=nan_count,
        odd=odd,
        mismatched=odd + beyond,
    )


def _rtol(reference: torch.dtype, candidate: torch.dtype, tolerance: Tolerance) -> float:
    if tolerance.rtol is not None:
        return tolerance.rtol
    own = max(default_rtol(reference), default_rtol(candidate))
    return max(own, default_rtol(tolerance.coarsest)) if own else 0.0


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    is_tiny_float = tensor.is_floating_point() and tensor.element_size() == 1
    return (tensor.float() if is_tiny_float else tensor).reshape(-1)


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dtype == b.dtype and a.shape == b.shape and _same(_flat(a), _flat(b))


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Bit for bit. Eight bytes at a time is several times faster than by element."""
    fits = all(
        t.is_contiguous() and not t.is_neg() and (t.storage_offset() * t.element_size()) % 8 == 0
        for t in (a, b)
    )
    if fits and a.numel() > 1 and a.nbytes % 8 == 0:
        a, b = a.view(torch.int64), b.view(torch.int64)
    return torch.equal(a, b)


def _chunks(
    a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    if dtype is torch.float64:  # Some devices have none.
        a, b = a.cpu(), b.cpu()
    size = _CHUNK if a.device.type == "cpu" else max(a.numel(), 1)
    for x, y in zip(a.split(size), b.split(size), strict=True):
        yield x.to(dtype), y.to(dtype)


def _table(numbers: list[torch.Tensor], columns: int) -> torch.Tensor:
    """Figures of each chunk, fetched from the device all at once."""
    return torch.stack(numbers).view(-1, columns).cpu().double()


def _totals(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> tuple[float, ...]:
    """Each side's energy, the error's, the reference's largest magnitude and the largest error."""
    if not a.numel():
        return (0.0,) * 5
    numbers = []
    for x, y in _chunks(a, b, dtype):
        error = y - x
        numbers += [x.dot(x), y.dot(y), error.dot(error), *x.aminmax(), *error.aminmax()]
    table = _table(numbers, 7)
    largest, worst = table[:, 3:5].abs().max().item(), table[:, 5:].abs().max().item()
    return (*table[:, :3].sum(0).tolist(), largest, worst)


def _outlier_limit(values: torch.Tensor) -> float:
    """The magnitude above which an element is a mask's fill or an outlier.

    An outlier is far above the median. A mask may cover most of a tensor and so be the median, but
    it is huge, and a gap parts it from the real values.
    """
    count = values.numel()
    if count > _SAMPLE:
        values = values[torch.arange(_SAMPLE, device=values.device) * _SAMPLE_STRIDE % count]
    sizes = values.cpu().double().abs()
    is_huge = sizes >= _LEAST_MASK
    rest = sizes[~is_huge]
    if len(rest) < len(sizes):
        has_gap = not len(rest) or rest.max() * _MASK_GAP < sizes[is_huge].min()
        if not has_gap:
            rest = sizes
        elif not len(rest):  # The sample missed the real values, if there are any.
            return float(sizes.min()) / _MASK_GAP
    rest = rest[rest > 0]
    if not len(rest):
        return _LEAST_MASK
    return max(_LEAST_OUTLIER, float(rest.median()) * _OUTLIER_RATIO)


def _bulk_totals(
    a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype, limit: float
) -> tuple[float, float, int]:
    """The reference's energy, the error's, and the count, over the elements up to `limit`."""
    numbers = []
    for x, y in _chunks(a, b, dtype):
        is_bulk = x.abs().le_(limit)
        kept, error = x * is_bulk, (y - x).mul_(is_bulk)
        numbers += [kept.dot(kept), error.dot(error), is_bulk.sum()]
    signal, noise, count = _table(numbers, 3).sum(0).tolist()
    return signal, noise, int(count)


def _count_beyond(
    a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype, rtol: float, atol: float
) -> int:
    counts = [
        (y - x).abs_().sub_(x.abs(), alpha=rtol).gt_(atol).sum() for x, y in _chunks(a, b, dtype)
    ]
    return int(_table(counts, 1).sum())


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
