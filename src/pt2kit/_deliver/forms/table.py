"""Our own forms of single operators. `@form` puts a function in the table.

A form takes its operator's arguments. It equals the operator on all that it takes, and raises
NotImplementedError for the rest. The tests hold each to torch's own samples of the operator.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TypeVar

import torch
from msgspec import Struct
from torch import Tensor
from torch.nn import functional

from pt2kit._torch.pytree import tree_leaves

Function = TypeVar("Function", bound=Callable[..., object])
Sizes = Sequence[int]
_MOST_PAIRS = 4096**2  # for a form that compares each element with each other one


class Form(Struct, frozen=True):
    """`function` takes the operator's arguments. `description` follows "is now"."""

    description: str
    function: Callable[..., object]
    decomposes: bool = False  # the composite operators that it calls, too


FORMS: dict[str, list[Form]] = defaultdict(list)


def form(
    description: str, operators: str, *, is_complex: bool | None = False
) -> Callable[[Function], Function]:
    """`operators` are names in `aten`, with the overload unless that is the default one.

    `is_complex` says whether the form is for complex operands, or is None if it takes both kinds.
    """

    def add(function: Function) -> Function:
        def guarded(*args: object, **options: object) -> object:
            only_if(is_complex in (None, any(map(is_complex_value, tree_leaves(args)))))
            return function(*args, **options)

        for name in operators.split():
            target = f"aten.{name}" if "." in name else f"aten.{name}.default"
            FORMS[target].append(Form(description, guarded))
        return function

    return add


def is_complex_value(value: object) -> bool:
    return isinstance(value, complex) or (isinstance(value, Tensor) and value.is_complex())


def only_if(condition: object) -> None:
    if not condition:
        raise NotImplementedError("the form doesn't take these arguments")


def fixed(size: int) -> int:
    """A size that the form's own structure depends on, and so can't be dynamic."""
    only_if(type(size) is int)
    return size


def pairwise_range(size: int, like: Tensor) -> Tensor:
    """The positions along an axis, for a form whose cost is the square of their number."""
    only_if(type(size) is not int or 0 < size * size <= _MOST_PAIRS)
    return torch.arange(size, device=like.device)


# Attention and softmax


def _open_rows(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The mask with every empty row opened, and which rows weren't empty."""
    allowed = mask if mask.dtype == torch.bool else mask != -math.inf
    has_any = allowed.to(torch.float32).sum(-1, keepdim=True) > 0
    return (mask | ~has_any if mask is allowed else torch.where(has_any, mask, 0.0)), has_any


@form("attention with its empty rows opened, and then zeroed", "scaled_dot_product_attention")
def _opened_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, *rest: float, **options: float
) -> Tensor:
    if attn_mask is None:
        raise NotImplementedError("there is no mask")
    mask, has_any = _open_rows(attn_mask)
    attention = torch.ops.aten.scaled_dot_product_attention.default
    return torch.where(has_any, attention(q, k, v, mask, *rest, **options), 0.0)


@form("two products and a softmax, written out", "scaled_dot_product_attention")
def _plain_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    only_if(dropout_p == 0 and not (is_causal and attn_mask is not None))
    if enable_gqa:
        k, v = (x.repeat_interleave(q.size(-3) // x.size(-3), -3) for x in (k, v))
    scores = q @ k.mT * (fixed(q.size(-1)) ** -0.5 if scale is None else scale)
    if is_causal:
        rows, columns = (torch.arange(n, device=q.device) for n in scores.shape[-2:])
        scores = torch.where(rows[:, None] >= columns, scores, -math.inf)
    if attn_mask is None:
        return _softmax(scores, -1) @ v
    mask, has_any = _open_rows(attn_mask)
    scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    return torch.where(has_any, _softmax(scores, -1) @ v, 0.0)


@form("a softmax with its empty rows zeroed", "_safe_softmax")
def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    is_empty = (x != -math.inf).to(torch.float32).sum(dim, keepdim=True) == 0
    return torch.where(is_empty, 0.0, _softmax(torch.where(is_empty, 0.0, x), dim, dtype))


@form("exp(x - max), over its sum", "softmax.int _softmax")
def _softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    only_if(x.numel())
    if isinstance(dtype, torch.dtype):  # `_softmax` has a flag for GPUs in this place.
        x = x.to(dtype)
    powers = (x - x.amax(dim, keepdim=True)).exp()
    return powers / powers.sum(dim, keepdim=True)


# Norms and variances, which a back end may take as E[x * x] - E[x] * E[x]


def _centred(x: Tensor, dims: Sizes) -> Tensor:
    """The second pass takes out the rounding error of a large mean."""
    x = x - x.mean(tuple(dims), keepdim=True)
    return x - x.mean(tuple(dims), keepdim=True)


def _standardised(x: Tensor, dims: Sizes, eps: float) -> Tensor:
    centred = _centred(x.to(torch.promote_types(x.dtype, torch.float32)), dims)
    variance = (centred * centred).mean(tuple(dims), keepdim=True)
    return (centred / (variance + eps).sqrt()).to(x.dtype)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sizes) -> Tensor:
    if weight is not None:
        x = x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


@form("a norm in two passes", "layer_norm")
def _layer_norm(
    x: Tensor,
    shape: Sizes,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return _affine(_standardised(x, range(-len(shape), 0), eps), weight, bias, shape)


@form("a norm in two passes", "group_norm")
def _group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    grouped = x.reshape(x.size(0), groups, math.prod(x.shape[1:]) // groups)
    normed = _standardised(grouped, [2], eps).reshape(x.shape)
    return _affine(normed, weight, bias, [x.size(1), *[1] * (x.dim() - 2)])


@form("a norm in two passes", "instance_norm")
def _instance_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor | None, *rest: float
) -> Tensor:
    _variance, _uses_input, _momentum, eps, _cudnn = rest
    only_if(mean is None)
    return _group_norm(x, x.size(1), weight, bias, eps)


@form("a variance in two passes", "var.correction")
def _var(
    x: Tensor, dim: Sizes | None = None, *, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    only_if(x.dim() and x.is_floating_point())
    dims = tuple(dim or range(x.dim()))
    count = math.prod(x.size(own) for own in dims) - (1 if correction is None else correction)
    only_if(not isinstance(count, int | float) or count > 0)
    centred = _centred(x, dims)
    return (centred * centred).sum(dims, keepdim) / count


@form("a variance in two passes", "var.dim")
def _var_dim(x: Tensor, dim: Sizes | None, unbiased: bool = True, keepdim: bool = False) -> Tensor:
    return _var(x, dim, correction=int(unbiased), keepdim=keepdim)


def _root_of(variance: Callable[..., Tensor], *args: object, **options: object) -> Tensor:
    return variance(*args, **options).sqrt()


form("the root of a variance in two passes", "std.correction")(partial(_root_of, _var))
form("the root of a variance in two passes", "std.dim")(partial(_root_of, _var_dim))


# Scans and orders


def _scan(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    """After each round, an element has taken in twice as many of those before it."""
    only_if(x.dim())
    size, reach = fixed(x.size(dim)), 1
    while reach < size:
        later = combine(x.narrow(dim, 0, size - reach), x.narrow(dim, reach, size - reach))
        x = torch.cat([x.narrow(dim, 0, reach), later], dim)
        reach *= 2
    return x.clone()


def _prefixes(x: Tensor, dim: int, neutral: float) -> Tensor:
    """A new last axis has the elements up to each one, and `neutral` after it."""
    only_if(x.dim())
    positions = pairwise_range(x.size(dim), x)
    rows = x.movedim(dim, -1).unsqueeze(-2)
    return torch.where(positions <= positions[:, None], rows, neutral).movedim(-2, dim % x.dim())


def _accumulator(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))


@form("a doubling scan", "cumprod")
def _cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    return _scan(torch.mul, _accumulator(x, dtype), dim)


@form("the end of a doubling scan", "prod.dim_int")
def _prod(
    x: Tensor, dim: int, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    only_if(x.numel())
    last = _cumprod(x, dim, dtype=dtype).narrow(dim, -1, 1)
    return last if keepdim else last.squeeze(dim)


@form("the product of each prefix", "cumprod")
def _prefix_products(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    return _prefixes(_accumulator(x, dtype), dim, 1).prod(-1)


@form("a doubling scan", "cumsum")
def _cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    return _scan(torch.add, _accumulator(x, dtype), dim)


@form("a doubling scan", "logcumsumexp")
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _scan(_log_add_exp, x, dim)


@form("the logsumexp of each prefix", "logcumsumexp")
def _prefix_logsumexps(x: Tensor, dim: int) -> Tensor:
    return _prefixes(x, dim, -math.inf).logsumexp(-1)


def _positions(x: Tensor, dim: int) -> Tensor:
    return torch.arange(x.size(dim), device=x.device).reshape(-1, *[1] * (~dim % x.dim()))


def _running_best(pick: Callable[..., Tensor], x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Its index is the last position so far at which an element was the best."""
    best = _scan(pick, x, dim)
    records = torch.where((x == best) | (x != x), _positions(x, dim), 0)
    return best, _scan(torch.maximum, records, dim)


form("a doubling scan", "cummax")(partial(_running_best, torch.maximum))
form("a doubling scan", "cummin")(partial(_running_best, torch.minimum))


def _first_best(
    pick: Callable[..., Tensor], x: Tensor, dim: int, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    only_if(x.dim())
    is_best = (x == pick(x, dim, True)) | (x != x)
    first = torch.where(is_best, _positions(x, dim), x.size(dim)).amin(dim, keepdim)
    return pick(x, dim, keepdim), first


def _first_index(
    pick: Callable[..., Tensor], x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Tensor:
    if dim is None:
        return _first_best(pick, x.flatten(), 0)[1].reshape([1] * x.dim() if keepdim else [])
    return _first_best(pick, x, dim, keepdim)[1]


_FIRST = "the first position that has the best value"
form(_FIRST, "max.dim")(partial(_first_best, torch.amax))
form(_FIRST, "min.dim")(partial(_first_best, torch.amin))
form(_FIRST, "argmax")(partial(_first_index, torch.amax))
form(_FIRST, "argmin")(partial(_first_index, torch.amin))


@form("a sort by counting what comes before each element", "sort sort.stable")
def _sort(
    x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Tensor, Tensor]:
    only_if(x.dim())
    positions = pairwise_range(x.size(dim), x)
    own, other = x.movedim(dim, -1).unsqueeze(-1), x.movedim(dim, -1).unsqueeze(-2)
    low, high = (own, other) if descending else (other, own)
    is_before = (low < high) | ((low == low) & (high != high))  # A NaN is the largest.
    is_tied = (low == high) | ((low != low) & (high != high))
    ranks = (is_before | (is_tied & (positions < positions[:, None]))).long().sum(-1)
    order = ((ranks.unsqueeze(-2) == positions[:, None]).long() * positions).sum(-1)
    return x.gather(dim, order.movedim(-1, dim)), order.movedim(-1, dim)


@form("a sort by counting what comes before each element", "argsort argsort.stable")
def _argsort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Tensor:
    return _sort(x, dim, descending)[1]


@form("the start of a sort", "topk")
def _topk(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, ...]:
    only_if(x.dim())
    return tuple(own.narrow(dim, 0, k) for own in x.sort(dim, largest))


@form("the last of the k smallest", "kthvalue")
def _kth(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    only_if(x.dim())
    lasts = (own.narrow(dim, k - 1, 1) for own in x.topk(k, dim, largest=False))
    return tuple(own if keepdim else own.squeeze(dim) for own in lasts)


@form("the last of the smaller half", "median.dim")
def _median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    only_if(x.dim())
    values, indices = _kth(x, (x.size(dim) + 1) // 2, dim, keepdim)
    has_nan, first_nan = _first_best(torch.amax, (x != x).float(), dim, keepdim)
    if x.is_floating_point():
        values = torch.where(has_nan > 0, math.nan, values)
    return values, torch.where(has_nan > 0, first_nan, indices)


@form("the last of the smaller half", "median")
def _whole_median(x: Tensor) -> Tensor:
    only_if(x.numel())
    return _median(x.flatten(), 0)[0]


@form("a count of the edges below each value", "searchsorted.Tensor")
def _count_below(
    edges: Tensor,
    values: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,  # A count doesn't depend on the order.
) -> Tensor:
    edges = edges if edges.dim() == 1 else edges.unsqueeze(-2)
    values = values.unsqueeze(-1)
    # Written as "not above", a NaN comes after every edge, as it does in torch.
    above = edges > values if right or side == "right" else edges >= values
    count = torch.logical_not(above).to(torch.int64).sum(-1)
    return count.to(torch.int32) if out_int32 else count


@form("a count of the edges below each value", "bucketize.Tensor")
def _bucket(
    values: Tensor, edges: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    return _count_below(edges, values, out_int32=out_int32, right=right)


# Indexing


@form("a choice by the mask", "index_put")
def _put_by_mask(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    *skipped, mask = indices
    if mask is None or mask.dtype != torch.bool or any(own is not None for own in skipped):
        raise NotImplementedError("the index isn't one mask")
    after = x.dim() - len(skipped) - mask.dim()
    only_if(values.dim() <= after)  # Otherwise each chosen place may have a value of its own.
    mask = mask.reshape(*mask.shape, *[1] * after)
    return torch.where(mask, x + values if accumulate else values.to(x.dtype), x)


@form("a gather at the mask's running count", "masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    only_if(source.numel())
    x, mask = torch.broadcast_tensors(x, mask)
    taken = (mask.flatten().long().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten()[taken].reshape(x.shape), x)


@form("a reduction over the elements that go to each place", "scatter_reduce.two")
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    only_if(x.dim() and x.is_floating_point() and index.numel() and index.shape == src.shape)
    own, index, src = (tensor.movedim(dim, -1) for tensor in (x, index, src))
    only_if(own.shape[:-1] == index.shape[:-1])
    goes = index.unsqueeze(-2) == pairwise_range(own.size(-1), x)[:, None]
    neutral = {"prod": 1.0, "amax": -math.inf, "amin": math.inf}.get(reduce, 0.0)
    parts = torch.where(goes, src.unsqueeze(-2), neutral)
    if include_self:
        parts = torch.cat([parts, own.unsqueeze(-1)], -1)
    count = goes.to(x.dtype).sum(-1)
    if reduce == "mean":
        result = parts.sum(-1) / (count + int(include_self))
    else:
        result = getattr(torch, reduce)(parts, -1)
    return torch.where(count > 0, result, own).movedim(-1, dim)


@form("a scatter that adds", "index_add")
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    only_if(x.dim())
    index = index.long().reshape(-1, *[1] * (~dim % x.dim())).expand(source.shape)
    return x.scatter_add(dim, index, source if alpha == 1 else source * alpha)


@form("a comparison with each class", "one_hot")
def _one_hot(x: Tensor, num_classes: int = -1) -> Tensor:
    only_if(num_classes > 0)
    return (x.unsqueeze(-1) == torch.arange(num_classes, device=x.device)).long()


@form("a gather of each window", "unfold")
def windows(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    only_if(x.dim())
    dim %= x.dim()
    starts = torch.arange((x.size(dim) - size) // step + 1, device=x.device) * step
    index = starts[:, None] + torch.arange(size, device=x.device)
    gathered = x.index_select(dim, index.flatten())
    return torch.unflatten(gathered, dim, index.shape).movedim(dim + 1, -1)


@form("a gather of the diagonal's elements", "diagonal diagonal_copy")
def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    x = x.movedim((dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    only_if(x.numel())
    steps = torch.arange(torch.sym_min(x.size(-2), x.size(-1)), device=x.device)
    return x.flatten(-2).index_select(-1, steps * (x.size(-1) + 1))


@form("two slices, joined", "roll")
def _roll(x: Tensor, shifts: Sizes, dims: Sizes = ()) -> Tensor:
    only_if(x.numel())
    if not dims:
        return _roll(x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.size(dim)
        x = torch.cat([x.narrow(dim, cut, x.size(dim) - cut), x.narrow(dim, 0, cut)], dim)
    return x


# Pooling and resampling


def _for_each_axis(sizes: Sizes | int, rank: int) -> list[int]:
    given = [sizes] if isinstance(sizes, int) else list(sizes)
    return given * (rank // len(given))


def _pool_with_divisor(
    rank: int,
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes | int = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    # With ceil_mode, a window that hangs over the edge has a smaller divisor.
    if divisor_override is None or ceil_mode or not x.is_floating_point():
        raise NotImplementedError("this form only takes the override out")
    pool = getattr(functional, f"avg_pool{rank}d")
    mean: Tensor = pool(x, kernel_size, stride or kernel_size, padding, False, True)
    return mean * (math.prod(_for_each_axis(kernel_size, rank)) / divisor_override)


def _pooled(
    combine: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    fills: tuple[float, float],
    axes: Sequence[Sizes],
    ceil_mode: bool,
) -> Tensor:
    """`axes` has each one's kernel size, stride, padding and dilation.

    `fills` has the values for the padding, and for what a last window hangs over.
    """
    only_if(x.is_floating_point())
    for dim, (kernel, stride, padding, dilation) in enumerate(axes, -len(axes)):
        size, span = x.size(dim), (kernel - 1) * dilation + 1
        count = (size + 2 * padding - span + (stride - 1 if ceil_mode else 0)) // stride + 1
        x = functional.pad(x.movedim(dim, -1), (padding, padding), value=fills[0])
        if ceil_mode:  # No window starts in the padding at the end.
            count = min(count, -(-(fixed(size) + padding) // stride))
            x = functional.pad(x, (0, stride - 1), value=fills[1])
        starts = range(0, span, dilation)
        slices = (x[..., at : at + (count - 1) * stride + 1 : stride] for at in starts)
        x = reduce(combine, slices).movedim(-1, dim)
    return x


def _axes(rank: int, *settings: Sizes | int) -> list[Sizes]:
    return list(zip(*(_for_each_axis(own, rank) for own in settings), strict=True))


def _max_pool(
    rank: int,
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes | int = 0,
    dilation: Sizes | int = 1,
    ceil_mode: bool = False,
) -> Tensor:
    axes = _axes(rank, kernel_size, stride or kernel_size, padding, dilation)
    return _pooled(torch.maximum, x, (-math.inf, -math.inf), axes, ceil_mode)


def _average_pool(
    rank: int,
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes | int = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    axes = _axes(rank, kernel_size, stride or kernel_size, padding, 1)
    sums = _pooled(torch.add, x, (0, 0), axes, ceil_mode)
    if divisor_override:
        return sums / divisor_override
    for dim, axis in enumerate(axes, -rank):
        ones = torch.ones(x.size(dim), dtype=x.dtype, device=x.device)
        counts = _pooled(torch.add, ones, (float(count_include_pad), 0), [axis], ceil_mode)
        sums = sums / counts.reshape(-1, *[1] * ~dim)
    return sums


for _rank in (2, 3):
    form("a plain average, rescaled", f"avg_pool{_rank}d")(partial(_pool_with_divisor, _rank))
for _rank in (1, 2, 3):
    form("the largest of shifted slices", f"max_pool{_rank}d")(partial(_max_pool, _rank))
    form("the mean of shifted slices", f"avg_pool{_rank}d")(partial(_average_pool, _rank))


@form("a sum of convolutions in two dimensions", "conv3d")
def _conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes | int = 1,
    padding: Sizes | int = 0,
    dilation: Sizes | int = 1,
    groups: int = 1,
) -> Tensor:
    only_if(x.dim() == 5)
    (step, *steps), (pad, *pads), (gap, *gaps) = (
        _for_each_axis(own, 3) for own in (stride, padding, dilation)
    )
    x = functional.pad(x, (0, 0, 0, 0, pad, pad)).transpose(1, 2)
    end = x.size(1) - (weight.size(2) - 1) * gap
    parts = []
    for depth, kernel in enumerate(weight.unbind(2)):
        frames = x[:, depth * gap : depth * gap + end : step].flatten(0, 1)
        parts.append(
            torch.conv2d(frames, kernel, None if depth else bias, steps, pads, gaps, groups)
        )
    return torch.unflatten(reduce(torch.add, parts), 0, (x.size(0), -1)).transpose(1, 2)


def _adaptive(pick: Callable[..., Tensor], x: Tensor, sizes: Sizes) -> Tensor:
    for dim, count in enumerate(sizes, -len(sizes)):
        size = fixed(x.size(dim))
        only_if(x.numel() and 0 < count <= 64)
        bounds = [(n * size // count, -(-(n + 1) * size // count)) for n in range(count)]
        x = torch.cat([pick(x.narrow(dim, a, b - a), dim, True) for a, b in bounds], dim)
    return x


form(
    "the mean of each window's slice",
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d",
)(partial(_adaptive, torch.mean))


@form("the largest of each window's slice", "adaptive_max_pool2d")
def _adaptive_max(x: Tensor, sizes: Sizes) -> tuple[Tensor, Tensor]:
    """Along the rows first, so that the first of equal values wins, as in torch."""
    height, width = fixed(x.size(-2)), fixed(x.size(-1))
    only_if(x.numel() and 0 < min(sizes) <= max(sizes) <= 64)
    places = torch.arange(height * width, device=x.device).reshape(height, width).expand(x.shape)
    for dim, size, count in ((-1, width, sizes[1]), (-2, height, sizes[0])):
        values, indices = [], []
        for n in range(count):
            start, end = n * size // count, -(-(n + 1) * size // count)
            best, first = _first_best(torch.amax, x.narrow(dim, start, end - start), dim, True)
            values.append(best)
            indices.append(first + start)
        x, places = torch.cat(values, dim), places.gather(dim, torch.cat(indices, dim))
    return x, places


def _separable(name: str, x: Tensor, size: Sizes | None, *rest: Sizes | None) -> Tensor:
    """The operator is linear along each axis, so it turns the identity into its own matrix."""
    only_if(x.is_floating_point())
    resample = getattr(torch.ops.aten, name).vec
    *options, scales = rest
    for axis in (0, 1):
        length = fixed(x.size(2 + axis))
        own_size, own_scales = [length, length], [1.0, 1.0]
        own_size[axis], own_scales[axis] = size[axis] if size else 0, scales[axis] if scales else 0
        identity = torch.eye(length, dtype=x.dtype, device=x.device)[None, None]
        matrix = resample(identity, size and own_size, *options, scales and own_scales)[0, 0]
        x = x @ matrix if axis else matrix @ x
    return x


for _name in "upsample_bicubic2d _upsample_bicubic2d_aa _upsample_bilinear2d_aa".split():
    form("a product with one matrix for each axis", f"{_name}.vec")(partial(_separable, _name))


@form("the norm of each difference", "cdist _cdist_forward")
def _distances(a: Tensor, b: Tensor, p: float = 2.0, compute_mode: int | None = None) -> Tensor:
    only_if(0 < p < math.inf)
    powers = (a.unsqueeze(-2) - b.unsqueeze(-3)).abs() ** p
    return torch.pow(powers.sum(-1), 1 / p)


def _axis_by_axis(
    name: str, x: Tensor, dim: Sizes | None = None, keepdim: bool = False, **options: object
) -> Tensor:
    only_if(x.dim())
    dims = sorted({own % x.dim() for own in dim or range(x.dim())}, reverse=True)
    only_if(len(dims) > 1)
    return reduce(lambda y, own: getattr(torch, name)(y, own, keepdim, **options), dims, x)


for _name in ("sum.dim_IntList", "mean.dim", "amax", "amin"):
    form("taken one axis at a time", _name)(partial(_axis_by_axis, _name.partition(".")[0]))


@form("Gauss-Jordan elimination", "linalg_inv inverse")
def _inverse(x: Tensor) -> Tensor:
    size = fixed(x.size(-1))
    only_if(0 < size <= 16 and x.numel())
    positions = torch.arange(size, device=x.device)[:, None]
    rows = torch.cat([x, (positions == positions.T).to(x.dtype).expand(x.shape)], -1)
    for n in range(size):
        heights = torch.where(positions >= n, rows[..., n : n + 1].abs(), -1.0)
        is_pivot = positions == heights.argmax(-2, keepdim=True)
        pivot = torch.where(is_pivot, rows, 0.0).sum(-2, keepdim=True)
        pivot = pivot / pivot[..., n : n + 1]
        rows = torch.where(is_pivot, rows[..., n : n + 1, :], rows)  # The two rows change places.
        rows = torch.where(positions == n, pivot, rows - rows[..., n : n + 1] * pivot)
    return rows[..., size:]


# Integers, which a back end may pass through float32, or divide in C's way


def _operands(a: Tensor, b: Tensor | float) -> tuple[Tensor, Tensor]:
    dtype = torch.result_type(a, b)
    if not isinstance(b, Tensor):
        b = torch.full((), b, dtype=dtype, device=a.device)
    return a.to(dtype), b.to(dtype)


@form("a quotient, corrected by its remainder", "floor_divide floor_divide.Scalar")
def _floor_divide(a: Tensor, b: Tensor | float) -> Tensor:
    """A division in float32 gives some 20 good bits, and what it leaves over gives the next 20."""
    a, b = _operands(a, b)
    only_if(not a.is_floating_point() and a.dtype.is_signed)
    quotient = (a.float() / b.float()).to(a.dtype)
    for _ in range(torch.iinfo(a.dtype).bits // 20):
        quotient = quotient + ((a - quotient * b).float() / b.float()).to(a.dtype)
    # It may still be one too low or two too high. Only signs are tested, which rounding keeps.
    sign = b.sign()
    for _ in range(2):
        quotient = quotient - ((a - quotient * b) * sign < 0).to(a.dtype)
    return quotient + ((a - quotient * b - b) * sign >= 0).to(a.dtype)


@form("a quotient, corrected by its remainder", "div.Tensor_mode div.Scalar_mode")
def _divide(a: Tensor, b: Tensor | float, *, rounding_mode: str | None) -> Tensor:
    only_if(rounding_mode)
    a, b = _operands(a, b)
    quotient = _floor_divide(a, b)
    if rounding_mode == "floor":
        return quotient
    return quotient + ((quotient < 0) & (a - quotient * b != 0)).to(a.dtype)


@form("what a corrected quotient leaves", "remainder.Tensor remainder.Scalar")
def _remainder(a: Tensor, b: Tensor | float) -> Tensor:
    return a - _floor_divide(a, b) * b


@form("what a corrected quotient leaves", "fmod.Tensor fmod.Scalar")
def _fmod(a: Tensor, b: Tensor | float) -> Tensor:
    return a - _divide(a, b, rounding_mode="trunc") * b


@form("fmod, moved to the divisor's sign", "remainder.Tensor remainder.Scalar")
def _signed_fmod(a: Tensor, b: Tensor | float) -> Tensor:
    a, b = _operands(a, b)
    rest = a.fmod(b)
    return rest + b * ((rest != 0) & ((rest < 0) != (b < 0))).to(a.dtype)


@form("a division by a power of two", "__rshift__.Scalar bitwise_right_shift.Tensor_Scalar")
def _right_shift(x: Tensor, bits: int) -> Tensor:
    only_if(0 <= bits < torch.iinfo(x.dtype).bits - 1)
    return _floor_divide(x, 2**bits)


@form("a product with a power of two", "__lshift__.Scalar bitwise_left_shift.Tensor_Scalar")
def _left_shift(x: Tensor, bits: int) -> Tensor:
    only_if(0 <= bits < torch.iinfo(x.dtype).bits - 1)
    return x * (1 << bits)


@form("a repeated product", "pow.Tensor_Scalar")
def _power(x: Tensor, exponent: float) -> Tensor:
    only_if(exponent in range(2, 9))
    return reduce(torch.mul, [x.to(torch.result_type(x, exponent))] * int(exponent))


# Elementwise functions


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.float()


@form("a rounding to whole numbers, rescaled", "round.decimals")
def _round_scaled(x: Tensor, *, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return torch.round(x * scale) / scale if decimals >= 0 else torch.round(x / scale) * scale


@form("a floor, with halves going to the even side", "round")
def _round(x: Tensor) -> Tensor:
    only_if(x.is_floating_point())
    low = x.floor()
    is_odd = (low / 2).floor() * 2 != low
    return low + ((x - low > 0.5) | ((x - low == 0.5) & is_odd)).to(x.dtype)


@form("max(x, y) + log(1 + exp(-|x - y|))", "logaddexp")
def _log_add_exp(x: Tensor, y: Tensor) -> Tensor:
    gap = torch.where(x == y, 0.0, (x - y).abs())  # Two infinities have no difference.
    return torch.maximum(x, y) + torch.log(1 + torch.exp(-gap))


@form("min(x, 0) - log(1 + exp(-|x|))", "log_sigmoid")
def _log_sigmoid(x: Tensor) -> Tensor:
    return x.clamp(max=0) - _log1p(torch.exp(-x.abs()))


@form("max(x, 0) + log(1 + exp(-|x|)), rescaled", "softplus")
def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x * beta > threshold, x, _log_sigmoid(x * -beta) / -beta)


@form("log(1 + x), corrected for the rounding of the sum", "log1p")
def _log1p(x: Tensor) -> Tensor:
    x = _real(x)
    total = 1 + x
    # A converter that took (1 + x) - 1 for x would undo the correction, so tiny x has a series.
    corrected = torch.where(x > 1, total.log(), total.log() * x / (total - 1))
    return torch.where(x.abs() < _tiny(x), x * (1 - x * (1 / 2 - x * (1 / 3 - x / 4))), corrected)


@form("exp(x) - 1, with a series near zero", "expm1")
def _expm1(x: Tensor) -> Tensor:
    x = _real(x)
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x / 24)))
    return torch.where(x.abs() < _tiny(x), series, x.exp() - 1)


def _tiny(x: Tensor) -> float:
    """Below this, a fifth power is lost beside the first."""
    return float(torch.finfo(x.dtype).eps ** 0.25)


@form("sqrt(x * x + y * y)", "hypot")
def hypot(x: Tensor, y: Tensor) -> Tensor:
    larger = torch.maximum(x.abs(), y.abs())
    unit = torch.where((larger > 0) & (larger < math.inf), larger, 1.0)  # No square overflows.
    x, y = x / unit, y / unit
    return torch.sqrt(x * x + y * y) * unit


def _past_nans(pick: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    return pick(torch.where(x != x, y, x), torch.where(y != y, x, y))


form("a maximum that passes over NaN", "fmax")(partial(_past_nans, torch.maximum))
form("a minimum that passes over NaN", "fmin")(partial(_past_nans, torch.minimum))


def _has_sign_bit(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)  # The second finds a negative zero.


@form("a choice between |x| and -|x|", "copysign.Tensor")
def _copysign(x: Tensor, sign: Tensor) -> Tensor:
    size = _real(x.to(torch.result_type(x, sign))).abs()
    return torch.where(_has_sign_bit(sign), size * -1, size)


@form("atan(y / x), moved to its quadrant", "atan2")
def atan2(y: Tensor, x: Tensor) -> Tensor:
    y, x = map(_real, _operands(y, x))
    angle = torch.where((y == 0) & (x == 0), 0.0, torch.atan(y.abs() / x.abs()))
    angle = torch.where(_has_sign_bit(x), math.pi - angle, angle)
    return torch.where(_has_sign_bit(y), angle * -1, angle)
