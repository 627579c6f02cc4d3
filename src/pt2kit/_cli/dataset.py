"""pt2 capture --dataset"""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec import Struct

from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import note, progress, show
from pt2kit._cli.shared.inputs import Reading
from pt2kit._data import user_code
from pt2kit._errors import InputError

if TYPE_CHECKING:
    from pt2kit._interpret.record.job import Job
    from pt2kit._notices import Progress
    from pt2kit._runtime.devices import DeviceLike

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


def _count(flag: str, help: str) -> Any:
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


class RecordRequest(Struct):
    """The command line as plain data, from which each Ray actor makes the same job."""

    file: str
    out: str | None
    opening: options.Opening
    reading: Reading
    recording: Recording
    select: tuple[str, ...]
    skip: tuple[str, ...]
    grad: str | None
    through_no_grad: bool
    seed: int
    device: str | None
    processor: str | None = None


def record_dataset(request: RecordRequest, as_json: bool) -> None:
    recording = request.recording
    if request.out is None:
        raise InputError("--dataset needs a folder to write to", "Add -o DIR.")

    from pt2kit._interpret.record.launch import driver_device, run_job
    from pt2kit._interpret.record.settings import own_rank
    from pt2kit._interpret.record.store import open_store

    speaks = own_rank().index == 0
    ray, workers = recording.ray, recording.workers
    job = _open_job(request, driver_device(request.device, ray, workers), speaks=speaks)
    if speaks and (warning := job.disk_warning()):
        note(warning)
    with _progress_bar(speaks) as update:
        reopen = functools.partial(_open_job, request)
        run_job(job, reopen, device=request.device, ray=ray, workers=workers, progress=update)
    if speaks:
        show(open_store(request.out, partial=True).report(), as_json)


def _open_job(request: RecordRequest, device: DeviceLike, *, speaks: bool = False) -> Job:
    """Each Ray actor does this too, since it must import the user's scripts for itself."""
    from pt2kit._interpret.record.batch_capture import RowObjective
    from pt2kit._interpret.record.launch import open_job
    from pt2kit._interpret.record.settings import Settings

    def resolved(text: str | None) -> Any:
        is_code = text and user_code.is_reference(text) and not text.startswith("output:")
        return user_code.function(text) if text and is_code else text

    recording, program = request.recording, request.opening.load(request.file)
    grad = resolved(request.grad)
    settings = Settings(
        select=request.select,
        skip=request.skip,
        grad_of=RowObjective(program, grad) if isinstance(grad, str) else grad,
        through_no_grad=request.through_no_grad,
        pool=resolved(recording.pool),
        mask=recording.mask,
        token_axes=recording.token_axis,
        dtype=recording.dtype,
        stats=recording.stats,
        keep=recording.keep,
        batch_size=recording.batch_size,
        shard_size=recording.shard_size,
        skip_bad=recording.skip_bad,
        seed=request.seed,
        device=device,
        columns=request.reading.columns,
        truncate=request.reading.truncate,
        per_sample=recording.per_sample,
        recheck=not recording.no_recheck,
    )
    source = request.reading.source()
    tell = note if speaks else lambda _: None
    out = Path(str(request.out))
    return open_job(program, source, out, settings, processor=request.processor, note=tell)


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
