"""pt2kit.compare"""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeAlias, Union

import torch
from msgspec import Struct, structs

from pt2kit._api.program_set import programs_in, taker
from pt2kit._archive.source import DeviceLike, Loadable
from pt2kit._data.datasets.files import DatasetLike
from pt2kit._data.tensor_files import guessed_in, read_capture
from pt2kit._errors import InputError, UnsafeError, listing
from pt2kit._ir.program import Program
from pt2kit._judge import verdict
from pt2kit._judge.backend_faults.diagnosis import backend_comparison
from pt2kit._judge.backend_faults.trial import BackendQuestion, Trials
from pt2kit._judge.backends.backend import (
    DEFAULT_SEARCH_TIME,
    DEFAULT_TIMEOUT,
    Backend,
    BackendLike,
)
from pt2kit._judge.backends.catalog import companion_path, runtime_for
from pt2kit._judge.culprits.artefacts import located_in_artefact
from pt2kit._judge.culprits.search import located, with_gradients
from pt2kit._judge.culprits.sensitivity import with_sensitivity
from pt2kit._judge.judge import Judge
from pt2kit._judge.outputs import named_leaves
from pt2kit._judge.policy import Criteria
from pt2kit._judge.sides.compiled import ArtefactSide
from pt2kit._judge.sides.eager import EagerSide
from pt2kit._judge.sides.program import ProgramSide
from pt2kit._judge.sides.protocol import Side
from pt2kit._judge.sides.saved import SavedSide, minding_saved_inputs
from pt2kit._judge.trial_sets import Data, dataset_trials, steps_set, trial_set
from pt2kit._notices import Progress, progress_to
from pt2kit._report.results.comparison import Comparison, Discrepancy
from pt2kit._runtime.containers import SAMPLES, Inputs, calls_of
from pt2kit._runtime.probes.capture import Trace, made_on
from pt2kit._runtime.tensors import choose_device

Comparable: TypeAlias = Union[Loadable, Mapping[str, Program], torch.nn.Module, Trace]  # noqa: UP007


def compare(
    reference: Comparable,
    candidate: Comparable | None = None,
    args: object = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    steps: Sequence[object] | None = None,
    backend: str | Callable[[Any], Callable[..., Any]] | None = None,
    grad_of: Callable[[Any], torch.Tensor] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    min_sqnr: float | None = None,
    dataset: DatasetLike | None = None,
    labels: str | int | None = None,
    min_agreement: float | None = None,
    max_kl: float | None = None,
    batch_size: int | None = None,
    processor: str | None = None,
    progress: Progress | None = None,
    outputs_only: bool = False,
    other_sizes: bool = True,
    sensitivity: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    search_time: float = DEFAULT_SEARCH_TIME,
    on_verdict: Callable[[Comparison], None] | None = None,
    imports: Sequence[str] = (),
    device: DeviceLike = None,
    trust: bool = False,
) -> Comparison:
    """Say whether two versions of a model agree, and if not, which module goes wrong first.

    Args:
        reference: An `nn.Module`, a `Trace`, the path of a capture file, or what `load` takes.
            Or a finished artefact's path: an .onnx, a .pte, OpenVINO's .xml or an AOTI package.
            All the programs of an archive are compared, each with the one of its name.
        candidate: The same, to be judged against the reference.
        args: Positional inputs. By default, the first archive's sample inputs.
        kwargs: Keyword inputs.
        steps: The inputs of several calls, between which state is carried.
        backend: In place of a candidate: a back end as `lower` takes it.
        grad_of: Maps the output to one number, whose gradients are compared too.
        rtol: The relative tolerance. By default it follows the dtype.
        atol: The absolute tolerance. By default it follows the size of each tensor's values.
        min_sqnr: Judge by signal-to-noise ratio, in decibels, instead.
        dataset: In place of inputs: any source that `record` takes.
        labels: The dataset's column or key with each sample's class, for each side's accuracy.
        min_agreement: The least share of rows that must have the same top class. Given without a
            tolerance, it alone decides.
        max_kl: The most that the mean KL divergence of the scores may be, in nats. Likewise.
        batch_size: The dataset's samples in one batch.
        processor: `hf:ID` or a folder, whose processor reads the dataset's text and images.
        progress: Is called as `progress(done, total, stage)`. `total` is None if it isn't known.
        outputs_only: Compare no modules, and name no culprit.
        other_sizes: Also compare the outputs on made-up inputs: at other sizes, on other values,
            down each branch, and on a second call.
        sensitivity: Also rank the layers by their effect on the outputs. It costs one backward
            pass, on the inputs or on the dataset's first batch.
        timeout: The seconds that a named back end may take for one conversion or run.
        search_time: The seconds after which the search in a back end gives what it has found.
        on_verdict: Gets the verdict on the outputs as soon as it is known, before any search.
        imports: Modules or scripts that its worker needs, such as those with custom operators.
        device: Where programs run.
        trust: Allow weights that need real unpickling, and an AOTI package's native code.

    Returns:
        The verdict, the figures of quality, the culprits, a row for each pair of tensors, and what
        wasn't covered. It is true only if the two agree.

    Raises:
        InputError: The options don't go together, or the reference can't take the inputs.
        RunError: The reference fails to run, or a back end can't convert it. That names the
            operator and the module.

    Example:
        >>> result = pt2kit.compare(model, "int8.pt2", dataset=images, min_agreement=0.99)
        >>> result.ok, result.agreement, result.worst_sample
    """
    if (candidate is None) == (backend is None):
        raise InputError("give either a candidate or a back end to compare with")
    criteria = Criteria(
        rtol=rtol, atol=atol, min_sqnr=min_sqnr, min_agreement=min_agreement, max_kl=max_kl
    )
    data = Data.of(dataset, labels=labels, batch_size=batch_size, processor=processor)
    if data and any(given is not None for given in (args, kwargs, steps, grad_of)):
        raise InputError("a dataset can't go with inputs, steps or gradients")
    if outputs_only and (grad_of or sensitivity):
        raise InputError("gradients and sensitivity need the modules, so not outputs_only")
    if backend is not None and (steps or grad_of or sensitivity):
        raise InputError("steps, gradients and sensitivity need a program or a model on both sides")
    calls = calls_of(Inputs(args, kwargs), steps)
    question = BackendQuestion(
        call=calls[0],
        data=data,
        criteria=criteria,
        makes_up=other_sizes,
        stops_early=False,
        skips_random=False,
        search_time=search_time,
    )
    with ExitStack() as stack, progress_to(progress):
        job = _Job(
            question=question,
            steps=calls if steps else None,
            backend=backend,
            grad_of=grad_of,
            outputs_only=outputs_only,
            sensitivity=sensitivity,
            on_verdict=on_verdict or (lambda _: None),
            device=device,
            runs_native_code=trust,
            open=lambda name, place: stack.enter_context(
                Backend(name, imports=imports, timeout=timeout, device=place)
            ),
        )
        result = _every_program(_opened(reference, trust), _opened(candidate, trust), job)
    other = backend if isinstance(backend, str) else _name_of(candidate)
    return structs.replace(result, sides=(_name_of(reference), other))


def _name_of(side: object) -> str:
    if isinstance(side, str | os.PathLike):
        return Path(side).name
    if isinstance(side, Program) and side.origin.path:  # It may have been edited since.
        return f"a program from {Path(side.origin.path).name}"
    return type(side).__name__ if isinstance(side, torch.nn.Module) else ""


class _Job(Struct, frozen=True, kw_only=True):
    """`open` starts a back end on a device, and it is closed when the comparison ends."""

    question: BackendQuestion
    steps: list[Inputs] | None
    backend: BackendLike | None
    grad_of: Callable[[Any], torch.Tensor] | None
    outputs_only: bool
    sensitivity: bool
    on_verdict: Callable[[Comparison], None]
    device: DeviceLike
    runs_native_code: bool
    open: Callable[[BackendLike, str], Backend]


def _opened(source: Any, trust: bool) -> object:
    """An archive as its programs by name, and any other side as it is."""
    is_other = source is None or isinstance(source, torch.nn.Module | Trace)
    if is_other or is_capture_file(source) or runtime_for(source):
        return source
    return programs_in(source, trust)


def _every_program(reference: object, candidate: object, job: _Job) -> Comparison:
    """The first comparison that fails, or else the main program's, with the others in it."""
    archives = [side for side in (reference, candidate) if isinstance(side, dict)]
    if all(len(programs) == 1 for programs in archives):
        return _one_pair(_program(reference, None), _program(candidate, None), job)
    names = list(dict.fromkeys(name for programs in archives for name in programs))
    fed, results, left_out = taker(archives[0], job.question.call), [], []
    for name in names:
        pair = [_program(side, name, is_main=name == names[0]) for side in (reference, candidate)]
        if all(side is not None for side in pair[: 1 if job.backend else 2]):
            result = _one_pair(pair[0], pair[1], _for_program(job, name == fed, name == names[0]))
        elif len(archives) == 2 or any(map(runtime_for, (reference, candidate))):
            detail = (
                "is only in the candidate" if pair[0] is None else "is missing from the candidate"
            )
            missing = Discrepancy(kind="mismatch", address=name, detail=detail)
            result = verdict.failed(Comparison(ok=False), missing)
        else:  # A model or a trace stands for one program only.
            left_out.append(name)
            continue
        results.append(structs.replace(result, program=name))
    first, *others = sorted(results, key=bool)
    gaps = [f"the program {listing(left_out)}"] if left_out else []
    return structs.replace(first, others=tuple(others), uncovered=(*first.uncovered, *gaps))


def _program(side: Any, name: str | None, *, is_main: bool = True) -> Any:
    """A side's counterpart of the program of that name, or of its only one. None if it has none."""
    if isinstance(side, dict):
        return next(iter(side.values())) if name is None else side.get(name)
    if is_main or name is None:
        return side
    beside = companion_path(Path(side), name) if runtime_for(side) else None
    return beside if beside and beside.is_file() else None


def _for_program(job: _Job, is_fed: bool, is_main: bool) -> _Job:
    question = job.question
    if not is_main:
        question = structs.replace(question, criteria=question.criteria.without_scores())
        job = structs.replace(job, grad_of=None)
    if not is_fed:
        question = structs.replace(question, call=SAMPLES, data=None)
        job = structs.replace(job, steps=None)
    return structs.replace(job, question=question)


def _one_pair(reference: object, candidate: object, job: _Job) -> Comparison:
    question = job.question
    if job.backend is not None:
        if not isinstance(reference, Program):
            raise InputError("a back end is compared with a program")
        opened = job.open(job.backend, str(choose_device(reference, job.device)))
        return backend_comparison(
            Trials(opened, reference, question),
            reference,
            searches=not job.outputs_only,
            on_verdict=job.on_verdict,
        )
    sides = _sides([reference, candidate], job)
    has_artefact = any(side.engine == "runtime" for side in sides)
    if has_artefact and job.grad_of:
        raise InputError("a finished artefact has no gradients to compare")
    if job.steps and len(job.steps) > 1 and not all(side.can_run for side in sides):
        raise InputError("steps need a program or a model on both sides")
    looks_inside = not (job.outputs_only or has_artefact)
    judge = Judge(sides[0], sides[1], question.criteria, looks_inside=looks_inside)
    if job.steps:
        trials = steps_set(judge, job.steps)
    else:
        data = dataset_trials(judge, question.data) if question.data else None
        trials = trial_set(judge, question.call, data=data, makes_up=question.makes_up)
    first = trials.first

    result = judge.verdict(trials)
    if result.ok or result.discrepancies:  # If only a module differs, the search has to decide.
        job.on_verdict(result)
    if not job.outputs_only:
        result = located_in_artefact(judge, result) if has_artefact else located(judge, result)
    if job.grad_of:
        result = with_gradients(result, judge, first.calls[0], job.grad_of)
    result = minding_saved_inputs(result, judge, first.calls[0])
    return with_sensitivity(result, judge, first.calls[0]) if job.sensitivity else result


def _sides(sources: list[Any], job: _Job) -> list[Side]:
    """An artefact comes last, since a program on the other side says how it takes its inputs."""
    runtimes = [runtime_for(source) for source in sources]
    sides = {
        position: _side(source, job.device)
        for position, source in enumerate(sources)
        if runtimes[position] is None
    }
    like = next((side for side in sides.values() if isinstance(side, ProgramSide)), None)
    for position, runtime in enumerate(runtimes):
        if runtime is not None:
            path = _artefact_path(sources[position], runtime, job.runs_native_code)
            place = str(like.options.device if like else job.device or "cpu")
            sides[position] = artefact = ArtefactSide(path, job.open(runtime, place), like)
            if all(runtimes):
                artefact.use_own_signature()
    return [sides[position] for position in range(len(sources))]


def _artefact_path(source: str | os.PathLike[str], runtime: str, trust: bool) -> Path:
    if not os.path.isfile(source):
        raise InputError(f"the file {os.fspath(source)!r} doesn't exist", "Check the path.")
    if runtime == "aoti" and not trust:
        raise UnsafeError(
            f"{os.fspath(source)!r} is an AOTInductor package, which holds native code",
            "If you trust the file's author, pass trust=True (--trust).",
        )
    return Path(source).absolute()


def is_capture_file(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".safetensors"


def _side(source: Any, device: DeviceLike) -> Side:
    if isinstance(source, torch.nn.Module):
        return EagerSide(source)
    if isinstance(source, Trace):
        outputs = None if source.output is None else named_leaves(source.output)
        return SavedSide(
            source.activations,
            source.gradients,
            outputs=outputs,
            inputs=made_on(source),
            guessed=source.ambiguous,
        )
    if is_capture_file(source):
        tensors, gradients, inputs = read_capture(source)
        name, guessed = repr(os.fspath(source)), guessed_in(source)
        return SavedSide(tensors, gradients, inputs=inputs, name=name, guessed=guessed)
    return ProgramSide(source, device)
