"""Common operators on awkward values, through each back end: right, fixed by `--fix`, or left.

`python -m benchmarks.sweep [BACKEND ...]` prints the table in docs/lower.md. It times nothing.
"""

import inspect
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

import pt2kit
from benchmarks.timing import markdown

BACKENDS = ("onnxruntime", "openvino", "xnnpack", "executorch")
TOGETHER = 20  # operators in one program, where none feeds another

torch.manual_seed(0)
_real = torch.arange(8) < 6
# An operator takes these by the names of its parameters.
VALUES = {
    "x": torch.randn(2, 4, 8, 8),
    "ties": torch.randint(-4, 5, (2, 4, 8, 8)) / 2,  # with zeros and halves
    "far": torch.randn(2, 4, 8, 8) + 300,
    "wide": torch.randn(2, 4, 8, 8) * 60,  # where exp overflows
    "kernel": torch.randn(4, 4, 3, 3),
    "small": torch.randint(-20, 21, (8, 8)),
    "large": torch.randint(-2_000_000_000, 2_000_000_000, (8, 8), dtype=torch.int32),
    "index": torch.randint(0, 8, (8, 8)),  # with repeats
    "mask": _real[:, None] & _real,  # with empty rows
}

OPERATORS: dict[str, Callable[..., object]] = {
    "linear": lambda x: F.linear(x, x[0, 0], x[1, 0, 0]),
    "matmul": lambda x, ties: x @ ties,
    "einsum": lambda x, ties: torch.einsum("bhij,bhkj->bik", x, ties),
    "conv2d": lambda x, kernel: F.conv2d(x, kernel, padding="same", dilation=2),
    "conv_transpose2d": lambda x, kernel: F.conv_transpose2d(x, kernel, None, 2, 1, 1),
    "attention, empty rows": lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask),
    "attention, causal": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "embedding": lambda x, index: F.embedding(index, x[0, 0]),
    "layer_norm": lambda far: F.layer_norm(far, (8,)),
    "group_norm": lambda far: F.group_norm(far, 2),
    "instance_norm": lambda far: F.instance_norm(far),
    "rms_norm": lambda far: F.rms_norm(far, (8,)),
    "normalize": lambda ties: F.normalize(ties[:, :1]),
    "softmax": lambda wide: wide.softmax(-1),
    "log_softmax": lambda wide: wide.log_softmax(1),
    "logsumexp": lambda wide: wide.logsumexp(-1),
    "max_pool2d": lambda ties: F.max_pool2d(ties, 2),
    "max_pool2d, ceil_mode": lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True),
    "avg_pool2d": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "avg_pool2d, divisor": lambda x: F.avg_pool2d(x, 2, divisor_override=3),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, (3, 5)),
    "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(x, (3, 5)),
    "interpolate, nearest": lambda x: F.interpolate(x, size=(11, 5)),
    "interpolate, bilinear": lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    "interpolate, bicubic": lambda x: F.interpolate(x, size=(11, 5), mode="bicubic"),
    "interpolate, antialias": lambda x: F.interpolate(x, (3, 5), mode="bilinear", antialias=True),
    "grid_sample": lambda x: F.grid_sample(x, x[:, :, :, :2], align_corners=False),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pad, reflect": lambda x: F.pad(x, (2, 1, 0, 3), mode="reflect"),
    "pad, circular": lambda x: F.pad(x, (2, 1, 0, 3), mode="circular"),
    "pad, negative": lambda x: F.pad(x, (2, -1), value=1.5),
    "unfold": lambda x: F.unfold(x, 3, padding=1),
    "fold": lambda x: F.fold(x.flatten(2), 9, 2),
    "gelu": lambda x: F.gelu(x),
    "gelu, tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": lambda wide: F.silu(wide),
    "mish": lambda wide: F.mish(wide),
    "softplus": lambda wide: F.softplus(wide, beta=2),
    "logsigmoid": lambda wide: F.logsigmoid(wide),
    "elu": lambda wide: F.elu(wide, 0.5),
    "hardswish": lambda ties: F.hardswish(ties * 2),
    "glu": lambda x: F.glu(x),
    "round": lambda ties: ties.round(),
    "round, decimals": lambda x: x.round(decimals=1),
    "sign": lambda ties: ties.sign(),
    "pow": lambda ties: ties**3,
    "log1p": lambda x: (x.abs() * 1e-6).log1p() * 1e6,
    "expm1": lambda x: (x * 1e-6).expm1() * 1e6,
    "atan2": lambda ties: torch.atan2(ties, ties.flip(0)),
    "hypot": lambda x, ties: torch.hypot(x, ties),
    "logaddexp": lambda wide, x: torch.logaddexp(wide, x),
    "xlogy": lambda ties: torch.xlogy(ties, ties.abs()),
    "copysign": lambda x, ties: torch.copysign(x, ties),
    "nan_to_num": lambda ties: torch.nan_to_num(ties / ties.flip(0), 1.0, 9.0, -9.0),
    "remainder, floats": lambda ties: ties % -1.5,
    "floor_divide": lambda small: small // -3,
    "floor_divide, large": lambda large: large // 7,
    "div, trunc": lambda small: torch.div(small, 3, rounding_mode="trunc"),
    "remainder": lambda small: small % -3,
    "remainder, large": lambda large: large % 7,
    "fmod": lambda small: small.fmod(3),
    "pow, integers": lambda small: small**2,
    "clamp, integers": lambda small: small.clamp(-3, 5),
    "abs, large": lambda large: large.abs(),
    "maximum, large": lambda large: torch.maximum(large, large.T),
    "eq, large": lambda large: large == large + 1,
    "bitwise_and": lambda small: small & 5,
    "right shift": lambda small: small >> 1,
    "to integers": lambda ties: ties.long(),
    "sum, flags": lambda mask: mask.sum(-1),
    "any": lambda mask: mask.any(-1),
    "mean": lambda far: far.mean((2, 3)),
    "var": lambda far: far.var(-1),
    "std": lambda far: far.std((1, 2), correction=0),
    "prod": lambda ties: ties.prod(-1),
    "vector_norm": lambda ties: torch.linalg.vector_norm(ties, 3, -1),
    "argmax": lambda ties: ties.argmax(-1),
    "max, with indices": lambda ties: tuple(ties.max(1)),
    "median": lambda ties: ties.median(-1).values,
    "kthvalue": lambda ties: ties.kthvalue(3).values,
    "topk": lambda ties: ties.topk(3).values,
    "sort": lambda ties: ties.sort(descending=True).values,
    "argsort, stable": lambda ties: ties.argsort(stable=True),
    "cumsum, flags": lambda mask: mask.cumsum(-1),
    "cumprod": lambda ties: ties.cumprod(-1),
    "cummax": lambda ties: tuple(ties.cummax(-1)),
    "logcumsumexp": lambda wide: wide.logcumsumexp(-1),
    "bucketize": lambda ties: torch.bucketize(ties, torch.arange(-1.0, 2.0)),
    "one_hot": lambda index: F.one_hot(index, 8),
    "gather": lambda x, index: x[0, 0].gather(1, index),
    "index, negative": lambda x, index: x[:, :, index[0] - 8],
    "scatter_add": lambda x, index: x[0, 0].scatter_add(1, index, x[1, 0]),
    "scatter_reduce": lambda x, index: x[0, 0].scatter_reduce(1, index, x[1, 0], "amax"),
    "index_add": lambda x, index: x.index_add(2, index[0], x),
    "index_put, short mask": lambda x, mask: (
        x[0].permute(1, 2, 0).index_put((mask,), x[0, 0, 0, 0])
    ),
    "masked_fill": lambda x, mask: x.masked_fill(mask, -1e9),
    "roll": lambda x: x.roll((-3, 9), (2, 3)),
    "tril": lambda x: x.tril(-1),
    "diagonal": lambda x: x.diagonal(1, 2, 3) * 2,
    "repeat_interleave": lambda x: x.repeat_interleave(2, 1),
    "cdist": lambda x, ties: torch.cdist(x[0], ties[0]),
    "rfft": lambda x: torch.fft.rfft(x).abs(),
    "fft2 and back": lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 2),
    "stft": lambda x: torch.stft(x[0].flatten(1), 8, 4, 8, x[0, 0, 0], return_complex=True).real,
    "complex product": lambda x, ties: (torch.complex(x, ties) * torch.polar(x.abs(), x)).imag,
}


class Operator(nn.Module):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self.function = function

    def forward(self, values: dict[str, torch.Tensor]) -> object:
        return self.function(*(values[name] for name in _parameters(self.function)))


class SideBySide(nn.Module):
    """Each operator is a module, named by its position, so that a finding says which it is."""

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        for position, name in enumerate(names):
            self.add_module(str(position), Operator(OPERATORS[name]))

    def forward(self, values: dict[str, torch.Tensor]) -> list[object]:
        return [operator(values) for operator in self.children()]


def _parameters(function: Callable[..., object]) -> list[str]:
    return list(inspect.signature(function).parameters)


def verdicts(names: list[str], backend: str) -> dict[str, str]:
    """An operator is right or fixed only if a whole artefact that has it passes."""
    if not names:
        return {}
    values = {key: VALUES[key] for name in names for key in _parameters(OPERATORS[name])}
    report = pt2kit.lower(torch.export.export(SideBySide(names), (values,)), backend, fix=True)

    def named(finding) -> list[str]:
        return [names[int(place)] for place in finding.places if place]

    if report.ok:
        found = dict.fromkeys(names, "right")
        for fix in report.fixes:
            print(f"{backend}: {named(fix.finding)} is now {fix.form}", file=sys.stderr)
            found |= dict.fromkeys(named(fix.finding), "fixed")
        return found
    left = []
    for finding in report.findings:
        print(f"{backend}: {named(finding)} {finding.operator} {finding.message}", file=sys.stderr)
        left += named(finding)
    if len(names) == 1:
        left = names
    if not left:  # The finding is in no one module.
        return verdicts(names[::2], backend) | verdicts(names[1::2], backend)
    others = [name for name in names if name not in left]
    return dict.fromkeys(left, "left") | verdicts(others, backend)


def row(backend: str) -> list[object]:
    names, found = list(OPERATORS), {}
    for start in range(0, len(names), TOGETHER):
        found |= verdicts(names[start : start + TOGETHER], backend)
    counts = [list(found.values()).count(verdict) for verdict in ("right", "fixed", "left")]
    left = "; ".join(name for name in names if found[name] == "left")
    print(backend, *counts, left, file=sys.stderr)
    return [f"`{backend}`", *counts, left]


if __name__ == "__main__":
    rows = [row(backend) for backend in sys.argv[1:] or BACKENDS]
    print(markdown(["Back end", "Right", "Fixed", "Left", "Those left"], rows))
