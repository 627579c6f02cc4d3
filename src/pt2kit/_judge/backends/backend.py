"""A back end as the rest of pt2kit uses it, wherever it runs. This imports no torch itself."""

from __future__ import annotations

import math
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from pt2kit._errors import Error, InputError
from pt2kit._ir.graph import policy
from pt2kit._judge.backends.catalog import BUILT_IN, built_in_or_none
from pt2kit._judge.backends.failure import Failure, messages_of, refusal
from pt2kit._judge.backends.worker import Setup, Worker, give_back, take_worker
from pt2kit._notices import notify

if TYPE_CHECKING:
    import torch

    from pt2kit._ir.program import Program
    from pt2kit._judge.backends.adapters import Feed, Leftovers
    from pt2kit._judge.backends.host import Host
    from pt2kit._judge.backends.interface import Interface, ScopeOutput
    from pt2kit._judge.backends.reading import TextToRead

BackendLike: TypeAlias = str | Callable[[Any], Callable[..., Any]]
DEFAULT_TIMEOUT = 600.0
DEFAULT_SEARCH_TIME = 300.0
_NODES_A_TIMEOUT = 1000  # ExecuTorch takes minutes for a language model, with nothing wrong.
# Libraries whose operators the worker needs too, if the caller has imported them.
_OPERATOR_LIBRARIES = {
    "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
    "torchao": "torchao",
    "torchvision": "torchvision",
}


class OutOfTime(Exception):
    """The deadline has passed, which is no fault of the back end."""


def start_early(backend: str, imports: Sequence[str] = ()) -> None:
    """Start the back end's worker now, so that its imports run beside ours."""
    built_in_or_none(backend)
    give_back(take_worker(Setup(backend, tuple(imports))))


class Backend:
    """Converts one program at a time, and runs the result. Use it in a `with` block.

    A name or `script.py:func` runs in a worker, and a Python callable in this process. `convert`,
    `load` and `run` raise `Failure` for a refusal, a crash or a time-out. Past `deadline`, which
    is on the monotonic clock, they raise `OutOfTime`.
    """

    def __init__(
        self,
        backend: BackendLike,
        *,
        imports: Sequence[str] = (),
        timeout: float = DEFAULT_TIMEOUT,
        device: str = "cpu",
    ) -> None:
        if not timeout > 0:
            raise InputError(f"the time limit must be above 0 seconds, not {timeout}")
        self.built_in = built_in_or_none(backend)
        self.is_named = isinstance(backend, str)
        self._given = backend
        self._worker: Worker | None = None
        self._host: Host | None = None
        if isinstance(backend, str):
            self.name = backend
            self._worker = take_worker(Setup(backend, tuple(imports)))
        elif callable(backend):
            self.name = getattr(backend, "__name__", type(backend).__name__)
        else:
            raise InputError(
                f"a {type(backend).__name__} is not a back end",
                f"Give {', '.join(BUILT_IN)}, script.py:func or a function.",
            )
        self.device = device
        self.conversions = 0
        self.deadline = math.inf
        self._timeout = timeout
        self._folder = Path(tempfile.mkdtemp(prefix="pt2-"))
        self._path = self._folder

    def __enter__(self) -> Backend:
        return self

    def __exit__(self, *_: object) -> None:
        worker, self._worker = self._worker, None
        try:
            # The user's code may have changed by the next call, so a worker that read it ends.
            if worker and self.built_in and not worker.setup.imports and worker.is_alive:
                if worker.is_ready:
                    worker.request("load", "forget", (), self._timeout)
                give_back(worker)
                worker = None
        except Failure:
            pass
        finally:
            if worker:
                worker.stop()
            shutil.rmtree(self._folder, ignore_errors=True)

    def convert(
        self, program: Program, path: Path | None = None, metadata: Mapping[str, str] | None = None
    ) -> Leftovers | None:
        """Make the artefact, at `path` or else in a scratch folder, and load it."""
        from pt2kit._edit.portability import with_plain_outputs
        from pt2kit._judge.backends.interface import with_plain_containers
        from pt2kit._runtime.executor.operators import kernels

        kernels(program)  # What we refuse to run, no back end gets.
        self._place_for(program)
        # In this process, the function may be given the containers that the model took.
        program = with_plain_containers(program) if self._worker else with_plain_outputs(program)
        suffix = self.built_in.suffix if self.built_in else ""
        path = path or self._folder / f"part{suffix}"
        self._time_left()
        self.conversions += 1
        leftovers: Leftovers | None = self._ask(
            "convert",
            "convert",
            program,
            path,
            self._run_device,
            dict(metadata or {}),
            patience=max(1, len(program.flow.steps) / _NODES_A_TIMEOUT),
        )
        self.load(path)
        return leftovers

    def load(self, path: Path | None = None) -> None:
        """Load a finished artefact, or the last one again, so that its state starts afresh."""
        self._path = path or self._path
        self._ask("load", "load", self._path, self._run_device)

    def run(self, feed: Feed) -> Any:
        return self._ask("run", "run", feed)

    def milliseconds(self, feed: Feed) -> float:
        return float(self._ask("run", "milliseconds", feed))

    def interface(self) -> Interface:
        """What the loaded file says of itself."""
        found: Interface = self._ask("load", "interface", self._path)
        return found

    def written(self, path: Path, reading: TextToRead) -> tuple[list[int], torch.Tensor]:
        """The text that delivered files generate, and its scores. This unloads the artefact."""
        found: tuple[list[int], torch.Tensor] = self._ask("run", "written", path, reading)
        return found

    def scope_outputs(self, feed: Feed) -> list[ScopeOutput]:
        """The values that leave modules in the loaded .onnx."""
        return list(self._ask("run", "scope_outputs", self._path, feed))

    @property
    def _run_device(self) -> str:
        return "cpu" if self.built_in and self.built_in.is_cpu_only else self.device

    def _place_for(self, program: Program) -> None:
        """See that the back end runs where the program's custom operators are registered."""
        targets = sorted({step.node.target for step in program.flow.steps})
        custom = tuple(filter(policy.is_custom, targets))
        if self._worker is None or not custom:
            return
        namespaces = {target.partition(".")[0] for target in custom}
        libraries = [_OPERATOR_LIBRARIES[name] for name in namespaces & _OPERATOR_LIBRARIES.keys()]
        imported = [library for library in libraries if library in sys.modules]
        if not self._ask("convert", "has_operators", custom, imported):
            notify(
                f"the back end {self.name!r} runs in this process, which a crash would end, since "
                "only here are the program's operators registered; name their module in imports="
            )
            self._worker.stop()
            self._worker = None

    def _time_left(self) -> float:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise OutOfTime
        return left

    def _ask(self, stage: str, method: str, *arguments: object, patience: float = 1) -> Any:
        left = self._time_left()
        if self._worker:
            try:
                seconds = min(patience * self._timeout, left)
                return self._worker.request(stage, method, arguments, seconds)
            except Failure:
                if time.monotonic() < self.deadline:
                    raise
                raise OutOfTime from None
        host = self._host = self._host or self._local_host()
        try:
            return getattr(host, method)(*arguments)
        except Error:
            raise
        except Exception as error:
            raise refusal(stage, messages_of(error)) from error

    def _local_host(self) -> Host:
        from pt2kit._judge.backends.host import FunctionHost, host_for

        return host_for(self._given) if isinstance(self._given, str) else FunctionHost(self._given)
