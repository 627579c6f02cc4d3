"""pt2 run"""

import sys

import click
from msgspec import structs

from pt2kit._cli import view
from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import note, show
from pt2kit._cli.shared.inputs import Fed, Feeding, feeding, grad_option, objective, on_inputs
from pt2kit._errors import InputError
from pt2kit._ir.program import Program
from pt2kit._judge.backends.catalog import is_delivered
from pt2kit._report.results.report import Report
from pt2kit._report.results.runs import Profile


@options.verb("run")
@click.argument("file", type=options.PATH)
@click.option("--profile", is_flag=True, help="Give time and memory per module and per operator.")
@click.option(
    "--timeline",
    type=options.PATH,
    help="Profile, and save a timeline that Perfetto opens.",
)
@click.option(
    "--find-nan",
    is_flag=True,
    help="Name the node where a NaN or infinity was born. Exits 1 if there is one.",
)
@click.option(
    "--top",
    type=click.IntRange(1),
    metavar="N",
    help="How many of the likeliest answers to give.  [default: 5]",
)
@click.option("--truncate", is_flag=True, help="Cut a text that is too long for the model.")
@grad_option
@options.any_batch
@feeding
@options.output("Save the outputs as safetensors.")
@view.html
@options.device
@options.opening
def command(
    file: str,
    profile: bool,
    timeline: str | None,
    find_nan: bool,
    top: int | None,
    truncate: bool,
    grad: str | None,
    any_batch: bool,
    feeding: Feeding,
    out: str | None,
    html: str | None,
    device: str | None,
    opening: options.Opening,
    as_json: bool,
) -> None:
    """Run a program, summarise its outputs, and give its answer in words.

    FILE is an archive, or an .onnx, .pte or .xml.
    """
    if sum((profile or bool(timeline), find_nan, any_batch)) > 1:
        raise click.UsageError("--profile, --find-nan and --any-batch can't go together.")
    if grad and not find_nan:
        raise click.UsageError("--grad goes with --find-nan. For gradients, use `pt2 capture`.")
    if html and not (profile or timeline):
        raise click.UsageError("--html goes with --profile. For the graph alone, use `pt2 view`.")
    programs = opening.load_to_run(file)

    from pt2kit._api.answer import answer
    from pt2kit._api.run import main_program
    from pt2kit._runtime.calls import refuse_for_artefacts

    if is_delivered(file):
        refuse_for_artefacts(profile=profile, timeline=timeline, find_nan=find_nan)
    is_diagnosis = profile or timeline or find_nan
    is_whole = feeding.is_raw and not (feeding.inputs or feeding.dims or is_diagnosis)
    program = None if is_whole else main_program(programs)
    keywords, source = feeding.for_answer(program, truncate=truncate)
    said = answer(program or programs, top=top or 5, any_batch=any_batch, device=device, **keywords)
    if top and not said.answers:
        note("--top has no answers to rank; `pt2 pack --processor` stores a model's labels")
    if out:
        from pt2kit._data.tensor_files import write_tensors

        if not said.tensors:
            raise InputError("a generated text has no outputs to save", "Use `pt2 generate -o`.")
        write_tensors(out, {k: v for k, v in said.tensors.items() if not isinstance(v, str | None)})
        note(f"saved the outputs to {out}")
    report: Report = structs.replace(said, inputs=source)
    if program and is_diagnosis:
        fed = feeding.feed(program, truncate=truncate)
        if find_nan:
            report = _nan_origin(program, fed, grad, device)
        else:
            report = _profile(program, fed, device, timeline)
            view.save_page(html, program, report)
    show(report, as_json)
    sys.exit(0 if report else 1)


def _nan_origin(program: Program, fed: Fed, grad: str | None, device: str | None) -> Report:
    from pt2kit._api.diagnostics import find_nan

    grad_of = on_inputs(objective(program, grad), fed)
    return find_nan(program, fed.args, fed.kwargs, grad_of=grad_of, device=device)


def _profile(program: Program, fed: Fed, device: str | None, timeline: str | None) -> Profile:
    import torch

    from pt2kit._api.diagnostics import profile
    from pt2kit._ir.allocation import keep_freed_memory

    keep_freed_memory()
    with torch.no_grad():
        report = profile(program, fed.args, fed.kwargs, timeline=timeline, device=device)
    if timeline:
        note(f"saved the timeline to {timeline}; open it in Perfetto")
    return structs.replace(report, inputs=fed.source)
