"""pt2 capture, of one run or of a dataset."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec import Struct, structs

from pt2kit._cli import view
from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import note, progress, show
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
from pt2kit._cli.shared.options import import_torch
from pt2kit._data import user_code
from pt2kit._errors import InputError

if TYPE_CHECKING:
    from pt2kit._api.capture import Replacement
    from pt2kit._ir.program import Program
    from pt2kit._ir.select.selection import Target
    from pt2kit._notices import Progress


hide_input = click.option(
    "--hide-input", is_flag=True, help="Keep the text and the image out of the --html page."
)


_LOG_SECONDS = 30


class Recording(Struct):
    batch_size: int | None = None
    keep: tuple[str, ...] = ()
    pool: str | None = None
    mask: str | None = None
    token_axis: tuple[int, ...] = ()
    dtype: str | None = None
    stats: bool = False
    skip_bad: bool = False
    shard_size: int | None = None
    per_sample: str | None = None
    no_recheck: bool = False
    ray: str | None = None
    workers: int | None = None

    def is_wanted(self, reading: Reading, rivals: dict[str, object]) -> bool:
        """Whether --dataset was given. `rivals` are the options that can't go with it."""
        if reading.dataset is not None:
            if given := [flag for flag, value in rivals.items() if value]:
                raise InputError(f"{given[0]} can't go with --dataset", "Give one or the other.")
            return True
        for field in self.__struct_fields__:
            if getattr(self, field) != getattr(Recording(), field):
                raise InputError(f"--{field.replace('_', '-')} needs --dataset")
        return False


def _count(flag: str, help: str) -> Callable[[options.Verb], options.Verb]:
    return click.option(flag, type=click.IntRange(1), metavar="N", help=help)


recording = options.grouped(
    "recording",
    Recording,
    _count(
        "--batch-size",
        "Samples in a batch. It needs --dataset, as do the options down to --workers.  "
        "[default: the program's, or 16]",
    ),
    click.option("--keep", multiple=True, metavar="COLUMN", help="Store it too. Repeatable."),
    click.option(
        "--pool",
        metavar="HOW",
        help="mean, max, first or last over the tokens; the same with axes, as in mean:2,3; or "
        "script.py:func of (activation, gradient, batch).",
    ),
    click.option("--mask", metavar="COLUMN", help="Marks padding.  [default: the program's masks]"),
    click.option(
        "--token-axis",
        multiple=True,
        type=int,
        metavar="AXIS",
        help="The axis that has the tokens, where the file can't tell. Repeatable.",
    ),
    click.option("--dtype", metavar="DTYPE", help="Store floats as this, such as bfloat16."),
    click.option("--stats", is_flag=True, help="Keep only statistics and histograms."),
    click.option("--skip-bad", is_flag=True, help="List bad samples in the manifest, and go on."),
    _count("--shard-size", "Rows in a shard.  [default: 256, or fewer to fit 64 MB]"),
    click.option(
        "--per-sample",
        type=click.Choice(["full", "norm"]),
        is_flag=False,
        flag_value="full",
        help="Give weight: addresses one gradient for each row, or its norm.",
    ),
    click.option(
        "--no-recheck",
        is_flag=True,
        help="On resuming, take your functions to be unchanged if the first shard is.",
    ),
    click.option("--ray", metavar="ADDRESS", help="Run on this Ray cluster, or on a 'local' one."),
    _count("--workers", "Ray actors.  [default: one for each CPU, or GPU with --device cuda]"),
)


def _record_dataset(
    file: str,
    out: str | None,
    opening: options.Opening,
    reading: Reading,
    recording: Recording,
    as_json: bool,
    **choices: Any,
) -> None:
    """`choices` are the keywords of `record` that a single capture has too."""
    if out is None:
        raise InputError("--dataset needs a folder to write to", "Add -o DIR.")

    from pt2kit._api.record import record
    from pt2kit._data.datasets.files import Dataset
    from pt2kit._interpret.record.settings import own_rank

    choices |= structs.asdict(recording)
    choices["token_axes"] = choices.pop("token_axis")
    choices["recheck"] = not choices.pop("no_recheck")
    # Ray's actors map a path for themselves, but have to be sent a copy of a loaded program.
    program = opening.load(file) if opening.program or opening.trust else file
    dataset = Dataset(str(reading.dataset), columns=reading.columns, truncate=reading.truncate)
    speaks = own_rank().index == 0
    with _progress_bar(speaks) as update:
        store = record(program, dataset, out, imports=opening.imports, progress=update, **choices)
    if speaks:
        show(store.report(), as_json)


@contextmanager
def _progress_bar(shown: bool) -> Iterator[Progress]:
    """A bar on a terminal, and in a log a line now and then."""
    if not shown:
        yield lambda *_: None
        return
    start = logged = time.monotonic()

    def update(done: int, total: int | None, stage: str) -> None:
        nonlocal logged
        now = time.monotonic()
        rate = done / max(now - start, 1e-6)
        draw(done, total, f"{rate:,.1f} samples/s")
        if now - logged > _LOG_SECONDS and not sys.stderr.isatty():
            logged = now
            left = f" of {total:,}, {(total - done) / rate / 60:,.1f} min left" if total else ""
            note(f"recorded {done:,} samples{left}, {rate:,.1f} a second")

    with progress("Recording") as draw:
        yield update


def shown_inputs(
    program: Program, feeding: Feeding, fed: Fed, objective: str | None, *, hides: bool
) -> dict[str, object]:
    """As the options of `pt2kit.view`."""
    from pt2kit._interpret.answers import Words
    from pt2kit._runtime.masks import real_tokens

    facts = {"objective": objective or ""}
    if hides:
        return {"facts": facts}
    shown: dict[str, Any] = {"facts": facts | {"inputs": fed.source}}
    if feeding.texts and "input_ids" in fed.columns:
        words = Words(program, feeding.processor)
        ids = fed.columns["input_ids"][0]
        real = real_tokens(program, fed.columns, "input_ids")
        mask = [True] * len(ids) if real is None else real[0].tolist()
        pairs = zip(ids.tolist(), mask, strict=True)
        shown["tokens"] = [words.token(number) if is_real else None for number, is_real in pairs]
    images = (
        leaf for leaf in fed.leaves if getattr(leaf, "ndim", 0) == 4 and leaf.shape[1] in (1, 3)
    )
    if feeding.is_given and (batch := next(images, None)) is not None:
        shown["image"] = batch[0]
    return shown


@options.verb("capture")
@click.argument("file", type=options.PATH)
@options.selecting("**")
@grad_option
@click.option("--through-no-grad", is_flag=True, help="Let gradients pass no_grad blocks.")
@click.option("--no-output", is_flag=True, help="Run only the nodes that the selection needs.")
@click.option(
    "--patch",
    "patches",
    multiple=True,
    metavar="SELECTOR=zero|FILE|FUNC",
    help="Replace values by zeros, by script.py:func of them, or by the tensors of a capture "
    "file; SELECTOR=FILE takes only some of those. Repeatable.",
)
@options.any_batch
@feeding
@reading("Record every sample to the folder -o, or resume")
@recording
@options.output("A safetensors file, with gradients under grad/ADDRESS. With --dataset, a folder.")
@view.html
@hide_input
@options.device
@options.opening
def command(
    file: str,
    select: tuple[str, ...],
    skip: tuple[str, ...],
    grad: str | None,
    through_no_grad: bool,
    no_output: bool,
    patches: tuple[str, ...],
    any_batch: bool,
    feeding: Feeding,
    reading: Reading,
    recording: Recording,
    out: str | None,
    html: str | None,
    hide_input: bool,
    device: str | None,
    opening: options.Opening,
    as_json: bool,
) -> None:
    """Get any module's activations and gradients.

    \b
    Example:
      pt2 capture model.pt2 --select 'encoder.layer.*' --grad 'logits[:,argmax]'
    """
    from pt2kit._ir.select import selection

    for_one_run = {"--input": feeding.inputs, "--dim": feeding.dims, "--patch": patches}
    if recording.is_wanted(
        reading,
        for_one_run
        | {
            "--html": html,
            "--text": feeding.texts,
            "--image": feeding.images,
            "--audio": feeding.sounds,
        },
    ):
        _record_dataset(
            file,
            out,
            opening,
            reading,
            recording,
            as_json,
            select=select,
            skip=skip,
            grad_of=grad,
            through_no_grad=through_no_grad,
            seed=feeding.seed,
            device=device,
            processor=feeding.processor,
        )
        return
    program = opening.load(file)
    targets = selection.select(program, select, skip)
    import_torch()

    import torch

    from pt2kit._api.capture import capture, save_trace
    from pt2kit._runtime.probes.summaries import capture_report

    grad_of = objective(program, grad)
    fed = feeding.feed(program)
    with torch.no_grad():
        trace = capture(
            program,
            fed.args,
            fed.kwargs,
            select=select,
            skip=skip,
            grad_of=on_inputs(grad_of, fed),
            replace=replacements(program, patches),
            any_batch=any_batch,
            output=not no_output,
            through_no_grad=through_no_grad,
            device=device,
        )
    if out:
        note(f"saved {save_trace(trace, out)} tensors to {out}")
    if html:
        shown = shown_inputs(program, feeding, fed, grad, hides=hide_input)
        view.save_page(html, program, trace, **shown)
    show(capture_report(trace, targets, fed.source, grad), as_json)


def replacements(program: Program, patches: tuple[str, ...]) -> dict[str, Replacement]:
    """What --patch asks for, as the `replace` of `capture` and `generate`."""
    import torch

    from pt2kit._data.tensor_files import read_capture
    from pt2kit._ir.select.selection import select

    replace: dict[str, Any] = {}
    for text in patches:
        selector, equals, source = text.partition("=")
        if not equals or Path(text).exists():
            selector, source = "", text
        if selector and source == "zero":
            replace[selector] = torch.zeros_like
            continue
        if selector and user_code.is_reference(source):
            replace[selector] = user_code.function(source)
            continue
        if not Path(source).is_file():
            raise InputError(
                f"can't read the patch {text!r}",
                "Write SELECTOR=zero or SELECTOR=script.py:func, or give a capture file.",
            )
        tensors = read_capture(source)[0]
        for address in [t.address for t in select(program, selector)] if selector else tensors:
            if address not in tensors:
                raise InputError(f"{source!r} has nothing at {address!r}")
            replace[_one_call(select(program, address)[0], address)] = tensors[address]
    return replace


def _one_call(target: Target, address: str) -> str:
    """As a selector, a bare module name means every call, but as an address only the first."""
    if target.call is None or target.address != address or target.call.index:
        return address
    return f"{target.call.address}@0{address.removeprefix(target.call.address)}"
