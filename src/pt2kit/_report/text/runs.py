"""The text of `pt2 run`, `capture`, `generate` and `shapes`."""

import json
from collections.abc import Sequence

from msgspec import structs

from pt2kit._errors import listing
from pt2kit._ir.spec import Quantization, Spec, shape_text
from pt2kit._report.results.runs import (
    CaptureReport,
    Cost,
    Generation,
    NanOrigin,
    Profile,
    RecordReport,
    RunReport,
    ShapesReport,
    TensorRow,
)
from pt2kit._report.text.terminal import (
    cache_groups,
    group_label,
    group_name,
    join,
    number,
    plural,
    safe,
    size,
    style,
    table,
    wrapped,
)


def lines(
    report: RunReport
    | CaptureReport
    | Generation
    | NanOrigin
    | Profile
    | RecordReport
    | ShapesReport,
) -> list[str]:
    if isinstance(report, RunReport | CaptureReport):
        return _tensors_lines(report)
    if isinstance(report, Generation):
        return _generation_lines(report)
    if isinstance(report, NanOrigin):
        return _nan_origin_lines(report)
    if isinstance(report, Profile):
        return _profile_lines(report)
    if isinstance(report, RecordReport):
        return _record_lines(report)
    return _shapes_lines(report)


def _tensors_lines(report: RunReport | CaptureReport) -> list[str]:
    intro = wrapped(f"Ran on {report.inputs}.")
    if isinstance(report, RunReport):
        outputs = ["", *tensor_table("output", report.outputs, False)] if report.outputs else []
        return [*intro, *outputs, *_values(report), *_answers(report)]
    if report.objective:
        intro = wrapped(f"Ran on {report.inputs}, with gradients of {report.objective}.")
    if not report.rows:
        return [*intro, "Nothing was captured. Try --select '%*' for every value of the graph."]
    notes = []
    if report.ambiguous:
        notes += wrapped(
            "? The file doesn't settle which tensor this is, so it is a guess. "
            "Add #* to the selector for all of a call's outputs.",
            hanging="  ",
        )
    if report.objective and all(row.grad_norm is None for row in report.rows):
        notes += wrapped("No gradient flowed. If the model uses no_grad, add --through-no-grad.")
    if report.empty:
        notes += wrapped(f"Left no node in the graph: {listing(report.empty, 4)}.", hanging="  ")
    rows = tensor_table("address", report.rows, report.objective is not None)
    return [*intro, "", *rows, *([""] if notes else []), *notes]


def _values(report: RunReport) -> list[str]:
    def text(value: object) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(text, value))}]"
        return f"{value:.5g}" if isinstance(value, float) else str(value)

    shown = {name: own for name, own in report.values.items() if group_name(name) == name}
    each = (wrapped(f"{name} = {text(own)}", hanging="  ") for name, own in shown.items())
    lines = [line for part in each for line in part]
    return ["", *lines] if lines else []


def _answers(report: RunReport) -> list[str]:
    if report.rows and (report[0].entities is not None or report[0].text is not None):
        return _passages(report)
    if not report.answers:
        return []
    kind = report.answers[0].kind
    rows = [
        [
            str(answer.row),
            "" if answer.token is None else repr(answer.token),
            repr(choice.label) if kind.endswith("token") else choice.label,
            f"{choice.probability:.4f}",
            " ".join(f"{edge:.3f}" for edge in answer.box or ()),
        ]
        for answer in report.answers
        for choice in answer.choices
    ]
    names = ("label", ">score") if kind == "value" else (kind, ">probability")
    return ["", *table((">row", "token", *names, "left top right bottom"), rows)]


def _passages(report: RunReport) -> list[str]:
    """Entities and spans with their places, or else whole texts."""
    rows = []
    for row, said in enumerate(report):
        for each in said.entities or ():
            rows.append(
                [row, each.label, repr(each.text), each.start, each.end, f"{each.score:.4f}"]
            )
        if said.score is not None:
            rows.append([row, "", repr(said.text), said.start, said.end, f"{said.score:.4f}"])
    if rows:
        return ["", *table((">row", "entity", "text", ">start", ">end", ">score"), rows)]
    if report[0].entities is not None:
        return ["", "No entities were found."]
    return [line for said in report for line in ("", *wrapped((said.text or "").strip()))]


def tensor_table(title: str, rows: tuple[TensorRow, ...], gradients: bool) -> list[str]:
    header = (
        title,
        "~class",
        "shape",
        "dtype",
        ">min",
        ">mean",
        ">max",
        ">NaN",
        ">grad norm",
        "value",
    )
    groups = cache_groups(rows, lambda row: row.address, lambda r: (r.shape, r.dtype, r.grad_norm))
    return table(header, [_cells(_together(group), gradients) for group in groups])


def _together(rows: list[TensorRow]) -> TensorRow:
    """One row for tensors of the same shape."""
    if len(rows) == 1:
        return rows[0]
    figures = [(row.min, row.mean, row.max) for row in rows if row.mean is not None]
    lows, means, highs = zip(*figures, strict=True) if figures else ((), (), ())
    return structs.replace(
        rows[0],
        address=group_label(rows[0].address, len(rows)),
        min=min(lows, default=None),
        mean=sum(means) / len(means) if means else None,
        max=max(highs, default=None),
        nan_count=sum(row.nan_count for row in rows),
    )


def _cells(row: TensorRow, gradients: bool) -> list[str]:
    address = join(row.address, style(" ?", "yellow") if row.ambiguous else "")
    if row.shape is None:
        return [address, *[""] * 8, repr(row.value)]
    return [
        address,
        row.class_name,
        shape_text(row.shape),
        row.dtype or "",
        *map(number, (row.min, row.mean, row.max)),
        style(row.nan_count, "red") if row.nan_count else "0",
        (number(row.grad_norm) or "none") if gradients else "",
        "",
    ]


def _generation_lines(report: Generation) -> list[str]:
    if report.text is None:
        return [" ".join(map(str, report.ids))]
    return [safe(line) for line in report.text.split("\n")]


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


def _record_lines(report: RecordReport) -> list[str]:
    amount = f"{plural(report.rows, 'row')} in {plural(report.shards, 'shard')}"
    intro = f"{report.path} holds {amount}, {size(report.nbytes)}."
    if not report.complete:
        intro += " It is unfinished: its job was stopped, or other ranks are still at work."
    if report.skipped:
        intro += f" Skipped {plural(len(report.skipped), 'bad sample')}: {listing(report.skipped)}."
    header = ("name", "per", "shape", "dtype", ">min", ">mean", ">max", ">std", "remark")
    rows = [
        [
            *(tensor.name, tensor.per, shape_text(tensor.shape), tensor.dtype),
            *map(number, (tensor.min, tensor.mean, tensor.max, tensor.std)),
            tensor.remark,
        ]
        for tensor in report.tensors
    ]
    return [*wrapped(intro), "", *table(header, rows)]


def _shapes_lines(report: ShapesReport) -> list[str]:
    header = ("address", "shape", "dtype", "stride", "format", "grad", "device", "quantisation")
    groups = cache_groups(
        report.specs, str, lambda address: str(_spec_cells(report.specs[address]))
    )
    rows = ([group_label(own[0], len(own)), *_spec_cells(report.specs[own[0]])] for own in groups)
    result = [*wrapped(f"From {report.source}."), "", *table(header, rows)]
    for name, other in report.others.items():
        result += ["", *wrapped(f"The program {name!r}:"), *lines(other)]
    return result


def _spec_cells(spec: Spec) -> list[str]:
    if spec.kind != "tensor":
        return ["" if spec.value is None else f"= {spec.value}", spec.kind, *[""] * 5]
    layout = spec.memory_format or ("" if spec.layout == "strided" else spec.layout)
    return [
        shape_text(spec.shape),
        spec.dtype,
        shape_text(spec.stride),
        layout,
        "yes" if spec.requires_grad else "no",
        spec.device,
        _quantization(spec.quantization) if spec.quantization else "",
    ]


def _quantization(parameters: Quantization) -> str:
    axis = "" if parameters.axis is None else f" axis {parameters.axis}"
    scheme = parameters.scheme.removesuffix("_affine")
    return f"{scheme}{axis} scale {_span(parameters.scale)} zero {_span(parameters.zero_point)}"


def _span(values: float | tuple[float, ...] | None) -> str:
    if not isinstance(values, tuple):
        return number(values) or "?"
    return "..".join(dict.fromkeys((number(min(values)), number(max(values)))))
