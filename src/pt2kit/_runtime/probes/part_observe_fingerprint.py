"""Tells whether two runs had the same inputs, without keeping them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import xxhash

from pt2kit._torch.memory import in_vmap

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def fingerprint(inputs: Sequence[Any]) -> str:
    """Capture files hold this, so it can't change."""
    digest = xxhash.xxh3_64()
    for leaf in inputs:
        if isinstance(leaf, torch.Tensor):
            values = leaf.detach().to_dense().cpu().resolve_conj().resolve_neg().contiguous()
            digest.update(repr(tuple(leaf.shape)).encode())
            flat = values.as_strided((values.numel(),), (1,))
            digest.update(flat.view(torch.uint8).numpy().data)
        else:
            digest.update(repr(leaf).encode())
    return digest.hexdigest()


def fingerprints(inputs: Sequence[Any]) -> Iterator[str]:
    """Of the inputs as they are, and as a model of each floating dtype would get them."""
    yield fingerprint(inputs)
    for dtype in _FLOATS:
        yield fingerprint([v.to(dtype) if _is_float(v) else v for v in inputs])


def deferred_fingerprint(inputs: Sequence[Any]) -> Callable[[], str] | None:
    """For a run that is about to start. Reading a device now would stall it, so that is put off."""
    tensors = [leaf for leaf in inputs if isinstance(leaf, torch.Tensor)]
    if in_vmap() or not all(map(_has_plain_data, tensors)):
        return None
    if all(tensor.is_cpu for tensor in tensors):
        return partial(str, fingerprint(inputs))
    copies = [leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in inputs]
    return partial(fingerprint, copies)


def _has_plain_data(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
