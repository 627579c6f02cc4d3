"""Text, images and sound as tensors, through a Hugging Face processor. No remote code is run."""

import importlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch

from pt2kit._archive.description import description_of
from pt2kit._data.processors.images import read_image
from pt2kit._data.processors.sounds import Sound, wave_at
from pt2kit._data.processors.stored import StoredProcessor
from pt2kit._errors import Error, InputError, first_line, listing
from pt2kit._ir.program import Port, Program
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._notices import notify
from pt2kit._runtime.axes.tracking import MASK
from pt2kit._runtime.masks import masks_for
from pt2kit._runtime.tensors import torch_constant
from pt2kit._torch.provenance import our_imports
from pt2kit._torch.serde import quiet_logs

_AUTO_CLASSES = {
    "tokenizer": "AutoTokenizer",
    "image_processor": "AutoImageProcessor",
    "feature_extractor": "AutoFeatureExtractor",
}
_PROCESSOR_FILES = ("tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
_SILENCING_VARIABLES = ("HF_HUB_DISABLE_TELEMETRY", "DISABLE_SAFETENSORS_CONVERSION")


def is_pretrained(source: str) -> bool:
    return source.startswith("hf:") or Path(source).is_dir()


def extra(name: str) -> Any:
    try:
        with quiet_logs(), our_imports():
            return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        group = "peft" if package == "peft" else "hf"
        raise Error(f"this needs {package}", f"Install pt2kit with its `{group}` extra.") from error


def located(source: str) -> tuple[str, dict[str, str]]:
    """The folder or repository, and the keyword for the revision of `hf:OWNER/NAME@REVISION`."""
    if not source.startswith("hf:"):
        return source, {}
    name, _, revision = source.removeprefix("hf:").partition("@")
    return name, {"revision": revision} if revision else {}


@contextmanager
def _nothing_sent() -> Iterator[None]:
    """No usage data, and no request to convert a model, which opens a pull request on its page.

    The hub's client reads its variable once, on import, so its own flag is set too.
    """
    hub = extra("huggingface_hub.constants")
    variables = {name: os.environ.get(name) for name in _SILENCING_VARIABLES}
    was_silent, hub.HF_HUB_DISABLE_TELEMETRY = hub.HF_HUB_DISABLE_TELEMETRY, True
    os.environ.update(dict.fromkeys(variables, "1"))
    try:
        yield
    finally:
        hub.HF_HUB_DISABLE_TELEMETRY = was_silent
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def loading(source: str, what: str) -> Iterator[Callable[..., Any]]:
    """Gives `load(transformers_class)`, and reports its failures as bad input."""
    if not is_pretrained(source) or source == "hf:":
        raise InputError(f"{source!r} is no folder", "Name a model on the hub as hf:OWNER/NAME.")
    logs = extra("transformers").logging
    hides_bars = logs.is_progress_bar_enabled() and not sys.stderr.isatty()
    if hides_bars:
        logs.disable_progress_bar()

    def load(kind: Any, **options: Any) -> Any:
        name, revision = located(source)
        return kind.from_pretrained(name, trust_remote_code=False, **revision, **options)

    try:
        with quiet_logs(), our_imports(), _nothing_sent():
            yield load
    except Error:
        raise
    except Exception as error:
        hint = "Check the name or the folder, and your connection."
        if isinstance(error, ImportError):
            hint = "Install the library that this model needs."
        if "trust_remote_code" in str(error):
            hint = "pt2 never runs a model's own code. Load it yourself, in script.py:func."
        raise InputError(f"can't load the {what} of {source}: {first_line(error)}", hint) from error
    finally:
        if hides_bars:
            logs.enable_progress_bar()


def file_of(source: str, name: str) -> str | None:
    """Its path, if the folder or the hub's repository has that file."""
    if source.startswith("hf:"):
        return _file_on_hub(source, name)
    return str(path) if (path := Path(source, name)).is_file() else None


@cache  # With no connection, each question waits for several tries.
def _file_on_hub(source: str, name: str) -> str | None:
    with suppress(InputError), loading(source, name):
        repository, revision = located(source)
        path: str | None = extra("transformers.utils").cached_file(repository, name, **revision)
        return path
    return None


def adapter_settings(source: str) -> dict[str, Any] | None:
    """What a PEFT adapter says of itself, with the source of its model under "base"."""
    if (path := file_of(source, "adapter_config.json")) is None:
        return None
    with loading(source, "adapter"):
        settings = dict(json.loads(Path(path).read_bytes()))
    if not (base := settings.get("base_model_name_or_path")):
        raise InputError(
            f"the adapter {source} doesn't name its base model",
            "Set base_model_name_or_path in its adapter_config.json.",
        )
    if not Path(base).is_dir():
        base = f"hf:{base}@{settings['revision']}" if settings.get("revision") else f"hf:{base}"
    return settings | {"base": base}


def home_of(source: str, *names: str) -> str:
    """The source, or its base if it is an adapter that has none of these files."""
    if any(file_of(source, name) for name in names):
        return source
    adapter = adapter_settings(source)
    return adapter["base"] if adapter else source


class Processor:
    """A model's tokenizer, image processor and feature extractor: those of them that it has."""

    def __init__(self, source: str) -> None:
        transformers = extra("transformers")
        source = home_of(source, *_PROCESSOR_FILES)
        with loading(source, "processor") as load:
            whole = load(transformers.AutoProcessor)
            kinds = {
                "tokenizer": transformers.PreTrainedTokenizerBase,
                "image_processor": transformers.ImageProcessingMixin,
                "feature_extractor": transformers.SequenceFeatureExtractor,
            }
        self.source = source
        self._parts = {
            name: whole if isinstance(whole, kind) else getattr(whole, name, None)
            for name, kind in kinds.items()
        }

    def has(self, name: str) -> bool:
        return self._parts[name] is not None

    @property
    def padding_side(self) -> str:
        return str(self.part("tokenizer").padding_side)

    @cached_property
    def pads_to(self) -> int:
        """SigLIP pools its last position, so it was trained on texts of full length."""
        with suppress(InputError), loading(self.source, "config") as load:
            config = load(extra("transformers").AutoConfig)
            if config.model_type.startswith("siglip"):
                return int(config.get_text_config().max_position_embeddings)
        return 0

    @property
    def reads_padding(self) -> bool:
        return bool(self.pads_to) and MASK not in self.part("tokenizer").model_input_names

    def part(self, name: str) -> Any:
        if self._parts[name] is None:
            # For a model made of two others, AutoProcessor may find only one of their parts.
            with suppress(InputError), loading(self.source, name) as load:
                self._parts[name] = load(getattr(extra("transformers"), _AUTO_CLASSES[name]))
        if self._parts[name] is None:
            has = listing(key for key, part in self._parts.items() if part is not None)
            raise InputError(
                f"{self.source} has no {name.replace('_', ' ')}",
                f"It has {has}. Give the sort of input that the model takes.",
            )
        return self._parts[name]

    def ids(self, text: str, *, special: bool = True) -> list[int]:
        return list(self.part("tokenizer")(text, add_special_tokens=special)["input_ids"])

    def decoded(self, ids: Sequence[int]) -> str:
        return str(self.part("tokenizer").decode(list(ids)))

    def text(
        self,
        texts: Sequence[str],
        length: int | None = None,
        *,
        keeps_side: bool = False,
        most: int | None = None,
    ) -> dict[str, Any]:
        """One padded batch, with its mask. It is longer than `length` only if a text is.

        A model that counts positions from 0 needs the padding on the right, so it goes there unless
        `keeps_side` leaves that to the tokenizer. With `most`, a text is cut to that many tokens,
        or to the tokenizer's own limit.
        """
        tokenizer = self.part("tokenizer")
        if tokenizer.pad_token is None:  # The mask hides whatever pads.
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        cut = (
            {"truncation": True, "max_length": min(most, tokenizer.model_max_length)}
            if most
            else {}
        )
        longest = max(map(len, tokenizer(list(texts), verbose=False, **cut)["input_ids"]))
        if longest == 0:
            raise InputError("the text is empty", "Give --text some words.")
        padding = {
            "padding": "max_length",
            "max_length": max(longest, length or self.pads_to),
            "padding_side": tokenizer.padding_side if keeps_side else "right",
            "truncation": bool(most),
            "return_attention_mask": True,
        }
        made = dict(tokenizer(list(texts), return_tensors="pt", verbose=False, **padding))
        if self.reads_padding:
            made[MASK].fill_(1)
        return made

    def images(self, images: Sequence[Any]) -> dict[str, Any]:
        """`images` are paths, or PIL images."""
        opened = [read_image(image) if isinstance(image, str) else image for image in images]
        return dict(self.part("image_processor")(opened, return_tensors="pt"))

    def sound(self, sounds: Sequence[str | Sound]) -> dict[str, Any]:
        extractor = self.part("feature_extractor")
        rate = extractor.sampling_rate
        read = [wave_at(rate, sound) for sound in sounds]
        return dict(extractor(read, sampling_rate=rate, return_tensors="pt"))


def processor_for(program: Program, source: str | None) -> Processor | StoredProcessor:
    """The one that the user named, or else the one that the archive stores."""
    if source is not None:
        return Processor(source)
    if (description := description_of(program)) is None:
        raise InputError(
            "--text and --image need a processor, as does --audio, and the archive stores none",
            "Add --processor hf:OWNER/NAME, or store it with `pt2 pack --processor`.",
        )
    return StoredProcessor(description)


def longest_text(program: Program) -> int:
    """The most tokens that the program takes."""
    size = next((p.spec.shape[-1] for p in program.inputs if p.name == "input_ids"), None)
    return largest(program, size) or 2**31


def largest(program: Program, size: object) -> int | None:
    """The most that a size of an input may be, if it has a limit."""
    if isinstance(size, int):
        return size
    ranges = Constraints.of(program).ranges
    return next((high for term, _, high in ranges if high and str(term) == str(size)), None)


def program_inputs(
    program: Program,
    processor: Processor | StoredProcessor,
    texts: Sequence[str],
    images: Sequence[Any],
    sounds: Sequence[str | Sound] = (),
    *,
    most: int | None = None,
) -> dict[str, Any]:
    """The processor's tensors that the program takes, by name, and the mask of any padding."""
    specs = {port.name: port.spec for port in program.inputs}
    made: list[dict[str, Any]] = [processor.images(images)] if images else []
    if sounds:
        made.append(processor.sound(sounds))
    if texts:
        shape = specs["input_ids"].shape if "input_ids" in specs else ()
        fixed = shape[-1] if shape and isinstance(shape[-1], int) else None
        made.append(processor.text(texts, fixed, keeps_side="position_ids" in specs, most=most))
    for tensors in made:
        if specs.keys().isdisjoint(tensors):
            raise InputError(
                f"the processor makes {listing(tensors)}, but the program takes {listing(specs)}",
                "Check that --processor belongs to this model.",
            )
    inputs = {name: value for tensors in made for name, value in tensors.items() if name in specs}
    if texts:
        caches = (p for p in program.inputs if p.name.startswith(("past_keys_", "past_values_")))
        inputs |= {port.name: empty_cache(port) for port in caches}
    masks = masks_for(program, "input_ids", made[-1][MASK]) if texts else {}
    inputs |= masks
    if texts and not (mask := made[-1][MASK]).all():
        if not masks:
            inputs[MASK] = mask
        if fixed:
            notify(f"padded the text to the program's fixed length of {fixed} tokens")
        if processor.padding_side != "right" and "position_ids" not in specs:
            notify(
                "padded on the right, unlike the tokenizer, as the program takes no position_ids"
            )
    return inputs


CACHE_RANK = 4  # batch, heads, tokens, width


def empty_cache(port: Port) -> torch.Tensor:
    rows, heads, length, width = port.spec.shape
    if isinstance(length, int) or not isinstance(heads, int) or not isinstance(width, int):
        raise InputError(
            f"can't start {port.name!r} as an empty cache",
            "Export it with a dynamic length on axis 2, or use `pt2 export --cache`.",
        )
    shape = (rows if isinstance(rows, int) else 1, heads, 0, width)
    return torch.zeros(shape, dtype=torch_constant(str(port.spec.dtype)))
