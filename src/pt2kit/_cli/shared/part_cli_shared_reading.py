"""--dataset, and the options that say how it is read. Every verb that takes one has these."""

from collections.abc import Callable
from typing import Any

import click
from msgspec import Struct

from pt2kit._cli.shared import options
from pt2kit._data import user_code
from pt2kit._errors import InputError

_SOURCES = (
    "a .csv, .tsv, .parquet, .txt, .jsonl, .npy or .safetensors file, a folder of images, sounds "
    "or tensor files, a saved Hugging Face dataset, or script.py:func"
)


class Reading(Struct):
    dataset: str | None = None
    columns: dict[str, str] = {}
    truncate: bool = False

    def __post_init__(self) -> None:
        if self.dataset is None and (self.columns or self.truncate):
            raise InputError(f"{'--column' if self.columns else '--truncate'} needs --dataset")

    def source(self) -> Any:
        """A path, or the result of the user's function, which is called anew each time."""
        is_code = self.dataset and user_code.is_reference(self.dataset)
        return user_code.function(str(self.dataset))() if is_code else self.dataset

    def opened(self) -> Any:
        """What a function takes as its `dataset`."""
        from pt2kit._data.datasets.raw_columns import read_as

        return read_as(self.source(), self.columns, truncate=self.truncate)


def _columns(_: click.Context, __: object, texts: tuple[str, ...]) -> dict[str, str]:
    pairs = [text.partition("=")[::2] for text in texts]
    if not all(name and column for name, column in pairs):
        raise click.BadParameter("write NAME=COLUMN, as in text=sentence")
    return dict(pairs)


def reading(purpose: str) -> Callable[[options.Verb], options.Verb]:
    return options.grouped(
        "reading",
        Reading,
        click.option("--dataset", metavar="SOURCE", help=f"{purpose}: {_SOURCES}."),
        click.option(
            "--column",
            "columns",
            multiple=True,
            metavar="NAME=COLUMN",
            callback=_columns,
            help="Read a column under another name, as in text=sentence. Repeatable.",
        ),
        click.option(
            "--truncate", is_flag=True, help="Cut a text of the dataset that is too long."
        ),
    )
