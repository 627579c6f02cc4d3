"""Forms that suit any operator: its arguments spelled out, or in another dtype, layout or rank."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from pt2kit._deliver.forms import complex_pairs
from pt2kit._deliver.forms.table import FORMS, Form, only_if
from pt2kit._ir.graph import policy
from pt2kit._torch.live_graph import decompositions_of, named_arguments, operator_named
from pt2kit._torch.pytree import tree_leaves

_ = complex_pairs  # It adds its forms to the table.
Operator = Callable[..., Any]

_WIDER = {
    **dict.fromkeys([torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32], torch.int64),
    **dict.fromkeys([torch.float16, torch.bfloat16], torch.float32),
}
_DOUBLE = dict.fromkeys([torch.bool, torch.int32, torch.int64, torch.float32], torch.float64)
# What these give depends on the width of the dtype.
_TIED_TO_DTYPE = "bitwise_not __invert__ nan_to_num nextafter frexp view rms_norm".split()
_INDICES = ("index", "indices", "mask", "attn_mask", "condition")
_ALONG_ONE_AXIS = "softmax log_softmax _softmax _log_softmax cumsum cumprod logcumsumexp".split()


def forms_of(target: str, *, with_guesses: bool = True) -> list[Form]:
    """The forms to try, in order. A guess leaves the operator itself to the back end."""
    name = policy.split_operator(target)
    if name is None:
        return []
    namespace, op, overload = name
    if op.endswith("_") and not op.endswith("__"):
        twins = forms_of(f"{namespace}.{op[:-1]}.{overload}", with_guesses=with_guesses)
        return [structs.replace(own, function=partial(_written, own.function)) for own in twins]
    operator = operator_named(*name)
    if operator is None:
        return []
    forms = [
        Form("called with its stride spelled out", partial(_explicit, operator)),
        *FORMS.get(target, ()),
        *(
            Form("torch's decomposition of it", own, decomposes=True)
            for own in decompositions_of(*name)
        ),
    ]
    if not with_guesses:
        return forms
    forms.append(Form("given contiguous operands", partial(_contiguous, operator)))
    if op not in _TIED_TO_DTYPE:
        forms.append(Form("computed in a wider dtype", partial(_in_dtype, _WIDER, operator)))
        forms.append(Form("computed in float64", partial(_in_dtype, _DOUBLE, operator)))
    if torch.Tag.pointwise in operator.tags:
        forms.append(Form("computed on flat tensors", partial(_flat, operator)))
    if op in _ALONG_ONE_AXIS:
        forms.append(Form("computed on a matrix", partial(_on_matrix, operator)))
    return forms


def _written(function: Operator, x: Tensor, *args: object, **options: object) -> Tensor:
    return x.copy_(function(x, *args, **options))


def _mapped(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_mapped(change, item) for item in value]
    return change(value) if isinstance(value, Tensor) else value


def _explicit(operator: Operator, *args: object, **options: object) -> object:
    """An empty stride means the kernel's size. Other defaults don't outlast a converter's trace."""
    named = named_arguments(operator, args, options)
    only_if("kernel_size" in named and not named.get("stride"))
    return operator(**named | {"stride": named["kernel_size"]})


def _contiguous(operator: Operator, *args: object, **options: object) -> object:
    only_if(any(isinstance(own, Tensor) and not own.is_contiguous() for own in tree_leaves(args)))
    return operator(*_mapped(Tensor.contiguous, args), **options)


def _in_dtype(
    dtypes: Mapping[torch.dtype, torch.dtype], operator: Operator, *args: object, **options: object
) -> object:
    named = named_arguments(operator, args, options)
    expected = operator(**named)  # Only its dtypes are used, so the trace drops it.
    names = [own for own in named if own not in _INDICES]
    operands = tree_leaves([named[own] for own in names])
    only_if(any(isinstance(own, Tensor) and own.dtype in dtypes for own in operands))
    for name in names:
        named[name] = _mapped(lambda x: x.to(dtypes.get(x.dtype, x.dtype)), named[name])
    results = tree_leaves(operator(**named))
    results = [own.to(like.dtype) for own, like in zip(results, tree_leaves(expected), strict=True)]
    return results[0] if isinstance(expected, Tensor) else results


def _flat(operator: Operator, *args: object, **options: object) -> object:
    tensors = [value for value in args if isinstance(value, Tensor)]
    shape = torch.broadcast_shapes(*(own.shape for own in tensors))
    # A tensor with no axes has less say in the result's dtype, which it would gain.
    only_if(len({own.dtype for own in tensors if own.dtype != torch.bool}) <= 1 and len(shape) != 1)
    return operator(*_mapped(lambda x: x.expand(shape).flatten(), args), **options).reshape(shape)


def _on_matrix(operator: Operator, x: Tensor, dim: int, *args: object, **options: object) -> object:
    only_if(x.dim() > 2)
    moved = x.movedim(dim, -1)
    return operator(moved.flatten(0, -2), 1, *args, **options).reshape(moved.shape).movedim(-1, dim)
