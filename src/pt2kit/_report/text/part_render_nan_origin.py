"""The text of `pt2 run --find-nan`."""

from pt2kit._report.text.runs import tensor_table
from pt2kit._report.text.terminal import safe
from pt2kit._report.text.terminal import style
from pt2kit._report.text.terminal import wrapped
from pt2kit._report.results.part_results_nan_origin import NanOrigin


def _nan_origin_lines(origin: NanOrigin) -> list[str]:
    if origin.ok:
        where = "an output or a gradient" if origin.phase == "backward" else "an output"
        return [style(f"No NaN or infinity reaches {where}.", "green")]
    if origin.node is None:
        story = f"was already in {origin.address}"
    else:
        place = f"module {origin.module!r}" if origin.module else "the root module"
        phase = "the backward pass of " if origin.phase == "backward" else ""
        story = f"was born in {phase}{origin.address} ({origin.target}), in {place}"
    sentence = wrapped(f"The {origin.kind} that reaches {origin.reaches} {story}.")
    text: list[str] = [style(line, "red") for line in sentence]
    text += [safe(f"  at {origin.source}")] if origin.source else []
    return [*text, "", *tensor_table("input", origin.inputs, False)] if origin.inputs else text
