"""pt2kit.with_weights and pt2kit.save_weights"""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from msgspec import structs

from pt2kit._api.program_set import Loadables, OneOrMore, ProgramSet, typed_by_source
from pt2kit._archive import safetensors_file
from pt2kit._archive.source import Source
from pt2kit._edit import weights as swapping
from pt2kit._errors import InputError
from pt2kit._ir.program import Program
from pt2kit._runtime.bridge.sources import Loadable

if TYPE_CHECKING:
    import numpy as np
    import torch


@typed_by_source
def with_weights(
    program: Loadables,
    weights: "Mapping[str, torch.Tensor | np.ndarray[Any, Any]] | str | os.PathLike[str]",
    *,
    name: str | None = None,
) -> OneOrMore:
    """Swap in other values for the weights. Of tied weights, one is enough, and all change.

    Args:
        program: Anything that `load` takes, or `{name: program}`.
        weights: Tensors or arrays by name, for some or all of the weights. They are copied. Or
            the path of a safetensors checkpoint, which must have every parameter and persistent
            buffer. That is mapped, and needs no torch.
        name: Which of several programs to edit. By default, all.

    Returns:
        A new `Program`. Several come as a dict, and each has taken the weights that are its own.

    Raises:
        InputError: A name, shape or dtype doesn't fit, or tied weights are given unlike values.
        ArchiveError: The checkpoint is missing or damaged.

    Example:
        program = pt2kit.load("model.pt2")
        halved = program.weights["head.weight"].tensor() / 2
        changed = pt2kit.with_weights(program, {"head.weight": halved})
    """
    programs = ProgramSet(program, name)
    is_whole = isinstance(weights, str | os.PathLike)
    checks: tuple[Callable[[], None], ...] = ()
    if isinstance(weights, str | os.PathLike):
        source = Source(weights)
        given, label = safetensors_file.weights_in(source), f"the checkpoint {source.label}"
        checks = (source.check,)
    elif isinstance(weights, Mapping):
        from pt2kit._runtime.weight_copies import copied_weight

        given = {key: copied_weight(key, value) for key, value in weights.items()}
        label = "the dict of weights"
    else:
        raise InputError(
            f"can't take weights from a {type(weights).__name__}",
            "Give a dict of tensors by name, such as model.state_dict(), or a safetensors path.",
        )
    known = {key for own in programs.picked.values() for key in own.weights}

    def swapped(own: Program) -> Program:
        # A name that no program has goes to each, which then refuses it.
        share = {key: new for key, new in given.items() if key in own.weights or key not in known}
        result = swapping.with_values(own, share, label, is_whole=is_whole)
        origin = structs.replace(result.origin, checks=(*result.origin.checks, *checks))
        return dataclasses.replace(result, origin=origin)

    return programs.edited(swapped)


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
    only, *others = ProgramSet(program).all.values()
    if others:
        raise InputError(
            "a checkpoint holds the weights of one program", "Choose it with load(path, name=...)."
        )
    safetensors_file.save_weights(only, path)
