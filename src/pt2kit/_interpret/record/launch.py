"""Opens the job of a recording, and runs it here, under torchrun or on Ray."""

import functools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import structs

from pt2kit._data import user_code
from pt2kit._data.datasets.batches import Feed, open_feed
from pt2kit._data.datasets.files import Dataset
from pt2kit._data.datasets.raw_columns import Preparation
from pt2kit._data.datasets.rows import Batching
from pt2kit._data.loose_inputs import Note
from pt2kit._errors import InputError
from pt2kit._interpret.record.batch_capture import RowObjective
from pt2kit._interpret.record.job import Job
from pt2kit._interpret.record.settings import Settings, own_rank
from pt2kit._ir.program import Program
from pt2kit._notices import Progress
from pt2kit._runtime.devices import DeviceLike


def open_job(
    program: Program,
    dataset: Dataset | Feed,
    out: Path,
    settings: Settings,
    processor: str | None,
    note: Note = lambda _: None,
) -> Job:
    """Each Ray actor does this too, so a script that is named as text is imported there as well."""
    grad_of, pool = _resolved(settings.grad_of), _resolved(settings.pool)
    if isinstance(grad_of, str):
        grad_of = RowObjective(program, grad_of)
    batching = Batching(program)
    if isinstance(dataset, Dataset):
        # The scripts come before the processor, or what they import would count as its.
        if isinstance(dataset.source, str) and user_code.is_reference(dataset.source):
            dataset = structs.replace(dataset, source=user_code.function(dataset.source)())
        dataset = open_feed(batching, dataset, note, Preparation(program, processor))
    device = own_rank().device(settings.device)
    settings = structs.replace(settings, grad_of=grad_of, pool=pool, device=device)
    return Job(batching, dataset, out, settings)


def _resolved(option: str | Callable[..., object] | None) -> str | Callable[..., object] | None:
    """The function that `script.py:func` names. Anything else stays as it is."""
    if isinstance(option, str) and user_code.is_reference(option):
        return option if option.startswith("output:") else user_code.function(option)
    return option


def driver_device(device: DeviceLike, ray: str | None, workers: int | None) -> DeviceLike:
    """Where this process runs the program. Options that can't go together are an error."""
    if workers is not None and (type(workers) is not int or workers < 1):
        raise InputError(f"workers must be a whole number from 1, not {workers!r}")
    if workers and not ray:
        raise InputError(
            "--workers needs --ray", "Add --ray local (ray='local'), or run under torchrun."
        )
    if ray and own_rank().count > 1:
        raise InputError("--ray can't run under torchrun", "Use one or the other.")
    # The driver of a cluster only tries the first samples, and may have no GPU.
    return "cpu" if ray else device


def run_job(
    job: Job,
    reopen: Callable[[DeviceLike], Job],
    *,
    device: DeviceLike,
    ray: str | None,
    workers: int | None,
    progress: Progress,
) -> None:
    """With `ray`, each actor is sent `reopen`, which must make the same job on a given device."""
    if not ray:
        rank = own_rank()
        job.run(progress, rank.index, rank.count)
        return
    from pt2kit._interpret.record.cluster import run_on_ray

    gpu = str(device).startswith("cuda")
    on_actor = functools.partial(reopen, "cuda" if gpu else device)
    run_on_ray(job, on_actor, ray, workers=workers, gpu=gpu, progress=progress)


_SECONDS_BETWEEN = 0.2


@contextmanager
def sample_counter() -> Iterator[Progress]:
    """One line that rewrites itself, which needs no widget in a notebook. A log gets nothing."""
    is_watched = (sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules
    is_shown = is_watched and own_rank().index == 0
    line, drawn = "", 0.0

    def update(done: int, total: int | None, stage: str) -> None:
        nonlocal line, drawn
        line = (
            f"\rRecorded {done:,} of {total:,} samples" if total else f"\rRecorded {done:,} samples"
        )
        if is_shown and time.monotonic() - drawn > _SECONDS_BETWEEN:
            drawn = time.monotonic()
            print(line, end="", file=sys.stderr, flush=True)

    try:
        yield update
    finally:
        if is_shown and line:
            print(line, file=sys.stderr)
