"""Turns a sample's text, image or sound into the program's inputs."""

import io
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pt2kit._archive.description import description_of
from pt2kit._data.datasets.files import Dataset
from pt2kit._data.datasets.rows import SettingError, column_named
from pt2kit._data.processors.hugging_face import Processor, processor_for
from pt2kit._data.processors.images import read_image, upright_rgb
from pt2kit._data.processors.raw_inputs import (
    longest_text,
    program_inputs,
    require_harmless_padding,
)
from pt2kit._data.processors.sounds import Sound, read_sound
from pt2kit._data.processors.stored import StoredProcessor
from pt2kit._errors import InputError, did_you_mean, listing
from pt2kit._ir.program import Program
from pt2kit._runtime.masks import MASK

if TYPE_CHECKING:
    from PIL.Image import Image


# Each column that a processor reads, and the inputs that it may become.
_RAW = {
    "text": {"input_ids"},
    "text_pair": {"input_ids"},
    "image": {"pixel_values"},
    "audio": {"input_values", "input_features"},
}


def input_names(program: Program) -> list[str]:
    """The columns that are inputs as they are: the arguments, and the keys of a first dict."""
    keys = next(iter(program.arguments.values())).keys or ()
    return [name for name in (*program.arguments, *keys) if isinstance(name, str)]


class Preparation:
    """Uses the processor that the user named, or else the archive's, once a sample needs it."""

    def __init__(self, program: Program, processor: str | None = None) -> None:
        self._program = program
        self._named = processor_for(program, processor) if processor else None
        stored = description_of(program)
        self._stores_processor = bool(stored and (stored.text or stored.image or stored.sound))
        self._inputs = input_names(program)
        self._longest = longest_text(program)
        self._may_pad = False  # whether a run has shown that the program needs no mask

    @cached_property
    def _processor(self) -> Processor | StoredProcessor:
        return self._named or processor_for(self._program, None)

    def __call__(self, dataset: Dataset, item: Mapping[object, object]) -> Mapping[object, object]:
        item = _renamed(item, dataset.columns, self._inputs)
        raw = self._raw_columns(item)
        has_inputs = any(key in item and key not in raw for key in self._program.arguments)
        if not self._named and (has_inputs or self._holds_nested_inputs(item)):
            return item
        if not raw:
            # A lone column of numbers is the program's input, whatever its name.
            is_no_input = len(item) > 1 or any(map(_is_raw, item.values()))
            if self._named or (is_no_input and self._stores_processor):
                raise _no_raw_column(item)
            return item
        pair = None
        if "text_pair" in raw or ("text" in raw and column_named("text_pair", item)):
            if "text" not in raw or "text_pair" not in raw:  # Half a pair would score otherwise.
                raise InputError(
                    "it has only one of 'text' and 'text_pair'",
                    "Give both. --column text=NAME reads a column of another name.",
                )
            pair = [raw["text_pair"]]
        for name in ("text", "text_pair"):
            if not isinstance(raw.get(name, ""), str):
                raise InputError(f"its {name} is {type(raw[name]).__name__}, not a string")
        tensors = program_inputs(
            self._program,
            self._processor,
            [raw["text"]] if "text" in raw else [],
            [_picture(raw["image"], dataset)] if "image" in raw else [],
            [_sound(raw["audio"], dataset)] if "audio" in raw else [],
            most=self._longest if dataset.truncate else None,
            text_pair=pair,
        )
        if "input_ids" in tensors and (length := tensors["input_ids"].shape[1]) > self._longest:
            raise InputError(
                f"its text has {length:,} tokens, but the program takes {self._longest:,}",
                "--truncate (truncate=True) cuts it.",
            )
        names = list(self._program.user_inputs)
        if tensors.keys() - names == {MASK} and tensors.keys() >= set(names) and not self._may_pad:
            try:
                require_harmless_padding(self._program, [tensors[n] for n in names], tensors[MASK])
            except InputError as error:
                raise SettingError(error.message, error.hint) from None
            self._may_pad = True
        rest = {key: v for key, v in item.items() if key not in raw or isinstance(v, str)}
        return {**rest, **{name: tensor[0] for name, tensor in tensors.items()}}

    def _raw_columns(self, item: Mapping[Any, Any]) -> dict[str, Any]:
        """Of several, those that the program has a use for: a classifier reads no caption."""
        raw = {key: item[key] for key in _RAW if _is_raw(item.get(key))}
        used = {key: v for key, v in raw.items() if _RAW[key] & self._program.user_inputs.keys()}
        return used or raw

    def _holds_nested_inputs(self, item: Mapping[object, object]) -> bool:
        """Whether the item has the keys of a dict that the program takes."""
        keys = next(iter(self._program.arguments.values())).keys or ()
        return bool(keys) and all(key in item for key in keys)


def _renamed(
    item: Mapping[object, object], columns: Mapping[str, str], inputs: list[str]
) -> Mapping[object, object]:
    """The item with the names that are wanted too. A name may differ from the data's in case."""
    renamed = dict(item)
    for name in _RAW:
        if name not in columns and (own := column_named(name, item)) and _is_raw(item[own]):
            renamed[name] = item[own]
    for name in inputs:
        if name not in columns and (own := column_named(name, item)) and own not in inputs:
            renamed[name] = renamed.pop(own)
    for name, column in columns.items():
        own = column_named(column, item)
        if own is None:
            raise SettingError(
                f"the data has no column {column!r}",
                f"{did_you_mean(column, map(str, item))}It has {listing(item)}.",
            )
        renamed[name] = item[own]
    return renamed


def _no_raw_column(item: Mapping[object, object]) -> InputError:
    if odd := next((key for key in _RAW if key in item), None):
        found = "missing" if item[odd] is None else f"a {type(item[odd]).__name__}"
        return InputError(f"its {odd} is {found}", "Give one text, image or sound in each sample.")
    return InputError(
        f"the processor needs a 'text' or 'image' column, but it has {listing(item)}",
        "Name it with --column text=NAME. Sounds go in an 'audio' column. If a table has no "
        "header, NAME is the column's position, from 0.",
    )


def _is_raw(value: object) -> bool:
    """A text, a path, a file's bytes, a PIL image, or a cell of a Hugging Face dataset."""
    if isinstance(value, Mapping):
        return bool(value.get("bytes") or value.get("path")) or "sampling_rate" in value
    is_decoded = hasattr(value, "getbands") or hasattr(value, "get_all_samples")
    return isinstance(value, str | os.PathLike | bytes) or is_decoded


def _file(value: Any, dataset: Dataset) -> tuple[str, io.BytesIO | None]:
    """Its path, and its content if the cell holds that. A table's own folder is tried second."""
    if isinstance(value, bytes):
        value = {"bytes": value}
    if isinstance(value, Mapping) and value.get("bytes"):
        return value.get("path") or "of this sample", io.BytesIO(value["bytes"])
    path = os.fspath(value["path"] if isinstance(value, Mapping) else value)
    if isinstance(dataset.source, str | os.PathLike) and not os.path.exists(path):
        beside = Path(dataset.source).parent / path
        path = str(beside) if os.path.exists(beside) else path
    return path, None


def _picture(value: Any, dataset: Dataset) -> "Image":
    if hasattr(value, "getbands"):
        return upright_rgb(value, "of this sample")
    return read_image(*_file(value, dataset))


def _sound(value: Any, dataset: Dataset) -> Sound:
    if hasattr(value, "get_all_samples") or (isinstance(value, Mapping) and "array" in value):
        return Sound(wave=value["array"], rate=value["sampling_rate"])
    return read_sound(*_file(value, dataset))
