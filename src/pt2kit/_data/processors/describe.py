"""Makes the description of a Hugging Face model.

Each part is tried beside the model's own processor, and is left out unless the two agree.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from pt2kit._archive.description import (
    Decoding,
    Description,
    ImageSettings,
    SoundSettings,
    Task,
    TextSettings,
    with_description,
)
from pt2kit._data.processors.adapters import config_of
from pt2kit._data.processors.hugging_face import (
    Processor,
    extra,
    file_of,
    home_of,
    is_pretrained,
    loading,
    located,
)
from pt2kit._data.processors.sounds import Sound
from pt2kit._data.processors.stored import StoredProcessor
from pt2kit._data.processors.tasks import model_class
from pt2kit._errors import ArchiveError, InputError, listing
from pt2kit._ir.program import Program
from pt2kit._notices import notify
from pt2kit._runtime.metrics import Tolerance, measure

_TASKS: dict[str, Task] = {
    "TokenClassification": "tags",
    "FrameClassification": "",
    "Classification": "classes",
    "ObjectDetection": "objects",
    "MaskedLM": "masked-token",
    "CausalLM": "next-token",
    "LMHeadModel": "next-token",
}
_TRIAL_TEXTS = ("A short example.", " Ünïcode, CAPITALS and 1,234 signs:\n日本語 isn't  rare!")
_NO_LIMIT = 10**9  # A tokenizer with no limit states a huge one.


def described(
    program: Program, source: str | None, processor: str | None = None, task: str | None = None
) -> Program:
    """The program with what its source says of it. Of a script, only its processor can tell."""
    home = source if source and is_pretrained(source) else processor
    if home is None:
        return program
    try:
        return with_description(program, describe(home, processor, task))
    except InputError as error:
        notify(f"stored no labels or processor: {error.message}")
        return program


def describe(
    source: str, processor_source: str | None = None, asked: str | None = None
) -> Description:
    """Each source is `hf:ID` or a folder. A folder may hold a processor and no model.

    `asked` is the task that the model was loaded for, if not its own.
    """
    processor = Processor(processor_source or source)
    config = None
    with suppress(InputError):
        config = config_of(source)
    task = _task(config, asked) if config else ""
    named = getattr(config, "id2label", None) or {}
    has_labels = task in ("classes", "labels", "tags", "objects") and named
    return Description(
        task=task,
        labels=tuple(str(named.get(n, n)) for n in range(max(named) + 1)) if has_labels else (),
        text=_proven(processor, "tokenizer", lambda part: _text(part, processor)),
        image=_proven(processor, "image_processor", _image),
        sound=_proven(processor, "feature_extractor", _sound),
        decoding=decoding_of(source, config) if config else Decoding(),
    )


def _task(config: Any, asked: str | None) -> Task:
    name = model_class(extra("transformers"), config, asked).__name__
    task: Task = next((own for part, own in _TASKS.items() if part in name), "")
    problem = getattr(config, "problem_type", None)
    if task == "classes" and (problem == "regression" or config.num_labels == 1):
        return ""
    return "labels" if task == "classes" and problem == "multi_label_classification" else task


def _proven(processor: Processor, name: str, settings_of: Callable[[Any], Any]) -> Any:
    if not processor.has(name):
        return None
    settings = None
    with suppress(ArchiveError, AttributeError, InputError, msgspec.ValidationError):
        settings = settings_of(processor.part(name))
    if settings is None:
        notify(
            f"the archive can't hold this {name.replace('_', ' ')}, a "
            f"{type(processor.part(name)).__name__}, so its inputs will need --processor"
        )
    return settings


def _text(tokenizer: Any, processor: Processor) -> TextSettings | None:
    if not tokenizer.get_vocab().keys() - {*tokenizer.all_special_tokens, "▁"}:
        return None  # Transformers makes an empty one where the vocabulary's files are missing.
    template = tokenizer.chat_template or ""
    pads = (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id, 0)
    if hasattr(tokenizer, "backend_tokenizer"):
        source = tokenizer.backend_tokenizer.to_str()
    elif path := file_of(processor.source, "tokenizer.json"):  # Beside a SentencePiece model.
        source = Path(path).read_text("utf-8")
    else:
        return None
    settings = TextSettings(
        tokenizer=source,
        pad_id=next(pad for pad in pads if pad is not None),
        padding_side=tokenizer.padding_side,
        pads_to=processor.pads_to,
        reads_padding=processor.reads_padding,
        max_length=tokenizer.model_max_length if tokenizer.model_max_length < _NO_LIMIT else 0,
        chat_template=template.get("default", "") if isinstance(template, dict) else template,
        special_tokens={
            name: token
            for name, token in tokenizer.special_tokens_map.items()
            if isinstance(token, str)
        },
    )
    stored = StoredProcessor(Description(text=settings))
    agrees = all(stored.ids(text) == tokenizer(text)["input_ids"] for text in _TRIAL_TEXTS)
    return settings if agrees else None


def _image(processor: Any) -> ImageSettings | None:
    if timm := getattr(processor, "data_config", None):
        settings = ImageSettings(
            shortest_edge=int(timm["input_size"][1] / timm["crop_pct"]),
            crop=tuple(timm["input_size"][1:]),
            rounds_crop=True,
            resample=3 if timm["interpolation"] == "bicubic" else 2,
            scale=1 / 255,
            mean=tuple(timm["mean"]),
            std=tuple(timm["std"]),
        )
        return settings if _sees_alike(processor, settings) else None
    own = processor.to_dict()
    size = dict(own.get("size") or {}) if own.get("do_resize") else {}
    fields: dict[str, Any] = {"resample": int(own.get("resample", 2))}
    edge = size.get("shortest_edge")
    ways: list[dict[str, Any]]
    if edge and own.get("crop_pct"):
        cropped = {"shortest_edge": int(edge / own["crop_pct"]), "crop": (edge, edge)}
        ways = [cropped, {"size": (edge, edge)}]
    elif edge:
        ways = [{"shortest_edge": edge, "longest_edge": size.get("longest_edge") or 0}]
    else:
        ways = [{"size": (size.get("height"), size.get("width"))} if size else {}]
    if own.get("do_center_crop") and (crop := own.get("crop_size")):
        fields["crop"] = (crop["height"], crop["width"])
    if own.get("do_rescale"):
        fields["scale"] = own["rescale_factor"]
    if own.get("do_normalize"):
        fields |= {"mean": own["image_mean"], "std": own["image_std"]}
    candidates = [msgspec.convert(fields | way, ImageSettings) for way in ways]
    return next((each for each in candidates if _sees_alike(processor, each)), None)


def _sees_alike(processor: Any, settings: ImageSettings) -> bool:
    """Libraries round differently when they resize, so half a grey level on average is allowed."""
    stored = StoredProcessor(Description(image=settings))
    allowed = 0.5 * settings.scale / min(settings.std)
    for shape in ((301, 457, 3), (523, 211, 3), (300, 404, 3), (405, 300, 3)):
        noise = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
        picture = extra("PIL.Image").fromarray(noise)
        theirs = processor([picture], return_tensors="pt")["pixel_values"]
        ours = stored.images([picture])["pixel_values"]
        if ours.shape != theirs.shape or (ours - theirs).abs().mean() > allowed:
            return False
    return True


def _sound(extractor: Any) -> SoundSettings | None:
    rate = extractor.sampling_rate
    settings = SoundSettings(rate=rate, normalizes=bool(getattr(extractor, "do_normalize", False)))
    if hasattr(extractor, "mel_filters"):
        settings = SoundSettings(
            rate=rate,
            samples=extractor.n_samples,
            window=extractor.n_fft,
            hop=extractor.hop_length,
            mel_filters=np.asarray(extractor.mel_filters).tolist(),
        )
    wave = np.random.default_rng(0).normal(0.05, 0.1, rate // 2).astype(np.float32)
    stored = StoredProcessor(Description(sound=settings))
    ((name, ours),) = stored.sound([Sound(wave=wave, rate=rate)]).items()
    theirs = extractor([wave], sampling_rate=rate, return_tensors="pt").get(name)
    return settings if theirs is not None and measure(theirs, ours, Tolerance()).ok else None


_UNAPPLIED = {
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "num_beams": 1,
    "bad_words_ids": None,
}


def decoding_of(source: str, config: Any) -> Decoding:
    """A setting that `generate` doesn't apply is named in a notice."""
    kind = extra("transformers").GenerationConfig
    source = home_of(source, "generation_config.json")
    try:
        with loading(source, "generation settings"):
            name, revision = located(source)
            own = kind.from_pretrained(name, **revision)
    except InputError:
        own = kind.from_model_config(config)
    if unapplied := [
        k for k, off in _UNAPPLIED.items() if getattr(own, k, None) not in (None, off)
    ]:
        notify(f"`pt2 generate` won't apply the model's {listing(unapplied)}")
    stop = [] if own.eos_token_id is None else np.ravel(own.eos_token_id).tolist()
    text_config = config.get_text_config(decoder=True)
    limits = (
        getattr(text_config, f"max_{n}", 0) for n in ("target_positions", "position_embeddings")
    )
    return Decoding(
        stop=tuple(stop),
        positions=max(next(filter(None, limits), 0), 0),
        opening=_opening(own, config) if getattr(config, "is_encoder_decoder", False) else (),
        never=tuple(own.suppress_tokens or ()),
        never_first=tuple(own.begin_suppress_tokens or ()),
    )


def _opening(own: Any, config: Any) -> tuple[tuple[int, ...], ...]:
    """The start token, and then what is forced after it."""
    start = own.bos_token_id if own.decoder_start_token_id is None else own.decoder_start_token_id
    choices = [[start], [getattr(own, "forced_bos_token_id", None)], *_speech_opening(own, config)]
    return tuple(tuple(ids) for ids in choices if ids and None not in ids)


def _speech_opening(own: Any, config: Any) -> list[list[Any]]:
    """Whisper's language, task and format, as transformers chooses them.

    A fine-tuned model names its language or task. An older one lists forced tokens, in which None
    stands for the language that it hears.
    """
    if not hasattr(own, "no_timestamps_token_id"):
        return []
    language, task = getattr(own, "language", None), getattr(own, "task", None)
    languages = getattr(own, "lang_to_id", None) or {}
    heard = list(languages.values())
    if language:
        codes = extra("transformers.models.whisper.tokenization_whisper").TO_LANGUAGE_CODE
        code = codes.get(language.lower(), language.lower().strip("<|>"))
        heard = [languages.get(f"<|{code}|>")]
    if language or task:
        choices = [heard, [(getattr(own, "task_to_id", None) or {}).get(task or "transcribe")]]
    else:
        lists = (getattr(each, "forced_decoder_ids", None) for each in (own, config))
        forced = next(filter(None, lists), [(1, None)])
        choices = [heard if token is None else [token] for _, token in forced]
    plain = [own.no_timestamps_token_id]
    return choices if choices[-1] == plain else [*choices, plain]
