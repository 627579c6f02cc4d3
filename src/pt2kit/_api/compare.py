"""pt2kit.compare"""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

from pt2kit._api.load import load
from pt2kit._compare import verdict
from pt2kit._compare.judge import Judge
from pt2kit._compare.outputs import named_leaves
from pt2kit._compare.sides.eager import EagerSide
from pt2kit._compare.sides.program import ProgramSide
from pt2kit._compare.sides.protocol import Arguments, Side
from pt2kit._compare.sides.saved import SavedSide
from pt2kit._errors import InputError
from pt2kit._inputs.capture_file import read_capture
from pt2kit._ir.program import Program
from pt2kit._notices import notify
from pt2kit._observe.fingerprint import fingerprints
from pt2kit._observe.metrics import Tolerance
from pt2kit._results.comparison import Comparison
from pt2kit._runtime.containers import unflatten
from pt2kit._runtime.devices import DeviceLike
from pt2kit._runtime.forms import calls_of, given_call
from pt2kit._runtime.inputs import flat_inputs
from pt2kit._runtime.trace import Trace, made_on
from pt2kit._torch.pytree import tree_leaves


def compare(
    reference: Any,
    candidate: Any = None,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    steps: Sequence[Any] | None = None,
    backend: str | Callable[[Any], Callable[..., Any]] | None = None,
    grad_of: Callable[[Any], torch.Tensor] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    min_sqnr: float | None = None,
    dataset: Any = None,
    min_agreement: float | None = None,
    batch_size: int | None = None,
    processor: str | None = None,
    progress: Callable[[int, int | None], None] | None = None,
    outputs_only: bool = False,
    other_sizes: bool = True,
    device: DeviceLike = None,
    trust: bool = False,
) -> Comparison:
    """Say whether two versions of a model agree, and if not, which module goes wrong first.

    Args:
        reference: An `nn.Module`, a `Trace`, the path of a capture file, or what `load` takes.
        candidate: The same, to be judged against the reference.
        args: Positional inputs. By default, the first archive's sample inputs.
        kwargs: Keyword inputs.
        steps: The inputs of several calls, between which state is carried.
        backend: In place of a candidate: a back end's name, or a function from an
            `ExportedProgram` to a callable.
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
        device: Where programs run.
        trust: Allow weights that need real unpickling.

    Returns:
        The verdict, the culprits, a row for each pair of tensors, and what wasn't covered.

    Raises:
        InputError: The options don't go together, or a side can't take the inputs.
        RunError: A program or a back end fails to run.

    Example:
        >>> result = pt2kit.compare(model, "int8.pt2", dataset=images, min_agreement=0.99)
        >>> result.ok, result.agreement, result.worst_sample
    """
    if (candidate is None) == (backend is None):
        raise InputError("give either a candidate or a back end to compare with")
    if min_agreement is not None and not 0 <= min_agreement <= 1:
        raise InputError(f"min_agreement is a share from 0 to 1, not {min_agreement!r}")
    tolerance = Tolerance(rtol, atol, min_sqnr)
    sides = [_side(side, device, trust) for side in (reference, candidate) if side is not None]
    if dataset is None:
        if batch_size is not None or processor is not None:
            raise InputError("batch_size and processor need a dataset")
        calls = [_complete(call, sides) for call in calls_of(args, kwargs, steps)]
        if len(calls) > 1 and (backend or not all(side.can_run for side in sides)):
            raise InputError("steps need a program or a model on both sides")
    elif any(option is not None for option in (args, kwargs, steps, grad_of)):
        raise InputError("a dataset can't go with inputs, steps or gradients")
    judge = _judge(sides, backend, tolerance, outputs_only, has_gradients=grad_of is not None)
    if dataset is not None:
        limits = (min_agreement, not tolerance.is_default)
        return _over_dataset(judge, dataset, limits, batch_size, processor, progress, outputs_only)

    result = judge.compare(calls, grad_of)
    result = _minding_saved_inputs(result, judge, calls[0])
    if min_agreement is not None:
        result = verdict.gated(result, min_agreement, decides_alone=tolerance.is_default)
    tries = other_sizes and len(calls) == 1 and min_agreement is None
    return judge.at_other_sizes(result, calls[0], tries=tries) if len(calls) == 1 else result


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
    sides: list[Side], backend: Any, tolerance: Tolerance, outputs_only: bool, has_gradients: bool
) -> Judge:
    if has_gradients and outputs_only:
        raise InputError("gradients are compared at modules, so they can't go with outputs_only")
    if backend is None:
        return Judge(sides[0], sides[1], tolerance, outputs_only=outputs_only)
    if not isinstance(sides[0], ProgramSide) or has_gradients:
        raise InputError("a back end is compared with a program, and without gradients")
    from pt2kit._compare.backend_search import BackendJudge, named_backend

    return BackendJudge(sides[0], named_backend(backend), tolerance, searches=not outputs_only)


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


def _minding_saved_inputs(result: Comparison, judge: Judge, call: Arguments) -> Comparison:
    """Tensors that were made on other inputs differ through no module's fault."""
    saved = [s for s in (judge.reference, judge.candidate) if isinstance(s, SavedSide) and s.inputs]
    if not saved or (len(saved) == 1 and not (judge.reference.can_run or judge.candidate.can_run)):
        return result
    if len(saved) == 2:
        # The same inputs have another fingerprint in another dtype.
        is_other, is_sure = saved[0].inputs != saved[1].inputs, saved[0].dtype == saved[1].dtype
    else:
        side = judge.program_side
        is_other = str(saved[0].inputs) not in fingerprints(
            side.leaves(call) if side else tree_leaves(call)
        )
        is_sure = (
            side is not None or len(tree_leaves(call)) == 1
        )  # A model takes them in any order.
        is_sure = is_sure and judge.reference.dtype == judge.candidate.dtype
    if not is_other:
        return result
    if is_sure and not result.ok:
        reason = f"{saved[-1].name} was made on other inputs. Pass the ones that it was made on."
        return verdict.not_comparable(result, reason)
    doubt = f"{saved[-1].name} may have been made on other inputs"
    notify(doubt)
    return structs.replace(result, verdict=f"{result.verdict} But {doubt}.")


def _over_dataset(
    judge: Judge,
    source: Any,
    limits: tuple[float | None, bool],
    batch_size: int | None,
    processor: str | None,
    progress: Callable[[int, int | None], None] | None,
    outputs_only: bool,
) -> Comparison:
    from pt2kit._compare.dataset import DatasetJudge, Gate
    from pt2kit._dataset.batches import batches_of, open_feed
    from pt2kit._dataset.rows import Batching

    programs = _programs((judge.reference, judge.candidate))
    if not programs or not (judge.reference.can_run and judge.candidate.can_run):
        raise InputError(
            "a dataset needs an archive on one side, and an archive or a model on the other",
            "The archive says how samples become inputs, and saved tensors can't run on them.",
        )
    if batch_size is not None and (type(batch_size) is not int or batch_size < 1):
        raise InputError(f"batch_size must be a whole number from 1, not {batch_size!r}")
    batching = min(map(Batching, programs), key=lambda own: own.most - own.least)
    prepare = None
    if processor is not None:
        from pt2kit._inputs.hub.processors import Processor, processed_item

        prepare = functools.partial(processed_item, batching.program, Processor(processor))
    batches = batches_of(
        open_feed(batching, source, notify, prepare), batching, batch_size, progress
    )
    as_call = functools.partial(_as_call, batching.program, programs)
    return DatasetJudge(judge, batching, as_call).compare(
        batches, Gate(*limits), searches=not outputs_only
    )
