"""The tables of `pt2 run` and `pt2 capture`."""

from pt2kit._errors import listing
from pt2kit._ir.spec import shape_text
from pt2kit._report.text.terminal import join
from pt2kit._report.text.terminal import number
from pt2kit._report.text.terminal import style
from pt2kit._report.text.terminal import table
from pt2kit._report.text.terminal import wrapped
from pt2kit._report.results.runs import CaptureReport
from pt2kit._report.results.runs import RunReport
from pt2kit._report.results.runs import TensorRow


def lines(report: RunReport | CaptureReport | Generation | NanOrigin | Profile | RecordReport | ShapesReport) -> list[str]:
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
        outputs = tensor_table("output", report.outputs, False)
        return [*intro, "", *outputs, *_values(report), *_answers(report)]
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

    each = (wrapped(f"{name} = {text(own)}", hanging="  ") for name, own in report.values.items())
    lines = [line for part in each for line in part]
    return ["", *lines] if lines else []


def _answers(report: RunReport) -> list[str]:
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
    return ["", *table((">row", "token", kind, ">probability", "left top right bottom"), rows)]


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
    return table(header, [_cells(row, gradients) for row in rows])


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
