"""Keeps the back ends from reporting usage, which two of them do by default."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from pt2kit._errors import InputError

_OPENVINO_REPORTER = "openvino_telemetry"


def stop_usage_reports() -> None:
    """Call this before any back end is imported.

    ONNX Runtime reads a variable. OpenVINO sends an event on import if its reporter can be
    imported, and uses a stub if it can't, which a None in `sys.modules` ensures.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules.setdefault(_OPENVINO_REPORTER, None)  # type: ignore[arg-type]


@contextmanager
def silent_imports() -> Iterator[None]:
    """For a runtime in the user's own process, where other code may trip over that None.

    OpenVINO reports only on import and when it converts, and it keeps the stub that it found.
    """
    is_new = _OPENVINO_REPORTER not in sys.modules
    stop_usage_reports()
    try:
        yield
    finally:
        if is_new:
            del sys.modules[_OPENVINO_REPORTER]


def require_silent_openvino() -> None:
    """Refuse to drive an OpenVINO that was imported, reporter and all, before we could stop it."""
    if sys.modules.get(_OPENVINO_REPORTER) is not None:
        raise InputError(
            f"this process has imported {_OPENVINO_REPORTER}, so OpenVINO would report usage",
            "Name the modules that define the program's operators in imports=, so that OpenVINO "
            "can run in a process of its own.",
        )
