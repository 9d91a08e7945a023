"""From recordings to what a speech model hears."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor


def hears(processor: Any) -> bool:
    return hasattr(processor, "feature_extractor")


def features(processor: Any, audio: Any) -> Tensor:
    """``audio`` is a path, samples at the model's rate, or ``{"array", "sampling_rate"}``."""
    extractor = processor.feature_extractor
    rate, limit = extractor.sampling_rate, extractor.chunk_length
    if isinstance(audio, str | os.PathLike):
        samples, own = _read(audio, limit)
    elif isinstance(audio, Mapping):
        samples, own = audio.get("array", audio.get("raw")), audio.get("sampling_rate", rate)
    else:
        samples, own = audio, rate
    samples = np.asarray(samples)
    if samples.dtype.kind != "f" or samples.ndim != 1 or not np.isfinite(samples).all():
        raise ValueError("audio must be a path, or one channel of finite numbers from -1 to 1")
    if not len(samples):
        raise ValueError("the recording is empty")
    _require_short(len(samples) / own, limit)
    samples = samples.astype(np.float32)
    if own != rate:
        import soxr

        samples = soxr.resample(samples, own, rate)
    return extractor(samples, sampling_rate=rate, return_tensors="pt")["input_features"]


def _read(path: Any, limit: float) -> tuple[np.ndarray, int]:
    import soundfile

    try:
        with open(path, "rb") as stream, soundfile.SoundFile(stream) as file:
            _require_short(file.frames / file.samplerate, limit)
            return file.read(dtype="float32", always_2d=True).mean(1), file.samplerate
    except (OSError, soundfile.LibsndfileError) as error:
        cause = getattr(error, "error_string", None) or getattr(error, "strerror", error)
        raise ValueError(f"cannot read the audio {path}: {cause}") from error


def _require_short(seconds: float, limit: float) -> None:
    if seconds > limit:
        raise ValueError(
            f"the recording is too long for this model: it lasts {seconds:,.1f} s, and the model "
            f"hears {limit:g} s at a time. Cut it"
        )
