"""pt2kit.record, which opens a job and runs it here, under torchrun or on Ray."""

import functools
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from msgspec import structs

from pt2kit._api.load import load
from pt2kit._archive.source import DeviceLike, Loadable
from pt2kit._data import user_code
from pt2kit._data.datasets.batches import Feed, open_feed
from pt2kit._data.datasets.files import Dataset, DatasetLike
from pt2kit._data.datasets.raw_columns import Preparation
from pt2kit._data.datasets.rows import Batching
from pt2kit._data.loose_inputs import Note
from pt2kit._data.user_code import import_all
from pt2kit._errors import InputError, require_count
from pt2kit._interpret.record.batch_capture import RowObjective
from pt2kit._interpret.record.job import Job
from pt2kit._interpret.record.settings import Settings, own_rank
from pt2kit._interpret.record.store import Store, open_store
from pt2kit._ir.program import Program
from pt2kit._ir.select.selection import Selectors, as_tuple
from pt2kit._notices import Progress, notify
from pt2kit._runtime.tensors import short_name


def record(
    program: Loadable,
    batches: DatasetLike,
    out: str | os.PathLike[str],
    *,
    select: Selectors = "**",
    skip: Selectors = (),
    grad_of: str | Callable[[Any, Any], torch.Tensor] | None = None,
    through_no_grad: bool = False,
    pool: str | Callable[[Any, Any, Any], torch.Tensor] | None = None,
    mask: str | None = None,
    token_axes: int | Iterable[int] = (),
    dtype: torch.dtype | str | None = None,
    stats: bool = False,
    keep: str | int | Iterable[str | int] = (),
    batch_size: int | None = None,
    shard_size: int | None = None,
    skip_bad: bool = False,
    seed: int = 0,
    device: DeviceLike = None,
    progress: Progress | None = None,
    processor: str | None = None,
    columns: Mapping[str, str] | None = None,
    truncate: bool = False,
    per_sample: Literal["full", "norm"] | None = None,
    recheck: bool = True,
    ray: str | None = None,
    workers: int | None = None,
    imports: Sequence[str] = (),
) -> Store:
    """Capture the selection for every sample into a folder, or resume doing so.

    Under torchrun every rank must make the call, and the store is complete once the last returns.

    Args:
        program: A `Program`, or anything that `load` takes.
        batches: An iterable, a dataset, a path, `script.py:func` or a `Dataset`. Its items are
            samples or batches, each a tensor, a tuple or a dict.
        out: The store's folder.
        select: As for `capture`.
        skip: As for `capture`.
        grad_of: `grad_of(output, batch)` returns one loss for each row. It may be named as
            `script.py:func`, or be an objective such as "logits[:,argmax]".
        through_no_grad: As for `capture`.
        pool: "mean", "max", "first" or "last" over the tokens, the same with axes ("mean:2,3"), or
            `pool(activation, gradient, batch)`, which may be named as `script.py:func`.
        mask: The column that marks padding. By default the program's masks, or else
            "attention_mask"; "" for none.
        token_axes: The axes that have the tokens, where the file can't tell.
        dtype: Store floats as this.
        stats: Keep statistics in place of tensors.
        keep: The columns to store too. A tuple's go by their position.
        batch_size: The samples in a batch. By default the program's, or 16.
        shard_size: The rows in a shard.
        skip_bad: List bad samples in the manifest, and go on.
        seed: The seed for random operators.
        device: As for `run`.
        progress: As for `compare`, with the samples of this call. By default a terminal
            or a notebook shows the count.
        processor: `hf:ID` or a folder, whose processor reads the `text`, `image` and `audio`
            columns. By default, the one that the archive stores.
        columns: As for `Dataset`.
        truncate: As for `Dataset`.
        per_sample: For `weight:` addresses, store each row's own gradient, or its norm, in place
            of the weight and the batch's sum.
        recheck: If the job calls a function of yours, compute every finished shard again to see
            that it still gives the same. With False, only the first is.
        ray: Run on the Ray cluster at this address, or on a private one for "local".
        workers: The number of Ray actors. By default, one for each CPU, or for each GPU.
        imports: Modules or scripts that register custom operators. Each Ray actor imports them.

    Returns:
        The `Store`.

    Raises:
        InputError: A sample is bad, an option doesn't suit the program, or the folder holds
            another job's store.
        NotFoundError: A selector picks nothing.
        RunError: The program can't run here, or Ray gave up on a shard.

    Example:
        ids = torch.randint(0, 20, (40, 6))
        store = pt2kit.record("model.pt2", ids, "pooled", select="layers.*", pool="mean")
    """
    names = [keep] if isinstance(keep, str | int) else keep
    settings = Settings(
        select=as_tuple(select),
        skip=as_tuple(skip),
        grad_of=grad_of,
        through_no_grad=through_no_grad,
        pool=pool,
        mask=mask,
        token_axes=(token_axes,) if isinstance(token_axes, int) else tuple(token_axes),
        dtype=None if dtype is None else short_name(dtype),
        stats=stats,
        keep=tuple(map(str, names)),
        batch_size=batch_size,
        shard_size=shard_size,
        skip_bad=skip_bad,
        seed=seed,
        device=device,
        per_sample=per_sample,
        recheck=recheck,
    )
    own = structs.replace(settings, device=_driver_device(device, ray, workers))
    dataset = batches if isinstance(batches, Dataset) else Dataset(batches)
    renamed = {**dataset.columns, **(columns or {})}
    dataset = Dataset(dataset.source, columns=renamed, truncate=dataset.truncate or truncate)
    loaded = load(program)
    import_all(imports)
    note = notify if own_rank().index == 0 else lambda _: None
    job = open_job(loaded, dataset, Path(out), own, processor, note)
    if warning := job.disk_warning():
        note(warning)
    # Actors map an archive from its path. They are sent the items of a source that has no index.
    archive = program if isinstance(program, str | os.PathLike) else loaded
    source = job.feed.head_only() if ray and job.feed.size is None else dataset
    reopen = functools.partial(_reopen, archive, imports, source, Path(out), settings, processor)
    with _sample_counter() as counter:
        run_job(job, reopen, device=device, ray=ray, workers=workers, progress=progress or counter)
    return open_store(out, partial=True)


def _reopen(
    program: Loadable,
    imports: Sequence[str],
    source: Dataset | Feed,
    out: Path,
    settings: Settings,
    processor: str | None,
    device: DeviceLike,
) -> Job:
    loaded = load(program)
    import_all(imports)
    return open_job(loaded, source, out, structs.replace(settings, device=device), processor)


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


def _driver_device(device: DeviceLike, ray: str | None, workers: int | None) -> DeviceLike:
    """Where this process runs the program. Options that can't go together are an error."""
    require_count("workers", workers)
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
def _sample_counter() -> Iterator[Progress]:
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
