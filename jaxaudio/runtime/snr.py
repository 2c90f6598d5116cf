"""How closely a result agrees with its reference."""

import math

import numpy as np


def snr_db(reference: np.ndarray, result: np.ndarray) -> float:
    """20 log10(‖reference‖ / ‖result − reference‖): infinite when equal, and −inf if `result` is not finite."""
    reference, result = np.asarray(reference, np.float64), np.asarray(result, np.float64)
    error, signal = np.linalg.norm(result - reference), np.linalg.norm(reference)
    if error == 0:
        return math.inf
    return 20 * math.log10(signal / error) if signal and math.isfinite(error) else -math.inf
