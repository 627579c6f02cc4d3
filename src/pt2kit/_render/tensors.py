"""The tables of `pt2 run` and `pt2 capture`."""

from pt2kit._errors import listing
from pt2kit._ir.spec import shape_text
from pt2kit._render.terminal import join, number, style, table, wrapped
from pt2kit._results.tensors import CaptureReport, RunReport, TensorRow


def lines(report: RunReport | CaptureReport) -> list[str]:
    intro = wrapped(f"Ran on {report.inputs}.")
    if isinstance(report, RunReport):
        return [*intro, "", *tensor_table("output", report.outputs, False)]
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
