"""Makes the description of a Hugging Face model.

We apply a stored processor ourselves, so a setting that we don't know would be a silent difference.
Each part is therefore tried beside the real one on awkward inputs. What differs is recorded as
refused, and using it is an error that gives the reason.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from msgspec import structs

from pt2kit._archive.description import (
    Description,
    ImageSettings,
    SoundSettings,
    Task,
    TextSettings,
    with_description,
)
from pt2kit._data.processors.adapters import config_of
from pt2kit._data.processors.generation_config import decoding_of
from pt2kit._data.processors.hugging_face import (
    Processor,
    extra,
    file_of,
    is_pretrained,
    json_of,
    reranker_activation,
    sentence_steps,
)
from pt2kit._data.processors.sounds import Sound
from pt2kit._data.processors.stored import StoredProcessor
from pt2kit._data.processors.tasks import model_class
from pt2kit._errors import ArchiveError, InputError, first_line, listing
from pt2kit._ir.program import Program
from pt2kit._notices import notify
from pt2kit._runtime.metrics import is_close

_TASKS: dict[str, Task] = {
    "TokenClassification": "tags",
    "FrameClassification": "",
    "Classification": "classes",
    "QuestionAnswering": "span",
    "CTC": "ctc",
    "ObjectDetection": "objects",
    "MaskedLM": "masked-token",
    "CausalLM": "next-token",
    "LMHeadModel": "next-token",
}
_TRIAL_TEXTS = (
    "A short example.",
    " Ünïcode, CAPITALS and 1,234 signs:\n日本語 isn't  rare!",
    "Well , it 's ' odd ' . Is n't it ? \t<b> & 🙂 ",
)
_KNOWN_IMAGE_STEPS = "resize center_crop rescale normalize pad convert_rgb".split()
_STEPS_FOR_LABELS = ["convert_annotations", "reduce_labels"]
# Either processor, asked for something that is compared with `==`.
_Trial = Callable[[Processor | StoredProcessor], object]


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
    description = model_description(source, asked)
    refused: dict[str, str] = {}

    def stored(name: str, settings_of: Callable[[], object]) -> Any:
        if not processor.has(name):
            return None
        try:
            return settings_of()
        except (ArchiveError, AttributeError, InputError, msgspec.ValidationError) as error:
            part, kind = name.replace("_", " "), type(processor.part(name)).__name__
            refused[part] = f"it is a {kind}, and {first_line(error)}"
            notify(
                f"the archive can't hold this {part}, so its inputs will need --processor: "
                f"{refused[part]}"
            )
            return None

    text = None
    if description.task == "ctc":  # Its tokenizer only spells out the model's scores.
        description = structs.replace(description, labels=_ctc_letters(processor))
    else:
        text = stored("tokenizer", lambda: _text(processor))
    if text:
        refused |= _refused_uses(processor, text)
    return structs.replace(
        description,
        text=text,
        image=stored("image_processor", lambda: _image(processor.part("image_processor"))),
        sound=stored("feature_extractor", lambda: _sound(processor)),
        refused=refused,
    )


def model_description(source: str, asked: str | None = None) -> Description:
    """The task, the labels and the generation settings, without the processors."""
    try:
        config = config_of(source)
    except InputError:
        return Description()
    task = _task(source, config, asked)
    named = getattr(config, "id2label", None) or {}
    has_labels = task in ("classes", "labels", "values", "tags", "objects") and named
    return Description(
        task=task,
        labels=tuple(str(named.get(n, n)) for n in range(max(named) + 1)) if has_labels else (),
        decoding=decoding_of(source, config),
    )


def _task(source: str, config: Any, asked: str | None) -> Task:
    """A classifier's scores are `classes` by a softmax, `labels` by a sigmoid, or `values`."""
    if asked is None and sentence_steps(source):
        return ""  # Its output's name says what it is, whichever head its config names.
    name = model_class(extra("transformers"), config, asked).__name__
    task: Task = next((own for part, own in _TASKS.items() if part in name), "")
    if task != "classes":
        return task
    problem = getattr(config, "problem_type", None)
    if config.num_labels == 1:
        named = json_of(source, "config_sentence_transformers.json").get("activation_fn")
        if activation := named or reranker_activation(config):
            known: dict[str, Task] = {"Identity": "values", "Sigmoid": "labels"}
            if (kind := activation.rpartition(".")[2]) not in known:
                notify(f"pt2kit can't apply the model's activation_fn, {kind}, so gives no scores")
            return known.get(kind, "")
    if problem == "regression":
        return "values"
    is_independent = problem == "multi_label_classification" or config.num_labels == 1
    return "labels" if is_independent else "classes"


def _ctc_letters(processor: Processor) -> tuple[str, ...]:
    """What each score spells: nothing for the blank, and a space for the word delimiter."""
    if not processor.has("tokenizer"):
        return ()
    tokenizer = processor.part("tokenizer")
    if type(tokenizer).__name__ != "Wav2Vec2CTCTokenizer":
        notify(f"the archive can't spell out a transcript as a {type(tokenizer).__name__} does")
        return ()
    spelt = {tokenizer.pad_token: "", tokenizer.word_delimiter_token: " "}
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    letters = (spelt.get(token, token) for token in tokens)
    return tuple(letter.lower() if tokenizer.do_lower_case else letter for letter in letters)


def _text(processor: Processor) -> TextSettings:
    tokenizer = processor.part("tokenizer")
    if not tokenizer.get_vocab().keys() - {*tokenizer.all_special_tokens, "▁"}:
        # Transformers makes an empty one where the vocabulary's files are missing.
        raise InputError("it has no vocabulary")
    template = tokenizer.chat_template or ""
    pads = (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id, 0)
    if hasattr(tokenizer, "backend_tokenizer"):
        source = tokenizer.backend_tokenizer.to_str()
    elif path := file_of(processor.source, "tokenizer.json"):  # Beside a SentencePiece model.
        source = Path(path).read_text("utf-8")
    else:
        raise InputError("it has no tokenizer.json")
    settings = TextSettings(
        tokenizer=source,
        pad_id=next(pad for pad in pads if pad is not None),
        pad_type_id=tokenizer.pad_token_type_id,
        padding_side=tokenizer.padding_side,
        truncation_side=tokenizer.truncation_side,
        split_special_tokens=bool(tokenizer.split_special_tokens),
        cleans_spaces=_cleans_spaces(tokenizer),
        pads_to=processor.pads_to,
        reads_padding=processor.reads_padding,
        max_length=processor.max_length,
        sentence_rules=processor.sentence_rules,
        chat_template=template.get("default", "") if isinstance(template, dict) else template,
        special_tokens={
            name: token
            for name, token in tokenizer.special_tokens_map.items()
            if isinstance(token, str)
        },
    )
    if not _agrees(processor, settings, _batch(processor)):
        raise InputError("it reads a text otherwise than its tokenizer.json does")
    return settings


def _cleans_spaces(tokenizer: Any) -> bool:
    """Whether the setting is on and takes effect: later releases ignore it for some models."""
    if not tokenizer.clean_up_tokenization_spaces:
        return False
    ids = tokenizer(_TRIAL_TEXTS[-1])["input_ids"]
    plain = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    return bool(tokenizer.decode(ids) != plain or tokenizer.clean_up_tokenization(plain) == plain)


def _batch(processor: Processor, **options: Any) -> _Trial:
    """The trial of a batch of uneven texts. The stored tokenizer may make more tensors."""
    names = {"input_ids", "attention_mask", "token_type_ids"}
    names &= {*processor.part("tokenizer").model_input_names, "input_ids"}
    texts = (*_TRIAL_TEXTS, _some_words(processor))

    def trial(reader: Processor | StoredProcessor) -> object:
        made = reader.text(texts, keeps_side=True, **options)
        return {name: made[name].tolist() for name in names}

    return trial


def _some_words(processor: Processor) -> str:
    """A text of the tokenizer's own tokens, since it may know none of the trial's words."""
    size = len(processor.part("tokenizer"))
    return processor.decoded(range(size // 2, min(size, size // 2 + 20)), special=False)


def _refused_uses(processor: Processor, settings: TextSettings) -> dict[str, str]:
    special = list(settings.special_tokens.values())
    typed = f"a{'b'.join(special)} c {' '.join(special)}"
    seconds = (_some_words(processor), *reversed(_TRIAL_TEXTS))
    samples = [processor.ids(text) for text in (*seconds, typed)]
    cuts = [_batch(processor, most=8), _batch(processor, most=11, text_pair=seconds)]
    trials: dict[str, _Trial] = {
        "pairs of texts": _batch(processor, text_pair=seconds),
        "truncation": lambda reader: [cut(reader) for cut in cuts],
        "reading of typed special tokens": lambda reader: reader.ids(typed),
        "decoding": lambda reader: [
            reader.decoded(ids, special=keeps) for ids in samples for keeps in (True, False)
        ],
    }
    # Ours runs within limits, so it goes first. A template that fails will say so when it is used.
    with suppress(InputError):
        ours = StoredProcessor(Description(text=settings)).chat(_TRIAL_TEXTS[1])
        trials["chat template"] = lambda r: r.chat(_TRIAL_TEXTS[1]) if r is processor else ours
    refused = {}
    for use, trial in trials.items():
        if not _agrees(processor, settings, trial):
            kind = type(processor.part("tokenizer")).__name__
            refused[use] = f"a trial gave another result than {kind} does"
            notify(f"the model's {use} will need --processor: {refused[use]}")
    return refused


def _agrees(processor: Processor, settings: TextSettings, trial: _Trial) -> bool:
    try:
        return trial(StoredProcessor(Description(text=settings))) == trial(processor)
    except Exception:  # noqa: BLE001  The real tokenizer is being judged, and may fail in any way.
        return False


def _image(processor: Any) -> ImageSettings:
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
        return _first_alike(processor, [settings])
    own = processor.to_dict()
    # A step such as the cropping of margins leaves a trial's noise alone, so a run can't clear it.
    known = {f"do_{step}" for step in (*_KNOWN_IMAGE_STEPS, *_STEPS_FOR_LABELS)}
    if steps := [
        name for name in own if name.startswith("do_") and own[name] and name not in known
    ]:
        raise InputError(f"pt2kit doesn't apply its {listing(steps)}")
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
    return _first_alike(processor, [msgspec.convert(fields | way, ImageSettings) for way in ways])


def _first_alike(processor: object, candidates: list[ImageSettings]) -> ImageSettings:
    for settings in candidates:
        if _sees_alike(processor, settings):
            return settings
    raise _other_tensors(processor)


def _other_tensors(part: Any) -> InputError:
    """Names the settings that aren't those of the part's class, among which the cause may be."""
    changed = []
    with suppress(TypeError, ValueError):  # The class may have no defaults.
        own, usual = part.to_dict(), type(part)().to_dict()
        changed = [name for name in usual if str(own.get(name)) != str(usual[name])]
    return InputError(
        "a trial gave other tensors than it does"
        + (f" with its {listing(changed)}" if changed else "")
    )


def _sees_alike(processor: Any, settings: ImageSettings) -> bool:
    """Libraries round differently when they resize, so half a grey level on average is allowed."""
    stored = StoredProcessor(Description(image=settings))
    allowed = 0.5 * settings.scale / min(settings.std)
    for shape in ((301, 457, 3), (523, 211, 3), (300, 404, 3), (405, 300, 3), (37, 90, 3)):
        noise = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
        picture = extra("PIL.Image").fromarray(noise)
        theirs = np.asarray(processor([picture], return_tensors="pt")["pixel_values"])
        ours = stored.images([picture])["pixel_values"]
        if ours.shape != theirs.shape or np.abs(ours - theirs).mean() > allowed:
            return False
    return True


def _sound(processor: Processor) -> SoundSettings:
    extractor = processor.part("feature_extractor")
    rate = extractor.sampling_rate
    settings = SoundSettings(
        rate=rate,
        normalizes=bool(getattr(extractor, "do_normalize", False)),
        pads=bool(extractor.return_attention_mask),
    )
    lengths = [[rate // 2 + 7]]
    if hasattr(extractor, "mel_filters"):
        settings = SoundSettings(
            rate=rate,
            samples=extractor.n_samples,
            window=extractor.n_fft,
            hop=extractor.hop_length,
            mel_filters=np.asarray(extractor.mel_filters).tolist(),
        )
        lengths.append([settings.samples + rate // 3])
    if settings.pads or settings.mel_filters:
        lengths.append([rate // 3, rate // 2])
    stored, noise = StoredProcessor(Description(sound=settings)), np.random.default_rng(0)
    for batch in lengths:
        sounds = [Sound(wave=noise.normal(0.05, 0.1, length), rate=rate) for length in batch]
        ours = stored.sound(sounds, whole=True)
        for name, theirs in processor.sound(sounds, whole=True).items():
            own = torch.as_tensor(ours.get(name, ()))
            if not is_close(theirs, own.to(theirs)):
                raise _other_tensors(extractor)
    return settings
