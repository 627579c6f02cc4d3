"""pt2kit.profile, pt2kit.find_nan and pt2kit.seeded_inputs"""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pt2kit._api.load import load
from pt2kit._archive.atomic import check_writable, refuse_overwriting, replacing
from pt2kit._archive.source import DeviceLike, Loadable
from pt2kit._ir.sizes.constraints import Dims
from pt2kit._judge import nan
from pt2kit._report.results.runs import NanOrigin, Profile
from pt2kit._report.text.runs import timeline_json
from pt2kit._runtime import seeded_inputs as seeded
from pt2kit._runtime.containers import Inputs, unflatten
from pt2kit._runtime.inputs import flat_inputs
from pt2kit._runtime.probes import profile as observe


def profile(
    program: Loadable,
    args: object = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    timeline: str | os.PathLike[str] | None = None,
    device: DeviceLike = None,
    trust: bool = False,
) -> Profile:
    """Measure time and memory for each module, operator and node, without gradients.

    Args:
        program: A `Program`, or anything that `load` takes.
        args: As for `run`.
        kwargs: As for `run`.
        timeline: Where to save a timeline that Perfetto opens.
        device: As for `run`.
        trust: As for `run`.

    Returns:
        A `Profile` of the median of five runs, after one to warm up.

    Raises:
        InputError: The inputs don't fit the program, or `timeline` is the program's own file.
        RunError: The program can't run here, or a node failed.

    Example:
        slowest = pt2kit.profile("model.pt2").operators[0]
        print(slowest.name, slowest.milliseconds)
    """
    program = load(program, trust=trust)
    if timeline is not None:
        refuse_overwriting(timeline, program.origin.path)
        check_writable(timeline)
    is_given = args is not None or kwargs is not None
    source = "the given inputs" if is_given else "the archive's sample inputs"
    with torch.no_grad():
        report = observe.profile(
            program, flat_inputs(program, Inputs(args, kwargs)), source, device
        )
    if timeline is not None:
        with replacing(timeline) as partial:
            partial.write_text(timeline_json(report), encoding="utf-8")
    return report


def find_nan(
    program: Loadable,
    args: object = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    grad_of: Callable[[Any], torch.Tensor] | None = None,
    device: DeviceLike = None,
    trust: bool = False,
) -> NanOrigin:
    """Name the node, weight or input behind the NaN or infinity that reaches an output.

    An infinity that the model writes on purpose, as in an attention mask, is no fault.

    Args:
        program: A `Program`, or anything that `load` takes.
        args: As for `run`.
        kwargs: As for `run`.
        grad_of: Maps the output to one number. If the outputs are sound, its gradients at the
            parameters and inputs are searched too.
        device: As for `run`.
        trust: As for `run`.

    Returns:
        A `NanOrigin`, which is `ok` if there is nothing to report.

    Raises:
        InputError: The inputs don't fit the program.
        RunError: The program can't run here, or a node failed.

    Example:
        print(pt2kit.find_nan("model.pt2").address)
    """
    return nan.find_nan(
        load(program, trust=trust), Inputs(args, kwargs), grad_of=grad_of, device=device
    )


def seeded_inputs(
    program: Loadable, *, seed: int = 0, dims: Dims | None = None
) -> tuple[tuple[object, ...], dict[str, object]]:
    """Make up random inputs that are valid for the graph, without touching torch's random state.

    Integers stay inside the tables that they index, and masks hide nothing.

    Args:
        program: A `Program`, or anything that `load` takes.
        seed: The same seed gives the same inputs.
        dims: Dynamic sizes, such as `{"input_ids:0": 4}`. The others are as at export.

    Returns:
        `(args, kwargs)`, on the CPU.

    Raises:
        InputError: The program can't take those sizes, or an input can't be made up.

    Example:
        args, kwargs = pt2kit.seeded_inputs("model.pt2", dims={"input_ids:0": 4})
        output = pt2kit.run("model.pt2", args, kwargs)
    """
    program = load(program)
    args, kwargs = unflatten(program.in_tree, iter(seeded.seeded_inputs(program, seed, dims)))
    return args, kwargs
