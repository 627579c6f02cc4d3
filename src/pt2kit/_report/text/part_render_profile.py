"""The tables of `pt2 run --profile`, and its timeline."""

import json
from collections.abc import Sequence

from pt2kit._report.text.terminal import size
from pt2kit._report.text.terminal import table
from pt2kit._report.text.terminal import wrapped
from pt2kit._report.results.part_results_profile import Cost
from pt2kit._report.results.part_results_profile import Profile

_MOST_ROWS = 10


def _profile_lines(profile: Profile) -> list[str]:
    intro = wrapped(
        f"Ran on {profile.inputs} in {profile.milliseconds:.3g} ms "
        f"(median of {profile.runs} runs), with at most {size(profile.peak_bytes)} of activations."
    )
    modules = _table("module", profile.modules, profile) if profile.modules else []
    return [*intro, *modules, *_table("operator", profile.operators, profile)]


def _table(title: str, costs: Sequence[Cost], profile: Profile) -> list[str]:
    rows = (
        (
            c.name,
            c.class_name,
            c.count,
            f"{c.milliseconds:.2f}",
            f"{c.milliseconds / (profile.milliseconds or 1):.0%}",
            size(c.bytes),
        )
        for c in costs[:_MOST_ROWS]
    )
    rest = [f"and {len(costs) - _MOST_ROWS} more (--json)"] if len(costs) > _MOST_ROWS else []
    return ["", *table((title, "~class", ">calls", ">ms", ">share", ">allocated"), rows), *rest]


def timeline_json(profile: Profile) -> str:
    """The Trace Event format, which Perfetto and Chrome open."""
    events: list[dict[str, object]] = []
    for span in profile.timeline:
        place = {"pid": 0, "tid": 0, "ts": span.start}
        events.append(
            {"name": span.name, "cat": span.category, "ph": "X", "dur": span.duration, **place}
        )
        if span.category == "operator":
            events.append(
                {"name": "activations", "ph": "C", "args": {"bytes": span.live_bytes}, **place}
            )
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
