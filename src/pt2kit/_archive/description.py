"""What an archive says of its own model: the labels, the tokenizer and the processor's settings.

All of it is plain data in one JSON member. Every size in it is checked when it is made or read, so
a file can't ask for more than the limits here. docs/security.md lists them for users.
"""

import dataclasses
import math
from typing import Any, Literal

import msgspec
import xxhash
from msgspec import Struct, structs

from pt2kit._archive.limits import enforce
from pt2kit._errors import InputError, damaged
from pt2kit._ir.program import Program
from pt2kit._ir.weights import BytesStorage

VERSION = 1
POINTER = "pt2kit_description"
_MOST_BYTES = 256 << 20
_MOST_TOKENS = 2**20
_LARGEST_ID = 2**31 - 1
_MOST_GROWTH = 10_000
_LONGEST_TEMPLATE = 2**20  # characters
_LONGEST_EDGE = 8192
_MOST_PIXELS = 2**24
_HIGHEST_RATE = 384_000
_MOST_SAMPLES = 2**24
_WIDEST_WINDOW = 2**14
_MOST_CELLS = 2**25  # of a spectrogram
_LONGEST_OPENING = 64
# How much longer a step of a tokenizer can make a text. Unicode's worst case is 18 characters.
_GROWTH = {"ByteLevel": 2, "Precompiled": 18, "BertNormalizer": 3}

Task = Literal["", "classes", "labels", "tags", "next-token", "masked-token", "objects"]


def _check(name: str, value: int, least: int, most: int) -> None:
    if value < least:
        raise damaged(f"its description has {value} for {name}, which must be at least {least}")
    enforce(f"its description's {name}", value, most)


class TextSettings(Struct, frozen=True, omit_defaults=True):
    """`tokenizer` is the JSON of the `tokenizers` library. `pads_to` is a length to fill always.

    With `reads_padding` the model was trained with no mask, so its mask hides nothing.
    """

    tokenizer: str
    pad_id: int = 0
    padding_side: str = "right"
    pads_to: int = 0
    reads_padding: bool = False
    max_length: int = 0
    chat_template: str = ""
    special_tokens: dict[str, str] = {}

    def __post_init__(self) -> None:
        _check("pad_id", self.pad_id, 0, _LARGEST_ID)
        _check("pads_to", self.pads_to, 0, _MOST_TOKENS)
        _check("max_length", self.max_length, 0, _LARGEST_ID)
        _check("length of the chat template", len(self.chat_template), 0, _LONGEST_TEMPLATE)
        steps = msgspec.json.decode(self.tokenizer, type=_Pipeline)
        reading = [steps.normalizer, steps.pre_tokenizer, steps.post_processor]
        growth = max(_growth(reading), _growth(steps.decoder))
        enforce("the factor by which its tokenizer may lengthen a text", growth, _MOST_GROWTH)


class ImageSettings(Struct, frozen=True, omit_defaults=True):
    """An image is resized to `size`, or by its edges, cut to `crop`, scaled and normalised."""

    size: tuple[int, int] | None = None
    shortest_edge: int = 0
    longest_edge: int = 0
    crop: tuple[int, int] | None = None
    rounds_crop: bool = False  # An odd margin is halved to the even number, and not down.
    resample: Literal[0, 1, 2, 3, 4, 5] = 2
    scale: float = 1.0
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[float, float, float] = (1.0, 1.0, 1.0)

    def __post_init__(self) -> None:
        for height, width in filter(None, (self.size, self.crop)):
            for edge in (height, width):
                _check("edge of an image", edge, 1, _LONGEST_EDGE)
            _check("number of pixels", height * width, 1, _MOST_PIXELS)
        _check("shortest_edge", self.shortest_edge, 0, math.isqrt(_MOST_PIXELS))
        _check("longest_edge", self.longest_edge, 0, _LONGEST_EDGE)
        if 0 in self.std:
            raise damaged("its description divides an image by a std of 0")


class SoundSettings(Struct, frozen=True, omit_defaults=True):
    """With `mel_filters` the model takes a log-mel spectrogram of `samples`, and else the wave."""

    rate: int
    normalizes: bool = False
    samples: int = 0
    window: int = 0
    hop: int = 0
    mel_filters: list[list[float]] = []

    def __post_init__(self) -> None:
        _check("rate", self.rate, 1, _HIGHEST_RATE)
        if not self.mel_filters:
            return
        _check("window", self.window, 2, _WIDEST_WINDOW)
        _check("samples", self.samples, self.window, _MOST_SAMPLES)
        _check("hop", self.hop, 1, self.samples)
        bands = len(self.mel_filters[0])
        is_ragged = any(len(row) != bands for row in self.mel_filters)
        if is_ragged or not bands or len(self.mel_filters) != self.window // 2 + 1:
            raise damaged(f"its description's mel filters don't fit a window of {self.window}")
        cells = self.samples // self.hop * max(self.window, bands)
        _check("size of a spectrogram", cells, 1, _MOST_CELLS)


class Decoding(Struct, frozen=True, omit_defaults=True):
    """`opening` has, for each token that a decoder starts with, those that it may choose from."""

    stop: tuple[int, ...] = ()
    positions: int = 0
    opening: tuple[tuple[int, ...], ...] = ()
    never: tuple[int, ...] = ()
    never_first: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        _check("positions", self.positions, 0, _LARGEST_ID)
        _check("number of opening tokens", len(self.opening), 0, _LONGEST_OPENING)
        for choices in self.opening:
            _check("number of choices for a token", len(choices), 1, _MOST_TOKENS)
            for token in choices:
                _check("opening token", token, 0, _LARGEST_ID)


class Description(Struct, frozen=True):
    version: int = VERSION
    task: Task = ""
    labels: tuple[str, ...] = ()
    text: TextSettings | None = None
    image: ImageSettings | None = None
    sound: SoundSettings | None = None
    decoding: Decoding = Decoding()


class _Header(Struct):
    version: int


class _Pipeline(Struct):
    """The steps of a tokenizer that rewrite a text."""

    normalizer: Any = None
    pre_tokenizer: Any = None
    post_processor: Any = None
    decoder: Any = None


def read_description(program: Program) -> Description | None:
    member = program.origin.extras.get(program.origin.metadata.get(POINTER, ""))
    if member is None:
        return None
    enforce("the size of its description", member.nbytes, _MOST_BYTES)
    try:
        version = msgspec.json.decode(member.view(), type=_Header).version
        if version != VERSION:
            raise InputError(
                f"the archive describes its model in version {version} of that format",
                "Upgrade pt2kit, or describe it anew with `pt2 pack --processor`.",
            )
        return msgspec.json.decode(member.view(), type=Description)
    except (msgspec.DecodeError, RecursionError) as error:
        raise damaged(f"the description of the model can't be read: {error}") from error


def _growth(step: object) -> int:
    """At most how many times longer a step of a tokenizer makes a text."""
    match step:
        case list(steps):
            product = 1
            for own in steps:
                product = min(product * _growth(own), 10**18)
            return product
        case {"type": "Replace", "pattern": {"String": str(old)}, "content": str(new)} if old:
            return max(1, math.ceil(len(new) / len(old)))
        case {"type": "Replace", "content": str(new)} | {"type": "Prepend", "prepend": str(new)}:
            return 1 + len(new)
        case {"type": "TemplateProcessing", "single": list(pieces), "special_tokens": dict(tokens)}:
            longest = max((len(str(token)) for token in tokens.values()), default=0)
            # Special tokens add to the length, where a repeated text multiplies it.
            enforce("its tokenizer's template", len(pieces) * longest, _MOST_TOKENS)
            return max(1, sum("Sequence" in str(piece) for piece in pieces))
        case dict(fields):
            inner = [value for value in fields.values() if isinstance(value, list)]
            return _GROWTH.get(str(fields.get("type")), 1) * _growth(inner)
    return 1


# A program's description, which lies in a member that is named after its content.
#
# The program points to that member, so that programs of different models can share an archive.


def description_of(program: Program) -> Description | None:
    return program.memo("description", lambda: read_description(program))


def with_description(program: Program, description: Description) -> Program:
    data = msgspec.json.encode(description)
    member = f"extra/pt2kit-description-{xxhash.xxh64_hexdigest(data)}.json"
    origin = program.origin
    old = origin.metadata.get(POINTER)
    extras = {name: storage for name, storage in origin.extras.items() if name != old}
    origin = structs.replace(
        origin,
        extras={**extras, member: BytesStorage(data)},
        metadata={**origin.metadata, POINTER: member},
    )
    return dataclasses.replace(program, origin=origin)
