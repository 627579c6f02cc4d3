"""pt2 compare"""

import sys
from typing import Any, NoReturn

import click
from msgspec import structs

from pt2kit._archive.reader import DEFAULT_NAME
from pt2kit._cli import view
from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import announce, progress, show
from pt2kit._cli.shared.inputs import (
    Fed,
    Feeding,
    Reading,
    feeding,
    grad_option,
    objective,
    on_inputs,
    reading,
)
from pt2kit._data import user_code
from pt2kit._errors import InputError
from pt2kit._ir.program import Program
from pt2kit._judge.backends.backend import DEFAULT_SEARCH_TIME
from pt2kit._judge.backends.catalog import BUILT_IN, runtime_for
from pt2kit._report.results.comparison import Comparison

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
@options.criteria
@reading("Compare over these samples")
@options.labels
@click.option("--batch-size", type=click.IntRange(1), metavar="N", help="For --dataset.")
@click.option("--outputs-only", is_flag=True, help="Compare no modules, and name no culprit.")
@click.option(
    "--other-sizes/--no-other-sizes",
    default=True,
    help="Also try made-up inputs: other sizes, other values, a second call.  [default: on]",
)
@click.option(
    "--sensitivity",
    is_flag=True,
    help="Rank the layers by their effect on the outputs: a run each.",
)
@grad_option
@click.option(
    "--steps",
    metavar="FUNC",
    help="script.py:func that lists the inputs of several calls, between which state is carried.",
)
@click.option(
    "--generate",
    type=click.IntRange(1),
    metavar="N",
    help="Generate up to N tokens from --text or --audio, and report the first step that differs.",
)
@click.option("--chat", is_flag=True, help="With --generate, use the model's chat template.")
@options.search_time(DEFAULT_SEARCH_TIME)
@feeding
@view.html
@options.device
@options.opening
def command(
    reference: str,
    candidate: str | None,
    backend: str | None,
    reading: Reading,
    grad: str | None,
    steps: str | None,
    generate: int | None,
    chat: bool,
    feeding: Feeding,
    html: str | None,
    opening: options.Opening,
    as_json: bool,
    **choices: Any,
) -> None:
    """Find the first module that goes wrong.

    Each side is an archive, an eager model (script.py:func or hf:ID), a file saved by `pt2
    capture`, or a finished .onnx, .pte, OpenVINO .xml or AOTI package (--trust). Exits 1 if they
    differ.
    """
    from pt2kit._api.compare import compare
    from pt2kit._ir.allocation import keep_freed_memory

    keep_freed_memory()
    dataset = reading.dataset
    if generate:
        is_batched = choices["labels"] or choices["batch_size"]
        if dataset or is_batched or steps or backend or grad or candidate is None:
            raise InputError(
                "--generate needs two sides, and can't go with --dataset, --steps, "
                "--backend or --grad"
            )
        choices |= {"max_new_tokens": generate, "chat": chat}
        _report(*_generation((reference, candidate), feeding, opening, choices), html, as_json)
    if chat:
        raise InputError("--chat goes with --generate")
    opened = [_open(text, opening) for text in (reference, candidate) if text is not None]
    sides = [side for side, _ in opened]
    programs = next((side for side in sides if isinstance(side, dict)), {})
    program = programs.get(DEFAULT_NAME) or next(iter(programs.values()), None)
    if program is not None:
        grad_of = objective(program, grad)
    else:  # Without an archive, no output has a name.
        grad_of = user_code.function(grad) if grad else None
    if steps:
        choices["steps"] = user_code.function(steps)()

    own_call = next((call for _, call in opened if call), None)
    call: Call = (None, None)
    fed: Fed | None = None
    if (dataset is not None or steps) and (feeding.is_given or feeding.dims):
        option = "--steps" if steps else "--dataset"
        raise InputError(f"{option} can't go with other inputs", "Give one or the other.")
    if dataset is not None:
        choices["dataset"] = reading.opened()
        choices["processor"], source = feeding.processor, f"the dataset {dataset}"
    elif steps:
        source = f"the steps from {steps}"
    elif program and (fed := feeding.for_judging(programs)):
        call, source = (fed.args, fed.kwargs), fed.source
    elif feeding.is_given or feeding.dims:
        call, source = feeding.unfitted(), f"inputs from {', '.join(feeding.inputs)}"
    else:
        call, source = own_call or call, "the model's own inputs" if own_call else ""
        fed = feeding.feed(program) if program and grad and not own_call else None

    with progress("Comparing") as update:
        result = compare(
            sides[0],
            sides[1] if len(sides) > 1 else None,
            *call,
            grad_of=on_inputs(grad_of, fed),
            backend=backend,
            imports=opening.imports,
            trust=opening.trust,
            progress=update,
            on_verdict=announce if backend and not choices["outputs_only"] else None,
            **choices,
        )
    result = structs.replace(
        result, inputs=source or next(iter(result.tried), "").removeprefix("on ")
    )
    result = structs.replace(result, sides=(reference, candidate or backend or ""))
    _report(result, programs.get(result.program, program), html, as_json)


def _report(
    result: Comparison, program: Program | None, html: str | None, as_json: bool
) -> NoReturn:
    view.save_page(html, program, result)
    show(result, as_json)
    sys.exit(0 if result.ok else 1)


def _generation(
    names: tuple[str, str], feeding: Feeding, opening: options.Opening, choices: dict[str, Any]
) -> tuple[Comparison, Program]:
    """The result, and the program that it speaks of."""
    from pt2kit._api.compare import is_capture_file
    from pt2kit._api.compare_generation import compare_generation
    from pt2kit._api.generate import decoder_and_encoder

    others = feeding.inputs or feeding.images or feeding.text_pairs
    if len(feeding.texts) + len(feeding.sounds) != 1 or others:
        raise InputError("--generate needs one --text or --audio, and no other input")
    if any(is_capture_file(name) or runtime_for(name) for name in names):
        raise InputError("--generate takes archives and eager models")
    sides = [_open(name, opening)[0] for name in names]
    for unused in ("batch_size", "labels", "other_sizes", "search_time"):
        del choices[unused]
    result = compare_generation(
        sides[0],
        sides[1],
        next(iter(feeding.texts), None),
        audio=next(iter(feeding.sounds), None),
        processor=feeding.processor,
        **choices,
    )
    result = structs.replace(result, sides=names)
    decoder, encoder = decoder_and_encoder(next(side for side in sides if isinstance(side, dict)))
    return result, encoder if encoder and not result.ok and result.step is None else decoder


def _is_eager(text: str) -> bool:
    return text.startswith("hf:") or user_code.is_reference(text)


def _open(text: str, opening: options.Opening) -> tuple[Any, Call | None]:
    """A side, and the inputs that came with it."""
    from pt2kit._api.compare import is_capture_file
    from pt2kit._data.user_code import model_and_inputs

    if is_capture_file(text) or runtime_for(text):
        return text, None
    if not _is_eager(text):
        return opening.load_all(text), None
    opening.import_modules()
    if text.startswith("hf:"):
        from pt2kit._export.pretrained import HubOptions, pretrained_model

        return pretrained_model(text, HubOptions()), None
    made = model_and_inputs(user_code.function(text)(), text)
    return made.model, (made.args, made.kwargs) if made.has_inputs else None
