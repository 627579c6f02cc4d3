"""pt2kit.rewrite, pt2kit.resize, pt2kit.cast and pt2kit.quantize"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from pt2kit._api.program_set import Loadables, OneOrMore, ProgramSet, typed_by_source
from pt2kit._dataset.files import Dataset
from pt2kit._errors import InputError
from pt2kit._ir.program import Program
from pt2kit._ir.selection import Selectors
from pt2kit._ir.weights import bytes_in_use
from pt2kit._notices import notify
from pt2kit._reshape import precision, rewriting
from pt2kit._reshape.accuracy import Accuracy, Data, Yardstick, read_data
from pt2kit._reshape.resizing import Resizing
from pt2kit._reshape.search import Choice, Goal
from pt2kit._reshape.specs import with_inferred_specs
from pt2kit._results.written import EditCheck
from pt2kit._runtime.tensors import short_name

_MAX_SAMPLES = 512


@typed_by_source
def rewrite(
    program: Loadables,
    select: Selectors,
    function: Callable[..., Any],
    *,
    dataset: Dataset | None = None,
    processor: str | None = None,
    max_samples: int = _MAX_SAMPLES,
    report: Callable[[EditCheck], object] | None = None,
    name: str | None = None,
) -> OneOrMore:
    """Replace operators or module calls with what a function or an `nn.Module` computes.

    Args:
        program: Anything that `load` takes, or `{name: program}`.
        select: The selectors of the operators, values or module calls.
        function: It is traced for each. For an operator it gets that operator's arguments, or just
            the tensors if it takes no more. For a module call it gets the call's tensors.
        dataset: Where to measure how far the outputs move. By default, on the sample inputs.
        processor: As for `compare`.
        max_samples: The most samples to read from the dataset.
        report: Is called with how far the outputs moved.
        name: Which of several programs to edit. By default, all, and they come as a dict.

    Returns:
        A new `Program`, with the same dynamic sizes.

    Raises:
        NotFoundError: A selector picks nothing.
        InputError: The function can't be traced, or it fixes a dynamic size.
        RunError: A later node can't take what the function returns.

    Example:
        fast = pt2kit.rewrite("model.pt2", "op:gelu", lambda x: x * torch.sigmoid(1.702 * x))
    """
    return rewrite_each(
        ProgramSet(program, name), [(select, function)], dataset, processor, max_samples, report
    )


def rewrite_each(
    programs: ProgramSet,
    replacements: Sequence[tuple[Selectors, Callable[..., Any]]],
    dataset: Dataset | None,
    processor: str | None,
    max_samples: int,
    report: Callable[[EditCheck], object] | None,
) -> OneOrMore:
    """Several rewrites in turn, measured as one."""
    shares = [(programs.selectors(select), function) for select, function in replacements]

    def rewritten(program: Program) -> Program:
        own = [(picks[program.name], function) for picks, function in shares]
        if len(programs.picked) > 1 and not any(select for select, _ in own):
            return program
        data = read_data(program, dataset, processor, max_samples).as_one()
        edited, replaced = program, list[str]()
        for select, function in own:
            if select or len(programs.picked) == 1:
                sites = rewriting.sites_of(edited, select)
                replaced += [site.address for site in sites]
                edited = with_inferred_specs(rewriting.rewritten(edited, sites, function))
        accuracy = Yardstick(program, data.checking)(edited)
        if accuracy.sqnr == -math.inf and not report:
            notify(f"after the rewrite, the output {accuracy.output!r} is not finite")
        return _reported(program, edited, accuracy, data.source, report, replaced=tuple(replaced))

    return programs.edited(rewritten)


@typed_by_source
def resize(
    program: Loadables,
    dims: Mapping[str, int | tuple[int, int | None]],
    *,
    report: Callable[[EditCheck], object] | None = None,
    name: str | None = None,
) -> OneOrMore:
    """Pin a dynamic size, narrow its range, or make a fixed batch or length dynamic.

    Args:
        program: Anything that `load` takes, or `{name: program}`.
        dims: For each `"input:axis"`, a size or a range `(low, high)`, both ends included. Inputs
            that share the size follow.
        report: Is called with what the result was checked on.
        name: Which of several programs to edit. By default, all, and they come as a dict.

    Returns:
        A new `Program`, which has given the original's outputs.

    Raises:
        InputError: The size can't be freed. The message names the node and its line.

    Example:
        served = pt2kit.resize("model.pt2", {"input_ids:0": (1, 16), "input_ids:1": 32})
    """
    if not isinstance(dims, Mapping) or not dims:
        raise InputError("give the sizes as a dict", "For example, {'x:0': (1, 64)}.")
    programs = ProgramSet(program, name)
    shares = programs.sizes(dims)

    def resized(own: Program) -> Program:
        if not shares[own.name]:
            return own
        resizing = Resizing(own, shares[own.name])
        edited = resizing.run()
        accuracy = min(resizing.accuracies, key=lambda found: found.sqnr)
        return _reported(own, edited, accuracy, ", and ".join(resizing.checks), report)

    return programs.edited(resized)


@typed_by_source
def cast(
    program: Loadables,
    dtype: torch.dtype | str,
    *,
    keep: Selectors = (),
    dataset: Dataset | None = None,
    min_sqnr: float | None = None,
    min_agreement: float | None = None,
    processor: str | None = None,
    max_samples: int = _MAX_SAMPLES,
    progress: Callable[[int, int | None, str], None] | None = None,
    report: Callable[[EditCheck], object] | None = None,
    name: str | None = None,
) -> OneOrMore:
    """Convert a float32 program to half precision, less what the model upcasts or would overflow.

    Args:
        program: Anything that `load` takes, or `{name: program}`.
        dtype: `torch.float16` or `torch.bfloat16`.
        keep: The selectors of what stays in float32.
        dataset: Where to look for overflows, and to measure. By default, on the sample inputs.
        min_sqnr: The least signal-to-noise ratio of every output, in decibels. Layers are kept in
            float32 until it is met.
        min_agreement: The same, for the share of rows with the same top class.
        processor: As for `compare`.
        max_samples: The most samples to read from the dataset. Every second one is held out.
        progress: Called as `progress(done, total, stage)`.
        report: Is called with the accuracy, the sizes, and what was kept.
        name: Which of several programs to edit. By default, all, and they come as a dict.

    Returns:
        A new `Program`, whose float inputs have the new dtype.

    Raises:
        InputError: The target can't be met, or the program has nothing in float32.

    Example:
        half = pt2kit.cast("model.pt2", torch.float16, keep="type:LayerNorm")
    """
    narrow = short_name(dtype)
    if narrow not in ("float16", "bfloat16"):
        raise InputError(f"can't cast to {narrow}", "Choose float16 or bfloat16.")
    target, programs = Goal(min_sqnr, min_agreement), ProgramSet(program, name)
    kept, shared = programs.selectors(keep), programs.shared_state()

    def halved(own: Program) -> Program:
        data = read_data(own, dataset, processor, max_samples)
        found, overflowed = precision.cast(
            own, narrow, kept[own.name], shared, data, target, progress or _silent
        )
        return _reported_search(own, found, data, report, overflowed)

    return programs.edited(halved)


@typed_by_source
def quantize(
    program: Loadables,
    dataset: Dataset | None = None,
    *,
    keep: Selectors = (),
    min_sqnr: float | None = None,
    min_agreement: float | None = None,
    dynamic: bool = False,
    processor: str | None = None,
    max_samples: int = _MAX_SAMPLES,
    progress: Callable[[int, int | None, str], None] | None = None,
    report: Callable[[EditCheck], object] | None = None,
    name: str | None = None,
) -> OneOrMore:
    """Put linear layers and convolutions in int8, in the form that XNNPACK takes.

    Args:
        program: Anything that `load` takes, or `{name: program}`.
        dataset: Any source that `record` takes. Half of it calibrates, and half checks.
        keep: The selectors of what stays in float.
        min_sqnr: As for `cast`.
        min_agreement: As for `cast`.
        dynamic: Scale the activations anew in each run. That needs no dataset, and leaves the
            convolutions in float.
        processor: As for `compare`.
        max_samples: The most samples to read from the dataset.
        progress: As for `cast`.
        report: As for `cast`.
        name: Which of several programs to edit. By default, all, and they come as a dict.

    Returns:
        A new `Program`, without the float weights that it no longer reads.

    Raises:
        InputError: The target can't be met, there is no dataset, or the extra isn't installed.

    Example:
        small = pt2kit.quantize("model.pt2", "samples.npz", min_agreement=0.99)
    """
    if dataset is None and not dynamic:
        raise InputError(
            "static quantisation needs a dataset to calibrate on",
            "Give some real samples, or quantise dynamically.",
        )
    target, programs = Goal(min_sqnr, min_agreement), ProgramSet(program, name)
    kept = programs.selectors(keep)

    def quantized(own: Program) -> Program:
        data = read_data(own, dataset, processor, max_samples)
        found = precision.quantize(
            own, kept[own.name], data, target, progress or _silent, dynamic=dynamic
        )
        return _reported_search(own, found, data, report)

    return programs.edited(quantized)


def _silent(done: int, total: int | None, stage: str) -> None:
    pass


def _reported_search(
    original: Program,
    found: Choice,
    data: Data,
    report: Callable[[EditCheck], object] | None,
    overflowed: Sequence[str] = (),
) -> Program:
    return _reported(
        original,
        found.program,
        found.accuracy,
        data.source,
        report,
        kept=tuple(found.layers),
        overflowed=tuple(overflowed),
        sqnr_without_kept=found.before.sqnr if found.layers else None,
    )


def _reported(
    original: Program,
    edited: Program,
    accuracy: Accuracy,
    inputs: str,
    report: Callable[[EditCheck], object] | None,
    **details: Any,
) -> Program:
    check = EditCheck(
        program=original.name,
        inputs=inputs,
        output=accuracy.output,
        sqnr=None if math.isnan(accuracy.sqnr) else accuracy.sqnr,
        max_abs=accuracy.max_abs,
        agreement=accuracy.agreement,
        reshaped=accuracy.reshaped,
        bytes_before=bytes_in_use(original.weights.values()),
        bytes_after=bytes_in_use(edited.weights.values()),
        **details,
    )
    if report:
        report(check)
    return edited
