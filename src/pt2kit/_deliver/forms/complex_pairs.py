"""Complex arithmetic and Fourier transforms on real pairs, for back ends without complex numbers.

Each form views its operands as real, and its result as complex. Where one form feeds another, the
two views cancel, so no complex value is left between them.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pt2kit._deliver.forms.table import (
    Sizes,
    atan2,
    form,
    hypot,
    is_complex_value,
    only_if,
    pairwise_range,
    windows,
)

DESCRIPTION = "computed on real and imaginary parts"
Parts = tuple[Any, Any]
aten = torch.ops.aten


def _parts(z: Any) -> Parts:
    if not isinstance(z, Tensor):
        return (z.real, z.imag) if isinstance(z, complex) else (z, 0)
    if not z.is_complex():
        return z, torch.zeros_like(z)
    pairs = torch.view_as_real(z.resolve_conj() if z.is_conj() else z)
    return pairs.select(-1, 0), pairs.select(-1, 1)


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


def _of_complex(operators: str, function: Callable[..., object]) -> None:
    form(DESCRIPTION, operators, is_complex=True)(function)


def _linear(operator: Callable[..., Any], z: Any, *rest: object, **options: object) -> object:
    """An operator that moves or adds elements treats both parts alike."""
    only_if(options.get("dtype") is None)
    sides = (
        map(list, zip(*map(_parts, z), strict=True)) if isinstance(z, list | tuple) else _parts(z)
    )
    real, imaginary = (operator(side, *rest, **options) for side in sides)
    if isinstance(real, Tensor):
        return _joined(real, imaginary)
    return list(map(_joined, real, imaginary))


def _sum(operator: Callable[..., Tensor], x: Any, y: Any, *, alpha: float = 1) -> Tensor:
    only_if(not is_complex_value(alpha))
    return _joined(*map(partial(operator, alpha=alpha), _parts(x), _parts(y)))


def _product(times: Callable[..., Tensor], x: Any, y: Any) -> Tensor:
    (a, b), (c, d) = _parts(x), _parts(y)
    if not is_complex_value(y):
        return _joined(times(a, c), times(b, c))
    return _joined(times(a, c) - times(b, d), times(a, d) + times(b, c))


def _einsum(equation: str, operands: Sequence[Tensor], *, path: Sizes | None = None) -> Tensor:
    only_if(len(operands) == 2)
    return _product(partial(torch.einsum, equation), *operands)


def _quotient(x: Any, y: Any) -> Tensor:
    (a, b), (c, d) = _parts(x), _parts(y)
    square = c * c + d * d
    return _joined((a * c + b * d) / square, (b * c - a * d) / square)


@form(DESCRIPTION, "polar")
def _polar(size: Tensor, angle: Tensor) -> Tensor:
    return _joined(size * angle.cos(), size * angle.sin())


form(DESCRIPTION, "complex")(_joined)
_of_complex("real", lambda z: _parts(z)[0])
_of_complex("imag", lambda z: _parts(z)[1])
_of_complex("abs", lambda z: hypot(*_parts(z)))
_of_complex("angle", lambda z: atan2(*reversed(_parts(z))))
_of_complex("conj _conj conj_physical", lambda z: _joined(_parts(z)[0], -_parts(z)[1]))
_of_complex("exp", lambda z: _polar(_parts(z)[0].exp(), _parts(z)[1]))
_of_complex("add.Tensor", partial(_sum, torch.add))
_of_complex("sub.Tensor", partial(_sum, torch.sub))
_of_complex("mul.Tensor", partial(_product, torch.mul))
_of_complex("matmul mm bmm", partial(_product, torch.matmul))
_of_complex("einsum", _einsum)
_of_complex("div.Tensor", _quotient)
_of_complex("view", partial(_linear, torch.reshape))
for _name in """
    reshape.default flatten.using_ints unflatten.int squeeze.dim unsqueeze.default expand.default
    permute.default transpose.int slice.Tensor select.int index.Tensor index_select.default
    cat.default stack.default split.Tensor chunk.default flip.default roll.default repeat.default
    clone.default contiguous.default neg.default sum.dim_IntList mean.dim cumsum.default
    fft_fftshift.default fft_ifftshift.default
""".split():
    _packet, _overload = _name.split(".")
    _of_complex(_name, partial(_linear, getattr(getattr(aten, _packet), _overload)))


# Fourier transforms, as products with a matrix of waves

_WAVES = "a product with a matrix of waves"


def _resized(x: Tensor, size: int) -> Tensor:
    if x.size(-1) < size:
        return functional.pad(x, (0, size - x.size(-1)))
    return x[..., :size]


def _along(z: Parts, dim: int, size: int, sign: int, half: str) -> Parts:
    """One axis's transform, unscaled. `half` is "in" or "out", if that side is a half spectrum."""
    positions = pairwise_range(size, z[0])
    bins = positions[: size // 2 + 1]
    given, made = (bins if half == side else positions for side in ("in", "out"))
    # Whole turns are dropped while the product is still an exact integer.
    angles = (given[:, None] * made % size).to(z[0].dtype) * (sign * 2 * math.pi / size)
    cos, sin = angles.cos(), angles.sin()
    if half == "in":  # Each bin stands for its mirror image too, unless it is its own.
        counts = 2 - ((bins == 0) | (bins * 2 == size)).to(cos.dtype)[:, None]
        cos, sin = cos * counts, sin * counts
    a = _resized(z[0].movedim(dim, -1), given.size(0))
    real, imaginary = a @ cos, a @ sin
    if z[1] is not None:
        b = _resized(z[1].movedim(dim, -1), given.size(0))
        real, imaginary = real - b @ sin, imaginary + b @ cos
    return real.movedim(-1, dim), imaginary.movedim(-1, dim)


def _fft(
    kind: str, x: Tensor, s: Sizes | None = None, dim: Sizes | None = None, norm: str | None = None
) -> Tensor:
    only_if(x.is_floating_point() or x.is_complex())
    dims = list(dim or range(-len(s or x.shape), 0))
    sizes = [x.size(own) for own in dims]
    if kind == "irfft":
        sizes[-1] = 2 * (sizes[-1] - 1)
    sizes = [own if given == -1 else given for own, given in zip(sizes, s or sizes, strict=True)]
    axes = [(own, size, "") for own, size in zip(dims, sizes, strict=True)]
    if kind == "rfft":
        axes = [(dims[-1], sizes[-1], "out"), *axes[:-1]]
    elif kind == "irfft":
        axes[-1] = (dims[-1], sizes[-1], "in")
    is_inverse = kind.startswith("i")
    z: Parts = _parts(x) if x.is_complex() else (x, None)
    for own, size, half in axes:
        z = _along(z, own, size, 1 if is_inverse else -1, half)
    if norm == "ortho" or (norm == "forward") != is_inverse:
        count = torch.full((), math.prod(sizes), dtype=z[0].dtype, device=x.device)
        divisor = count.sqrt() if norm == "ortho" else count
        z = z[0] / divisor, z[1] / divisor
    return z[0] if kind == "irfft" else _joined(*z)


def _fft1(
    kind: str, x: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None
) -> Tensor:
    return _fft(kind, x, None if n is None else [n], [dim], norm)


def _fft2(
    kind: str, x: Tensor, s: Sizes | None = None, dim: Sizes = (-2, -1), norm: str | None = None
) -> Tensor:
    return _fft(kind, x, s, dim, norm)


for _kind in ("fft", "ifft", "rfft", "irfft"):
    for _suffix, _function in (("", _fft1), ("2", _fft2), ("n", _fft)):
        form(_WAVES, f"fft_{_kind}{_suffix}", is_complex=None)(partial(_function, _kind))


def _window(window: Tensor | None, length: int, size: int, like: Tensor) -> Tensor:
    if window is None:
        window = torch.ones(length, dtype=like.dtype, device=like.device)
    only_if(not window.is_complex())
    before = (size - length) // 2
    return window if length == size else functional.pad(window, (before, size - length - before))


@form(_WAVES, "stft")
def _stft(
    x: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    only_if(not align_to_window)
    frames = windows(x, -1, n_fft, hop_length or n_fft // 4)
    frames = frames * _window(window, win_length or n_fft, n_fft, x)
    if normalized:
        frames = frames / math.sqrt(n_fft)
    parts = _along((frames.mT, None), -2, n_fft, -1, "" if onesided is False else "out")
    return _joined(*parts) if return_complex else torch.stack(parts, -1)


@form(f"{_WAVES}, and a transposed convolution", "istft", is_complex=True)
def _istft(
    z: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    only_if(not return_complex)
    frames = _along(_parts(z), -2, n_fft, 1, "in")[0] / (math.sqrt(n_fft) if normalized else n_fft)
    window = _window(window, win_length or n_fft, n_fft, frames)
    # Position k of a frame is a channel, which this kernel puts k samples after the frame's start.
    positions = torch.arange(n_fft, device=z.device)
    kernel = ((positions[:, None] == positions).to(frames.dtype) * window).unsqueeze(1)
    frames = frames.reshape(-1, *frames.shape[-2:])
    wave, envelope = (
        functional.conv_transpose1d(own, kernel, stride=hop_length or n_fft // 4)
        for own in (frames, torch.ones_like(frames[:1]) * window[:, None])
    )
    start = n_fft // 2 if center else 0
    end = wave.size(-1) - start if length is None else start + length
    wave = _resized(wave[..., start:end] / envelope[..., start:end], end - start)
    return wave.reshape(*z.shape[:-2], end - start)
