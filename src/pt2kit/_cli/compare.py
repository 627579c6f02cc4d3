"""pt2 compare"""

import sys
from contextlib import nullcontext
from typing import Any

import click
from msgspec import structs

from pt2kit._backends.catalog import BUILT_IN, runtime_for
from pt2kit._cli import view
from pt2kit._cli.shared import objectives, options, user_code
from pt2kit._cli.shared.console import progress, show
from pt2kit._cli.shared.feeding import Fed, Feeding, feeding
from pt2kit._errors import InputError
from pt2kit._ir.program import Program
from pt2kit._results.comparison import Comparison

Call = tuple[Any, Any]


@options.verb("compare")
@click.argument("reference")
@click.argument("candidate", required=False)
@click.option(
    "--backend",
    metavar="NAME|FUNC",
    help=f"Judge a back end: {', '.join(BUILT_IN)}, or script.py:func from an ExportedProgram to "
    "a callable.",
)
@click.option("--rtol", type=float, help="The relative tolerance. By default it follows the dtype.")
@click.option("--atol", type=float, help="The absolute tolerance.")
@click.option(
    "--min-sqnr", type=float, metavar="DB", help="Judge by signal-to-noise ratio instead."
)
@click.option(
    "--min-agreement",
    type=click.FloatRange(0, 1),
    metavar="SHARE",
    help="The least share of rows with the same top class. Without a tolerance, it alone decides.",
)
@click.option("--dataset", metavar="SOURCE", help="Compare over a dataset, as `pt2 capture` takes.")
@click.option("--batch-size", type=click.IntRange(1), metavar="N", help="For --dataset.")
@click.option(
    "--outputs-only", is_flag=True, help="Compare no modules: two plain runs, no culprit."
)
@click.option(
    "--other-sizes/--no-other-sizes",
    default=True,
    help="Also compare the outputs at two more values of each dynamic size.  [default: on]",
)
@click.option(
    "--sensitivity",
    is_flag=True,
    help="Rank the layers by their effect on the outputs: a run each.",
)
@objectives.grad
@click.option(
    "--steps",
    metavar="FUNC",
    help="script.py:func that lists the inputs of several calls, between which state is carried.",
)
@click.option(
    "--generate",
    type=click.IntRange(1),
    metavar="N",
    help="Continue --text for up to N tokens, and report the first step that differs.",
)
@feeding
@view.html
@options.device
@options.opening
def command(
    reference: str,
    candidate: str | None,
    backend: str | None,
    dataset: str | None,
    grad: str | None,
    steps: str | None,
    generate: int | None,
    feeding: Feeding,
    html: str | None,
    opening: options.Opening,
    as_json: bool,
    **choices: Any,
) -> None:
    """Find the first module that goes wrong.

    Each side is an archive, an eager model (script.py:func), a file saved by `pt2 capture`, or a
    finished .onnx, .pte, OpenVINO .xml or AOTI package (--trust). Exits 1 if they differ.
    """
    from pt2kit._api.compare import compare
    from pt2kit._cli.shared.allocator import keep_freed_memory

    keep_freed_memory()
    opened = [_open(text, opening) for text in (reference, candidate) if text is not None]
    sides = [side for side, _ in opened]
    program = next((side for side in sides if isinstance(side, Program)), None)
    if program is not None:
        grad_of = objectives.objective(program, grad)
    else:  # Without an archive, no output has a name.
        grad_of = user_code.function(grad) if grad else None
    if steps:
        choices["steps"] = user_code.function(steps)()

    own_call = next((call for _, call in opened if call), None)
    call: Call = (None, None)
    fed: Fed | None = None
    if generate:
        if dataset or steps or backend or grad or program is None:
            raise InputError(
                "--generate needs an archive, and can't go with --dataset, --steps, "
                "--backend or --grad"
            )
        source = ""
    elif dataset is not None:
        if feeding.is_given or feeding.dims:
            raise InputError("--dataset can't go with other inputs", "Give one or the other.")
        choices["dataset"] = user_code.dataset(dataset)
        choices["processor"], source = feeding.processor, f"the dataset {dataset}"
    elif steps:
        source = f"the steps from {steps}"
    elif program and (feeding.is_given or feeding.dims or not own_call):
        fed = feeding.feed(program)
        call, source = (fed.args, fed.kwargs), fed.source
    elif feeding.is_given:
        raise InputError(
            "--input needs an archive on one side", "Return the inputs with the model."
        )
    else:
        call, source = own_call or call, "the model's own inputs" if own_call else ""

    def judged(args: Any, kwargs: Any) -> Comparison:
        return compare(
            sides[0],
            sides[1] if len(sides) > 1 else None,
            args,
            kwargs,
            grad_of=objectives.on_inputs(grad_of, fed),
            backend=backend,
            imports=opening.imports,
            trust=opening.trust,
            progress=update,
            **choices,
        )

    with progress("Comparing") if dataset else nullcontext() as update:
        if generate and program:
            from pt2kit._cli.shared.generated_steps import first_difference

            choices["other_sizes"] = False
            result = first_difference(program, feeding, generate, choices["device"], judged)
        else:
            result = structs.replace(judged(*call), inputs=source)
    view.save_page(html, program, result)
    show(result, as_json)
    sys.exit(0 if result.ok else 1)


def _open(text: str, opening: options.Opening) -> tuple[Any, Call | None]:
    """A side, and the inputs that came with it."""
    from pt2kit._api.compare import is_capture_file
    from pt2kit._inputs.factory import model_and_inputs

    if is_capture_file(text) or runtime_for(text):
        return text, None
    if not user_code.is_reference(text):
        return opening.load(text), None
    opening.import_modules()
    made = model_and_inputs(user_code.function(text)(), text)
    return made.model, (made.args, made.kwargs) if made.has_inputs else None
