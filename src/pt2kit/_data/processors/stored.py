"""Text, images and sound as NumPy arrays, from an archive's description alone.

Neither transformers nor torch is imported, and no setting names a class, a module or a file.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from pt2kit._archive.description import (
    Description,
    ImageSettings,
    SentenceRules,
    SoundSettings,
    TextSettings,
)
from pt2kit._archive.limits import enforce
from pt2kit._data.processors.chat_template import render
from pt2kit._data.processors.images import read_image
from pt2kit._data.processors.sounds import Sound, require_window, uneven_sounds, wave_at
from pt2kit._errors import Error, InputError, damaged, first_line
from pt2kit._runtime.arrays import Array

if TYPE_CHECKING:
    from PIL.Image import Image
    from tokenizers import Encoding, Tokenizer


T = TypeVar("T")
_MOST_PIXELS = 2**26
_MOST_CELLS_PER_SAMPLE = 64  # Whisper's spectrogram has 2.5.
# What a tokenizer's clean-up joins to the word before it, in the order in which it does so.
_JOINED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class StoredProcessor:
    def __init__(self, description: Description) -> None:
        self.description = description

    @property
    def _text(self) -> TextSettings:
        return self._required(self.description.text, "tokenizer")

    def _required(self, settings: T | None, part: str) -> T:
        self._require_reproduced(part)
        if settings is None:
            raise InputError(
                f"the archive stores no {part}",
                "Give the sort of input that the model takes, or add --processor hf:OWNER/NAME.",
            )
        return settings

    def _require_reproduced(self, use: str) -> None:
        if reason := self.description.refused.get(use):
            raise InputError(
                f"the archive doesn't hold the model's {use}: {reason}",
                "Add --processor hf:OWNER/NAME (processor=), which uses transformers.",
            )

    def has(self, name: str) -> bool:
        """As `Processor.has`."""
        own = self.description
        parts = {"tokenizer": own.text, "image_processor": own.image}
        return parts.get(name, own.sound) is not None

    @property
    def max_length(self) -> int:
        return self._text.max_length

    @property
    def sentence_rules(self) -> SentenceRules:
        return self._text.sentence_rules

    @property
    def padding_side(self) -> str:
        return self._text.padding_side

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        source = self._text.tokenizer
        try:
            from tokenizers import Tokenizer
        except ImportError as error:
            raise Error("this needs tokenizers", "Install pt2kit with its `hf` extra.") from error
        try:
            tokenizer = Tokenizer.from_str(source)
        except Exception as error:  # The library raises nothing narrower.
            raise damaged(f"its tokenizer can't be read: {first_line(error)}") from error
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = self._text.split_special_tokens
        return tokenizer

    def ids(self, text: str, *, special: bool = True, most: int | None = None) -> list[int]:
        return list(self.encoding(text, special=special, most=most).ids)

    def encoding(
        self, text: str, pair: str | None = None, *, special: bool = True, most: int | None = None
    ) -> "Encoding":
        """The `Encoding` of the `tokenizers` library, which knows each token's place and word."""
        tokenizer = self.tokenizer
        if pair is not None:
            self._require_reproduced("pairs of texts")
        if any(token in text + (pair or "") for token in self._text.special_tokens.values()):
            self._require_reproduced("reading of typed special tokens")
        try:
            tokenizer.no_truncation()
            if most:
                most = min(most, self.max_length or most)
                tokenizer.enable_truncation(most, direction=self._text.truncation_side)
            encoding = tokenizer.encode(text, pair, add_special_tokens=special)
        except (KeyboardInterrupt, MemoryError):
            raise
        except BaseException as error:  # Rust panics where a pattern backtracks too far.
            raise InputError(f"the archive's tokenizer failed: {first_line(error)}") from error
        if most and len(encoding) == most:
            self._require_reproduced("truncation")
        return encoding

    def decoded(self, ids: Sequence[int], *, special: bool = True) -> str:
        self._require_reproduced("decoding")
        text = str(self.tokenizer.decode(list(ids), skip_special_tokens=not special))
        if self._text.cleans_spaces:
            for piece in _JOINED:
                text = text.replace(piece, piece.strip())
        return text

    def text(
        self,
        texts: Sequence[str],
        length: int | None = None,
        *,
        text_pair: Sequence[str] | None = None,
        keeps_side: bool = False,
        most: int | None = None,
    ) -> dict[str, Array]:
        """As `Processor.text`."""
        settings = self._text
        seconds: Sequence[str | None] = text_pair or (None,) * len(texts)
        pairs = zip(texts, seconds, strict=True)
        encodings = [self.encoding(text, pair, most=most) for text, pair in pairs]
        longest = max(map(len, encodings))
        if longest == 0:
            raise InputError("the text is empty", "Give --text some words.")
        side = "left" if keeps_side and self.padding_side == "left" else "right"
        total = max(longest, length or settings.pads_to)
        for each in encodings:
            each.pad(
                total, direction=side, pad_id=settings.pad_id, pad_type_id=settings.pad_type_id
            )
        mask = np.array([each.attention_mask for each in encodings])
        return {
            "input_ids": np.array([each.ids for each in encodings]),
            "token_type_ids": np.array([each.type_ids for each in encodings]),
            "attention_mask": np.ones_like(mask) if settings.reads_padding else mask,
        }

    def chat(self, text: str) -> str:
        """The text as a user's turn, followed by the start of the answer."""
        self._require_reproduced("chat template")
        if not self._text.chat_template:
            raise InputError("the model has no chat template", "Leave out --chat.")
        return render(self._text.chat_template, text, self._text.special_tokens)

    def images(self, images: "Sequence[str | Image]") -> dict[str, Array]:
        """`images` are paths, or PIL images."""
        settings = self._required(self.description.image, "image processor")
        opened = [read_image(image) if isinstance(image, str) else image for image in images]
        each = [_pixels(image, settings) for image in opened]
        if len({pixels.shape for pixels in each}) > 1:
            raise InputError("the images come out in different sizes", "Give one at a time.")
        values = np.stack(each)
        mask = np.ones((len(each), *values.shape[2:]), np.int64)
        return {"pixel_values": values, "pixel_mask": mask}

    def sound(self, sounds: Sequence[str | Sound], *, whole: bool = False) -> dict[str, Array]:
        """As `Processor.sound`."""
        settings = self._required(self.description.sound, "feature extractor")
        waves = [wave_at(settings.rate, sound) for sound in sounds]
        lengths = np.array([len(wave) for wave in waves])
        longest = int(lengths.max())
        if settings.mel_filters:
            if not whole:
                require_window(longest, settings.samples, settings.rate)
            total = max(longest, settings.samples)
            features = np.stack([_log_mel(wave, total, settings) for wave in waves])
            mask = np.arange(features.shape[-1]) * settings.hop < lengths[:, None]
            return {"input_features": features, "attention_mask": mask.astype(np.int32)}
        if lengths.min() < longest and not settings.pads:
            raise uneven_sounds()
        if settings.normalizes:
            waves = [(w - w.mean()) / np.sqrt(w.var() + np.float32(1e-7)) for w in waves]
        values = np.stack([np.pad(wave, (0, longest - len(wave))) for wave in waves])
        mask = np.arange(longest) < lengths[:, None]
        return {"input_values": values, "attention_mask": mask.astype(np.int32)}


def _pixels(image: "Image", settings: ImageSettings) -> Array:
    height, width = _new_size(image.height, image.width, settings)
    sizes = [(height, width), settings.crop or (height, width)]
    if any(min(size) < 1 or size[0] * size[1] > _MOST_PIXELS for size in sizes):
        raise InputError(f"the image would be resized to {height} by {width} pixels", "Crop it.")
    image = image.resize((width, height), settings.resample)
    if settings.crop:
        margins = height - settings.crop[0], width - settings.crop[1]
        top, left = (round(m / 2) if settings.rounds_crop else m // 2 for m in margins)
        image = image.crop((left, top, left + settings.crop[1], top + settings.crop[0]))
    values = (np.asarray(image, dtype=np.float64) * settings.scale).astype(np.float32)
    mean, std = (np.array(own, np.float32) for own in (settings.mean, settings.std))
    return np.ascontiguousarray(((values - mean) / std).transpose(2, 0, 1))


def _new_size(height: int, width: int, settings: ImageSettings) -> tuple[int, int]:
    if settings.size or not settings.shortest_edge:
        return settings.size or (height, width)
    short, long = sorted((height, width))
    edge: float = settings.shortest_edge
    if settings.longest_edge and long / short * edge > settings.longest_edge:
        edge = settings.longest_edge * short / long
    new_short = round(edge)
    new_long = long if new_short == short else int(edge * long / short)
    return (new_short, new_long) if height <= width else (new_long, new_short)


def _log_mel(wave: Array, total: int, settings: SoundSettings) -> Array:
    if total > settings.samples:  # The description's own limit covers only one window.
        cells = max(settings.window, len(settings.mel_filters[0])) // settings.hop
        enforce("its spectrogram's cells for each sample", cells, _MOST_CELLS_PER_SAMPLE)
    size = settings.window
    centred = np.pad(np.pad(wave, (0, total - len(wave))), size // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(centred, size)[:: settings.hop][:-1]
    window = np.hanning(size + 1)[:-1].astype(np.float32)  # the periodic form
    spectrum = np.abs(np.fft.rfft(frames * window)) ** 2
    power = np.array(settings.mel_filters, np.float32).T @ spectrum.T
    levels = np.log10(np.maximum(power, 1e-10))
    return np.asarray((np.maximum(levels, levels.max() - 8) + 4) / 4, np.float32)
