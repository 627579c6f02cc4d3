"""Runs a job's shards on Ray actors. Ray places them, restarts them and retries their tasks."""

import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from types import ModuleType
from typing import Any
from unittest import mock

from pt2kit._data.datasets.batches import Items
from pt2kit._data.datasets.rows import Bad, Rows
from pt2kit._errors import Error, InputError, RunError, first_line
from pt2kit._interpret.record.job import Job
from pt2kit._notices import Progress, notify
from pt2kit._torch.provenance import our_imports

_RETRIES = 3
_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name: on any system, without this Ray swaps 127.0.0.1 for an outward address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


class _Worker:
    """Loads the program on its first task. Errors are returned, so that they arrive as they are."""

    def __init__(self, open_job: Callable[[], Job], folder: str) -> None:
        self._open_job = open_job
        self._folder = folder
        self._job: Job | None = None

    def record(self, index: int, items: list[Rows | Bad] | None, is_replay: bool) -> int | Error:
        """Write a shard and count its samples, or else check a finished one."""
        counts: list[int] = []
        try:
            if self._job is None:
                if not os.path.isdir(self._folder):
                    raise InputError(
                        f"a Ray worker can't see {self._folder!r}",
                        "Work in a folder that every node has at the same path.",
                    )
                os.chdir(self._folder)
                with our_imports():
                    self._job = self._open_job()
            job = self._job
            own = (
                job.feed.shard(index, job.manifest.items_per_shard)
                if items is None
                else iter(items)
            )
            if is_replay:
                job.replay(index, own)
            else:
                job.compute(index, own, counts.append).write()
        except Error as error:
            return error
        return sum(counts)


def run_on_ray(
    job: Job,
    open_job: Callable[[], Job],
    address: str,
    *,
    workers: int | None,
    gpu: bool,
    progress: Progress,
) -> None:
    """`open_job` is sent to each actor, and must make the same job there."""
    # Ray repeats what its workers print, and standard output is for the report.
    with redirect_stdout(sys.stderr), _connected(address, workers) as ray:
        count = actor_count(ray.cluster_resources(), workers, gpu=gpu, is_local=address == "local")
        actor = ray.remote(
            num_cpus=1, num_gpus=int(gpu), max_restarts=-1, max_task_retries=_RETRIES
        )(_Worker)
        pool = ray.util.ActorPool([])
        unstarted, done, left = count, 0, job.rows_left()

        def collect() -> None:
            nonlocal done
            result = pool.get_next_unordered()
            if isinstance(result, Error):
                raise result
            done += result
            progress(done, left and max(done, left), "recording")

        def submit(index: int, items: Items, *, is_replay: bool = False) -> None:
            nonlocal unstarted
            if unstarted and not pool.has_free():
                try:
                    pool.push(actor.remote(open_job, os.getcwd()))
                except (TypeError, pickle.PicklingError) as error:
                    raise InputError(
                        f"can't send the job to Ray: {first_line(error.__cause__ or error)}",
                        "The dataset and the functions must be picklable. An iterator needn't be.",
                    ) from error
                unstarted -= 1
            while not pool.has_free():
                collect()
            task = index, None if job.feed.size is not None else list(items), is_replay
            pool.submit(lambda worker, task: worker.record.remote(*task), task)

        def replay(index: int, items: Items) -> None:
            submit(index, items, is_replay=True)  # The driver may have other hardware.
            collect()

        try:
            for index, items in job.remaining(replay=replay):
                submit(index, items)
            while pool.has_next():
                collect()
        except ray.exceptions.RayError as error:
            raise RunError(
                f"Ray gave up on a shard: {first_line(getattr(error, 'cause', None) or error)}",
                "Finished shards are kept. Run the same command to resume.",
            ) from error
    job.finish()


def actor_count(
    resources: Mapping[str, float], workers: int | None, *, gpu: bool, is_local: bool
) -> int:
    """How many actors to ask for. A cluster that autoscales adds nodes only once they wait."""
    kind = "GPU" if gpu else "CPU"
    available = int(resources.get(kind, 0))
    if is_local and not available:
        raise InputError(f"this machine has no {kind} for Ray")
    if available:
        return min(workers or available, available)
    notify(
        f"the Ray cluster has no {kind} yet; waiting for it to scale up, which never ends if it "
        "doesn't autoscale"
    )
    return workers or 1


@contextmanager
def _connected(address: str, workers: int | None) -> Iterator[ModuleType]:
    """Gives the `ray` module, connected. For "local" it starts a private cluster on loopback."""
    with ExitStack() as stack:
        if address == "local":
            stack.enter_context(mock.patch.dict(os.environ, _PRIVATE))
        try:
            import ray
        except ImportError:
            raise InputError("--ray needs Ray", "Install pt2kit with its `ray` extra.") from None
        stack.callback(ray.shutdown)
        options: dict[str, Any] = {}
        if address == "local":
            _keep_to_loopback(stack)
            options = {
                "num_cpus": workers,
                "_node_ip_address": "127.0.0.1",
                "include_dashboard": False,
            }
        try:
            ray.init(address, logging_level=logging.ERROR, **options)
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(
                f"can't use Ray at {address!r}: {first_line(error)}",
                "Give a running cluster's HOST:PORT, 'auto', or 'local' for a private one.",
            ) from error
        yield ray


def _keep_to_loopback(stack: ExitStack) -> None:
    """Ray has no options for these, so we refuse to start a release that has moved them."""
    stand_ins = {
        # The variable is read at import, which may have happened already.
        "ray._private.ray_constants.ENABLE_RAY_CLUSTER": False,
        # With the dashboard and usage reports off, its process still asks clouds for metadata.
        "ray._private.services.start_api_server": lambda *_, **__: (None, None),
        "ray._private.accelerators.tpu._get_tpu_metadata": lambda *_, **__: None,
    }
    try:
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(name, stand_in))
    except (AttributeError, ImportError):
        raise InputError(
            "can't keep this release of Ray on loopback",
            "Start a cluster with `ray start --head`, and pass its address to --ray.",
        ) from None
