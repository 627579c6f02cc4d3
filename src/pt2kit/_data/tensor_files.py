"""Tensors to and from the files that people keep them in."""

import json
import os
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import safetensors

from pt2kit._archive.atomic import replacing
from pt2kit._archive.pickles import Record
from pt2kit._archive.safetensors_file import read_metadata, read_weights, write_weights
from pt2kit._archive.source import Source
from pt2kit._archive.torch_save import LEGACY_MAGIC, SavedFile
from pt2kit._errors import DamageError, Error, InputError, first_line, unsupported
from pt2kit._ir.spec import Spec, contiguous_strides
from pt2kit._ir.weights import BytesStorage, Weight

if TYPE_CHECKING:
    import torch

    from pt2kit._runtime.probes.capture import Trace


SUFFIXES = (".safetensors", ".npz", ".npy", ".pt", ".pth", ".json")
_MOST_ITEMS = 100_000
_UNREADABLE = (OSError, ValueError, EOFError, RecursionError, zipfile.BadZipFile)


def read_tensors(path: str | os.PathLike[str], *, as_arrays: bool = False) -> Any:
    """A tensor, or a tuple or dict of them. JSON is given as it is, for `as_tensor`.

    With `as_arrays` they are NumPy arrays, and torch isn't imported.
    """
    file = Path(path)
    suffix = file.suffix.lower()
    if not file.is_file():
        raise InputError(f"the file {str(file)!r} doesn't exist", "Check the path.")
    try:
        if suffix == ".safetensors" and as_arrays:
            return {name: weight.numpy() for name, weight in read_weights(file).items()}
        if suffix == ".safetensors":
            return _from_safetensors(file)
        if suffix in (".npy", ".npz"):
            return _from_numpy_file(np.load(file, allow_pickle=False), as_arrays)
        if suffix in (".pt", ".pth"):
            saved = SavedFile(Source(file))
            if saved.value == LEGACY_MAGIC:
                raise unsupported("the legacy format of torch.save", "Load it and save it again.")
            return _from_saved(
                saved, saved.value, [_MOST_ITEMS], Weight.numpy if as_arrays else _tensor
            )
        if suffix == ".json":
            return parse_json(file.read_bytes())
    except DamageError as error:
        raise InputError(f"can't read {str(file)!r}: {error.detail}", "Save it again.") from None
    except Error as error:
        raise InputError(f"can't read {str(file)!r}: {error.message}", error.hint) from None
    except (*_UNREADABLE, safetensors.SafetensorError) as error:
        raise InputError(f"can't read {str(file)!r}: {first_line(error)}") from None
    raise InputError(f"can't tell the format of {str(file)!r}", f"Use {', '.join(SUFFIXES)}.")


def parse_json(data: bytes | str) -> object:
    """JSON in any Unicode encoding, with or without a byte-order mark."""

    def once(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if len(fields := dict(pairs)) != len(pairs):
            raise ValueError("an object gives one name twice")
        return fields

    return json.loads(data, object_pairs_hook=once)


def _from_safetensors(file: Path) -> Mapping[str, object]:
    import safetensors.torch

    try:
        return safetensors.torch.load_file(file)
    except safetensors.SafetensorError:
        # The library refuses metadata that isn't text, and a path that isn't UTF-8.
        return {name: _tensor(weight) for name, weight in read_weights(file).items()}


def _tensor(weight: Weight) -> object:
    from pt2kit._runtime.tensors import copy_of

    return copy_of(weight)


def _from_numpy_file(loaded: np.ndarray | np.lib.npyio.NpzFile, as_arrays: bool) -> object:
    if not isinstance(loaded, np.ndarray):
        with loaded:
            return {name: _from_numpy_file(np.asarray(loaded[name]), as_arrays) for name in loaded}
    if as_arrays:
        return loaded.astype(loaded.dtype.newbyteorder("="), copy=False)
    from pt2kit._runtime.tensors import from_numpy

    return from_numpy(loaded)


def _from_saved(
    saved: SavedFile, value: object, budget: list[int], read: Callable[[Weight], object]
) -> object:
    budget[0] -= 1
    if budget[0] < 0:
        raise ValueError("it holds too many items")
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list | tuple):
        return tuple(_from_saved(saved, item, budget, read) for item in value)
    if isinstance(value, Record) and value.maker in ("builtins.dict", "collections.OrderedDict"):
        return {key: _from_saved(saved, item, budget, read) for key, item in value.fields().items()}
    weight = saved.weight(value, "input")
    if not weight.is_plain or not weight.has_data:
        raise saved.refusal("it holds something other than tensors")
    return read(weight)


def write_tensors(
    path: str | os.PathLike[str],
    tensors: Mapping[str, object],
    metadata: dict[str, str] | None = None,
) -> None:
    """Save as safetensors, which takes only dense tensors."""
    weights = {name: _as_weight(name, value) for name, value in tensors.items()}
    with replacing(path) as partial, partial.open("wb") as file:
        write_weights(file, weights, metadata)


def _as_weight(name: str, value: object) -> Weight:
    if isinstance(value, np.ndarray):
        spec = Spec(value.shape, value.dtype.name, contiguous_strides(value.shape))
        return Weight(spec, BytesStorage(value.tobytes()))
    import torch

    from pt2kit._runtime.tensors import weight_of

    tensor = torch.as_tensor(value).detach()
    if tensor.is_meta:
        raise InputError(f"can't save {name!r}: a tensor on the meta device has no values")
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return weight_of(tensor.cpu().resolve_conj().resolve_neg().contiguous())


# A capture file is the safetensors file that `pt2 capture -o` writes. docs/formats.md describes it.

_CAPTURE_FORMAT = "pt2kit.capture"
_CAPTURE_VERSION = 1
GRADIENT_PREFIX = "grad/"


def write_capture(path: str | os.PathLike[str], trace: "Trace") -> int:
    """Returns how many tensors were saved."""
    from pt2kit._runtime.probes.capture import made_on

    tensors = dict(trace.activations)
    tensors |= {GRADIENT_PREFIX + a: g for a, g in trace.gradients.items() if g is not None}
    metadata = {
        "format": _CAPTURE_FORMAT,
        "version": str(_CAPTURE_VERSION),
        "order": json.dumps(list(trace.activations)),
        "ambiguous": json.dumps(trace.ambiguous),
    }
    if inputs := made_on(trace):
        metadata["inputs"] = inputs
    write_tensors(path, tensors, metadata)
    return len(tensors)


def is_own_capture(path: str) -> bool:
    return os.path.isfile(path) and read_metadata(path).get("format") == _CAPTURE_FORMAT


def guessed_in(path: str | os.PathLike[str]) -> list[str]:
    """The addresses whose tensor had to be guessed."""
    try:
        return msgspec.json.decode(read_metadata(path).get("ambiguous", "[]"), type=list[str])
    except msgspec.DecodeError:
        return []  # Another writer means something else by it.


def read_capture(
    path: str | os.PathLike[str],
) -> tuple[dict[str, "torch.Tensor"], dict[str, "torch.Tensor"], str | None]:
    """Activations in order of execution, gradients, and the inputs' fingerprint.

    Any safetensors file that is keyed by address will do, so another runtime can write one.
    """
    tensors = read_tensors(path)
    metadata = read_metadata(path)
    if metadata.get("format") == _CAPTURE_FORMAT and metadata.get("version") != str(
        _CAPTURE_VERSION
    ):
        raise InputError(f"a newer pt2kit wrote {os.fspath(path)!r}", "Upgrade pt2kit.")
    try:
        order = msgspec.json.decode(metadata.get("order", "[]"), type=list[str])
    except msgspec.DecodeError:
        if metadata.get("format") == _CAPTURE_FORMAT:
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
