"""The table of `pt2 capture --dataset`, and of a store's `repr`."""

from pt2kit._errors import listing
from pt2kit._ir.spec import shape_text
from pt2kit._report.text.terminal import number
from pt2kit._report.text.terminal import plural
from pt2kit._report.text.terminal import size
from pt2kit._report.text.terminal import table
from pt2kit._report.text.terminal import wrapped
from pt2kit._report.results.part_results_record import RecordReport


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
