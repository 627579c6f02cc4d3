"""Text, images and sound as tensors, from an archive's description alone.

Transformers is never imported, and no setting names a class, a module or a file.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch

from pt2kit._archive.description import Description, ImageSettings, SoundSettings, TextSettings
from pt2kit._data.processors.chat_template import render
from pt2kit._data.processors.images import read_image
from pt2kit._data.processors.sounds import Sound, wave_at
from pt2kit._errors import Error, InputError, damaged, first_line

T = TypeVar("T")
_MOST_PIXELS = 2**26


class StoredProcessor:
    def __init__(self, description: Description) -> None:
        self.description = description

    @property
    def _text(self) -> TextSettings:
        return _required(self.description.text, "tokenizer")

    @property
    def padding_side(self) -> str:
        return self._text.padding_side

    @cached_property
    def tokenizer(self) -> Any:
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
        tokenizer.no_truncation()
        return tokenizer

    def ids(self, text: str, *, special: bool = True) -> list[int]:
        return list(self._encoded(text, special=special).ids)

    def _encoded(self, text: str, *, special: bool = True) -> Any:
        try:
            return self.tokenizer.encode(text, add_special_tokens=special)
        except (KeyboardInterrupt, MemoryError):
            raise
        except BaseException as error:  # Rust panics where a pattern backtracks too far.
            raise InputError(f"the archive's tokenizer failed: {first_line(error)}") from error

    def decoded(self, ids: Sequence[int], *, special: bool = True) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=not special))

    def text(
        self,
        texts: Sequence[str],
        length: int | None = None,
        *,
        keeps_side: bool = False,
        most: int | None = None,
    ) -> dict[str, Any]:
        """As `Processor.text`."""
        if most:
            self.tokenizer.enable_truncation(min(most, self._text.max_length or most))
        encodings = [self._encoded(text) for text in texts]
        self.tokenizer.no_truncation()
        longest = max(map(len, encodings))
        if longest == 0:
            raise InputError("the text is empty", "Give --text some words.")
        side = "left" if keeps_side and self.padding_side == "left" else "right"
        total = max(longest, length or self._text.pads_to)
        for encoding in encodings:
            encoding.pad(total, direction=side, pad_id=self._text.pad_id)
        mask = torch.tensor([each.attention_mask for each in encodings])
        return {
            "input_ids": torch.tensor([each.ids for each in encodings]),
            "token_type_ids": torch.tensor([each.type_ids for each in encodings]),
            "attention_mask": torch.ones_like(mask) if self._text.reads_padding else mask,
        }

    def chat(self, text: str) -> str:
        """The text as a user's turn, followed by the start of the answer."""
        if not self._text.chat_template:
            raise InputError("the model has no chat template", "Leave out --chat.")
        return render(self._text.chat_template, text, self._text.special_tokens)

    def images(self, images: Sequence[Any]) -> dict[str, Any]:
        """`images` are paths, or PIL images."""
        settings = _required(self.description.image, "image processor")
        opened = [read_image(image) if isinstance(image, str) else image for image in images]
        each = [_pixels(image, settings) for image in opened]
        if len({pixels.shape for pixels in each}) > 1:
            raise InputError("the images come out in different sizes", "Give one at a time.")
        values = torch.stack(each)
        mask = torch.ones(len(each), *values.shape[2:], dtype=torch.int64)
        return {"pixel_values": values, "pixel_mask": mask}

    def sound(self, sounds: Sequence[str | Sound]) -> dict[str, Any]:
        settings = _required(self.description.sound, "feature extractor")
        each = [torch.from_numpy(wave_at(settings.rate, sound)) for sound in sounds]
        if settings.mel_filters:
            return {"input_features": torch.stack([_log_mel(wave, settings) for wave in each])}
        if len(set(map(len, each))) > 1:
            raise InputError("the sounds differ in length", "Give one at a time.")
        values = torch.stack(each)
        if settings.normalizes:
            variance, mean = torch.var_mean(values, dim=1, correction=0, keepdim=True)
            values = (values - mean) / (variance + 1e-7).sqrt()
        return {"input_values": values}


def _required(settings: T | None, what: str) -> T:
    if settings is None:
        raise InputError(
            f"the archive stores no {what}",
            "Give the sort of input that the model takes, or add --processor hf:OWNER/NAME.",
        )
    return settings


def _pixels(image: Any, settings: ImageSettings) -> torch.Tensor:
    height, width = _new_size(image.height, image.width, settings)
    sizes = [(height, width), settings.crop or (height, width)]
    if any(min(size) < 1 or size[0] * size[1] > _MOST_PIXELS for size in sizes):
        raise InputError(f"the image would be resized to {height} by {width} pixels", "Crop it.")
    image = image.resize((width, height), settings.resample)
    if settings.crop:
        margins = height - settings.crop[0], width - settings.crop[1]
        top, left = (round(m / 2) if settings.rounds_crop else m // 2 for m in margins)
        image = image.crop((left, top, left + settings.crop[1], top + settings.crop[0]))
    values = torch.from_numpy(np.asarray(image, dtype=np.float64) * settings.scale).float()
    return ((values - torch.tensor(settings.mean)) / torch.tensor(settings.std)).permute(2, 0, 1)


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


def _log_mel(wave: torch.Tensor, settings: SoundSettings) -> torch.Tensor:
    if len(wave) > settings.samples:
        raise InputError(
            f"the sound lasts {len(wave) / settings.rate:.1f} s, but the model hears at most "
            f"{settings.samples / settings.rate:g} s",
            "Cut it into pieces.",
        )
    wave = torch.nn.functional.pad(wave, (0, settings.samples - len(wave)))
    window = torch.hann_window(settings.window)
    spectrum = torch.stft(wave, settings.window, settings.hop, window=window, return_complex=True)
    power = torch.tensor(settings.mel_filters).T @ spectrum[:, :-1].abs() ** 2
    levels = power.clamp(min=1e-10).log10()
    return (torch.maximum(levels, levels.max() - 8) + 4) / 4
