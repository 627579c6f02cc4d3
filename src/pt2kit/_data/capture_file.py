"""The safetensors file that `pt2 capture -o` writes. docs/formats.md describes it."""

import json
import os

import msgspec

from pt2kit._archive.safetensors_file import read_metadata
from pt2kit._data.tensor_files import read_tensors, write_tensors
from pt2kit._errors import InputError
from pt2kit._runtime.probes.capture import Trace, made_on

FORMAT = "pt2kit.capture"
VERSION = 1
GRADIENT_PREFIX = "grad/"


def write_capture(path: str | os.PathLike[str], trace: Trace) -> int:
    """Returns how many tensors were saved."""
    tensors = dict(trace.activations)
    tensors |= {GRADIENT_PREFIX + a: g for a, g in trace.gradients.items() if g is not None}
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "order": json.dumps(list(trace.activations)),
        "ambiguous": json.dumps(trace.ambiguous),
    }
    if inputs := made_on(trace):
        metadata["inputs"] = inputs
    write_tensors(path, tensors, metadata)
    return len(tensors)


def is_own_capture(path: str) -> bool:
    return os.path.isfile(path) and read_metadata(path).get("format") == FORMAT


def guessed_in(path: str | os.PathLike[str]) -> list[str]:
    """The addresses whose tensor had to be guessed."""
    try:
        return msgspec.json.decode(read_metadata(path).get("ambiguous", "[]"), type=list[str])
    except msgspec.DecodeError:
        return []  # Another writer means something else by it.


def read_capture(
    path: str | os.PathLike[str],
) -> tuple[dict[str, object], dict[str, object], str | None]:
    """Activations in order of execution, gradients, and the inputs' fingerprint.

    Any safetensors file that is keyed by address will do, so another runtime can write one.
    """
    tensors = read_tensors(path)
    metadata = read_metadata(path)
    if metadata.get("format") == FORMAT and metadata.get("version") != str(VERSION):
        raise InputError(f"a newer pt2kit wrote {os.fspath(path)!r}", "Upgrade pt2kit.")
    try:
        order = msgspec.json.decode(metadata.get("order", "[]"), type=list[str])
    except msgspec.DecodeError:
        if metadata.get("format") == FORMAT:
            raise InputError(f"the capture {os.fspath(path)!r} is damaged in its header") from None
        order = []  # Another writer means something else by it.
    gradients = {
        k.removeprefix(GRADIENT_PREFIX): v
        for k, v in tensors.items()
        if k.startswith(GRADIENT_PREFIX)
    }
    names = (
        name
        for name in (*order, *tensors)
        if name in tensors and not name.startswith(GRADIENT_PREFIX)
    )
    return {name: tensors[name] for name in names}, gradients, metadata.get("inputs")
