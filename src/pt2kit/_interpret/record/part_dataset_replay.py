"""Whether a job still computes what a finished shard holds."""

from collections.abc import Mapping
from pathlib import Path

import torch

from pt2kit._errors import InputError
from pt2kit._runtime.metrics import Tolerance
from pt2kit._runtime.metrics import measure
from pt2kit._runtime.metrics import same_bits
from pt2kit._interpret.record.folder import START_OVER
from pt2kit._interpret.record.folder import opened
from pt2kit._interpret.record.part_store_manifest import Recipe


def check_replay(path: Path, tensors: Mapping[str, torch.Tensor], recipe: Recipe) -> None:
    """Raises unless the tensors are the shard's, but for rounding.

    Other hardware rounds otherwise. The activations show that, since no loss changes them.
    """
    with opened(path, "pt") as file:
        stored = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    # A histogram's counts jump with the last bit, and its moments are compared anyway.
    keys = [key for key in stored | dict(tensors) if not key.startswith("bins/")]
    activations = [key for key in keys if _name(key).startswith("act/")]
    is_same_machine = not str(recipe.pool).startswith("function:") and all(
        key in stored and key in tensors and same_bits(stored[key], tensors[key])
        for key in activations
    )
    for key in keys:
        old, new = stored.get(key), tensors.get(key)
        if old is not None and new is not None and is_same_machine and old.element_size() < 4:
            old, new = old.float(), new.float()  # The stored dtype's tolerance would hide a change.
        if old is None or new is None or not measure(old, new, Tolerance(same_dtype=True)).ok:
            raise InputError(
                f"this job gives another {_name(key)!r} than {str(path)!r} holds",
                f"A function or an operator has changed, or something that it reads. {START_OVER}",
            )


def _name(key: str) -> str:
    return key.partition("/")[2]
