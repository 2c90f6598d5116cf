"""How far one stage's output is from another's."""

import math
from collections.abc import Iterable

import numpy as np

from jaxaudio.models.checks import EQUAL_DB
from jaxaudio.runtime.snr import snr_db

# The least that each storage type's rounding explains: about 10 dB under the lowest figure of a sound stage.
FLOOR_DB = {"f32": EQUAL_DB, "f16": 40.0, "bf16": 20.0, "int8": 12.0, "int4": 6.0}
_WINDOW = 1024


def agreement_db(reference: np.ndarray, result: np.ndarray) -> float:
    """The SNR; −inf if the shapes differ, whole numbers are not all equal, or a value is not finite."""
    if reference.shape != result.shape or not (np.isfinite(reference).all() and np.isfinite(result).all()):
        return -math.inf
    if reference.dtype.kind in "iu":
        return math.inf if np.array_equal(reference, result) else -math.inf
    return snr_db(reference, result)


def pooled_db(references: Iterable[np.ndarray], results: Iterable[np.ndarray]) -> float:
    return agreement_db(*(np.concatenate([array.ravel() for array in arrays]) for arrays in (references, results)))


def magnitudes(samples: np.ndarray) -> np.ndarray:
    """A spectrogram [frequencies, frames] of samples [time] or [time, channels], mixed to one channel."""
    from scipy.signal import stft

    mono = samples.reshape(len(samples), -1).mean(axis=1)
    return np.abs(stft(np.pad(mono, (0, max(0, _WINDOW - len(mono)))), nperseg=_WINDOW, noverlap=3 * _WINDOW // 4)[2])


def output_figures(name: str, reference: np.ndarray, result: np.ndarray) -> dict[str, float]:
    figures = {"snr_db": agreement_db(reference, result)}
    if figures["snr_db"] == -math.inf:
        return figures
    if name == "logits":
        from scipy.special import log_softmax

        ours, theirs = (log_softmax(logits.astype(np.float64), axis=-1) for logits in (result, reference))
        figures["top1"] = float(np.mean(reference.argmax(-1) == result.argmax(-1)))
        figures["kl"] = max(0.0, float((np.exp(theirs) * (theirs - ours)).sum(-1).mean()))
    if name == "audio":
        figures["spectral_snr_db"] = snr_db(magnitudes(reference), magnitudes(result))
    return figures
