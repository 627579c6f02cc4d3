"""The built-in back ends: what each needs, and the file that it makes. This imports no torch."""

import importlib.util
import os
import zipfile
from pathlib import Path
from urllib.parse import quote

from msgspec import Struct

from pt2kit._errors import InputError, did_you_mean


class BuiltIn(Struct, frozen=True, kw_only=True):
    """`adapter` is its module in `adapters`, and `packages` are those that it imports."""

    name: str
    adapter: str
    suffix: str
    packages: tuple[str, ...] = ()
    is_cpu_only: bool = True
    needs_upper_bounds: bool = False  # It plans its memory ahead, for the largest sizes.


_ALL = (
    BuiltIn(
        name="onnxruntime",
        adapter="onnx_runtime",
        suffix=".onnx",
        packages=("onnx", "onnxruntime", "onnxscript"),
    ),
    BuiltIn(name="openvino", adapter="open_vino", suffix=".xml", packages=("openvino",)),
    BuiltIn(
        name="executorch",
        adapter="portable",
        suffix=".pte",
        packages=("executorch",),
        needs_upper_bounds=True,
    ),
    BuiltIn(
        name="xnnpack",
        adapter="xnnpack",
        suffix=".pte",
        packages=("executorch",),
        needs_upper_bounds=True,
    ),
    BuiltIn(name="aoti", adapter="aoti", suffix=".pt2", is_cpu_only=False),
)
BUILT_IN = {backend.name: backend for backend in _ALL}
_RUNTIME_BY_SUFFIX = {".onnx": "onnxruntime", ".xml": "openvino", ".pte": "executorch"}


def built_in(name: str) -> BuiltIn:
    """The back end of that name. Raises if there is none, or if it isn't installed."""
    if name not in BUILT_IN:
        raise InputError(
            f"there is no back end {name!r}",
            f"{did_you_mean(name, BUILT_IN)}Give {', '.join(BUILT_IN)}, or script.py:func.",
        )
    backend = BUILT_IN[name]
    for package in backend.packages:
        if importlib.util.find_spec(package) is None:
            raise InputError(
                f"the back end {name!r} needs the package {package}, which isn't installed",
                install_hint(name),
            )
    return backend


def built_in_or_none(backend: object) -> BuiltIn | None:
    """As `built_in`, but None for the user's own: a function, or `script.py:func`."""
    return built_in(backend) if isinstance(backend, str) and ":" not in backend else None


def install_hint(name: str) -> str:
    return f"Install it with: pip install 'pt2kit[{name}]'"


def runtime_for(source: object) -> str | None:
    """The back end that runs this file, if it is the path of a finished artefact."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source)
    if runtime := _RUNTIME_BY_SUFFIX.get(path.suffix.lower()):
        return runtime
    return "aoti" if _is_compiled_package(path) else None


def is_delivered(source: object) -> bool:
    """Whether it is the path of an artefact that `run` takes. That leaves out native code."""
    return (
        isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in _RUNTIME_BY_SUFFIX
    )


def companion_path(path: Path, program: str) -> Path:
    """Where another program of the same archive goes: `model.encoder.onnx` beside `model.onnx`."""
    return path.with_name(f"{path.stem}.{quote(program, safe='')}{path.suffix}")


def _is_compiled_package(path: Path) -> bool:
    """An AOTInductor package is a .pt2 too, with a library in place of a graph."""
    if not path.is_file():
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            members = [name.partition("/")[2] for name in archive.namelist()]
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return False  # Our own reader will say what is wrong with it.
    has_graph = any(name.startswith("models/") and name.endswith(".json") for name in members)
    return not has_graph and any(name.startswith("data/aotinductor/") for name in members)
