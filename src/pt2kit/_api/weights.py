"""pt2kit.with_weights and pt2kit.save_weights"""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pt2kit._api.load import load
from pt2kit._archive import safetensors_file
from pt2kit._bridge.sources import Loadable
from pt2kit._edit import swapping
from pt2kit._errors import InputError
from pt2kit._ir.program import Program

if TYPE_CHECKING:
    import numpy as np
    import torch


def with_weights(
    program: Loadable,
    weights: "Mapping[str, torch.Tensor | np.ndarray[Any, Any]] | str | os.PathLike[str]",
) -> Program:
    """Swap in other values for the weights. Of tied weights, one is enough, and all change.

    Args:
        program: A `Program`, or anything that `load` takes.
        weights: Tensors or arrays by name, for some or all of the weights. They are copied. Or
            the path of a safetensors checkpoint, which must have every parameter and persistent
            buffer. That is mapped, and needs no torch.

    Returns:
        A new `Program`.

    Raises:
        InputError: A name, shape or dtype doesn't fit, or tied weights are given unlike values.
        ArchiveError: The checkpoint is missing or damaged.

    Example:
        program = pt2kit.load("model.pt2")
        halved = program.weights["head.weight"].tensor() / 2
        changed = pt2kit.with_weights(program, {"head.weight": halved})
    """
    program = load(program)
    if isinstance(weights, str | os.PathLike):
        return swapping.with_checkpoint(program, weights)
    if not isinstance(weights, Mapping):
        raise InputError(
            f"can't take weights from a {type(weights).__name__}",
            "Give a dict of tensors by name, such as model.state_dict(), or a safetensors path.",
        )
    from pt2kit._runtime.weight_copies import copied_weight

    copies = {name: copied_weight(name, value) for name, value in weights.items()}
    return swapping.with_values(program, copies, "the dict of weights", is_whole=False)


def save_weights(program: Loadable, path: str | os.PathLike[str]) -> None:
    """Write every parameter and persistent buffer, as `state_dict()` has them, without torch.

    Args:
        program: A `Program`, or anything that `load` takes.
        path: The safetensors file to write.

    Raises:
        InputError: A weight has no data or isn't a plain tensor, or `path` is the program's file.

    Example:
        pt2kit.save_weights("model.pt2", "weights.safetensors")
    """
    safetensors_file.save_weights(load(program), path)
