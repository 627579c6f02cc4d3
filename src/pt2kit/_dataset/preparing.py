"""Turns a sample's text, image or sound into the program's inputs."""

import io
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from pt2kit._dataset.settings import SettingError
from pt2kit._errors import InputError, did_you_mean, listing
from pt2kit._inputs.hub.description import description_of
from pt2kit._inputs.hub.processors import longest_text, processor_for, program_inputs
from pt2kit._inputs.images import read_image, upright_rgb
from pt2kit._ir.program import Program

_RAW = ("text", "image", "audio")


class Preparation:
    """`columns` gives, for a name that is wanted, the column of the data that has it."""

    def __init__(
        self,
        program: Program,
        processor: str | None = None,
        columns: Mapping[str, str] | None = None,
        *,
        truncate: bool = False,
    ) -> None:
        self._program = program
        self._columns = dict(columns or {})
        self._most = longest_text(program) if truncate else None
        self._named = processor_for(program, processor) if processor else None

    @cached_property
    def _processor(self) -> Any:
        return self._named or processor_for(self._program, None)

    def __call__(self, item: Mapping[Any, Any]) -> Mapping[Any, Any]:
        for column in self._columns.values():
            if column not in item:
                raise SettingError(
                    f"the data has no column {column!r}",
                    f"{did_you_mean(column, map(str, item))}It has {listing(item)}.",
                )
        item = {**item, **{name: item[column] for name, column in self._columns.items()}}
        raw = {key: item[key] for key in _RAW if _is_raw(item.get(key))}
        has_inputs = any(k in item and k not in raw for k in self._program.arguments)
        if not self._named and has_inputs:
            return item
        if not raw:
            has_words = any(isinstance(value, str) for value in item.values())
            if self._named or (has_words and description_of(self._program)):
                raise InputError(
                    f"--processor needs a 'text' or 'image' column, but it has {listing(item)}",
                    "Name it with --column text=NAME. Sounds go in an 'audio' column.",
                )
            return item
        if not self._named and self._holds_nested_inputs(item):
            return item
        texts, images, sounds = ([raw[key]] if key in raw else [] for key in _RAW)
        tensors = program_inputs(
            self._program,
            self._processor,
            texts,
            list(map(_picture, images)),
            sounds,
            most=self._most,
        )
        rest = {key: v for key, v in item.items() if key not in raw or isinstance(v, str)}
        return {**rest, **{name: tensor[0] for name, tensor in tensors.items()}}

    def _holds_nested_inputs(self, item: Mapping[Any, Any]) -> bool:
        """Whether the item has the keys of a dict that the program takes."""
        keys = next(iter(self._program.arguments.values())).keys or ()
        return bool(keys) and all(key in item for key in keys)


def _is_raw(value: object) -> bool:
    """A text or a path, a PIL image, or an image as Hugging Face datasets store it."""
    is_stored = isinstance(value, Mapping) and isinstance(value.get("bytes"), bytes)
    return isinstance(value, str) or is_stored or hasattr(value, "getbands")


def _picture(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return read_image(str(value.get("path")), io.BytesIO(value["bytes"]))
    return upright_rgb(value, "of this sample")
