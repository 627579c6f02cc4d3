"""One program's layers, and the quantised program for any recipe of theirs."""

from collections.abc import Collection, Hashable, Sequence
from functools import cached_property

import torch
from msgspec import Struct

from pt2kit._deliver.acceptance import Acceptance, Gate, first_samples
from pt2kit._deliver.quantize import folding, rounding
from pt2kit._deliver.quantize.calibration import (
    LayerInputs,
    Range,
    ValueAt,
    largest_channels,
    ranges_of,
)
from pt2kit._deliver.quantize.graft import FloatChannels, Quantized, grafted, integer_results
from pt2kit._deliver.quantize.rounding import Rounded
from pt2kit._edit.portability import without_unused_weights
from pt2kit._edit.rounding_nodes import UNSATURATED
from pt2kit._edit.surgery import is_in_reach
from pt2kit._errors import RunError
from pt2kit._ir.graph.layers import Activations, Layer, layers_of
from pt2kit._ir.program import Program
from pt2kit._judge.language_models import with_every_position
from pt2kit._judge.policy import Criteria
from pt2kit._judge.trial_inputs import Trial
from pt2kit._notices import advance
from pt2kit._report.text.comparison import reasons
from pt2kit._runtime.weights import Weights

_FLOATS = ("float32", "float16", "bfloat16")
_ONE_SCALE = ("static", "per tensor")  # These run on the kernels that can saturate.
_LEAST_EMBEDDING = 16  # A narrower table, such as attention's biases, would save little.
_RANKING_SAMPLES = 8
_FLOAT_CHANNELS = 8
_LEAST_PARTED = 128  # inputs. In a narrower layer, those in float would be much of its size.


class Scheme(Struct, frozen=True, kw_only=True):
    """How the inputs of each kind of layer are scaled. None leaves convolutions in float."""

    linear: Activations
    convolution: Activations | None


class LayerRecipe(Struct, frozen=True, kw_only=True):
    """How the layers differ from plain int8.

    `four_bits` has keys of weights, so tied layers go together. The others have addresses.
    """

    four_bits: frozenset[Hashable] = frozenset()
    float_activations: frozenset[str] = frozenset()
    in_float: frozenset[str] = frozenset()


class SharedWeights(Struct, frozen=True):
    """What the programs of an archive have in common, so that each weight is stored once.

    `rounded` is by a weight's key and its largest level. `originals` has the floats' identities.
    """

    rounded: dict[tuple[Hashable, int], Rounded] = {}
    originals: set[Hashable] = set()


class Quantizer:
    """`kept` names the nodes to leave alone, and `layers` are the others."""

    def __init__(
        self,
        acceptance: Acceptance,
        kept: Collection[str],
        scheme: Scheme,
        shared: SharedWeights,
    ) -> None:
        self.acceptance = acceptance
        self.scheme = scheme
        self._rounded = shared.rounded
        self._originals = shared.originals
        self._program = program = _folded(acceptance, kept, scheme)
        self.layers = [
            layer
            for layer in layers_of(program)
            if layer.step.name not in kept and self._can_quantize(layer)
        ]
        shared.originals.update(self.key(layer)[0] for layer in self.layers)
        self._tables = {self.key(own) for own in self.layers if own.kind == "embedding"}
        self._float_channels: dict[str, FloatChannels] = {}  # by the layer's result

    def _can_quantize(self, layer: Layer) -> bool:
        program, spec = self._program, self._program.flow.spec(layer.weight)
        if not (is_in_reach(layer.step) and folding.are_fixed(program, [layer.weight])):
            return False
        is_plain = program.weights[program.weight_inputs[layer.weight]].is_plain
        # Under autocast, a layer computes in another dtype than its weight has.
        is_uniform = program.flow.spec(layer.step.name).dtype == spec.dtype
        if not (is_plain and is_uniform and spec.dtype in _FLOATS and spec.numel):
            return False
        if layer.kind == "embedding":
            return spec.sizes[1] >= _LEAST_EMBEDDING
        return layer.kind == "linear" or self.scheme.convolution is not None

    def address(self, layer: Layer) -> str:
        return self._program.calls.owners[layer.step.index].address

    def key(self, layer: Layer) -> tuple[Hashable, bool]:
        """The same for layers that are tied, also in another program."""
        name = self._program.weight_inputs[layer.weight]
        return self._program.weights[name].identity, layer.is_transposed

    def _weight(self, layer: Layer) -> torch.Tensor:
        """With its output channels first."""
        weights = Weights.of(self._program, torch.device("cpu"))
        weight: torch.Tensor = weights.mapped(self._program.weight_inputs[layer.weight]).detach()
        return weight.T if layer.is_transposed else weight

    @cached_property
    def savings(self) -> dict[Hashable, int]:
        """For each weight that can go to 4 bits, the bytes that it then has less than in 8."""
        found: dict[Hashable, int] = {}
        for layer in self.layers:
            rows, columns = self._weight(layer).shape[:2]
            if layer.kind != "convolution" and columns % rounding.GROUP == 0:
                in_8_bits = columns + 5  # with a scale and a zero point
                in_4_bits = columns // 2 + 2 * columns // rounding.GROUP
                found[self.key(layer)] = rows * (in_8_bits - in_4_bits)
        return found

    def bits(self, layer: Layer, recipe: LayerRecipe) -> int:
        return 4 if self.key(layer) in recipe.four_bits and layer.kind != "convolution" else 8

    def activations(self, layer: Layer, recipe: LayerRecipe) -> Activations:
        if layer.kind == "embedding" or self.address(layer) in recipe.float_activations:
            return "float"
        own = self.scheme.linear if layer.kind == "linear" else self.scheme.convolution
        return own or "float"

    def part_outliers(self, addresses: Collection[str], trials: Sequence[Trial]) -> bool:
        """In every recipe from now on, the largest inputs of these layers stay in float.

        Such an input would take the precision from all others in its row, and multiply the error
        of its own column of weights. Says whether any layer was wide enough.
        """
        wanted = [own for own in self.layers if self.address(own) in addresses]
        linear = [own for own in wanted if own.kind == "linear"]
        layers = [own for own in linear if self._weight(own).shape[1] >= _LEAST_PARTED]
        if not layers:
            return False
        program = self._whole_texts(self._program)
        found = largest_channels(program, _same_layers(program, layers), trials, _FLOAT_CHANNELS)
        for layer in layers:
            weight, places = self._weight(layer), found[layer.step.name]
            self._float_channels[layer.step.name] = FloatChannels(
                places=places,
                weight=weight[:, places].float().contiguous(),
                others=torch.ones(weight.shape[1]).index_fill_(0, places, 0),
            )
        return True

    def build(self, recipe: LayerRecipe) -> Program:
        """Its new nodes have rough specs."""
        layers = [own for own in self.layers if self.address(own) not in recipe.in_float]
        self._round_to_4_bits([own for own in layers if self.bits(own, recipe) == 4])
        quantized = [
            Quantized(
                layer=layer,
                weight=self._rounded_weight(layer, self.bits(layer, recipe)),
                activations=self.activations(layer, recipe),
                float_channels=self._float_channels.get(layer.step.name),
            )
            for layer in layers
        ]
        program = grafted(self._program, quantized, self._ranges)
        # A decoder also holds its encoder's weights, which would stay in the file as floats.
        program = without_unused_weights(program, among=self._originals)
        for half in {self._program.flow.spec(layer.weight).dtype for layer in self.layers}:
            if half != "float32":
                program = folding.widened(program, half)
        return program

    def _rounded_weight(self, layer: Layer, bits: int) -> Rounded:
        key = self.key(layer)
        if bits == 4:
            return self._rounded[key, 7]
        most = rounding.FULL_RANGE
        if key not in self._tables and self.activations(layer, LayerRecipe()) in _ONE_SCALE:
            most = UNSATURATED
        if (key, most) not in self._rounded:
            self._rounded[key, most] = rounding.in_8_bits(self._weight(layer), most)
        return self._rounded[key, most]

    def _round_to_4_bits(self, layers: Sequence[Layer]) -> None:
        firsts = {self.key(layer): layer for layer in reversed(layers)}
        new = [layer for key, layer in firsts.items() if (key, 7) not in self._rounded]
        if not new:
            return
        # What makes up for an error in a head would be a further error in the table tied to it.
        compensated = [layer for layer in new[::-1] if self.key(layer) not in self._tables]
        program = self._whole_texts(self._program)
        inputs = LayerInputs(program, _same_layers(program, compensated), self._samples[1])
        try:
            for done, layer in enumerate(new):
                advance(done, len(new), "rounding to 4 bits")
                rows = None if self.key(layer) in self._tables else inputs.of(layer)
                if rows is not None and (parted := self._float_channels.get(layer.step.name)):
                    rows *= parted.others
                self._rounded[self.key(layer), 7] = rounding.in_4_bits(self._weight(layer), rows)
        finally:
            inputs.close()

    def _whole_texts(self, program: Program) -> Program:
        model = self.acceptance.language_model
        return with_every_position(program, model.scores) if model else program

    @cached_property
    def _ranges(self) -> dict[ValueAt, Range]:
        static = [own for own in self.layers if self.activations(own, LayerRecipe()) == "static"]
        if not static:
            return {}
        moments = {ValueAt(layer.source, layer.step) for layer in static}
        moments.update(integer_results(self._program, static).values())
        return ranges_of(self._program, moments, self.acceptance.fitting)

    @cached_property
    def _samples(self) -> tuple[list[Trial], list[Trial]]:
        """Inputs to rank the layers on, and others to round on, where there are enough."""
        trials = self.acceptance.fitting or self.acceptance.stand_ins(many=True)
        ranking = first_samples(trials, min(_RANKING_SAMPLES, len(trials) // 4 or 1))
        return ranking, trials[len(ranking) :] or trials

    @property
    def ranking_samples(self) -> list[Trial]:
        return self._samples[0]


def _same_layers(program: Program, layers: Sequence[Layer]) -> list[Layer]:
    """As an edit of their program has them."""
    by_name = {layer.step.name: layer for layer in layers_of(program)}
    return [by_name[layer.step.name] for layer in layers]


def _folded(acceptance: Acceptance, kept: Collection[str], scheme: Scheme) -> Program:
    """With norms folded into their layers. That must change nothing, which a run shows."""

    def places(current: Program) -> set[int]:
        return {step.index for step in current.flow.steps if step.name in kept}

    program = acceptance.original
    folded = folding.with_weight_norms_folded(program, places(program))
    if scheme.convolution == "static":
        folded = folding.with_batch_norms_folded(folded, places(folded))
    if len(folded.flow.steps) == len(program.flow.steps):
        return program
    gate = Gate(batches=acceptance.fitting[:1] or None, makes_up=False)
    verdict = Acceptance(program, Criteria()).at(gate, folded).verdict
    if not verdict.ok:
        raise RunError(
            f"before any rounding, the prepared program differs. {reasons(verdict)}",
            "Keep the norms in float, as with keep='type:BatchNorm2d'.",
        )
    return folded
