"""Where a verb's inputs come from: files, code, a processor, a dataset, the samples or a seed."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec import Struct

from pt2kit._cli.shared import options
from pt2kit._data import user_code
from pt2kit._errors import InputError

if TYPE_CHECKING:
    import torch

    from pt2kit._data.datasets.files import Dataset
    from pt2kit._ir.program import Program
    from pt2kit._runtime.arrays import TensorOrArray


class Fed(Struct):
    """A program's flat inputs, the same as `args` and `kwargs`, and a phrase for their source.

    `columns` has them by name, and the mask of any padding even if the program doesn't take it.
    """

    leaves: list[Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    source: str
    columns: dict[str, Any]


class Feeding(Struct):
    inputs: tuple[str, ...] = ()
    seed: int = 0
    dims: dict[str, int] = {}
    texts: tuple[str, ...] = ()
    images: tuple[str, ...] = ()
    processor: str | None = None
    sounds: tuple[str, ...] = ()
    text_pairs: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.text_pairs and not self.texts:
            raise InputError("--text-pair is a second text", "Give the first with --text.")

    @property
    def is_raw(self) -> bool:
        """Whether there is work for a processor."""
        return bool(self.texts or self.images or self.sounds)

    @property
    def is_given(self) -> bool:
        """Whether the user supplied data."""
        return bool(self.inputs) or self.is_raw

    def for_judging(self, programs: Mapping[str, Program]) -> Fed | None:
        """The inputs for the first program that takes them. None leaves the choice to the judge."""
        if not (self.is_given or self.dims or self.seed or self.processor):
            return None
        *others, last = programs.values()
        for program in others:
            with suppress(InputError):
                return self.feed(program)
        return self.feed(last)

    def unfitted(self) -> tuple[tuple[object, ...], dict[str, object]]:
        """What the files hold, for sides that have no signature to fit it to."""
        from pt2kit._data.loose_inputs import as_tensor
        from pt2kit._runtime.containers import as_call

        if self.is_raw or self.dims:
            raise InputError("--text, --image, --audio and --dim need an archive on one side")
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for content, _, name in map(_content, self.inputs):
            content = as_tensor(name or "", content) if isinstance(content, list) else content
            own_args, own_kwargs = ((), {name: content}) if name else as_call(content)
            args += own_args
            kwargs |= {
                k: as_tensor(k, v) if isinstance(v, list) else v for k, v in own_kwargs.items()
            }
        return tuple(args), kwargs

    def feed(self, program: Program, *, truncate: bool = False) -> Fed:
        from pt2kit._runtime.containers import unflatten

        extras: dict[str, Any] = {}
        leaves, source = self._leaves(program, extras, truncate)
        self._seed_torch()
        args, kwargs = unflatten(program.in_tree, iter(leaves))
        columns = dict(zip(program.user_inputs, leaves, strict=True)) | extras
        return Fed(leaves=leaves, args=args, kwargs=kwargs, source=source, columns=columns)

    def for_answer(self, program: Program | None, *, truncate: bool) -> tuple[dict[str, Any], str]:
        """The keywords for `pt2kit.answer`, and a phrase for the source of the inputs."""
        keywords = {
            "text": self.texts,
            "text_pair": self.text_pairs,
            "image": self.images,
            "audio": self.sounds,
            "processor": self.processor,
            "truncate": truncate,
        }
        self._seed_torch()
        if program is None or (self.is_raw and not self.inputs and not self.dims):
            return keywords, self._source
        fed = self.feed(program, truncate=truncate)
        made = self._processed(program, truncate) if self.is_raw else {}
        inputs = {name: fed.columns[name] for name in program.user_inputs if name not in made}
        return keywords | {"inputs": inputs}, fed.source

    def _seed_torch(self) -> None:
        """An artefact runs without it, and draws its own numbers."""
        if torch := sys.modules.get("torch"):
            torch.manual_seed(self.seed)

    @property
    def _source(self) -> str:
        texts = map(repr, (*self.texts, *self.text_pairs))
        return f"inputs from {', '.join((*self.inputs, *self.images, *self.sounds, *texts))}"

    def _leaves(
        self, program: Program, extras: dict[str, object], truncate: bool
    ) -> tuple[list[object], str]:
        if self.is_given:
            if self.dims:
                raise InputError("--dim sizes made-up inputs, so it can't go with given ones")
            return self._read(program, extras, truncate), self._source
        if self.processor:
            raise InputError("--processor has nothing to process", "Add --text or --image.")
        from pt2kit._runtime.inputs import sample_inputs
        from pt2kit._runtime.seeded_inputs import seeded_inputs

        if not self.dims and (samples := sample_inputs(program)) is not None:
            return samples, "the archive's sample inputs"
        return seeded_inputs(
            program, self.seed, self.dims
        ), f"seeded random inputs (seed {self.seed})"

    def _processed(self, program: Program, truncate: bool) -> dict[str, TensorOrArray]:
        from pt2kit._data.processors.hugging_face import processor_for
        from pt2kit._data.processors.raw_inputs import RawInputs

        raw = RawInputs(
            texts=self.texts,
            text_pairs=self.text_pairs,
            images=self.images,
            sounds=self.sounds,
            truncate=truncate,
        )
        return raw.tensors(program, processor_for(program, self.processor))

    def _read(self, program: Program, extras: dict[str, object], truncate: bool) -> list[object]:
        """The given inputs. A mask that the program doesn't take goes to `extras`."""
        from pt2kit._data.processors.raw_inputs import completed
        from pt2kit._runtime.artefact import Artefact

        # The user's scripts run first, so that what they import is theirs and not a processor's.
        given = [_content(text, as_arrays=isinstance(program, Artefact)) for text in self.inputs]
        made = self._processed(program, truncate) if self.is_raw else {}
        extras |= {name: made[name] for name in made.keys() - program.user_inputs.keys()}
        return completed(program, made, given)


def _content(text: str, *, as_arrays: bool = False) -> tuple[object, str, str | None]:
    """What one --input holds, a phrase for its source, and the name that it was given."""
    from pt2kit._data.tensor_files import read_tensors

    name, equals, place = text.partition("=")
    if not equals or Path(text).exists():
        name, place = "", text
    is_code = user_code.is_reference(place)
    content = user_code.function(place)() if is_code else read_tensors(place, as_arrays=as_arrays)
    if is_code and isinstance(content, list):
        content = tuple(content)
    return content, repr(place), name or None


PROCESSOR_OPTIONS = (
    click.option("--text", "texts", multiple=True, help="Text to tokenize. Repeat it for a batch."),
    click.option(
        "--image", "images", multiple=True, metavar="FILE", help="An image. Repeat it for a batch."
    ),
    click.option(
        "--processor", metavar="hf:ID", help="The model whose processor reads --text and --image."
    ),
)
feeding = options.grouped(
    "feeding",
    Feeding,
    click.option(
        "--input",
        "inputs",
        multiple=True,
        metavar="[NAME=]FILE",
        help="A .safetensors, .npz, .npy, .pt or .json file, or script.py:func. Repeatable. "
        "Without it, the archive's sample inputs are used, or else seeded ones.",
    ),
    click.option(
        "--seed",
        type=click.IntRange(0, 2**63 - 1),
        default=0,
        metavar="N",
        help="The seed for made-up inputs and random operators.",
    ),
    options.dims,
    *PROCESSOR_OPTIONS,
    click.option(
        "--text-pair",
        "text_pairs",
        multiple=True,
        metavar="TEXT",
        help="The second text of a pair, such as a question's context. One for each --text.",
    ),
    click.option(
        "--audio", "sounds", multiple=True, metavar="FILE", help="A WAV file. Repeatable."
    ),
)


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

    def opened(self) -> Dataset | None:
        """What a function takes as its `dataset`."""
        from pt2kit._data.datasets.files import Dataset

        if self.dataset is None:
            return None
        is_code = user_code.is_reference(self.dataset)
        source = user_code.function(self.dataset)() if is_code else self.dataset
        return Dataset(source, columns=self.columns, truncate=self.truncate)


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


# The --grad option.

grad_option = click.option(
    "--grad",
    metavar="OBJECTIVE",
    help="What to differentiate: an output and an index, such as 'logits[:,281]' or "
    "'logits[:,last,argmax]' (the picked elements are summed), or script.py:func of the output.",
)


def objective(program: Program, text: str | None) -> Callable[..., torch.Tensor] | None:
    from pt2kit._data.objective import parse_objective

    if text is None:
        return None
    if user_code.is_reference(text) and not text.startswith("output:"):
        return user_code.function(text)
    return parse_objective(program, text)


def on_inputs(grad_of: Callable[..., object] | None, fed: Fed | None) -> Callable[..., Any] | None:
    """The objective, aware of where these inputs have padding."""
    from pt2kit._data.objective import Objective

    if isinstance(grad_of, Objective) and fed is not None:
        return functools.partial(grad_of, columns=fed.columns)
    return grad_of
