"""Prepares a Whisper model's inputs: the spectrogram of a clip, and the tokens that say what to do with it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tracemark.errors import InputError, UsageError
from tracemark.runtime.text.sampling import Settings
from tracemark.support.arrays import Array

_LINEAR_MELS, _LINEAR_HERTZ, _LOG_STEP = 15, 1000, np.log(6.4) / 27
"""Slaney's mel scale is linear up to that many mels and hertz, and logarithmic above."""
_HIGHEST_HERTZ = 8000
_DECADES = 8
_LOUDEST = 16
"""Resampling and mixing take sound a little beyond 1. Integers that were never scaled go far beyond."""


def takes_sound(preprocessor: Mapping[str, Any]) -> bool:
    return preprocessor.get("feature_extractor_type") == "WhisperFeatureExtractor"


def as_features(given: Array, preprocessor: Mapping[str, Any]) -> Array:
    """Return the log-mel features of a clip, which may have an axis of one channel. Features are left as they are."""
    if given.ndim > 2 or (given.ndim == 2 and len(given) == preprocessor["feature_size"]):
        return given
    if given.ndim == 2 and 1 not in given.shape:
        raise InputError(f"a clip has the shape {list(given.shape)}, but must be mono; take the mean of its channels")
    return spectrogram(given.ravel(), preprocessor)


def spectrogram(samples: Array, preprocessor: Mapping[str, Any]) -> Array:
    """Return Whisper's log-mel features of a clip, which is padded with silence."""
    rate, size, hop, seconds = (preprocessor[key] for key in ("sampling_rate", "n_fft", "hop_length", "chunk_length"))
    if not len(samples):
        raise InputError("a clip is empty")
    if len(samples) > rate * seconds:
        raise InputError(
            f"a clip has {len(samples):,} samples, but the model takes up to {seconds} seconds at {rate:,} Hz"
        )
    if not (peak := np.abs(samples).max()) <= _LOUDEST:
        raise InputError(f"a clip reaches {peak:g}, but its samples must be from -1 to 1; divide 16-bit ones by 32768")
    sound = np.pad(np.pad(samples.astype(np.float64), (0, rate * seconds - len(samples))), size // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(sound, size)[::hop][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(size + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(_mel_filters(preprocessor["feature_size"], size, rate) @ power.T, 1e-10))
    return (np.maximum(levels, levels.max() - _DECADES) / 4 + 1).astype(np.float32)  # type: ignore[no-any-return]


def _mel_filters(count: int, size: int, rate: int) -> Array:
    """Return triangles of equal area, which are evenly spaced in mels, over the frequencies of a transform."""
    mels = np.linspace(0, _LINEAR_MELS + np.log(_HIGHEST_HERTZ / _LINEAR_HERTZ) / _LOG_STEP, count + 2)
    corners = _LINEAR_HERTZ * np.where(
        mels < _LINEAR_MELS, mels / _LINEAR_MELS, np.exp(_LOG_STEP * (mels - _LINEAR_MELS))
    )
    hertz, triangles = np.fft.rfftfreq(size, 1 / rate), np.lib.stride_tricks.sliding_window_view(corners, 3)
    return np.array([np.interp(hertz, one, (0, 2 / (one[2] - one[0]), 0)) for one in triangles])


def forced_tokens(config: Mapping[str, Any], settings: Settings) -> list[int | None]:
    """Return the tokens that follow the decoder's first. None stands for the language, if that is to be detected."""
    languages, tasks = config.get("lang_to_id", {}), config.get("task_to_id", {})
    if (settings.language or settings.task) and not languages:
        raise UsageError("language and task are settings of a multilingual Whisper model, which this is not")
    if "no_timestamps_token_id" not in config:
        return []
    forced: list[int | None]
    if settings.language or settings.task:
        codes = {token.strip("<|>"): number for token, number in languages.items()}
        language = settings.language and _look_up("language", settings.language.lower().strip("<|>"), codes)
        forced = [language or None, _look_up("task", settings.task or "transcribe", tasks)]
    else:
        forced = [token for _, token in sorted(config.get("forced_decoder_ids", ()))] or [None] * bool(languages)
    return forced if forced[-1:] == [last := config["no_timestamps_token_id"]] else [*forced, last]


def _look_up(kind: str, name: str, tokens: Mapping[str, int]) -> int:
    if name not in tokens:
        raise UsageError(f"the model has no {kind} {name!r}; choose one of: {', '.join(sorted(tokens))}")
    return tokens[name]
