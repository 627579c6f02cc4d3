"""pt2kit.export"""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, overload

import torch

from pt2kit._data.model_factory import ModelAndInputs
from pt2kit._data.processors.describe import described
from pt2kit._data.processors.hugging_face import is_pretrained
from pt2kit._errors import ExportError, InputError
from pt2kit._export.caches import pretrained_with_cache
from pt2kit._export.pretrained import HubOptions, pretrained_model, with_example
from pt2kit._export.repair.repair import export_report, program_of
from pt2kit._ir.program import Program
from pt2kit._judge.policy import Criteria
from pt2kit._notices import notify
from pt2kit._report.results.check import GUARDED, CheckReport
from pt2kit._runtime.bridge import frames as places
from pt2kit._runtime.tensors import short_name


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
    model: torch.nn.Module | str | os.PathLike[str],
    args: object = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    dynamic_shapes: Any = None,
    more_inputs: Iterable[Any] = (),
    fix: bool | Literal["exact"] = False,
    cache: Literal[False] = False,
    task: str | None = None,
    dtype: torch.dtype | str = "float32",
    dims: Mapping[str, tuple[int, int]] | None = None,
    processor: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    on_report: Callable[[CheckReport], object] | None = None,
    progress: Callable[[int, int, str], object] | None = None,
) -> Program: ...


def export(
    model: torch.nn.Module | str | os.PathLike[str],
    args: object = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    dynamic_shapes: Any = None,
    more_inputs: Iterable[Any] = (),
    fix: bool | Literal["exact"] = False,
    cache: bool = False,
    task: str | None = None,
    dtype: torch.dtype | str = "float32",
    dims: Mapping[str, tuple[int, int]] | None = None,
    processor: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    on_report: Callable[[CheckReport], object] | None = None,
    progress: Callable[[int, int, str], object] | None = None,
) -> Program | dict[str, Program]:
    """Export a model, verify the program against it, and record what each module call returned.

    The model, its classes and its files are left as they were. The program shares its weights.

    Args:
        model: The eager model, `hf:ID`, or the folder of a Hugging Face model or PEFT adapter.
        args: The positional inputs, as in `torch.export.export`.
        kwargs: The keyword inputs. A Hugging Face model gets an example if it is given none.
        dynamic_shapes: As in `torch.export.export`.
        more_inputs: Further `args` tuples to verify the program on.
        fix: Repair the faults that are found. With True, the program may be guarded: it refuses
            inputs that would leave the example's path, and a warning says when. "exact" allows
            only fixes that hold for every input.
        cache: Give a Hugging Face language model a cache, for `generate`. It takes no inputs.
        task: Load a Hugging Face model for this task, such as "feature-extraction".
        dtype: Load it in this dtype: float32, bfloat16 or float16.
        dims: For each `"input:axis"` of the example that it gets, a range `(low, high)`.
        processor: `hf:ID` or a folder, whose processor is stored. By default, the model's own.
        rtol: The relative tolerance of the comparison with the model. By default it follows the
            dtype.
        atol: The absolute one. By default it follows each output's size.
        on_report: Is called with the `CheckReport`, which lists the fixes and has their patch.
        progress: `progress(done, total, detail)` is called along the way.

    Returns:
        The `Program`. With `cache`, an encoder and its decoder come as a dict, which `save` and
        `generate` take.

    Raises:
        ExportError: A fault is left. Its `report` has the findings.
        InputError: The model fails in eager mode, or the inputs or sizes are malformed.

    Example:
        program = pt2kit.export(torch.nn.Linear(4, 2).eval(), (torch.zeros(3, 4),), fix=True)
        print(program.outputs)
    """
    source = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    if source is not None and not is_pretrained(source):
        raise InputError(
            f"{source!r} is not a model source", "Give a module, hf:OWNER/NAME or a model's folder."
        )
    hub = HubOptions(task=task, dtype=short_name(dtype), dims=dims or {}, processor=processor)
    criteria = Criteria(rtol=rtol, atol=atol)
    has_inputs = bool(kwargs) or not isinstance(args, tuple) or bool(args)
    if cache:
        if source is None or has_inputs or dynamic_shapes or dims or fix:
            raise InputError(
                "cache makes its own example", "Give only hf:OWNER/NAME, or a model's folder."
            )
        programs = pretrained_with_cache(
            pretrained_model(source, hub, notify), source, hub, criteria
        )
        return programs if len(programs) > 1 else next(iter(programs.values()))
    if source is None:
        hub.refuse_for_a_module()
    if dims and (has_inputs or dynamic_shapes):
        raise InputError("dims can't go with inputs or dynamic_shapes", "Use dynamic_shapes alone.")
    module: Any = model if source is None else pretrained_model(source, hub, notify)
    if source is not None and not has_inputs:
        example = with_example(module, processor or source, hub.dims)
        kwargs, dynamic_shapes = example.kwargs, dynamic_shapes or example.dynamic_shapes
    inputs: Any = args, kwargs
    given = ModelAndInputs(
        model=module,
        args=inputs[0],
        kwargs=inputs[1],
        dynamic_shapes=dynamic_shapes,
        more_inputs=more_inputs,
    )
    report = export_report(
        places.caller(),
        given,
        criteria=criteria,
        fix=fix,
        plain_outputs=source is not None,
        progress=progress,
    )
    if report.interrupted:
        raise KeyboardInterrupt
    if on_report:
        on_report(report)
    if not report.ok:
        raise _failure(report, was_fixing=bool(fix))
    if conditions := [each.condition for each in report.fixes if each.sort == GUARDED]:
        notify(f"the program is guarded, and refuses to run unless {'; and '.join(conditions)}")
    program = program_of(report, plain_outputs=source is not None)
    return described(program, source, processor, task)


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
