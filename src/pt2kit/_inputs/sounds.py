"""A WAV file as one channel of floats, at the rate that a model wants."""

import numpy as np
from numpy.typing import NDArray

from pt2kit._errors import Error, InputError, first_line


def read_sound(path: str, rate: int) -> NDArray[np.float32]:
    try:
        from scipy.io import wavfile
    except ImportError as error:
        raise Error("this needs scipy", "Install pt2kit with its `hf` extra.") from error
    try:
        own_rate, stored = wavfile.read(path)
    except (OSError, ValueError, EOFError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"can't read the sound {path!r}: {reason}", "Give a WAV file.") from error
    if not stored.size:
        raise InputError(f"the sound {path!r} is empty")
    wave = stored.astype(np.float64)
    if stored.dtype.kind == "u":  # Only 8-bit sound is unsigned.
        wave = wave / 128 - 1
    elif stored.dtype.kind == "i":
        wave = wave / -float(np.iinfo(stored.dtype).min)
    if wave.ndim == 2:
        wave = wave.mean(axis=1)
    if own_rate != rate:
        from scipy.signal import resample_poly

        wave = resample_poly(wave, rate, own_rate)
    return np.asarray(wave, dtype=np.float32)
