"""Chooses each layer's width, to meet a quality or to fit a size.

A recipe starts as small as it may be. Layers then get more, the most harmful first: 8 bits in place
of 4, activations in float, and at last a weight in float.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple

from msgspec import Struct, structs

from pt2kit._archive.writer import archive_size
from pt2kit._deliver.acceptance import Acceptance, first_samples
from pt2kit._deliver.layer_search import Choice, LayerSearch
from pt2kit._deliver.quantize.quantizer import LayerRecipe, Quantizer, Scheme, SharedWeights
from pt2kit._errors import InputError, listing
from pt2kit._ir.program import Program
from pt2kit._judge.trial_inputs import Trial
from pt2kit._notices import notify
from pt2kit._report.text.terminal import size
from pt2kit._runtime.spec_inference import with_inferred_specs

# Rounding one layer's input does this much harm only where a few huge values set its scale.
_OUTLIER_HARM = 2e-3


class Goal(Struct, frozen=True, kw_only=True):
    """`is_for_text` says that the programs are a language model's, with its encoder."""

    bits: int
    max_size: int | None
    max_kl: float | None
    dynamic: bool
    is_for_text: bool

    @property
    def starts_from_4_bits(self) -> bool:
        is_smallest_wanted = self.is_for_text and self.max_kl is not None
        return self.max_size is None and (self.bits == 4 or is_smallest_wanted)

    def scheme(self, has_dataset: bool) -> Scheme:
        """Runtimes have 4-bit kernels only for inputs that are scaled token by token.

        A language model needs that in 8 bits too, as its tokens differ so much in size.
        """
        is_static = has_dataset and not (self.dynamic or self.is_for_text)
        is_small = self.bits == 4 or self.max_size is not None
        scheme = Scheme(linear="per tensor", convolution="float" if is_small else None)
        if is_static:
            scheme = Scheme(linear="static", convolution="static")
        if is_small or self.is_for_text:
            scheme = structs.replace(scheme, linear="per token")
        return scheme


class Upgrade(NamedTuple):
    """More precision for one weight, by its key, or for the layers at one address."""

    kind: Literal["8 bits", "float activations", "in float"]
    subject: Hashable


def quantized(
    jobs: Mapping[str, tuple[Acceptance, Collection[str]]],
    archive: Mapping[str, Program],
    goal: Goal,
) -> dict[str, Choice]:
    """`jobs` has each program's judge and the nodes to keep. One with no layers gets no choice."""
    quantizers = _quantizers(jobs, goal)
    if goal.max_size is not None:  # before the long work
        saved = sum(_savings(quantizers).values())
        _refuse_above(_size_with(quantizers, archive, ()) - saved, goal.max_size)
    outliers = {name: _outliers(quantizer) for name, quantizer in quantizers.items()}
    four_bits: set[Hashable] = set()
    if goal.max_size is not None:
        four_bits = _fitting_widths(quantizers, archive, goal.max_size)
    elif goal.starts_from_4_bits:
        four_bits = {key for own in quantizers.values() for key in own.savings}
    choices = {}
    for name, quantizer in quantizers.items():
        start = LayerRecipe(four_bits=frozenset(four_bits), float_activations=outliers[name])
        choices[name], recipe = _searched(quantizer, start, may_grow=goal.max_size is None)
        four_bits &= recipe.four_bits  # So a weight that the next program shares is stored once.
    return choices


def _quantizers(
    jobs: Mapping[str, tuple[Acceptance, Collection[str]]], goal: Goal
) -> dict[str, Quantizer]:
    is_static = goal.scheme(has_dataset=True).linear == "static"
    uncalibrated = [name for name, (acceptance, _) in jobs.items() if not acceptance.fitting]
    if is_static and len(uncalibrated) == len(jobs):
        raise InputError(
            "static quantisation needs a dataset to calibrate on",
            "Give some real samples, or quantise dynamically.",
        )
    if is_static and uncalibrated:
        notify(f"no dataset calibrates {listing(uncalibrated)}, so it is quantised dynamically")
    shared, found = SharedWeights(), {}
    for name, (acceptance, kept) in jobs.items():
        quantizer = Quantizer(acceptance, kept, goal.scheme(name not in uncalibrated), shared)
        if quantizer.layers:
            found[name] = quantizer
    if not found:
        raise InputError(
            "the program has no linear layer, convolution or embedding left to quantise",
            "Its weight must be a float that nothing writes to, outside any branch or loop. "
            "Convolutions need a dataset.",
        )
    return found


def _searched(
    quantizer: Quantizer, start: LayerRecipe, *, may_grow: bool
) -> tuple[Choice, LayerRecipe]:
    """The first recipe from `start` that the judge passes, or else `start`."""

    def build(upgrades: Sequence[Upgrade]) -> Program:
        return quantizer.build(_upgraded(start, upgrades))

    acceptance, plain = quantizer.acceptance, build(())
    search = LayerSearch(acceptance, build, partial(_upgrades, quantizer, start, may_grow))
    found, upgrades = search.choice(plain, acceptance.outcome(plain))
    recipe = _upgraded(start, upgrades)

    layers = [own for own in quantizer.layers if quantizer.address(own) not in recipe.in_float]
    found.program = with_inferred_specs(found.program)
    found.layers = [str(own.subject) for own in upgrades if own.kind == "in float"]
    found.bits = {quantizer.address(own): quantizer.bits(own, recipe) for own in layers}
    found.float_activations = [own for own in found.bits if own in recipe.float_activations]
    return found, recipe


def _upgraded(recipe: LayerRecipe, upgrades: Sequence[Upgrade]) -> LayerRecipe:
    def addresses(kind: str) -> set[str]:
        return {str(own.subject) for own in upgrades if own.kind == kind}

    return LayerRecipe(
        four_bits=recipe.four_bits - {own.subject for own in upgrades if own.kind == "8 bits"},
        float_activations=recipe.float_activations | addresses("float activations"),
        in_float=recipe.in_float | addresses("in float"),
    )


def _upgrades(
    quantizer: Quantizer, start: LayerRecipe, may_grow: bool, trials: Sequence[Trial]
) -> list[Upgrade]:
    """All that a recipe can be given, in the order to give it."""
    if not may_grow and quantizer.scheme.convolution != "static":
        return []  # The size has set the widths, and the outliers are in float already.
    wider = []
    if may_grow and not start.four_bits.isdisjoint(quantizer.savings):
        worth = _worth_of_8_bits(quantizer)
        wider = sorted(filter(start.four_bits.__contains__, worth), key=lambda key: -worth[key])

    in_8_bits = structs.replace(start, four_bits=frozenset())
    scaled = [
        quantizer.address(layer)
        for layer in quantizer.layers
        if quantizer.activations(layer, start) != "float"
    ]
    unscaled = _ranked(quantizer, in_8_bits, scaled, trials)
    in_float = []
    if may_grow:
        every = [quantizer.address(layer) for layer in quantizer.layers]
        # An edit that left every layer in float would be none.
        in_float = _ranked(quantizer, _weights_only(quantizer, in_8_bits), every, trials)[:-1]
    return [
        *(Upgrade("8 bits", key) for key in wider),
        *(Upgrade("float activations", address) for address in unscaled),
        *(Upgrade("in float", address) for address in in_float),
    ]


def _ranked(
    quantizer: Quantizer, recipe: LayerRecipe, addresses: Sequence[str], trials: Sequence[Trial]
) -> list[str]:
    return quantizer.acceptance.ranked(quantizer.build(recipe), addresses, trials)


def _weights_only(quantizer: Quantizer, recipe: LayerRecipe) -> LayerRecipe:
    every = frozenset(map(quantizer.address, quantizer.layers))
    return structs.replace(recipe, float_activations=every)


def _outliers(quantizer: Quantizer) -> frozenset[str]:
    """The layers whose inputs can't be scaled token by token, even with a few channels in float.

    One scale for a whole tensor is coarse anyway, so there the judge alone says which must go.
    """
    if quantizer.scheme.linear != "per token":
        return frozenset()
    acceptance = quantizer.acceptance
    trials = first_samples(acceptance.fitting, 8) or acceptance.stand_ins(many=False)

    def harmful(addresses: Collection[str]) -> frozenset[str]:
        harms = acceptance.harms(quantizer.build(LayerRecipe()), addresses, trials)
        return frozenset(address for address, harm in harms.items() if harm > _OUTLIER_HARM)

    found = harmful({quantizer.address(own) for own in quantizer.layers if own.kind == "linear"})
    return harmful(found) if quantizer.part_outliers(found, trials) else found


def _worth_of_8_bits(quantizer: Quantizer) -> dict[Hashable, float]:
    """For each weight, the harm that 4 bits do, for each byte that they save."""
    savings = quantizer.savings
    keys: dict[str, set[Hashable]] = defaultdict(set)
    for layer in quantizer.layers:
        if quantizer.key(layer) in savings:
            keys[quantizer.address(layer)].add(quantizer.key(layer))
    smallest = quantizer.build(_weights_only(quantizer, LayerRecipe(four_bits=frozenset(savings))))
    harms = quantizer.acceptance.harms(smallest, keys, quantizer.ranking_samples)
    worth = dict.fromkeys(savings, 0.0)
    for address, harm in harms.items():
        saved = sum(savings[key] for key in keys[address])
        for key in keys[address]:
            worth[key] += harm / saved
    return worth


def _fitting_widths(
    quantizers: Mapping[str, Quantizer], archive: Mapping[str, Program], max_size: int
) -> set[Hashable]:
    """The weights that go to 4 bits, so that the saved archive has at most `max_size` bytes."""
    size_with = partial(_size_with, quantizers, archive)
    if size_with(()) <= max_size:
        return set()
    savings = _savings(quantizers)
    worth: dict[Hashable, float] = defaultdict(float)
    for quantizer in quantizers.values():
        for key, own in _worth_of_8_bits(quantizer).items():
            worth[key] += own

    least = size_with(savings)
    _refuse_above(least, max_size)
    room = max_size - least
    while True:
        four_bits, left = set(savings), room
        for key in sorted(worth, key=lambda key: -worth[key]):
            if savings[key] <= left:
                four_bits.remove(key)
                left -= savings[key]
        # The graph and the zip's padding change a little with the widths.
        excess = size_with(four_bits) - max_size
        if excess <= 0:
            return four_bits
        room -= left + excess


def _savings(quantizers: Mapping[str, Quantizer]) -> dict[Hashable, int]:
    return {key: saved for own in quantizers.values() for key, saved in own.savings.items()}


def _size_with(
    quantizers: Mapping[str, Quantizer],
    archive: Mapping[str, Program],
    four_bits: Collection[Hashable],
) -> int:
    recipe = LayerRecipe(four_bits=frozenset(four_bits))
    built = {name: with_inferred_specs(own.build(recipe)) for name, own in quantizers.items()}
    return archive_size({**archive, **built})


def _refuse_above(least: int, max_size: int) -> None:
    if least > max_size:
        raise InputError(
            f"the program can't fit in {size(max_size)}: in 4 bits it takes {size(least)}",
            "Allow a larger size.",
        )
