"""pt2kit.lower"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import structs

from pt2kit._api.program_set import Loadables, programs_in, taker
from pt2kit._archive.atomic import check_writable, refuse_overwriting
from pt2kit._archive.source import DeviceLike
from pt2kit._data.datasets.files import Dataset, DatasetLike
from pt2kit._deliver.lower import Request, lowered
from pt2kit._errors import InputError
from pt2kit._ir.program import Program
from pt2kit._ir.weights import GRADIENT_ROLES
from pt2kit._judge.backend_faults.trial import BackendQuestion
from pt2kit._judge.backends.backend import (
    DEFAULT_SEARCH_TIME,
    DEFAULT_TIMEOUT,
    Backend,
    BackendLike,
)
from pt2kit._judge.backends.catalog import BuiltIn, built_in_or_none
from pt2kit._judge.policy import Criteria
from pt2kit._judge.trial_sets import Data
from pt2kit._notices import Progress, progress_to
from pt2kit._report.results.comparison import Comparison
from pt2kit._report.results.lowering import LowerReport
from pt2kit._runtime.containers import Inputs
from pt2kit._runtime.tensors import choose_device

PathLike = str | os.PathLike[str]


def lower(
    program: Loadables,
    backend: BackendLike,
    args: object = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    out: PathLike | None = None,
    fix: bool = False,
    force: bool = False,
    dataset: DatasetLike | None = None,
    labels: str | int | None = None,
    batch_size: int | None = None,
    processor: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    min_sqnr: float | None = None,
    min_agreement: float | None = None,
    max_kl: float | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    search_time: float = DEFAULT_SEARCH_TIME,
    imports: Sequence[str] = (),
    device: DeviceLike = None,
    trust: bool = False,
    progress: Progress | None = None,
    on_verdict: Callable[[Comparison], None] | None = None,
) -> LowerReport:
    """Convert a program for a back end, check the artefact, and find every operator that fails.

    Args:
        program: Anything that `load` takes, or programs by name. All of an archive's are lowered.
        backend: "onnxruntime", "openvino", "executorch", "xnnpack" or "aoti"; "script.py:func";
            or a function from an `ExportedProgram` to a callable. Only that last runs in this
            process.
        args: The inputs, as for `run`. By default, the archive's samples, or else seeded ones.
            More are made up from them, as for `compare`.
        kwargs: The keyword inputs.
        out: Where to write the artefact, if that very file passes. An archive's other programs go
            beside it, as `model.encoder.onnx` does beside `model.onnx`.
        fix: Put an equivalent form in the place of each faulty node, where one passes.
        force: Write `out` even if it has findings.
        dataset: The inputs to check, from any source that `record` takes.
        labels: As for `compare`.
        batch_size: The dataset's samples in one batch.
        processor: `hf:ID` or a folder, whose processor reads the dataset's text and images.
        rtol: The relative tolerance, as for `compare`.
        atol: The absolute tolerance.
        min_sqnr: Judge by the signal-to-noise ratio, in decibels.
        min_agreement: As for `compare`.
        max_kl: As for `compare`.
        timeout: The seconds that one conversion or run may take before it counts as a crash.
        search_time: The seconds after which the search reports what it has found by then.
        imports: Modules or scripts that the worker needs, such as those with custom operators.
        device: Where the program runs, and "aoti" or a function too. The others use the CPU.
        trust: Allow weights that need real unpickling.
        progress: As for `compare`.
        on_verdict: Gets the judge's verdict as soon as it is known, before any search.

    Returns:
        A `LowerReport`. A refusal, a crash and a wrong result are all among its `findings`.

    Raises:
        InputError: If the back end is unknown, not installed or fails on any program; or if the
            inputs or `out` don't fit.
        RunError: If pt2kit can't run the program itself.

    Example:
        report = pt2kit.lower("model.pt2", "onnxruntime", out="model.onnx", fix=True)
        for finding in report.findings:
            print(finding.kind, finding.module, finding.operator, finding.message)
    """
    built_in = built_in_or_none(backend)
    programs = programs_in(program, trust)
    main = next(iter(programs.values()))
    if any(b.role in GRADIENT_ROLES for own in programs.values() for b in own.output_bindings):
        raise InputError(
            "this program has a backward pass, which pt2kit can't check in an artefact",
            "Export the model's forward pass alone.",
        )
    if out is not None:
        _check_out(Path(out), built_in, main)
    elif force:
        raise InputError("there is no file to force", "Give one with -o (out=).")
    data = Data.of(
        _rereadable(dataset) if fix else dataset,
        labels=labels,
        batch_size=batch_size,
        processor=processor,
    )
    criteria = Criteria(
        rtol=rtol, atol=atol, min_sqnr=min_sqnr, min_agreement=min_agreement, max_kl=max_kl
    )
    inputs = Inputs(args, kwargs)
    fed, questions = taker(programs, inputs), {}
    for name, own in programs.items():
        asked = criteria if own is main else criteria.without_scores()
        question = BackendQuestion(criteria=asked, search_time=search_time)
        if name == fed:
            question = structs.replace(question, call=inputs, data=data)
        questions[name] = own, question
    request = Request(
        out=None if out is None else Path(out),
        fix=fix,
        force=force,
        on_verdict=on_verdict or (lambda _: None),
    )
    place = str(choose_device(main, device))
    opened = Backend(backend, imports=imports, timeout=timeout, device=place)
    with opened, progress_to(progress):
        return lowered(opened, questions, request)


def _rereadable(source: object) -> object:
    """Each fixed artefact must see all of the dataset again."""
    if isinstance(source, Dataset):
        return structs.replace(source, source=_rereadable(source.source))
    return list(source) if isinstance(source, Iterator) else source


def _check_out(out: Path, built_in: BuiltIn | None, program: Program) -> None:
    if built_in is None:
        raise InputError(
            "only a built-in back end makes a file that pt2kit can write",
            "Leave out -o (out=), and have your function save what it makes.",
        )
    if out.suffix != built_in.suffix:
        raise InputError(
            f"{built_in.name} makes a {built_in.suffix} file, so it can't be {os.fspath(out)!r}",
            f"Name it {out.stem or 'model'}{built_in.suffix}.",
        )
    if not out.absolute().parent.is_dir():
        raise InputError(
            f"can't write {os.fspath(out)!r}: its folder doesn't exist", "Create it first."
        )
    if out.is_dir():
        raise InputError(f"can't write {os.fspath(out)!r}: it is a folder", "Name a file.")
    refuse_overwriting(out, program.origin.path)
    check_writable(out)
