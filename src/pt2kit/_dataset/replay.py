"""Whether a job still computes what a finished shard holds."""

from collections.abc import Mapping
from pathlib import Path

import torch

from pt2kit._errors import InputError
from pt2kit._store.folder import START_OVER, opened
from pt2kit._store.manifest import Recipe

_ROUNDING = 1e-5
# A backward pass magnifies the forward one's rounding, but not without bound.
_MAGNIFIED = 100
_MOST_ROUNDING = 0.05


def check_replay(path: Path, tensors: Mapping[str, torch.Tensor], recipe: Recipe) -> None:
    """Raises unless the tensors are the shard's, but for rounding.

    Other hardware rounds otherwise. The activations show by how much, since no loss changes them.
    """
    with opened(path, "pt") as file:
        stored = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    # A histogram's counts jump with the last bit, and its moments are compared anyway.
    keys = [key for key in stored | dict(tensors) if not key.startswith("bins/")]
    errors = {key: _error(stored.get(key), tensors.get(key)) for key in keys}
    is_pooled_by_user = str(recipe.pool).startswith("function:")
    plain = [error for key, error in errors.items() if _name(key).startswith("act/")]
    noise = 0.0 if is_pooled_by_user else max(plain, default=0.0)
    tolerance = min(max(_ROUNDING, noise * _MAGNIFIED), _MOST_ROUNDING)
    for key, error in errors.items():
        if not error <= tolerance:
            raise InputError(
                f"this job gives another {_name(key)!r} than {str(path)!r} holds",
                f"A function or an operator has changed, or something that it reads. {START_OVER}",
            )


def _name(key: str) -> str:
    return key.partition("/")[2]


def _error(old: torch.Tensor | None, new: torch.Tensor | None) -> float:
    """The distance between them, as a share of the stored one's length."""
    if old is None or new is None or (old.shape, old.dtype) != (new.shape, new.dtype):
        return float("inf")
    if not (old.is_floating_point() or old.is_complex()):
        return 0.0 if torch.equal(old, new) else float("inf")
    wide = torch.complex128 if old.is_complex() else torch.float64
    a, b = old.to(wide), new.to(wide)
    is_alike = (a == b) | (a.isnan() & b.isnan())
    if is_alike.all():
        return 0.0
    return float((a - b)[~is_alike].norm() / a[a.isfinite()].norm())
