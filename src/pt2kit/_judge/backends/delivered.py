"""Opens a delivered .onnx, .pte or .xml in this process, as programs that can be run."""

import dataclasses
import os
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from pt2kit._archive.manifest import DESCRIPTION
from pt2kit._errors import Error, InputError, NotFoundError, RunError, first_line, listing
from pt2kit._ir.program import Program, signature_only
from pt2kit._judge.backends.catalog import companion_path, install_hint, runtime_for
from pt2kit._judge.backends.failure import messages_of, refusal
from pt2kit._judge.backends.sessions import Feed, RuntimeSession
from pt2kit._judge.backends.telemetry import silent_imports
from pt2kit._notices import quiet_logs
from pt2kit._runtime.artefact import (
    SIGNATURE,
    Artefact,
    Call,
    StoredSignature,
    program_of,
    read_signature,
)
from pt2kit._torch.provenance import our_imports


def open_artefacts(
    source: str | os.PathLike[str], *, only: str | None = None, threads: int | None = None
) -> dict[str, Program]:
    """The file's program, and those that it names, which lie beside it. `only` picks one."""
    path = Path(source)
    opener = _remembered if threads is None else partial(_opened, threads=threads)
    main = opener(path)
    others = main.stored.others if main.stored else ()
    if only is not None and only not in (main.name, *others):
        raise NotFoundError(
            f"there is no program {only!r}", f"Choose from {listing([main.name, *others])}."
        )
    programs: dict[str, Program] = {main.name: main} if only in (None, main.name) else {}
    for name in (other for other in others if only in (None, other)):
        if not os.path.isfile(beside := companion_path(path, name)):
            raise InputError(
                f"{str(path)!r} needs its program {name!r}, but {str(beside)!r} doesn't exist",
                "Keep the files that `pt2 lower` wrote together, and rename them alike.",
            )
        programs[name] = opener(beside)
    return programs


def _remembered(path: Path) -> Artefact:
    """Loading takes far longer than a run, so the last two files stay loaded until they change."""
    if not path.is_file():
        raise InputError(f"the file {str(path)!r} doesn't exist", "Check the path.")
    # Its weights may be in a second file.
    files = (path, path.with_suffix(".bin"), path.with_name(f"{path.name}.data"))
    states = (file.stat() for file in files if file.exists())
    version = tuple((own.st_ino, own.st_size, own.st_ctime_ns) for own in states)
    return _opened_once(path.absolute(), version, os.getpid())


@lru_cache(maxsize=2)
def _opened_once(path: Path, *_: object) -> Artefact:
    threads = os.environ.get("OMP_NUM_THREADS", "")
    return _opened(path, int(threads) if threads.isdecimal() else 0)


def _opened(path: Path, threads: int) -> Artefact:
    runtime = str(runtime_for(path))
    kind = _session_class(runtime)
    try:
        session = kind(path, threads)
        signature, description = session.metadata(SIGNATURE), session.metadata(DESCRIPTION)
    except Exception as error:  # A runtime has errors of its own.
        raise InputError(
            f"{runtime} can't load {str(path)!r}: {refusal('load', messages_of(error)).reason}",
            "Check that the file is whole, and that any file of weights is beside it.",
        ) from error
    stored = read_signature(signature) if signature else None
    if stored:
        program = program_of(stored, description)
    else:
        program = signature_only(session.inputs, session.outputs)
    # A .pte keeps what the program writes to its buffers, and nothing says so in a foreign one.
    keeps_state = runtime == "executorch" and (stored is None or stored.has_state)

    def fresh() -> RuntimeSession:
        return kind(path, threads) if keeps_state else session

    return Artefact(
        **{field.name: getattr(program, field.name) for field in dataclasses.fields(program)},
        stored=stored,
        run=lambda leaves: _call_of(fresh(), program, stored, runtime)(leaves),
        steps=lambda: _call_of(fresh().steps(), program, stored, runtime),
    )


def _session_class(runtime: str) -> type[RuntimeSession]:
    try:
        with silent_imports(), quiet_logs(), our_imports():
            if runtime == "onnxruntime":
                from pt2kit._judge.backends.sessions.onnx_runtime import OnnxSession

                return OnnxSession
            if runtime == "openvino":
                from pt2kit._judge.backends.sessions.open_vino import OpenVinoSession

                return OpenVinoSession
            from pt2kit._judge.backends.sessions.portable import ExecuTorchSession

            return ExecuTorchSession
    except (ImportError, OSError) as error:
        raise InputError(
            f"the runtime {runtime!r} can't be imported: {first_line(error)}", install_hint(runtime)
        ) from error


def _call_of(
    run: Callable[[Feed], list[Any]], program: Program, stored: StoredSignature | None, runtime: str
) -> Call:
    """The file leaves out the inputs and outputs that export fixed, and these put them back."""
    fixed = {own.name for own in stored.inputs if own.is_fixed} if stored else set()
    count = sum(not own.is_fixed for own in stored.outputs) if stored else len(program.user_outputs)

    def call(leaves: list[Any]) -> list[Any]:
        given = zip(program.user_inputs, leaves, strict=True)
        try:
            results = run({name: value for name, value in given if name not in fixed})
        except Error:
            raise
        except Exception as error:
            reason = refusal("run", messages_of(error)).reason
            raise RunError(f"{runtime} failed with {reason}") from error
        if len(results) != count:
            raise RunError(f"the artefact gave {len(results)} outputs, but declares {count}")
        if stored is None:
            return results
        computed = iter(results)
        return [
            own.value if own.is_fixed else _as_declared(next(computed), own.kind, own.dtype)
            for own in stored.outputs
        ]

    return call


def _as_declared(value: Any, kind: str, dtype: str) -> object:
    """A runtime may give a number as an array, and a complex number as two reals."""
    if not isinstance(value, np.ndarray):
        return value
    if kind != "tensor" and value.size == 1:
        return value.item()
    if "complex" in dtype and value.dtype.kind == "f" and value.shape[-1:] == (2,):
        return value[..., 0] + 1j * value[..., 1]
    return value
