"""pt2kit.profile"""

import os
from collections.abc import Mapping

import torch

from pt2kit._api.load import load
from pt2kit._archive.atomic import check_writable, is_same_file, replacing
from pt2kit._runtime.bridge.sources import Loadable
from pt2kit._errors import InputError
from pt2kit._runtime.probes import profile as observe
from pt2kit._report.text.part_render_profile import timeline_json
from pt2kit._report.results.part_results_profile import Profile
from pt2kit._runtime.devices import DeviceLike
from pt2kit._runtime.inputs import flat_inputs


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
    program = load(program)
    if timeline is not None:
        if is_same_file(timeline, program.origin.path):
            raise InputError(
                f"the output {os.fspath(timeline)!r} is also the input", "Choose another path."
            )
        check_writable(timeline)
    is_given = args is not None or kwargs is not None
    source = "the given inputs" if is_given else "the archive's sample inputs"
    with torch.no_grad():
        report = observe.profile(program, flat_inputs(program, args, kwargs), source, device, trust)
    if timeline is not None:
        with replacing(timeline) as partial:
            partial.write_text(timeline_json(report), encoding="utf-8")
    return report
