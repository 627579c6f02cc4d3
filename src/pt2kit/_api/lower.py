"""pt2kit.lower"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from pt2kit._api.load import load
from pt2kit._archive.atomic import check_writable, is_same_file
from pt2kit._backends.backend import DEFAULT_TIMEOUT, Backend, BackendLike
from pt2kit._backends.catalog import BuiltIn, built_in_or_none
from pt2kit._bridge.sources import Loadable
from pt2kit._dataset.batches import batches_of, open_feed
from pt2kit._dataset.files import Dataset
from pt2kit._dataset.preparing import Preparation
from pt2kit._dataset.rows import Batching
from pt2kit._errors import InputError
from pt2kit._inputs.seeded import seeded_inputs
from pt2kit._ir.program import Program
from pt2kit._ir.weights import GRADIENT_ROLES
from pt2kit._lower.cases import TrialInputs
from pt2kit._lower.lowering import Lowering, Request
from pt2kit._lower.trial import Trials
from pt2kit._notices import notify
from pt2kit._observe.metrics import Tolerance
from pt2kit._results.lowering import LowerReport
from pt2kit._runtime.devices import DeviceLike, choose_device
from pt2kit._runtime.inputs import checked_inputs, flat_inputs, sample_inputs

PathLike = str | os.PathLike[str]


def lower(
    program: Loadable,
    backend: BackendLike,
    args: object = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    out: PathLike | None = None,
    fix: bool = False,
    force: bool = False,
    dataset: Dataset | None = None,
    batch_size: int | None = None,
    processor: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    min_sqnr: float | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    imports: Sequence[str] = (),
    device: DeviceLike = None,
    trust: bool = False,
    progress: Callable[[int, str], None] | None = None,
) -> LowerReport:
    """Convert a program for a back end, check the artefact, and find every operator that fails.

    Args:
        program: Anything that `load` takes.
        backend: "onnxruntime", "openvino", "executorch", "xnnpack" or "aoti"; "script.py:func";
            or a function from an `ExportedProgram` to a callable. Only that last runs in this
            process.
        args: The inputs, as for `run`. By default, the archive's samples, or else seeded ones.
            Dynamic sizes are also tried at other values.
        kwargs: The keyword inputs.
        out: Where to write the artefact, if that very file passes.
        fix: Put an equivalent form in the place of each faulty node, where one passes.
        force: Write `out` even if it has findings.
        dataset: More inputs to check, from any source that `record` takes.
        batch_size: The dataset's samples in one batch.
        processor: `hf:ID` or a folder, whose processor reads the dataset's text and images.
        rtol: The relative tolerance, as for `compare`.
        atol: The absolute tolerance.
        min_sqnr: Judge by the signal-to-noise ratio, in decibels.
        timeout: The seconds that one conversion or run may take before it counts as a crash.
        imports: Modules or scripts that the worker needs, such as those with custom operators.
        device: Where the program runs, and "aoti" or a function too. The others use the CPU.
        trust: Allow weights that need real unpickling.
        progress: Called with the number of conversions so far, and a phrase for what comes next.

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
    loaded = load(program, trust=trust)
    if any(binding.role in GRADIENT_ROLES for binding in loaded.output_bindings):
        raise InputError(
            "this program has a backward pass, which pt2kit can't check in an artefact",
            "Export the model's forward pass alone.",
        )
    if out is not None:
        _check_out(Path(out), built_in, loaded)
    elif force:
        raise InputError("there is no file to force", "Give one with -o (out=).")
    if dataset is None and (batch_size is not None or processor is not None):
        raise InputError("batch_size and processor need a dataset")
    tolerance = Tolerance(rtol, atol, min_sqnr)
    place = choose_device(loaded, device)
    if args is None and kwargs is None and sample_inputs(loaded) is None:
        given = TrialInputs("on seeded random inputs", seeded_inputs(loaded))
    else:
        given = TrialInputs("on the given inputs", flat_inputs(loaded, args, kwargs))
    samples = None
    if dataset is not None:
        samples = _batches(loaded, dataset, batch_size, processor, is_reread=fix)
    request = Request(
        given=TrialInputs(given.label, checked_inputs(loaded, given.leaves, place)),
        samples=samples,
        out=None if out is None else Path(out),
        fix=fix,
        force=force,
        progress=progress or (lambda *_: None),
    )
    with Backend(backend, imports=imports, timeout=timeout, device=str(place), trust=trust) as own:
        return Lowering(Trials(own, loaded, tolerance, trust), loaded, request).report()


def _batches(
    program: Program, source: Dataset, size: int | None, processor: str | None, *, is_reread: bool
) -> Callable[[], Iterator[TrialInputs]]:
    """The dataset as cases, afresh on each call."""
    if size is not None and (type(size) is not int or size < 1):
        raise InputError(f"batch_size must be a whole number from 1, not {size!r}")
    if is_reread and isinstance(source, Iterator):
        source = list(source)  # Each fixed artefact must see all of it again.
    batching, prepare = Batching(program), Preparation(program, processor)
    feeds = [open_feed(batching, source, notify, prepare)]  # A bad source fails before any work.

    def cases() -> Iterator[TrialInputs]:
        feed = feeds.pop() if feeds else open_feed(batching, source, notify, prepare)
        for rows in batches_of(feed, batching, size):
            first, last = rows.samples[0], rows.samples[-1]
            label = f"on sample {first}" if first == last else f"on samples {first} to {last}"
            yield TrialInputs(label, batching.filled(rows).inputs, samples=len(rows.samples))

    return cases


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
    if is_same_file(out, program.origin.path):
        raise InputError(f"the output {os.fspath(out)!r} is also the input", "Choose another path.")
    check_writable(out)
