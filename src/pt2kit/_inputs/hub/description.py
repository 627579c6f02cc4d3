"""What an archive says of its own model: the labels, the tokenizer and the processor's settings.

All of it is plain data in one JSON member. The member is named after its content, and the program
points to it, so that programs of different models can share an archive.
"""

import dataclasses
from typing import Literal

import msgspec
import xxhash
from msgspec import Struct, structs

from pt2kit._errors import InputError, damaged
from pt2kit._ir.program import Program
from pt2kit._ir.weights import BytesStorage

VERSION = 1
_POINTER = "pt2kit_description"

Task = Literal["", "classes", "labels", "tags", "next-token", "masked-token", "objects"]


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


class SoundSettings(Struct, frozen=True, omit_defaults=True):
    """With `mel_filters` the model takes a log-mel spectrogram of `samples`, and else the wave."""

    rate: int
    normalizes: bool = False
    samples: int = 0
    window: int = 0
    hop: int = 0
    mel_filters: list[list[float]] = []


class Decoding(Struct, frozen=True, omit_defaults=True):
    """`opening` has, for each token that a decoder starts with, those that it may choose from."""

    stop: tuple[int, ...] = ()
    positions: int = 0
    opening: tuple[tuple[int, ...], ...] = ()
    never: tuple[int, ...] = ()
    never_first: tuple[int, ...] = ()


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


def description_of(program: Program) -> Description | None:
    def decode() -> Description | None:
        member = program.origin.extras.get(program.origin.metadata.get(_POINTER, ""))
        if member is None:
            return None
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

    return program.memo("description", decode)


def with_description(program: Program, description: Description) -> Program:
    data = msgspec.json.encode(description)
    member = f"extra/pt2kit-description-{xxhash.xxh64_hexdigest(data)}.json"
    origin = program.origin
    old = origin.metadata.get(_POINTER)
    extras = {name: storage for name, storage in origin.extras.items() if name != old}
    origin = structs.replace(
        origin,
        extras={**extras, member: BytesStorage(data)},
        metadata={**origin.metadata, _POINTER: member},
    )
    return dataclasses.replace(program, origin=origin)
