"""pt2kit.check and pt2kit.export"""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, overload

import torch
from msgspec import Struct, structs

from pt2kit._data import user_code
from pt2kit._data.processors.describe import described
from pt2kit._data.processors.hugging_face import is_pretrained
from pt2kit._data.user_code import ModelAndInputs, model_and_inputs
from pt2kit._errors import ExportError, InputError
from pt2kit._export.caches import pretrained_with_cache
from pt2kit._export.check.check import examine
from pt2kit._export.pretrained import HubOptions, pretrained_model, with_example
from pt2kit._export.repair.repair import export_report, program_of
from pt2kit._ir.program import Program
from pt2kit._ir.select.selection import as_tuple
from pt2kit._judge.policy import Criteria
from pt2kit._notices import Progress, notify, progress_to
from pt2kit._report.results.check import GUARDED, CheckReport
from pt2kit._runtime.bridge.frames import ROOT, Place, caller, definition
from pt2kit._runtime.containers import Inputs
from pt2kit._runtime.tensors import short_name

ModelSource = torch.nn.Module | str | os.PathLike[str]


class ModelRequest(Struct, frozen=True, kw_only=True):
    """What the user gave to `check` or `export`. Those describe each field."""

    source: ModelSource
    inputs: Inputs
    dynamic_shapes: object
    more_inputs: object
    hub: HubOptions
    texts: Sequence[str]
    images: Sequence[str]

    @property
    def name(self) -> str | None:
        return os.fspath(self.source) if isinstance(self.source, str | os.PathLike) else None

    @property
    def is_pretrained(self) -> bool:
        return self.name is not None and is_pretrained(self.name)

    @property
    def has_inputs(self) -> bool:
        args, kwargs = self.inputs
        return bool(kwargs) or not isinstance(args, tuple) or bool(args)


class Opened(Struct, frozen=True, kw_only=True):
    """`origin` is the line where the model was made. `notes` say what example it was given."""

    origin: Place
    given: ModelAndInputs
    notes: tuple[str, ...] = ()


def opened(request: ModelRequest) -> Opened:
    """What the caller gives has the last word over what came with the model."""
    hub, is_processed = request.hub, bool(request.texts or request.images)
    if hub.dims and (request.has_inputs or request.dynamic_shapes):
        raise InputError("dims can't go with inputs or dynamic_shapes", "Use dynamic_shapes alone.")
    if is_processed and request.has_inputs:
        raise InputError("give either inputs, or text and images, not both")
    origin, given = _model(request, needs_inputs=not (is_processed or request.has_inputs))
    notes: tuple[str, ...] = ()
    if request.has_inputs:
        given = structs.replace(given, args=request.inputs.args, kwargs=request.inputs.kwargs)
    elif is_processed or request.is_pretrained:
        processor = hub.processor or (request.name if request.is_pretrained else None)
        if processor is None:
            raise InputError(
                "--text and --image need a processor", "Add --processor hf:OWNER/NAME."
            )
        given = with_example(given.model, processor, hub.dims, request.texts, request.images)
        shapes = (f"{name} {list(own.shape)}" for name, own in (given.kwargs or {}).items())
        notes = (f"{type(given.model).__name__}, with the example {', '.join(shapes)}.",)
    if request.dynamic_shapes is not None:
        given = structs.replace(given, dynamic_shapes=request.dynamic_shapes)
    if not isinstance(request.more_inputs, tuple) or request.more_inputs:
        given = structs.replace(given, more_inputs=request.more_inputs)
    return Opened(origin=origin, given=given, notes=notes)


def _model(request: ModelRequest, *, needs_inputs: bool) -> tuple[Place, ModelAndInputs]:
    source, nowhere = request.source, Place(ROOT, "", 0)
    if not isinstance(source, str | os.PathLike):
        request.hub.refuse_for_a_module()
        return caller(), ModelAndInputs(model=source)
    name = os.fspath(source)
    if request.is_pretrained:
        return nowhere, ModelAndInputs(model=pretrained_model(name, request.hub))
    if not user_code.is_reference(name):
        raise InputError(
            f"{name!r} is {'exported already' if name.endswith('.pt2') else 'not a model source'}",
            "Write script.py:func, hf:OWNER/NAME, or the path of a model's folder.",
        )
    request.hub.refuse_for_a_module()
    factory = user_code.function(name)
    given = model_and_inputs(factory(), name, needs_inputs=needs_inputs)
    return definition(
        inspect.getclosurevars(factory).nonlocals.get("found"), ROOT
    ) or nowhere, given


def check(
    model: ModelSource,
    args: object = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    dynamic_shapes: object = None,
    more_inputs: Iterable[object] = (),
    strict: bool = False,
    decompose: bool = False,
    task: str | None = None,
    dtype: torch.dtype | str = "float32",
    dims: Mapping[str, tuple[int, int]] | None = None,
    processor: str | None = None,
    text: str | Sequence[str] = (),
    image: str | Sequence[str] = (),
    rtol: float | None = None,
    atol: float | None = None,
    progress: Progress | None = None,
) -> CheckReport:
    """Find every reason why the model won't export, or would give a wrong program.

    The model, the inputs, the random state and torch's settings are left as they were.

    Args:
        model: The eager model, `hf:ID`, or the folder of a Hugging Face model or PEFT adapter. Or
            `script.py:func`, a function that returns a model and its inputs.
        args: The positional inputs, as in `torch.export.export`.
        kwargs: The keyword inputs. A Hugging Face model gets an example if it is given none.
        dynamic_shapes: As in `torch.export.export`. With "infer", the sizes that differ among
            `args` and `more_inputs` are dynamic, and those that move together are one.
        more_inputs: Further `args` tuples that the program must get right.
        strict: Judge strict export.
        decompose: Also judge lowering to core ATen.
        task: Load a Hugging Face model for this task, such as "feature-extraction".
        dtype: Load it in this dtype: float32, bfloat16, float16, or "auto" for the checkpoint's
            own. The weights then stay mapped from its files, and take no memory of their own.
        dims: For each `"input:axis"` of the example that it gets, a range `(low, high)`.
        processor: `hf:ID` or a folder, whose processor makes the example. By default, the model's.
        text: One text or several, to make the example from.
        image: Likewise, the paths of images.
        rtol: The relative tolerance of the comparison with the model. By default it follows the
            dtype.
        atol: The absolute one. By default it follows each output's size.
        progress: As for `compare`.

    Returns:
        A `CheckReport`. On Ctrl-C it has what was found so far.

    Raises:
        InputError: The model fails in eager mode, or the inputs or sizes are malformed.

    Example:
        report = pt2kit.check(torch.nn.Linear(4, 2).eval(), (torch.zeros(3, 4),))
        for finding in report.findings:
            print(finding.module, finding.message, finding.hint)
    """
    request = ModelRequest(
        source=model,
        inputs=Inputs(args, kwargs),
        dynamic_shapes=dynamic_shapes,
        more_inputs=more_inputs,
        hub=HubOptions(task=task, dtype=short_name(dtype), dims=dims or {}, processor=processor),
        texts=as_tuple(text),
        images=as_tuple(image),
    )
    criteria, found = Criteria(rtol=rtol, atol=atol), opened(request)
    with progress_to(progress):
        report, _ = examine(found.origin, found.given, criteria, strict=strict, decompose=decompose)
    return structs.replace(report, notes=(*found.notes, *report.notes))


@overload
def export(
    model: str | os.PathLike[str],
    *,
    cache: Literal[True],
    task: str | None = None,
    dtype: torch.dtype | str = "float32",
    processor: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Program | dict[str, Program]: ...


@overload
def export(
    model: ModelSource,
    args: object = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    dynamic_shapes: object = None,
    more_inputs: Iterable[object] = (),
    fix: bool | Literal["exact"] = False,
    force: bool = False,
    cache: Literal[False] = False,
    strict: bool = False,
    decompose: bool = False,
    task: str | None = None,
    dtype: torch.dtype | str = "float32",
    dims: Mapping[str, tuple[int, int]] | None = None,
    processor: str | None = None,
    text: str | Sequence[str] = (),
    image: str | Sequence[str] = (),
    rtol: float | None = None,
    atol: float | None = None,
    on_report: Callable[[CheckReport], object] | None = None,
    progress: Progress | None = None,
) -> Program: ...


def export(
    model: ModelSource,
    args: object = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    dynamic_shapes: object = None,
    more_inputs: Iterable[object] = (),
    fix: bool | Literal["exact"] = False,
    force: bool = False,
    cache: bool = False,
    strict: bool = False,
    decompose: bool = False,
    task: str | None = None,
    dtype: torch.dtype | str = "float32",
    dims: Mapping[str, tuple[int, int]] | None = None,
    processor: str | None = None,
    text: str | Sequence[str] = (),
    image: str | Sequence[str] = (),
    rtol: float | None = None,
    atol: float | None = None,
    on_report: Callable[[CheckReport], object] | None = None,
    progress: Progress | None = None,
) -> Program | dict[str, Program]:
    """Export a model, verify the program against it, and record what each module call returned.

    The model, its classes and its files are left as they were. The program shares its weights.

    Args:
        model: As for `check`.
        args: As for `check`.
        kwargs: As for `check`.
        dynamic_shapes: As for `check`.
        more_inputs: As for `check`.
        fix: Repair the faults that are found. With True, the program may be guarded: it refuses
            inputs that would leave the example's path, and a warning says when. "exact" allows
            only fixes that hold for every input.
        force: Return even a program that has silent faults, with a warning.
        cache: Give a Hugging Face language model a cache, for `generate`. It takes no inputs.
        strict: As for `check`.
        decompose: As for `check`.
        task: As for `check`.
        dtype: As for `check`.
        dims: As for `check`.
        processor: As for `check`. It is stored with the program.
        text: As for `check`.
        image: As for `check`.
        rtol: As for `check`.
        atol: As for `check`.
        on_report: Is called with the `CheckReport`, which lists the fixes and has their patch.
        progress: As for `compare`.

    Returns:
        The `Program`. With `cache`, an encoder and its decoder come as a dict, which `save` and
        `generate` take.

    Raises:
        ExportError: A fault is left, or the repaired program would refuse most inputs or fix a
            size that was declared dynamic. Its `report` has the findings.
        InputError: The model fails in eager mode, or the inputs or sizes are malformed.

    Example:
        program = pt2kit.export(torch.nn.Linear(4, 2).eval(), (torch.zeros(3, 4),), fix=True)
        print(program.outputs)
    """
    request = ModelRequest(
        source=model,
        inputs=Inputs(args, kwargs),
        dynamic_shapes=dynamic_shapes,
        more_inputs=more_inputs,
        hub=HubOptions(task=task, dtype=short_name(dtype), dims=dims or {}, processor=processor),
        texts=as_tuple(text),
        images=as_tuple(image),
    )
    criteria = Criteria(rtol=rtol, atol=atol)
    if cache:
        has_example = request.has_inputs or dynamic_shapes or more_inputs or dims or text or image
        if has_example or fix or force or strict or decompose:
            raise InputError(
                "cache makes its own example",
                "It goes only with a processor, a task, a dtype and tolerances.",
            )
        return _with_cache(request, criteria)
    found = opened(request)
    with progress_to(progress):
        report = export_report(
            found.origin,
            found.given,
            criteria=criteria,
            fix=fix,
            plain_outputs=request.is_pretrained,
            strict=strict,
            decompose=decompose,
        )
    report = structs.replace(report, notes=(*found.notes, *report.notes))
    if on_report:
        on_report(report)
    if report.interrupted:
        raise KeyboardInterrupt
    if not report.ok:
        failure = _failure(report, was_fixing=bool(fix))
        if not force or report.exported is None:
            raise failure
        notify(failure.message)
    if conditions := [each.condition for each in report.fixes if each.sort == GUARDED]:
        notify(f"the program is guarded, and refuses to run unless {'; and '.join(conditions)}")
    program = program_of(report, plain_outputs=request.is_pretrained)
    return described(program, request.name, processor, task)


def _with_cache(request: ModelRequest, criteria: Criteria) -> Program | dict[str, Program]:
    if request.name is None or not request.is_pretrained:
        raise InputError("cache needs a Hugging Face model", "Write hf:OWNER/NAME, or a folder.")
    model = pretrained_model(request.name, request.hub)
    programs = pretrained_with_cache(model, request.name, request.hub, criteria)
    return programs if len(programs) > 1 else next(iter(programs.values()))


def _failure(report: CheckReport, *, was_fixing: bool) -> ExportError:
    first, *rest = report.findings
    more = f", and {len(rest)} more" if rest else ""
    hints = [first.message, first.hint, *(report.notes if was_fixing else ())]
    if first.fix and not was_fixing:
        hints.append("fix=True may repair it.")
    return ExportError(
        f"the model has a fault: {first.kind} at {first.file}:{first.line}{more}",
        " ".join([*hints, "The error's `report` has every finding."]),
        report,
    )
