"""pt2kit.capture and pt2kit.save_trace"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, overload

import torch

from pt2kit._api.load import load
from pt2kit._archive.source import DeviceLike, Loadable
from pt2kit._data.tensor_files import write_capture
from pt2kit._errors import InputError
from pt2kit._ir.select.selection import Selectors
from pt2kit._runtime.containers import Inputs
from pt2kit._runtime.probes import capture as observe
from pt2kit._runtime.probes.capture import Trace

Replacement: TypeAlias = torch.Tensor | Callable[[torch.Tensor], torch.Tensor]


@overload
def capture(
    program: Loadable,
    args: object = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    select: Selectors = "**",
    skip: Selectors = (),
    grad_of: Callable[[Any], torch.Tensor] | None = None,
    replace: Mapping[str, Replacement] | None = None,
    steps: None = None,
    output: bool = True,
    keep_graph: bool = False,
    through_no_grad: bool = False,
    any_batch: bool = False,
    device: DeviceLike = None,
    trust: bool = False,
) -> Trace: ...


@overload
def capture(
    program: Loadable,
    args: object = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    select: Selectors = "**",
    skip: Selectors = (),
    grad_of: Callable[[Any], torch.Tensor] | None = None,
    replace: Mapping[str, Replacement] | None = None,
    steps: Sequence[object],
    output: bool = True,
    keep_graph: bool = False,
    through_no_grad: bool = False,
    any_batch: bool = False,
    device: DeviceLike = None,
    trust: bool = False,
) -> list[Trace]: ...


def capture(
    program: Loadable,
    args: object = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    select: Selectors = "**",
    skip: Selectors = (),
    grad_of: Callable[[Any], torch.Tensor] | None = None,
    replace: Mapping[str, Replacement] | None = None,
    steps: Sequence[object] | None = None,
    output: bool = True,
    keep_graph: bool = False,
    through_no_grad: bool = False,
    any_batch: bool = False,
    device: DeviceLike = None,
    trust: bool = False,
) -> Trace | list[Trace]:
    """Run the program, and keep what the selected modules computed.

    Args:
        program: A `Program`, or anything that `load` takes.
        args: As for `run`.
        kwargs: As for `run`.
        select: The selectors of what to keep. By default, every module's output.
        skip: The selectors of what to leave out.
        grad_of: Maps the output to one number, whose gradient is taken at every selected tensor.
        replace: Maps selectors to a tensor, or a function of the old one, that takes its place.
        steps: In place of `args`, the inputs of several calls, between which state is carried.
        output: If False, only the nodes that the selection needs are run.
        keep_graph: The output and activations stay attached to autograd, and retain their
            gradients.
        through_no_grad: Ignore the model's `no_grad` blocks.
        any_batch: As for `run`.
        device: As for `run`.
        trust: As for `run`.

    Returns:
        A `Trace`, or with `steps` a list of them.

    Raises:
        NotFoundError: A selector picks nothing.
        InputError: The inputs, a replacement or the objective don't fit.
        RunError: The program can't run here, or a node or the backward pass failed.

    Example:
        trace = pt2kit.capture("model.pt2", select="layers.*")
        hidden = trace.activations["layers.1"]
    """
    traces: Trace | list[Trace] = observe.capture(
        load(program, trust=trust),
        Inputs(args, kwargs),
        select=select,
        skip=skip,
        grad_of=grad_of,
        replace=replace,
        steps=steps,
        output=output,
        keep_graph=keep_graph,
        through_no_grad=through_no_grad,
        any_batch=any_batch,
        device=device,
    )
    return traces


def save_trace(trace: Trace, path: str | os.PathLike[str]) -> int:
    """Write a trace as a capture file, which `compare` and any safetensors reader open.

    Args:
        trace: What `capture` gave. Its activations and gradients are saved, and a fingerprint of
            the inputs. Its `output` is not: select "output:*" to keep that.
        path: The file to write. `compare` knows it by the ending `.safetensors`.

    Returns:
        The number of tensors that were saved.

    Raises:
        InputError: The file can't be written, or safetensors can't hold a tensor.

    Example:
        pt2kit.save_trace(pt2kit.capture("model.pt2"), "acts.safetensors")
    """
    if not isinstance(trace, Trace):
        raise InputError(
            f"expected a Trace, not a {type(trace).__name__}",
            "Pass what pt2kit.capture returned. With steps, save each trace to its own file.",
        )
    return write_capture(path, trace)
