"""A Hugging Face model's generation config, as the `Decoding` of its description.

Each setting is applied, known to be harmless, or named in `unapplied`, which `generate` refuses.
"""

from collections.abc import Mapping
from typing import Any

from msgspec import structs

from pt2kit._archive.description import GENERATION_SETTINGS, Decoding
from pt2kit._data.processors.hugging_face import extra, file_of, home_of, loading, located
from pt2kit._data.processors.tasks import model_class
from pt2kit._errors import InputError, listing
from pt2kit._notices import notify

# These change how fast the tokens come, or what comes with them, or are read by `_opening`.
_HARMLESS = tuple(
    """_ transformers_version bos_token_id pad_token_id decoder_start_token_id use_cache cache_
    max_cache_len output_ return_dict num_return_sequences compile_config disable_compile low_memory
    prefill_chunk_size continuous_batching remove_invalid_values assistant_ num_assistant_
    is_assistant target_lookbehind prompt_lookup max_matching_ngram use_mtp speculation_type
    forced_decoder_ids lang task is_multilingual alignment_heads prev_sot_token_id num_frames
    compression_ratio_threshold""".split()
)
_OFF_AT_ONE = ("typical_p", "num_beam_groups", "guidance_scale")
_TOP_K = 50  # Transformers samples among this many, unless the config says otherwise.


def decoding_of(source: str, config: Any) -> Decoding:
    transformers = extra("transformers")
    own = _generation_config(source, config)
    settings = own.to_dict()
    mixin = transformers.GenerationMixin.generate
    if getattr(model_class(transformers, config, None), "generate", mixin) is mixin:
        # Only a model with a `generate` of its own can read a setting that it has made up.
        usual = transformers.GenerationConfig().to_dict()
        settings = {name: value for name, value in settings.items() if name in usual}
    text_config = config.get_text_config(decoder=True)
    decoding = Decoding(
        positions=_positions(text_config),
        rereads_after=_rereads_after(text_config),
        opening=_opening(own, config) if getattr(config, "is_encoder_decoder", False) else (),
    )
    decoding = _with_settings(decoding, settings)
    if config.model_type == "whisper":
        # It samples only when a caller asks, and its max_length leaves out the opening.
        most = min(decoding.max_length + len(decoding.opening), decoding.positions)
        decoding = decoding.updated(
            {"do_sample": False, "max_length": decoding.max_length and most}
        )
    if decoding.unapplied:
        notify(f"`pt2 generate` can't apply the model's {listing(decoding.unapplied)}")
    # T5 keeps its beams and lengths apart for each task, and knows the task by the prompt's start.
    by_prefix = {}
    for task in (getattr(config, "task_specific_params", None) or {}).values():
        if isinstance(task, dict) and task.get("prefix"):
            rest = {name: value for name, value in task.items() if name != "prefix"}
            by_prefix[task["prefix"]] = _with_settings(decoding, rest)
    return structs.replace(decoding, by_prefix=by_prefix)


def _generation_config(source: str, config: object) -> Any:
    """An older model has its settings in config.json, from which a config object drops them."""
    kind = extra("transformers").GenerationConfig
    source = home_of(source, "generation_config.json")
    name, revision = located(source)
    with loading(source, "generation settings"):
        if file_of(source, "generation_config.json"):
            return kind.from_pretrained(name, **revision)
        if not hasattr(model_class(extra("transformers"), config, None), "generate"):
            return kind.from_model_config(config)
        return kind.from_pretrained(name, "config.json", _from_model_config=True, **revision)


def _with_settings(decoding: Decoding, settings: Mapping[str, object]) -> Decoding:
    if settings.get("do_sample") and settings.get("top_k") is None:
        settings = {**settings, "top_k": _TOP_K}
    unapplied = list(decoding.unapplied)
    for name, value in settings.items():
        if name in GENERATION_SETTINGS and value is not None:
            try:
                decoding = decoding.updated({name: value})
            except InputError:
                unapplied.append(name)
        elif value and not name.startswith(_HARMLESS) and not (name in _OFF_AT_ONE and value == 1):
            unapplied.append(name)
    return structs.replace(decoding, unapplied=tuple(unapplied))


def _positions(config: object) -> int:
    """A config with YaRN or LongRoPE may state the length from before its positions were scaled."""
    limits = (getattr(config, f"max_{n}", 0) for n in ("target_positions", "position_embeddings"))
    stated: int = max(next(filter(None, limits), 0), 0)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("yarn", "longrope"):
        return stated
    original = rope.get("original_max_position_embeddings") or stated
    return max(stated, int(original * (rope.get("factor") or 1)))


def _rereads_after(config: object) -> int:
    """Where LongRoPE turns to its long factors, the Phi models drop their cache."""
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") != "longrope":
        return 0
    return getattr(config, "original_max_position_embeddings", None) or 0


def _opening(own: Any, config: object) -> tuple[tuple[int, ...], ...]:
    """The start token, and then what is forced after it."""
    start = own.bos_token_id if own.decoder_start_token_id is None else own.decoder_start_token_id
    choices = [[start], *_speech_opening(own, config)]
    return tuple(tuple(ids) for ids in choices if ids and None not in ids)


def _speech_opening(own: Any, config: object) -> list[list[object]]:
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
