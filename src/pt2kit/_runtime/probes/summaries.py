"""A few numbers that describe a tensor."""

import torch

from pt2kit._ir.select.selection import Target
from pt2kit._report.results.runs import CaptureReport, TensorRow
from pt2kit._runtime.probes.capture import Trace
from pt2kit._runtime.tensors import short_name


def real_values(tensor: torch.Tensor) -> torch.Tensor:
    """Any tensor as dense real numbers that every reduction accepts. Complex gives magnitudes."""
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    tensor = tensor if tensor.layout is torch.strided else tensor.to_dense()
    tensor = tensor.abs() if tensor.is_complex() else tensor
    if tensor.dtype == torch.int64:  # Float32 would round it, and some devices have no float64.
        return tensor.cpu().double()
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def summarize(
    address: str,
    value: object,
    gradient: torch.Tensor | None = None,
    class_name: str = "",
    ambiguous: bool = False,
) -> TensorRow:
    """A value's row in a report. The range and mean leave NaNs out."""
    if not isinstance(value, torch.Tensor):
        return TensorRow(address, value=value)
    low = mean = high = norm = None
    nan_count = 0
    if value.numel() and not value.is_meta:
        values = real_values(value)
        nans = values.isnan()
        if nan_count := int(nans.sum()):
            values = values[~nans]
        if values.numel():
            low, mean, high = float(values.min()), float(values.mean()), float(values.max())
    if gradient is not None and not gradient.is_meta:
        norm = float(real_values(gradient).norm())
    shape, dtype = tuple(value.shape), short_name(value.dtype)
    return TensorRow(
        address=address,
        class_name=class_name,
        shape=shape,
        dtype=dtype,
        min=low,
        mean=mean,
        max=high,
        nan_count=nan_count,
        grad_norm=norm,
        ambiguous=ambiguous,
    )


def capture_report(
    trace: Trace, targets: tuple[Target, ...], inputs: str, objective: str | None
) -> CaptureReport:
    classes = {target.address: target.call.short_class for target in targets if target.call}
    rows = tuple(
        summarize(
            address,
            value,
            trace.gradients.get(address),
            classes.get(address, ""),
            address in trace.ambiguous,
        )
        for address, value in trace.activations.items()
    )
    return CaptureReport(inputs, objective, rows, trace.ambiguous, trace.empty)
