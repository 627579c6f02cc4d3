"""Text, images and sound as tensors, through a Hugging Face processor. No remote code is run."""

import importlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pt2kit._archive.description import SentenceRules, description_of
from pt2kit._data.processors.images import read_image
from pt2kit._data.processors.sounds import Sound, require_window, uneven_sounds, wave_at
from pt2kit._data.processors.stored import StoredProcessor
from pt2kit._errors import Error, InputError, first_line, listing
from pt2kit._ir.program import Program
from pt2kit._notices import quiet_logs
from pt2kit._runtime.masks import MASK
from pt2kit._torch.provenance import our_imports

if TYPE_CHECKING:
    import torch
    from tokenizers import Encoding


_AUTO_CLASSES = {
    "tokenizer": "AutoTokenizer",
    "image_processor": "AutoImageProcessor",
    "feature_extractor": "AutoFeatureExtractor",
}
_PROCESSOR_FILES = ("tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
_NO_LIMIT = 10**9  # A tokenizer with no limit states a huge one.
EMBEDDING = "sentence_embedding"  # The name that sentence-transformers gives that output.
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

    def load(kind: Any, **options: object) -> Any:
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


def json_of(source: str, name: str) -> Any:
    """The content of one of a model's JSON files, or an empty dict if it has none such."""
    if (path := file_of(source, name)) is None:
        return {}
    with loading(source, name):
        return json.loads(Path(path).read_bytes())


def adapter_settings(source: str) -> dict[str, Any] | None:
    """What a PEFT adapter says of itself, with the source of its model under "base"."""
    if file_of(source, "adapter_config.json") is None:
        return None
    settings = dict(json_of(source, "adapter_config.json"))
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
        self.source = home_of(source, *_PROCESSOR_FILES)
        kinds = {
            "tokenizer": transformers.PreTrainedTokenizerBase,
            "image_processor": transformers.ImageProcessingMixin,
            "feature_extractor": transformers.SequenceFeatureExtractor,
        }
        self._parts: dict[str, Any] = dict.fromkeys(kinds)
        try:
            with loading(self.source, "processor") as load:
                whole = load(transformers.AutoProcessor)
        except InputError:
            # AutoProcessor wants a tokenizer beside an extractor, which a classifier doesn't have.
            if (whole := self._loaded("feature_extractor")) is None:
                raise
        for name, kind in kinds.items():
            self._parts[name] = whole if isinstance(whole, kind) else getattr(whole, name, None)

    def _loaded(self, name: str) -> object:
        with suppress(InputError), loading(self.source, name) as load:
            return load(getattr(extra("transformers"), _AUTO_CLASSES[name]))
        return None

    def has(self, name: str) -> bool:
        return self._parts[name] is not None

    @cached_property
    def config(self) -> Any:
        """That of the model beside the processor, if there is one."""
        with suppress(InputError), loading(self.source, "config") as load:
            return load(extra("transformers").AutoConfig)
        return None

    @property
    def max_length(self) -> int:
        """The tokenizer's own limit, or 0."""
        most = int(self.part("tokenizer").model_max_length)
        return most if most < _NO_LIMIT else 0

    @cached_property
    def sentence_rules(self) -> SentenceRules:
        if not (file_of(self.source, "modules.json") or reranker_activation(self.config)):
            return SentenceRules()
        own = json_of(self.source, "sentence_bert_config.json")
        general = json_of(self.source, "config_sentence_transformers.json")
        limits = (self.max_length, getattr(self.config, "max_position_embeddings", 0))
        return SentenceRules(
            prefix=(general.get("prompts") or {}).get(general.get("default_prompt_name")) or "",
            lowercases=bool(own.get("do_lower_case")),
            cuts_at=own.get("max_seq_length") or min((n for n in limits if n > 0), default=0),
        )

    @property
    def padding_side(self) -> str:
        return str(self.part("tokenizer").padding_side)

    @cached_property
    def pads_to(self) -> int:
        """SigLIP pools its last position, so it was trained on texts of full length."""
        if self.config and self.config.model_type.startswith("siglip"):
            return int(self.config.get_text_config().max_position_embeddings)
        return 0

    @property
    def reads_padding(self) -> bool:
        return bool(self.pads_to) and MASK not in self.part("tokenizer").model_input_names

    def part(self, name: str) -> Any:
        if self._parts[name] is None:
            # For a model made of two others, AutoProcessor may find only one of their parts.
            self._parts[name] = self._loaded(name)
        if self._parts[name] is None:
            has = listing(key for key, part in self._parts.items() if part is not None)
            raise InputError(
                f"{self.source} has no {name.replace('_', ' ')}",
                f"It has {has}. Give the sort of input that the model takes.",
            )
        return self._parts[name]

    def _cut(self, most: int | None) -> dict[str, object]:
        if not most:
            return {"verbose": False}
        return {"truncation": True, "max_length": min(most, self.max_length or most)}

    def ids(self, text: str, *, special: bool = True, most: int | None = None) -> list[int]:
        made = self.part("tokenizer")(text, add_special_tokens=special, **self._cut(most))
        return list(made["input_ids"])

    def encoding(
        self, text: str, pair: str | None = None, *, most: int | None = None
    ) -> "Encoding":
        """As `StoredProcessor.encoding`."""
        pairs = None if pair is None else [pair]
        encodings: list[Encoding] | None = self.part("tokenizer")(
            [text], pairs, **self._cut(most)
        ).encodings
        if not encodings:
            raise InputError(
                f"the tokenizer of {self.source} doesn't say where its tokens lie in the text",
                "Use one that has a tokenizer.json.",
            )
        return encodings[0]

    def decoded(self, ids: Sequence[int], *, special: bool = True) -> str:
        return str(self.part("tokenizer").decode(list(ids), skip_special_tokens=not special))

    def chat(self, text: str) -> str:
        """The text as a user's turn, followed by the start of the answer."""
        tokenizer, turn = self.part("tokenizer"), {"role": "user", "content": text}
        try:
            made = tokenizer.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
        except Exception as error:  # A template may fail in any way.
            raise InputError(
                f"the chat template failed: {first_line(error)}", "Leave out --chat."
            ) from error
        return str(made)

    def text(
        self,
        texts: Sequence[str],
        length: int | None = None,
        *,
        text_pair: Sequence[str] | None = None,
        keeps_side: bool = False,
        most: int | None = None,
    ) -> dict[str, "torch.Tensor"]:
        """One padded batch, with its mask. It is longer than `length` only if a text is.

        `text_pair` has a second text for each. The padding goes on the right unless `keeps_side`
        leaves that to the tokenizer. With `most`, a text is cut to that many tokens, or to the
        tokenizer's own limit.
        """
        tokenizer = self.part("tokenizer")
        if tokenizer.pad_token is None:  # The mask hides whatever pads.
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        given = (list(texts), list(text_pair) if text_pair else None)
        longest = max(map(len, tokenizer(*given, **self._cut(most))["input_ids"]))
        if longest == 0:
            raise InputError("the text is empty", "Give --text some words.")
        made = tokenizer.pad(
            tokenizer(*given, **self._cut(most)),
            padding="max_length",
            max_length=max(longest, length or self.pads_to),
            padding_side=tokenizer.padding_side if keeps_side else "right",
            return_attention_mask=True,
            return_tensors="pt",
            verbose=False,
        )
        if self.reads_padding:
            made[MASK].fill_(1)
        return dict(made)

    def images(self, images: Sequence[object]) -> dict[str, "torch.Tensor"]:
        """`images` are paths, or PIL images."""
        opened = [read_image(image) if isinstance(image, str) else image for image in images]
        return dict(self.part("image_processor")(opened, return_tensors="pt"))

    def sound(
        self, sounds: Sequence[str | Sound], *, whole: bool = False
    ) -> dict[str, "torch.Tensor"]:
        """With `whole`, a sound may be longer than the model's window."""
        extractor = self.part("feature_extractor")
        rate = extractor.sampling_rate
        waves = [wave_at(rate, sound) for sound in sounds]
        lengths = {len(wave) for wave in waves}
        options: dict[str, Any] = {}
        if window := getattr(extractor, "n_samples", 0):
            if not whole:
                require_window(max(lengths), window, rate)
            if max(lengths) > window:
                options = {"truncation": False, "padding": "longest"}
        elif len(lengths) > 1 and extractor.return_attention_mask:
            options = {"padding": True}
        try:
            return dict(extractor(waves, sampling_rate=rate, return_tensors="pt", **options))
        except ValueError as error:
            if len(lengths) > 1:
                raise uneven_sounds() from error
            raise InputError(f"the feature extractor failed: {first_line(error)}") from error


def sentence_steps(source: str) -> list[tuple[str, str]]:
    """The kind and the folder of each step after the encoder. A reranker has no pooling."""
    modules = json_of(source, "modules.json")
    steps = [(each["type"].rpartition(".")[2], each["path"]) for each in modules]
    return steps[1:] if any(kind == "Pooling" for kind, _ in steps) else []


def reranker_activation(config: object) -> str | None:
    """The class that a cross-encoder's config names for sentence-transformers to apply."""
    named = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
    return named or getattr(config, "sbert_ce_default_activation_function", None)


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
