"""The table of `pt2 shapes`."""

from pt2kit._ir.spec import Quantization, Spec, shape_text
from pt2kit._report.text.terminal import number
from pt2kit._report.text.terminal import table
from pt2kit._report.text.terminal import wrapped
from pt2kit._report.results.part_results_shapes import ShapesReport


def _shapes_lines(report: ShapesReport) -> list[str]:
    header = ("address", "shape", "dtype", "stride", "format", "grad", "device", "quantisation")
    rows = ([address, *_spec_cells(spec)] for address, spec in report.specs.items())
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
