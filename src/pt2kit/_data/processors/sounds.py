"""A WAV file as one channel of floats, at the rate that a model wants."""

import io
import struct
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike, NDArray

from pt2kit._errors import Error, InputError, first_line


class Sound(Struct, frozen=True):
    """One channel, from -1 to 1, with `rate` samples a second."""

    wave: ArrayLike
    rate: int


def read_sound(path: str, content: io.BytesIO | None = None) -> Sound:
    """The sound in the file, or in its `content`, with its channels mixed."""
    try:
        own_rate, stored = _scipy().io.wavfile.read(content or path)
    except (OSError, ValueError, EOFError, struct.error) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"can't read the sound {path!r}: {reason}", "Give a WAV file.") from error
    if not stored.size:
        raise InputError(f"the sound {path!r} is empty")
    wave = stored.astype(np.float64)
    if stored.dtype.kind == "u":  # Only 8-bit sound is unsigned.
        wave = wave / 128 - 1
    elif stored.dtype.kind == "i":
        wave = wave / -float(np.iinfo(stored.dtype).min)
    return Sound(wave=wave.mean(axis=1) if wave.ndim == 2 else wave, rate=own_rate)


def wave_at(rate: int, sound: str | Sound) -> NDArray[np.float32]:
    """The samples of a file or a sound, at this rate."""
    sound = read_sound(sound) if isinstance(sound, str) else sound
    wave = np.asarray(sound.wave, dtype=np.float64)
    if wave.ndim != 1:
        raise InputError(f"a sound has the shape {list(wave.shape)}", "Mix it to one channel.")
    if sound.rate != rate:
        wave = _scipy().signal.resample_poly(wave, rate, sound.rate)
    return wave.astype(np.float32)


def require_window(length: int, window: int, rate: int) -> None:
    """An extractor would drop what lies past its window, without a word."""
    if length > window:
        raise InputError(
            f"the sound lasts {length / rate:.1f} s, but the model hears at most "
            f"{window / rate:g} s",
            "Cut it into pieces. `pt2 generate` transcribes a sound of any length.",
        )


def uneven_sounds() -> InputError:
    return InputError(
        "the sounds differ in length, and the model takes no mask, so it would hear the padding",
        "Give one at a time.",
    )


def _scipy() -> Any:
    """It imports each of its parts on first use."""
    try:
        import scipy
    except ImportError as error:
        raise Error("this needs scipy", "Install pt2kit with its `hf` extra.") from error
    return scipy
