"""Drives one back end in this process, which is usually the worker. It holds one artefact."""

import importlib
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec import structs

from pt2kit._data.user_code import compiler_in
from pt2kit._errors import InputError, first_line
from pt2kit._ir.graph import policy
from pt2kit._ir.program import Program
from pt2kit._judge.backends.adapters import Adapter, Feed, Leftovers, Names, Runnable
from pt2kit._judge.backends.catalog import BUILT_IN, install_hint
from pt2kit._judge.backends.delivered import open_artefacts
from pt2kit._judge.backends.integer_layers import IntegerLayer, for_runtime
from pt2kit._judge.backends.interface import (
    Interface,
    ScopeOutput,
    flattened,
    in_standard_layout,
    variable_names,
)
from pt2kit._judge.backends.reading import TextToRead, scores_along
from pt2kit._judge.backends.telemetry import stop_usage_reports
from pt2kit._runtime.bridge.to_exported import to_exported
from pt2kit._runtime.containers import unflatten
from pt2kit._runtime.tensors import copy_with_strides, from_numpy
from pt2kit._torch.dispatcher import find_kernel
from pt2kit._torch.modes import full_float32, seeded_generators
from pt2kit._torch.provenance import our_imports, users_imports
from pt2kit._torch.pytree import keyed_children

Compiler = Callable[[Any], Callable[..., Any]]
_TIMED_RUNS = 20
_TIMED_SECONDS = 0.15


class Host(ABC):
    """Its methods are the requests that a worker answers.

    One of our own errors means bad usage. Any other exception is the back end's refusal.
    """

    def __init__(self) -> None:
        self._run: Runnable | None = None
        self._device = "cpu"

    def has_operators(self, targets: tuple[str, ...], libraries: list[str]) -> bool:
        """Whether the operators are registered here, once the caller's libraries are imported."""
        with users_imports():
            for library in libraries:
                importlib.import_module(library)
        names = filter(None, map(policy.split_operator, targets))
        return all(find_kernel(*name) is not None for name in names)

    @abstractmethod
    def convert(
        self, program: Program, path: Path, device: str, metadata: dict[str, str]
    ) -> Leftovers | None:
        """Make the artefact, and say which nodes a delegate left out."""

    @abstractmethod
    def load(self, path: Path, device: str) -> None:
        """Get ready to run what `convert` made, with its state as it is at the start."""

    def run(self, feed: Feed) -> Any:
        """The result in plain containers. The inputs aren't written to."""
        assert self._run is not None
        with torch.no_grad(), seeded_generators(0), full_float32():
            return _plain(self._run(self._copied(feed)))

    def milliseconds(self, feed: Feed) -> float:
        run, own = self._run, self._copied(feed)
        assert run is not None
        with torch.no_grad():
            return median_milliseconds(lambda: run(own), self._device)

    def forget(self) -> None:
        self._run = None

    def _copied(self, feed: Feed) -> Feed:
        return {
            name: copy_with_strides(v.to(self._device)) if isinstance(v, torch.Tensor) else v
            for name, v in feed.items()
        }


class BuiltInHost(Host):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        stop_usage_reports()
        try:
            with our_imports():
                module = f"pt2kit._judge.backends.adapters.{BUILT_IN[name].adapter}"
                self._adapter: Adapter = importlib.import_module(module)
        except (ImportError, OSError) as error:
            raise InputError(
                f"the back end {name!r} can't be imported: {first_line(error)}", install_hint(name)
            ) from error

    def convert(
        self, program: Program, path: Path, device: str, metadata: dict[str, str]
    ) -> Leftovers | None:
        self.forget()
        inputs = variable_names(program.user_inputs)
        # ONNX has one namespace for both, and a bare number makes a poor name.
        outputs = tuple(
            f"output_{name}" if name in inputs or name[:1].isdecimal() else name
            for name in variable_names(program.user_outputs)
        )
        layers: dict[str, IntegerLayer] = {}
        if self._name != "aoti":  # Its package is called as the model was.
            program, layers = for_runtime(in_standard_layout(flattened(program)), self._name)
            inputs += tuple(program.user_inputs)[len(inputs) :]
        exported = to_exported(program, device=device)
        with our_imports(), full_float32():
            return self._adapter.convert(exported, Names(inputs, outputs, metadata, layers), path)

    def load(self, path: Path, device: str) -> None:
        self.forget()
        self._device = device
        with our_imports():
            self._run = self._adapter.load(path, device)

    def interface(self, path: Path) -> Interface:
        with our_imports():
            return self._adapter.interface(path)

    def written(self, path: Path, prompt: TextToRead) -> tuple[list[int], torch.Tensor]:
        """What the delivered files generate, opened as `pt2 generate` opens them."""
        self.forget()
        return scores_along(open_artefacts(path, threads=torch.get_num_threads()), prompt)

    def scope_outputs(self, path: Path, feed: Feed) -> list[ScopeOutput]:
        from pt2kit._judge.backends.adapters.onnx_scopes import scope_outputs

        outputs = scope_outputs(path, feed)
        return [structs.replace(own, value=_plain(own.value)) for own in outputs]


class FunctionHost(Host):
    """For the user's function from an `ExportedProgram` to a callable. It leaves no file."""

    def __init__(self, compiler: Compiler) -> None:
        super().__init__()
        self._compiler = compiler
        self._compile_again: Callable[[], None] | None = None
        self._has_run = False

    def convert(self, program: Program, path: Path, device: str, metadata: dict[str, str]) -> None:
        def compile_program() -> None:
            with seeded_generators(0):
                compiled = self._compiler(to_exported(program, device=device))
            if not callable(compiled):
                raise InputError(
                    f"the back end returned a {type(compiled).__name__}, which can't be called",
                    "It must take an ExportedProgram, and return a function of the model's inputs.",
                )

            def run(feed: Feed) -> Any:
                self._has_run = True
                args, kwargs = unflatten(program.in_tree, iter(feed.values()))
                return compiled(*args, **kwargs)

            self._run, self._has_run = run, False

        self.forget()
        compile_program()
        self._compile_again = compile_program

    def load(self, path: Path, device: str) -> None:
        self._device = device
        if self._has_run and self._compile_again:
            self._compile_again()

    def forget(self) -> None:
        super().forget()
        self._compile_again = None


def host_for(backend: str) -> Host:
    """For a built-in name or `script.py:func`."""
    return BuiltInHost(backend) if backend in BUILT_IN else FunctionHost(compiler_in(backend))


def median_milliseconds(run: Callable[[], object], device: str) -> float:
    """The median time of as many runs as fit in a moment, and at least one. Warm it up first."""
    times: list[float] = []
    while len(times) < _TIMED_RUNS and sum(times) < _TIMED_SECONDS:
        _synchronize(device)
        start = time.perf_counter()
        run()
        _synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


def _synchronize(device: str) -> None:
    """An accelerator's calls return before their work is done."""
    if device != "cpu":
        torch.accelerator.synchronize(device)


class Opaque:
    """Stands for an object in a result that is neither a tensor, a plain value nor a container."""


def _plain(result: object) -> object:
    """The result as dicts, numbers and tensors of its own, which any process can read."""
    if isinstance(result, torch.Tensor):
        return result.detach().to("cpu", copy=True)
    if hasattr(result, "__array__"):
        return from_numpy(np.asarray(result))
    if result is None or isinstance(result, int | float | complex | str):
        return result
    children = keyed_children(result)
    if children is None and isinstance(result, Mapping):  # A runtime's own kind of mapping.
        children = list(result.items())
    if children is None:
        return Opaque()
    return {
        key if type(key) in (str, int) else position: _plain(child)
        for position, (key, child) in enumerate(children)
    }
