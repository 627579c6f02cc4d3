"""What an archive says of its own model: the labels, the tokenizer and the processor's settings.

All of it is plain data in one JSON member. Every size in it is checked when it is made or read, so
a file can't ask for more than the limits here. docs/security.md lists them for users.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import xxhash
from msgspec import Meta, Struct, structs

from pt2kit._archive.limits import enforce
from pt2kit._archive.manifest import DESCRIPTION
from pt2kit._errors import InputError, damaged, did_you_mean
from pt2kit._ir.program import Program
from pt2kit._ir.weights import BytesStorage

VERSION = 2  # It only adds to version 1, but a reader that skipped the new settings would be wrong.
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

Task = Literal[
    "",
    "classes",
    "labels",
    "values",
    "tags",
    "span",
    "ctc",
    "next-token",
    "masked-token",
    "objects",
]
_Count = Annotated[int, Meta(ge=0, le=_LARGEST_ID)]
_Factor = Annotated[float, Meta(gt=0, le=1e6)]
_Ngram = Annotated[int, Meta(ge=0, le=1024)]
_Phrase = Annotated[tuple[_Count, ...], Meta(min_length=1, max_length=1024)]
_FEW = Meta(max_length=2**16)


def _check(name: str, value: int, least: int, most: int) -> None:
    if value < least:
        raise damaged(f"its description has {value} for {name}, which must be at least {least}")
    enforce(f"its description's {name}", value, most)


class SentenceRules(Struct, frozen=True, omit_defaults=True):
    """What sentence-transformers does to a text on its way to the tokenizer."""

    prefix: Annotated[str, _FEW] = ""
    lowercases: bool = False
    cuts_at: _Count = 0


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
    pad_type_id: _Count = 0
    truncation_side: Literal["left", "right"] = "right"
    split_special_tokens: bool = False
    cleans_spaces: bool = False
    sentence_rules: SentenceRules = SentenceRules()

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
    """With `mel_filters` the model takes a log-mel spectrogram of `samples`, and else the wave.

    With `pads` the model was trained with a mask, so waves of several lengths may share a batch.
    """

    rate: int
    normalizes: bool = False
    pads: bool = False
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
    """How the model generates. From `max_length` on, the fields are those of transformers.

    `opening` has, for each token that a decoder starts with, those that it may choose from. Past
    `rereads_after` tokens the positions are encoded anew, so the cache is made again. `by_prefix`
    has the settings for prompts that start in a certain way, and `unapplied` names the settings
    of the model's that pt2kit can't follow.
    """

    stop: tuple[int, ...] = ()
    positions: int = 0
    opening: tuple[tuple[int, ...], ...] = ()
    never: tuple[int, ...] = ()
    never_first: tuple[int, ...] = ()
    rereads_after: _Count = 0
    by_prefix: dict[str, "Decoding"] = {}
    unapplied: tuple[str, ...] = ()

    max_length: _Count = 0
    max_new_tokens: _Count = 0
    min_length: _Count = 0
    min_new_tokens: _Count | None = None
    num_beams: Annotated[int, Meta(ge=1, le=64)] = 1
    length_penalty: Annotated[float, Meta(ge=-16, le=16)] = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalize_logits: bool = False
    repetition_penalty: _Factor = 1.0
    encoder_repetition_penalty: _Factor = 1.0
    no_repeat_ngram_size: _Ngram = 0
    encoder_no_repeat_ngram_size: _Ngram = 0
    bad_words_ids: Annotated[tuple[_Phrase, ...], _FEW] = ()
    sequence_bias: Annotated[tuple[tuple[_Phrase, float], ...], _FEW] = ()
    forced_bos_token_id: _Count | None = None
    forced_eos_token_id: tuple[_Count, ...] = ()
    exponential_decay_length_penalty: tuple[_Count, _Factor] | None = None
    do_sample: bool = False
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    top_k: _Count = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    no_timestamps_token_id: _Count | None = None
    max_initial_timestamp_index: _Count | None = None
    return_timestamps: bool = False

    def __post_init__(self) -> None:
        _check("positions", self.positions, 0, _LARGEST_ID)
        _check("number of opening tokens", len(self.opening), 0, _LONGEST_OPENING)
        for choices in self.opening:
            _check("number of choices for a token", len(choices), 1, _MOST_TOKENS)
            for token in choices:
                _check("opening token", token, 0, _LARGEST_ID)

    def updated(self, settings: Mapping[str, object]) -> "Decoding":
        """With these settings, by their names in transformers. None turns one off."""
        fields = structs.asdict(self)
        for name, value in settings.items():
            if name in self.unapplied and not value:
                fields["unapplied"] = [other for other in fields["unapplied"] if other != name]
            elif name not in GENERATION_SETTINGS:
                raise InputError(
                    f"pt2kit has no generation setting {name!r}",
                    did_you_mean(name, GENERATION_SETTINGS).strip(),
                )
            elif value is None:
                fields.pop(GENERATION_SETTINGS[name], None)
            else:
                is_lone_token = name.endswith("eos_token_id") and isinstance(value, int)
                fields[GENERATION_SETTINGS[name]] = [value] if is_lone_token else value
        try:
            return msgspec.convert(fields, Decoding)
        except msgspec.ValidationError as error:
            problem, _, place = str(error).partition(" - at `$.")
            raise InputError(f"can't use that {place.rstrip('`')}: {problem}") from error


_OWN_FIELDS = Decoding.__struct_fields__.index("max_length")
# For each setting of transformers that is applied, its field in `Decoding`.
GENERATION_SETTINGS = {
    "eos_token_id": "stop",
    "suppress_tokens": "never",
    "begin_suppress_tokens": "never_first",
    **{name: name for name in Decoding.__struct_fields__[_OWN_FIELDS:]},
}


class Description(Struct, frozen=True):
    """`refused` has each part or use of a processor that wasn't reproduced, with the reason."""

    version: int = VERSION
    task: Task = ""
    labels: tuple[str, ...] = ()
    text: TextSettings | None = None
    image: ImageSettings | None = None
    sound: SoundSettings | None = None
    decoding: Decoding = Decoding()
    refused: dict[str, str] = {}


class _Header(Struct):
    version: int


class _Pipeline(Struct):
    """The steps of a tokenizer that rewrite a text."""

    normalizer: Any = None
    pre_tokenizer: Any = None
    post_processor: Any = None
    decoder: Any = None


def read_description(program: Program) -> Description | None:
    member = program.origin.extras.get(program.origin.metadata.get(DESCRIPTION, ""))
    if member is None:
        return None
    enforce("the size of its description", member.nbytes, _MOST_BYTES)
    try:
        version = msgspec.json.decode(member.view(), type=_Header).version
        if not 1 <= version <= VERSION:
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
    old = origin.metadata.get(DESCRIPTION)
    extras = {name: storage for name, storage in origin.extras.items() if name != old}
    origin = structs.replace(
        origin,
        extras={**extras, member: BytesStorage(data)},
        metadata={**origin.metadata, DESCRIPTION: member},
    )
    return dataclasses.replace(program, origin=origin)
