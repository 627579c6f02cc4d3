"""Runs a program in float, for the ranges of its values and for the inputs of its layers."""

import tempfile
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from pt2kit._edit.rounding_nodes import LEAST_SCALE
from pt2kit._errors import InputError
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.layers import Layer
from pt2kit._ir.program import Program
from pt2kit._judge.sides.protocol import judging
from pt2kit._judge.trial_inputs import Trial
from pt2kit._notices import advance, quiet_logs
from pt2kit._runtime.executor.plan import Builder, Options, Probes, compile_plan, memory_of
from pt2kit._runtime.executor.runner import Runner
from pt2kit._runtime.inputs import checked_inputs
from pt2kit._runtime.tensors import choose_device
from pt2kit._torch.provenance import our_imports

_MOST_ROWS = 8192  # of one layer's inputs
_LEAST_ROWS = 64
_LARGEST_ROW = 4.0  # times the median


class ValueAt(NamedTuple):
    """A value as a step reads it, or as it makes it. A write through a view may lie in between."""

    value: str
    step: Step


class Range(NamedTuple):
    scale: float
    zero_point: int


def ranges_of(
    program: Program, moments: Collection[ValueAt], trials: Sequence[Trial]
) -> dict[ValueAt, Range]:
    """The int8 parameters that lose the least of each value, by torchao's histogram search."""
    try:
        with our_imports(), quiet_logs(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from torchao.quantization.pt2e import HistogramObserver
    except ImportError as error:
        raise InputError(
            "static quantisation needs the package 'torchao'",
            "Install it with: pip install 'pt2kit[quantize]'",
        ) from error
    observers = {
        moment: HistogramObserver(dtype=torch.int8, quant_min=-128, quant_max=127, eps=LEAST_SCALE)
        for moment in moments
    }
    _watch(program, moments, trials, lambda moment, value: observers[moment](value.float().cpu()))
    found = {moment: own.calculate_qparams() for moment, own in observers.items()}
    return {moment: Range(float(scale), int(zero)) for moment, (scale, zero) in found.items()}


def largest_channels(
    program: Program, layers: Sequence[Layer], trials: Sequence[Trial], count: int
) -> dict[str, torch.Tensor]:
    """For each linear layer, by its result, the inputs that most often set a row's scale."""
    moments = {layer.step.name: ValueAt(layer.source, layer.step) for layer in layers}
    totals = dict.fromkeys(moments.values(), torch.zeros(()))

    def add(moment: ValueAt, value: torch.Tensor) -> None:
        rows = value.detach().reshape(-1, value.shape[-1]).float().cpu().nan_to_num(0.0, 0.0, 0.0)
        shares = torch.nn.functional.normalize(rows, dim=1).square()
        # Squared again, a rare giant counts for more than a channel that is always a bit large.
        totals[moment] = totals[moment] + shares.square().sum(0)

    _watch(program, list(totals), trials, add)
    return {name: totals[moment].topk(count).indices for name, moment in moments.items()}


class LayerInputs:
    """Rows of what each linear layer was given. They wait in temporary files, as they are many."""

    def __init__(self, program: Program, layers: Sequence[Layer], trials: Sequence[Trial]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="pt2-", ignore_cleanup_errors=True)
        self._moments: dict[str, ValueAt] = {}  # by the layer's result
        first_readers: dict[str, ValueAt] = {}
        for layer in layers:
            moment = ValueAt(layer.source, layer.step)
            if not memory_of(program).writers(layer.source):  # Query, key and value share theirs.
                moment = first_readers.setdefault(layer.source, moment)
            self._moments[layer.step.name] = moment
        self._shapes = dict.fromkeys(self._moments.values(), (0, 0))
        _watch(program, list(self._shapes), trials, self._add)

    def _path(self, moment: ValueAt) -> Path:
        return Path(self._folder.name, str(moment.step.index))

    def _add(self, moment: ValueAt, value: torch.Tensor) -> None:
        count = self._shapes[moment][0]
        rows = value.detach().reshape(-1, value.shape[-1])[: _MOST_ROWS - count].cpu()
        with self._path(moment).open("ab") as file:
            rows.bfloat16().contiguous().view(torch.int16).numpy().tofile(file)
        self._shapes[moment] = (count + len(rows), rows.shape[1])

    def of(self, layer: Layer) -> torch.Tensor | None:
        """None if there are too few to learn from."""
        moment = self._moments[layer.step.name]
        count, width = self._shapes[moment]
        if count < _LEAST_ROWS:
            return None
        stored = torch.from_file(str(self._path(moment)), size=count * width, dtype=torch.bfloat16)
        rows = stored.view(count, width).float().nan_to_num_(0.0, 0.0, 0.0)
        # A language model's first token can be a thousand times as large as the others. It would
        # then be all that counts, though a norm soon takes its size away.
        lengths = rows.norm(dim=1, keepdim=True).clamp_min(torch.finfo().tiny)
        return rows.mul_((_LARGEST_ROW * lengths.median() / lengths).clamp_max(1))

    def close(self) -> None:
        self._folder.cleanup()


def _watch(
    program: Program,
    moments: Collection[ValueAt],
    trials: Sequence[Trial],
    see: Callable[[ValueAt, torch.Tensor], object],
) -> None:
    def probe(moment: ValueAt, builder: Builder) -> None:
        builder.call(partial(see, moment), [builder.slot(moment.value)])

    probes = Probes()
    for moment in moments:
        is_result = moment.value in moment.step.defines
        side = probes.after if is_result else probes.before
        side[moment.step.index].append(partial(probe, moment))
    options = Options(choose_device(program, None))
    runner = Runner(program, compile_plan(program, options, probes), options)
    with judging():
        for done, trial in enumerate(trials):
            advance(done, len(trials), "calibrating")
            runner.run(checked_inputs(program, trial.leaves, options.device))
