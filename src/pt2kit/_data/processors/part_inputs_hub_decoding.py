"""How a Hugging Face model starts and ends a text, from its generation config."""

from typing import Any

import numpy as np

from pt2kit._archive.description import Decoding
from pt2kit._errors import InputError, listing
from pt2kit._data.processors.hugging_face import extra
from pt2kit._data.processors.hugging_face import home_of
from pt2kit._data.processors.hugging_face import loading
from pt2kit._data.processors.hugging_face import located
from pt2kit._notices import notify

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
