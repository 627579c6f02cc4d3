"""pt2 compare"""

import sys
from typing import Any

import click
from msgspec import structs

from pt2kit._cli import view
from pt2kit._cli.shared import objectives, options, user_code
from pt2kit._cli.shared.console import note, show
from pt2kit._cli.shared.feeding import Feeding, feeding
from pt2kit._errors import InputError
from pt2kit._ir.program import Program


@options.verb("compare")
@click.argument("reference")
@click.argument("candidate", required=False)
@click.option(
    "--backend",
    metavar="aoti|FUNC",
    help="Judge a compiler: aoti, or script.py:func from an ExportedProgram to a callable.",
)
@click.option("--rtol", type=float, help="The relative tolerance. By default it follows the dtype.")
@click.option("--atol", type=float, help="The absolute tolerance.")
@click.option(
    "--min-sqnr", type=float, metavar="DB", help="Judge by signal-to-noise ratio instead."
)
@objectives.grad
@click.option(
    "--steps",
    metavar="FUNC",
    help="script.py:func that lists the inputs of several calls, between which state is carried.",
)
@feeding
@view.html
@options.device
@options.opening
def command(
    reference: str,
    candidate: str | None,
    backend: str | None,
    grad: str | None,
    steps: str | None,
    feeding: Feeding,
    html: str | None,
    opening: options.Opening,
    as_json: bool,
    **choices: Any,
) -> None:
    """Find the first module that goes wrong.

    Each side is an archive, an eager model (script.py:func), or a file saved by `pt2 capture`.
    Exits 1 if they differ.
    """
    from pt2kit._api.compare import compare
    from pt2kit._cli.shared.allocator import keep_freed_memory

    keep_freed_memory()
    opened = [_open(text, opening) for text in (reference, candidate) if text is not None]
    sides = [side for side, _ in opened]
    program = next((side for side in sides if isinstance(side, Program)), None)
    call, source = next(((c, "the model's own inputs") for _, c in opened if c), ((None, None), ""))
    if steps:
        call, source = (None, None), f"the steps from {steps}"
    elif program and (feeding.is_given or feeding.dims or not source):
        fed = feeding.feed(program)
        call, source = (fed.args, fed.kwargs), fed.source
        _check_saved_inputs(sides, fed.leaves)
    elif feeding.is_given:
        raise InputError(
            "--input needs an archive on one side", "Return the inputs with the model."
        )
    if program is not None:
        grad_of = objectives.objective(program, grad)
    else:  # Without an archive, no output has a name.
        grad_of = user_code.function(grad) if grad else None
    result = compare(
        sides[0],
        sides[1] if len(sides) > 1 else None,
        *call,
        steps=user_code.function(steps)() if steps else None,
        backend=user_code.function(backend)
        if backend and user_code.is_reference(backend)
        else backend,
        grad_of=grad_of,
        **choices,
    )
    result = structs.replace(result, inputs=source)
    view.save_page(html, program, result)
    show(result, as_json)
    sys.exit(0 if result.ok else 1)


def _open(text: str, opening: options.Opening) -> tuple[Any, tuple[Any, Any] | None]:
    """A side, and the inputs that came with it."""
    import torch

    from pt2kit._api.compare import is_capture_file
    from pt2kit._runtime.containers import as_call

    if is_capture_file(text):
        return text, None
    if not user_code.is_reference(text):
        return opening.load(text), None
    opening.import_modules()
    match user_code.function(text)():
        case torch.nn.Module() as model:
            return model, None
        case (torch.nn.Module() as model, inputs):
            return model, as_call(inputs)
        case (torch.nn.Module() as model, args, kwargs, *_):
            return model, (as_call(args)[0], kwargs)
    raise InputError(f"{text} must return a model, or a model and its inputs")


def _check_saved_inputs(sides: list[Any], leaves: list[Any]) -> None:
    from pt2kit._inputs.capture_file import fingerprint, read_capture

    for path in (side for side in sides if isinstance(side, str)):
        if read_capture(path)[2] not in (None, fingerprint(leaves)):
            note(f"{path} was captured on other inputs than these, or in another dtype")
