"""Which device a program runs on, and what becomes of the devices that it names."""

import torch

from pt2kit._archive.source import DeviceLike
from pt2kit._errors import InputError, first_line
from pt2kit._ir.program import Program

__all__ = ["DeviceLike", "choose_device", "retarget"]


def choose_device(program: Program, device: DeviceLike) -> torch.device:
    """The requested device. By default the program's own, or the CPU if that is absent."""
    name = program.home_device if device is None else device
    if name == "cpu":
        return torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        if device is None:
            return torch.device("cpu")
        raise InputError(
            f"can't use the device {str(device)!r}: {first_line(error)}",
            "Use 'cpu' on this machine.",
        ) from None


def retarget(recorded: str, home: str, target: torch.device) -> torch.device:
    """What a GPU program keeps on the CPU on purpose (sequence lengths, say) stays there."""
    return torch.device("cpu") if recorded == "cpu" and home != "cpu" else target
