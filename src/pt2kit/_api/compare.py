"""pt2kit.compare"""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeAlias, Union

import torch
from msgspec import Struct

from pt2kit._api.load import load
from pt2kit._backends.backend import DEFAULT_TIMEOUT, Backend, BackendLike
from pt2kit._backends.catalog import runtime_for
from pt2kit._bridge.sources import Loadable
from pt2kit._compare import verdict
from pt2kit._compare.artefacts import ArtefactJudge
from pt2kit._compare.backend_search import BackendJudge
from pt2kit._compare.dataset import DatasetJudge, Gate
from pt2kit._compare.judge import Judge
from pt2kit._compare.outputs import named_leaves
from pt2kit._compare.saved_inputs import minding_saved_inputs
from pt2kit._compare.sensitivity import with_sensitivity
from pt2kit._compare.sides.compiled import ArtefactSide
from pt2kit._compare.sides.eager import EagerSide
from pt2kit._compare.sides.program import ProgramSide
from pt2kit._compare.sides.protocol import Arguments, Side
from pt2kit._compare.sides.saved import SavedSide
from pt2kit._dataset.batches import batches_of, open_feed
from pt2kit._dataset.files import Dataset
from pt2kit._dataset.preparing import Preparation
from pt2kit._dataset.rows import Batching, Rows
from pt2kit._errors import InputError, UnsafeError
from pt2kit._inputs.capture_file import read_capture
from pt2kit._ir.program import Program
from pt2kit._lower.refusals import placing_failures
from pt2kit._notices import notify
from pt2kit._observe.metrics import Tolerance
from pt2kit._results.comparison import Comparison
from pt2kit._runtime.containers import unflatten
from pt2kit._runtime.devices import DeviceLike
from pt2kit._runtime.forms import calls_of, given_call
from pt2kit._runtime.inputs import flat_inputs
from pt2kit._runtime.trace import Trace, made_on

Comparable: TypeAlias = Union[Loadable, torch.nn.Module, Trace]  # noqa: UP007


def compare(
    reference: Comparable,
    candidate: Comparable | None = None,
    args: object = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    steps: Sequence[Any] | None = None,
    backend: str | Callable[[Any], Callable[..., Any]] | None = None,
    grad_of: Callable[[Any], torch.Tensor] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    min_sqnr: float | None = None,
    dataset: Dataset | None = None,
    min_agreement: float | None = None,
    batch_size: int | None = None,
    processor: str | None = None,
    progress: Callable[[int, int | None], None] | None = None,
    outputs_only: bool = False,
    other_sizes: bool = True,
    sensitivity: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    imports: Sequence[str] = (),
    device: DeviceLike = None,
    trust: bool = False,
) -> Comparison:
    """Say whether two versions of a model agree, and if not, which module goes wrong first.

    Args:
        reference: An `nn.Module`, a `Trace`, the path of a capture file, or what `load` takes.
            Or a finished artefact's path: an .onnx, a .pte, OpenVINO's .xml or an AOTI package.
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
        min_agreement: The least share of rows that must have the same top class. Given without a
            tolerance, it alone decides.
        batch_size: The dataset's samples in one batch.
        processor: `hf:ID` or a folder, whose processor reads the dataset's text and images.
        progress: Called as `progress(done, total)` with the dataset's samples.
        outputs_only: Compare no modules, which costs two plain runs and names no culprit.
        other_sizes: Also compare the outputs at two more values of each dynamic size.
        sensitivity: Also rank the layers by their effect on the outputs. It costs a run for each
            layer, on the inputs or on the dataset's first batch.
        timeout: The seconds that a named back end may take for one conversion or run.
        imports: Modules or scripts that its worker needs, such as those with custom operators.
        device: Where programs run.
        trust: Allow weights that need real unpickling, and an AOTI package's native code.

    Returns:
        The verdict, the culprits, a row for each pair of tensors, and what wasn't covered.

    Raises:
        InputError: The options don't go together, or a side can't take the inputs.
        RunError: A program fails to run, or a back end refuses it or crashes. That names the
            operator and the module.

    Example:
        >>> result = pt2kit.compare(model, "int8.pt2", dataset=images, min_agreement=0.99)
        >>> result.ok, result.agreement, result.worst_sample
    """
    if (candidate is None) == (backend is None):
        raise InputError("give either a candidate or a back end to compare with")
    if min_agreement is not None and not 0 <= min_agreement <= 1:
        raise InputError(f"min_agreement is a share from 0 to 1, not {min_agreement!r}")
    tolerance = Tolerance(rtol, atol, min_sqnr)
    if dataset is None and (batch_size is not None or processor is not None):
        raise InputError("batch_size and processor need a dataset")
    if dataset is not None and any(given is not None for given in (args, kwargs, steps, grad_of)):
        raise InputError("a dataset can't go with inputs, steps or gradients")
    with ExitStack() as stack:
        workers = _Workers(stack, imports, timeout, trust)
        sources = [source for source in (reference, candidate) if source is not None]
        sides = _sides(sources, workers, device, trust)
        calls = []
        if dataset is None:
            calls = [_complete(call, sides) for call in calls_of(args, kwargs, steps)]
        if len(calls) > 1 and (backend or not all(side.can_run for side in sides)):
            raise InputError("steps need a program or a model on both sides")
        compiler = None
        if backend is not None:
            if not isinstance(sides[0], ProgramSide) or grad_of is not None:
                raise InputError("a back end is compared with a program, and without gradients")
            compiler = workers.open(backend, str(sides[0].options.device))
            stack.enter_context(placing_failures(compiler, sides[0], calls, tolerance))
        judge = _judge(sides, compiler, tolerance, outputs_only, has_gradients=grad_of is not None)
        if dataset is not None:
            over, batches = _over_dataset(judge, dataset, batch_size, processor, progress)
            gate = Gate(min_agreement, has_tolerance=not tolerance.is_default)
            result = over.compare(batches, gate, searches=not outputs_only)
            return with_sensitivity(result, judge, over.first_call) if sensitivity else result

        result = judge.compare(calls, grad_of)
        result = minding_saved_inputs(result, judge, calls[0])
        if sensitivity:
            result = with_sensitivity(result, judge, calls[0])
        if min_agreement is not None:
            result = verdict.gated(result, min_agreement, decides_alone=tolerance.is_default)
        tries = other_sizes and len(calls) == 1 and min_agreement is None
        return judge.at_other_sizes(result, calls[0], tries=tries) if len(calls) == 1 else result


class _Workers(Struct):
    """Opens back ends, which `stack` closes."""

    stack: ExitStack
    imports: Sequence[str]
    timeout: float
    trust: bool

    def open(self, backend: BackendLike, device: str) -> Backend:
        return self.stack.enter_context(
            Backend(
                backend, imports=self.imports, timeout=self.timeout, device=device, trust=self.trust
            )
        )


def _sides(sources: list[Any], workers: _Workers, device: DeviceLike, trust: bool) -> list[Side]:
    """An artefact comes last, since a program on the other side says how it takes its inputs."""
    runtimes = [runtime_for(source) for source in sources]
    sides = {
        position: _side(source, device, trust)
        for position, source in enumerate(sources)
        if runtimes[position] is None
    }
    like = next((side for side in sides.values() if isinstance(side, ProgramSide)), None)
    for position, runtime in enumerate(runtimes):
        if runtime is not None:
            path = _artefact_path(sources[position], runtime, trust)
            place = str(like.options.device if like else device or "cpu")
            sides[position] = ArtefactSide(path, workers.open(runtime, place), like)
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


def _side(source: Any, device: DeviceLike, trust: bool) -> Side:
    if isinstance(source, torch.nn.Module):
        return EagerSide(source)
    if isinstance(source, Trace):
        outputs = None if source.output is None else named_leaves(source.output)
        return SavedSide(
            source.activations, source.gradients, outputs=outputs, inputs=made_on(source)
        )
    if is_capture_file(source):
        tensors, gradients, inputs = read_capture(source)
        return SavedSide(tensors, gradients, inputs=inputs, name=repr(os.fspath(source)))
    return ProgramSide(load(source), device, trust)


def _judge(
    sides: list[Side],
    backend: Backend | None,
    tolerance: Tolerance,
    outputs_only: bool,
    has_gradients: bool,
) -> Judge:
    if has_gradients and outputs_only:
        raise InputError("gradients are compared at modules, so they can't go with outputs_only")
    if backend is not None:
        assert isinstance(sides[0], ProgramSide)
        return BackendJudge(sides[0], backend, tolerance, searches=not outputs_only)
    if not any(isinstance(side, ArtefactSide) for side in sides):
        return Judge(sides[0], sides[1], tolerance, outputs_only=outputs_only)
    if has_gradients:
        raise InputError("a finished artefact has no gradients to compare")
    return ArtefactJudge(sides[0], sides[1], tolerance, searches=not outputs_only)


def _programs(sides: Sequence[Side]) -> list[Program]:
    return [side.program for side in sides if isinstance(side, ProgramSide)]


def _complete(call: tuple[Any, Any], sides: list[Side]) -> Arguments:
    """One set of inputs for both sides: those given, or else an archive's samples."""
    programs = _programs(sides)
    if not programs:
        if call[0] is None and call[1] is None and any(side.can_run for side in sides):
            raise InputError("an eager model has no sample inputs", "Pass args.")
        return given_call(*call)
    lacks_samples = call[0] is None and call[1] is None and programs[0].read_samples() is None
    program = programs[-1] if lacks_samples else programs[0]
    return _as_call(program, programs, flat_inputs(program, *call))


def _as_call(program: Program, programs: list[Program], leaves: list[Any]) -> Arguments:
    """A program's flat inputs as arguments, by position wherever the sides' names may differ."""
    args, kwargs = unflatten(program.in_tree, iter(leaves))
    if any(own.arguments.keys() != program.arguments.keys() for own in programs):
        return (*args, *kwargs.values()), {}
    return args, kwargs


def _over_dataset(
    judge: Judge,
    source: Dataset,
    batch_size: int | None,
    processor: str | None,
    progress: Callable[[int, int | None], None] | None,
) -> tuple[DatasetJudge, Iterator[Rows]]:
    programs = _programs((judge.reference, judge.candidate))
    if not programs or not (judge.reference.can_run and judge.candidate.can_run):
        raise InputError(
            "a dataset needs an archive on one side, and an archive or a model on the other",
            "The archive says how samples become inputs, and saved tensors can't run on them.",
        )
    if batch_size is not None and (type(batch_size) is not int or batch_size < 1):
        raise InputError(f"batch_size must be a whole number from 1, not {batch_size!r}")
    batching = min(map(Batching, programs), key=lambda own: own.most - own.least)
    feed = open_feed(batching, source, notify, Preparation(batching.program, processor))
    as_call = functools.partial(_as_call, batching.program, programs)
    return DatasetJudge(judge, batching, as_call), batches_of(feed, batching, batch_size, progress)
